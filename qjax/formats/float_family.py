"""Codes that stand for floats, under float32 scales: NF4, FP8 and their kin, for any group size."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from qjax.formats.field import Field, float8_e4m3, float16, float32, packed
from qjax.formats.format import FLOAT32_MIN_PEAK, Format, Terms
from qjax.formats.quantizers.floats import MicroscaledFloat8, ScaledFloat8, ScaledTable

_SMALLEST_BLOCK = 32
_FP4_MAGNITUDES = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# As bitsandbytes has them. Its FP4 is not E2M1.
_TABLES = {
    "nf4": (
        -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
    ),
    "fp4": (*_FP4_MAGNITUDES, *(0 - level for level in _FP4_MAGNITUDES)),
}  # fmt: skip
# The value of each code, and the type that it is.
_FP8 = {
    "fp8_e4m3": (float8_e4m3, np.dtype(jnp.float8_e4m3fn)),
    "fp8_e5m2": (lambda bits: float16(bits << 8), np.dtype(jnp.float8_e5m2)),
}
_USUAL_GROUPS = {"nf4": 64, "fp4": 64, **dict.fromkeys(_FP8)}  # A name leaves these out.
_NAME = re.compile(r"(nf4|fp4|fp8_e4m3|fp8_e5m2|table[0-9a-f]{128})(?:_g(4|8|16|32|64|128|256))?")


def fp8(group_size: int | None, codes: str = "e4m3") -> Format:
    """A `group_size` is a power of two from 4 to 256, or None for a whole row."""
    return _declare(f"fp8_{codes}", group_size)


def with_table(levels: Sequence[float] | np.ndarray, group_size: int) -> Format:
    """Codes for any 16 finite levels. The name spells those that have none of their own."""
    names = {_spelling(table): name for name, table in _TABLES.items()}
    return _declare(names.get(spelling := _spelling(levels), f"table{spelling}"), group_size)


def float_named(name: str) -> Format | None:
    """The format of this family that is called so, if any."""
    if not (match := _NAME.fullmatch(name)):
        return None
    kind, group_size = match.groups()
    return _declare(kind, int(group_size) if group_size else _USUAL_GROUPS.get(kind, 64))


def _spelling(levels: Sequence[float] | np.ndarray) -> str:
    return np.asarray(levels, ">f4").tobytes().hex()


@functools.cache
def _declare(kind: str, group_size: int | None) -> Format:
    per_row, block_size = group_size is None, max(group_size or 0, _SMALLEST_BLOCK)
    groups = block_size // (group_size or block_size)
    scale = Field("scale", packed(byte=0, count=groups, bits=32), per_row=per_row, dtype=np.float32)
    bits = 8 if kind in _FP8 else 4
    codes = Field("codes", packed(byte=0 if per_row else 4 * groups, count=block_size, bits=bits))
    format = Format(
        name=kind if group_size == _USUAL_GROUPS.get(kind, 64) else f"{kind}_g{group_size}",
        block_size=block_size,
        fields=(scale, codes),
        decode=lambda f: Terms(f.codes, float32(f.scale)),
        max_code=2**bits - 1,
        min_peak=FLOAT32_MIN_PEAK,
        any_length=per_row,
        padded=not per_row,
    )
    if kind in _FP8:
        value, dtype = _FP8[kind]
        return dataclasses.replace(format, levels=value, quantize=ScaledFloat8(group_size, dtype))
    spelling = _spelling(_TABLES[kind]) if kind in _TABLES else kind.removeprefix("table")
    levels = tuple(np.frombuffer(bytes.fromhex(spelling), ">f4").tolist())
    assert group_size is not None
    return dataclasses.replace(format, levels=levels, quantize=ScaledTable(group_size, levels))


FORMATS = (with_table(_TABLES["nf4"], 64), fp8(None))

MXFP8 = Format(
    name="mxfp8",
    block_size=32,
    fields=(
        Field("exponent", packed(byte=0, bits=8)),
        Field("codes", packed(byte=1, count=32, bits=8)),
    ),
    decode=lambda f: Terms(f.codes, float32(f.exponent << 23)),
    max_code=255,
    levels=float8_e4m3,
    padded=True,
    quantize=MicroscaledFloat8(),
    min_peak=FLOAT32_MIN_PEAK,
)
