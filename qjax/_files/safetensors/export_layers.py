"""A quantized matrix as compressed-tensors has it: its tensors, and its group in the config."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qjax._files.safetensors.writer import Chunks
from qjax.formats import float_family, nonlinear, registry
from qjax.formats.affine_family import affine_named
from qjax.formats.format import Format
from qjax.formats.legacy import Q4_0, Q5_0, Q8_0
from qjax.formats.qarray.host import HostRows
from qjax.formats.rowwise import INT4, INT8

PACKED, SCALE, ZERO = "weight_packed", "weight_scale", "weight_zero_point"
GLOBAL_SCALE, SHAPE = "weight_global_scale", "weight_shape"
FORMATS = (
    "affine formats without an offset, such as 'affine4_g128_f16' or 'affine4_g128_zero_f16', and "
    "'int8', 'int4', 'q8_0', 'q5_0', 'q4_0', 'fp8_e4m3', 'mxfp8', 'mxfp4' and 'nvfp4'"
)
NVFP4_SCALED = registry.find("nvfp4_scaled")

_U8, _I32, _I64 = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.int64)
_F32, _E4M3 = np.dtype(np.float32), np.dtype(jnp.float8_e4m3fn)
_SMALLEST_GROUP = 16
NVFP4_FORMATS = nonlinear.NVFP4, NVFP4_SCALED, nonlinear.NVFP4_DIVIDED, nonlinear.NVFP4_MULTIPLIED
_MXFP4 = nonlinear.MXFP4, nonlinear.MXFP4_SIGNED
_SYMMETRIC = INT8, INT4, Q8_0, Q5_0, Q4_0  # Affine in all but name.


class Layout(NamedTuple):
    """How matrices of one format and shape are written.

    Attributes:
      group: its entry in `config_groups`, less the targets.
      tensors: by what follows the layer's name.
      chunks: takes the rows, and for NVFP4 the second scale, unless it is their largest.
    """

    group: dict[str, Any]
    tensors: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]
    chunks: Callable[[HostRows, float | None], Chunks]


def layout_of(format: Format, n: int, k: int) -> Layout:
    """Raises unless compressed-tensors can hold such weights as they are."""
    if format in NVFP4_FORMATS:
        return _nvfp4(n, _whole_groups(format, k, 16))
    if format in _MXFP4:
        return _microscaled(4, n, _whole_groups(format, k, 32))
    if format is float_family.MXFP8:
        return _microscaled(8, n, _whole_groups(format, k, 32))
    if format is float_family.float_named(format.name) and format.max_code == 255:
        return _fp8(format, n, k)
    fields = [field.name for field in format.fields]
    if format in _SYMMETRIC or (format is affine_named(format.name) and "offset" not in fields):
        return _integers(format, n, k, has_zeros="zero" in fields)
    raise ValueError(
        f"compressed-tensors has no {format.name}. It takes {FORMATS}. Quantize to one of those, "
        "or save with no scheme, which keeps any format."
    )


def _whole_groups(format: Format, k: int, size: int) -> int:
    if k % size:
        raise ValueError(_partial_group(format, k))
    return k


def _partial_group(format: Format, k: int) -> str:
    return (
        f"its rows of {k} weights end within a group of {format.name}, which compressed-tensors "
        "does not allow. Use a format with a scale for each row, such as 'int8' or "
        "'affine4_row_f16'."
    )


class _Groups(NamedTuple):
    """Groups that divide a row. Where a format's last is partial, several repeat each scale."""

    in_row: int
    repeats: int
    settings: dict[str, Any]

    @classmethod
    def of(cls, format: Format, k: int) -> "_Groups":
        scale = format.fields[0]
        if scale.per_row or (own := format.block_size // scale.count) > k:
            return cls(1, 1, {"strategy": "channel"})
        if (size := math.gcd(own, k)) < min(own, _SMALLEST_GROUP):
            raise ValueError(_partial_group(format, k))
        return cls(k // size, own // size, {"strategy": "group", "group_size": size})

    def values(self, rows: HostRows, field: str) -> Iterator[np.ndarray]:
        return (each.repeat(self.repeats, axis=1)[:, : self.in_row] for each in rows.values(field))


def _group(format: str, kind: str, bits: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    weights = {"num_bits": bits, "type": kind, "symmetric": True, "dynamic": False, **settings}
    return {"format": format, "weights": weights, "input_activations": None}


def _codes(rows: HostRows, name: str, row_bytes: int, fields: Sequence[str] = ("codes",)) -> Chunks:
    return ((name, chunk[:, :row_bytes]) for chunk in rows.stream(*fields))


def _integers(format: Format, n: int, k: int, has_zeros: bool) -> Layout:
    """int8 is packed too, since vLLM takes plain bytes only with quantized activations."""
    bits, groups = format.max_code.bit_length(), _Groups.of(format, k)
    scale, row_words = format.fields[0], pl.cdiv(k * bits, 32)
    codes = ("codes", "high") if format is Q5_0 else ("codes",)
    tensors = {
        PACKED: (_I32, (n, row_words)),
        SCALE: (scale.dtype, (n, groups.in_row)),
        SHAPE: (_I64, (2,)),
    }
    if has_zeros:
        tensors[ZERO] = _I32, (pl.cdiv(n * bits, 32), groups.in_row)

    def chunks(rows: HostRows, _: float | None) -> Chunks:
        if has_zeros:
            zeros = np.concatenate(list(groups.values(rows, "zero")))
            yield from ((ZERO, part) for part in _packed_zeros(zeros, bits))
        yield SHAPE, np.array([n, k], _I64)
        yield from ((SCALE, part) for part in groups.values(rows, scale.name))
        yield from _codes(rows, PACKED, row_words * _I32.itemsize, codes)

    group = _group("pack-quantized", "int", bits, groups.settings | {"symmetric": not has_zeros})
    return Layout(group, tensors, chunks)


def _packed_zeros(zeros: np.ndarray, bits: int) -> Iterator[np.ndarray]:
    """Words `[N * bits / 32, groups]`, in which each column is a stream."""
    if (largest := int(zeros.max())) >= 2**bits:
        raise ValueError(
            f"it has the zero point {largest}, but compressed-tensors keeps them in {bits} bits. "
            "Requantize it with qjax.quantize, or save with no scheme."
        )
    for first in range(0, len(zeros), at_once := 256):  # So many fill whole words.
        columns = zeros[first : first + at_once].T[..., np.newaxis]
        stream = np.unpackbits(columns, axis=-1, count=bits, bitorder="little")
        stream = stream.reshape(len(columns), -1)
        stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
        yield np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view("<i4").T


def _fp8(format: Format, n: int, k: int) -> Layout:
    groups = _Groups.of(format, k)

    def chunks(rows: HostRows, _: float | None) -> Chunks:
        yield from ((SCALE, part) for part in groups.values(rows, "scale"))
        yield from _codes(rows, "weight", k)

    tensors = {"weight": (_E4M3, (n, k)), SCALE: (_F32, (n, groups.in_row))}
    return Layout(_group("float-quantized", "float", 8, groups.settings), tensors, chunks)


def _microscaled(bits: int, n: int, k: int) -> Layout:
    """MXFP4 or MXFP8."""
    name, dtype = (PACKED, _U8) if bits == 4 else ("weight", _E4M3)

    def chunks(rows: HostRows, _: float | None) -> Chunks:
        yield from ((SCALE, part) for part in rows.values("exponent"))
        yield from _codes(rows, name, k * bits // 8)

    format = "mxfp4-pack-quantized" if bits == 4 else "mxfp8-quantized"
    settings = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    tensors = {name: (dtype, (n, k * bits // 8)), SCALE: (_U8, (n, k // 32))}
    return Layout(_group(format, "float", bits, settings), tensors, chunks)


def second_scales(rows: HostRows) -> np.ndarray:
    """Float64 `[N, 1]`: what multiplies the scales of each row of NVFP4."""
    if rows.format is nonlinear.NVFP4:
        return np.ones((rows.shape[0], 1))
    values = np.concatenate(list(rows.values(rows.format.row_fields[0].name)), dtype=np.float64)
    with np.errstate(divide="ignore"):
        return 1 / values if rows.format is nonlinear.NVFP4_DIVIDED else values


def _nvfp4(n: int, k: int) -> Layout:
    def chunks(rows: HostRows, given: float | None) -> Chunks:
        factors = second_scales(rows)
        shared, done = given or factors.max(), 0
        for scales in rows.stream("d"):
            scales = scales[:, : k // 16]
            if rows.format in (nonlinear.NVFP4, NVFP4_SCALED):  # ggml's have no sign, and no NaN.
                scales = np.where(scales == 0x7F, np.uint8(0), scales & 0x7F)
            yield SCALE, _rescaled(scales.view(_E4M3), factors[done : done + len(scales)], shared)
            done += len(scales)
        yield GLOBAL_SCALE, np.array([1 / shared], _F32)
        yield from _codes(rows, PACKED, k // 2)

    settings = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
    tensors = {PACKED: (_U8, (n, k // 2)), SCALE: (_E4M3, (n, k // 16)), GLOBAL_SCALE: (_F32, (1,))}
    return Layout(_group("nvfp4-pack-quantized", "float", 4, settings), tensors, chunks)


def _rescaled(scales: np.ndarray, factors: np.ndarray, shared: float) -> np.ndarray:
    """E4M3 scales that mean under the `shared` second scale what they did under their own."""
    if 2.0**-127 < shared < math.inf:
        exact = scales.astype(np.float64) * (factors / shared)
        if np.array_equal((rounded := exact.astype(_E4M3)).astype(np.float64), exact, True):
            return rounded
    raise ValueError(
        "its scales cannot be rewritten exactly under one second scale, which compressed-tensors "
        "has for a matrix, vLLM shares among those that it fuses, and transformers takes as 1 for "
        "experts. Quantize to 'nvfp4', use `qjax quantize`, or save with no scheme."
    )
