"""Layers whose codes are FP8 or FP4. Makers agree on their bytes, and differ in their names."""

import jax.numpy as jnp
import numpy as np

from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import FLOATS, Blocks, Layer, Parts
from qjax.formats import float_family
from qjax.formats.format import Format
from qjax.formats.nonlinear import MXFP4_SIGNED
from qjax.formats.qarray.streams import Contents, Packing

EXPONENTS = "U8 F8_E8M0"


def scaled_bytes(parts: Parts, weight: str, scale: str, blocks: Blocks) -> Layer:
    codes = parts.take(weight, "F8_E4M3")
    if parts[scale].type in EXPONENTS.split() and (blocks.rows, blocks.columns) == (1, 32):
        return microscaled(parts, codes, scale, blocks.shape, float_family.MXFP8)
    scales = parts.take(scale, f"{FLOATS} {EXPONENTS}", *blocks.scale_shapes)

    def read() -> Contents:
        values = scales.read().view(jnp.float8_e8m0fnu if scales.type == "U8" else scales.dtype)
        fields = {"scale": blocks.by_group(values.astype(np.float32))}
        return Contents(codes.rows(blocks.all_rows), Packing.stream(8), fields)

    return Layer(float_family.fp8(blocks.group_size(4)), blocks.shape, read)


def microscaled(
    parts: Parts, codes: Entry, scale: str, shape: tuple[int, ...], format: Format = MXFP4_SIGNED
) -> Layer:
    """MXFP4 or MXFP8: a power of two for each 32 weights."""
    if not format.fits(shape[-1]):
        raise ValueError(f"its rows of {shape[-1]} weights are not whole blocks of 32.")
    blocks = Blocks(shape, 1, 32)
    exponents = parts.take(scale, EXPONENTS, blocks.grid)
    packing = Packing.stream(format.fields[-1].width)

    def read() -> Contents:
        fields = {"exponent": blocks.by_group(exponents.read())}
        return Contents(codes.rows(blocks.all_rows), packing, fields)

    return Layer(format, shape, read)
