"""Layers whose codes are FP8 or FP4. Makers agree on their bytes, and differ in their names."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import FLOATS, Blocks, Layer, Parts
from qjax.formats import float_family
from qjax.formats.format import Format
from qjax.formats.nonlinear import MXFP4_SIGNED, NVFP4_DIVIDED, NVFP4_MULTIPLIED
from qjax.formats.qarray.repack import RowReader
from qjax.formats.qarray.streams import Contents, Packing

FP8 = "F8_E4M3 F8_E5M2"
EXPONENTS = "U8 F8_E8M0"
_E2M1 = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float32)

Read = Callable[[], np.ndarray]


def as_float32(scales: Entry) -> np.ndarray:
    stored = scales.read()
    return (stored.view(jnp.float8_e8m0fnu) if scales.type == "U8" else stored).astype(np.float32)


def fp8(codes: Entry, blocks: Blocks, scales: Read, swap: bool = False) -> Layer:
    """FP8 codes under a float32 scale for each of `blocks`.

    Args:
      swap: the file has the last two axes of the codes in the other order.
    """

    def read() -> Contents:
        return Contents(_rows(codes, swap), Packing.stream(8), {"scale": blocks.by_group(scales())})

    format = float_family.fp8(blocks.group_size(4), codes.type.removeprefix("F8_").lower())
    return Layer(format, blocks.shape, read)


def microscaled(parts: Parts, codes: Entry, scale: str, shape: tuple[int, ...], bits: int) -> Layer:
    """MXFP4 or MXFP8: a power of two for each 32 weights."""
    format: Format = MXFP4_SIGNED if bits == 4 else float_family.MXFP8
    if not format.fits(shape[-1]):
        raise ValueError(f"its rows of {shape[-1]} weights are not whole blocks of 32.")
    blocks = Blocks(shape, 1, 32)
    exponents = parts.take(scale, EXPONENTS, blocks.grid)

    def read() -> Contents:
        fields = {"exponent": blocks.by_group(exponents.read())}
        return Contents(codes.rows(blocks.all_rows), Packing.stream(bits), fields)

    return Layer(format, shape, read)


def fp4(parts: Parts, codes: Entry, scale: str, shape: tuple[int, ...]) -> Layer:
    """As MXFP4, with scales that are any floats."""
    blocks = Blocks(shape, 1, 32)
    scales = parts.take(scale, FLOATS, blocks.grid)

    def read() -> Contents:
        fields = {"scale": blocks.by_group(as_float32(scales))}
        return Contents(codes.rows(blocks.all_rows), Packing.stream(4), fields)

    return Layer(float_family.with_table(_E2M1, 32), shape, read)


def nvfp4(
    codes: Entry,
    scales: Entry,
    blocks: Blocks,
    second: Read,
    divides: bool = False,
    swap: bool = False,
) -> Layer:
    """FP4 codes under an E4M3 scale for each of `blocks`, and a `second` one for each row.

    Args:
      swap: the file has the last two axes of the codes and of the scales in the other order.
    """

    def read() -> Contents:
        d = _rows(scales, swap)(0, blocks.all_rows).repeat(blocks.columns // 16, axis=1)
        fields = {"d": d, "divisor" if divides else "row_scale": second()}
        return Contents(_rows(codes, swap), Packing.stream(4), fields)

    return Layer(NVFP4_DIVIDED if divides else NVFP4_MULTIPLIED, blocks.shape, read)


def _rows(entry: Entry, swap: bool) -> RowReader:
    *stack, rows, columns = entry.shape
    count = math.prod(stack)
    if not swap:
        return entry.rows(count * rows)
    swapped = np.empty((count, columns, rows), np.uint8)
    for index, matrix in enumerate(swapped):
        matrix[...] = entry.rows(count)(index, 1).reshape(rows, columns).T
    return lambda first, count: swapped.reshape(-1, rows)[first : first + count]
