"""Conversions between float32 and the 8-bit floats, from what NumPy knows of each type."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from qjax.lowering.compiler.ir import Builder, Vector, like

NAMES = tuple(
    f"float8_{name}"
    for name in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)

_SIGN = 0x80


class _Encoding(NamedTuple):
    """A type's bits. `largest`, `overflow` and `nan` are codes; `overflow` is infinity or NaN."""

    mantissa: int
    least_exponent: int
    largest: int
    overflow: int
    nan: int

    @property
    def exponent_gap(self) -> int:
        """Between float32's exponent bias and this one's, in float32's bits."""
        return (126 + self.least_exponent) << 23


@functools.cache
def _encoding(dtype: np.dtype[Any]) -> _Encoding:
    info = jnp.finfo(dtype)
    codes = np.array([info.max, np.inf, np.nan], np.float32).astype(dtype).view(np.uint8)
    return _Encoding(info.nmant, info.minexp, *codes.tolist())


def widen(b: Builder, byte: Vector, dtype: np.dtype[Any]) -> Vector:
    code, bits = _encoding(dtype), b.cast("zext", byte, "i32")
    if not code.mantissa:  # An exponent alone, with no sign and no zero.
        power = b.intrinsic("umax", b.binary("shl", bits, 23), like(bits, 1 << 22))
        value = b.cast("bitcast", power, "float")
        return b.select(b.compare("eq", bits, code.nan), like(value, np.nan), value)
    magnitude = b.binary("and", bits, _SIGN - 1)
    normal = b.binary("add", b.binary("shl", magnitude, 23 - code.mantissa), code.exponent_gap)
    increment = 2.0 ** (code.least_exponent - code.mantissa)
    subnormal = b.binary("fmul", b.cast("sitofp", magnitude, "float"), increment)
    is_subnormal = b.compare("ult", magnitude, 1 << code.mantissa)
    value = b.select(is_subnormal, subnormal, b.cast("bitcast", normal, "float"))
    is_nan = b.binary(
        "or", b.compare("ugt", magnitude, code.largest), b.compare("eq", bits, code.nan)
    )
    value = b.select(is_nan, like(value, np.nan), value)
    if code.overflow != code.nan:  # As in IEEE 754: an infinity, and NaNs whose bits are kept.
        special = b.cast("bitcast", b.binary("or", normal, 0xFF << 23), "float")
        value = b.select(b.compare("uge", magnitude, code.overflow), special, value)
    sign = b.binary("shl", b.binary("and", bits, _SIGN), 24)
    return b.cast("bitcast", b.binary("or", b.cast("bitcast", value, "i32"), sign), "float")


def narrow_nan(b: Builder, bits: Vector, mantissa: int, infinity: int) -> Vector:
    """A float32 NaN in a narrower type. It keeps its top bits, or is quiet if none is set."""
    kept = b.binary("and", b.binary("lshr", bits, 23 - mantissa), (1 << mantissa) - 1)
    kept = b.select(b.compare("eq", kept, 0), like(kept, 1 << (mantissa - 1)), kept)
    return b.binary("or", kept, infinity)


def narrow(b: Builder, value: Vector, dtype: np.dtype[Any]) -> Vector:
    code, whole = _encoding(dtype), b.cast("bitcast", value, "i32")
    if not code.mantissa:
        result = b.binary("lshr", b.binary("add", whole, 1 << 22), 23)
        result = b.select(b.compare("ule", whole, 1 << 22), like(result, 0), result)
        is_valid = b.binary("and", b.compare("sgt", whole, 0), b.compare("ult", result, code.nan))
        return b.cast("trunc", b.select(is_valid, result, like(result, code.nan)), "i8")
    magnitude = b.intrinsic("fabs", value)
    rebased = b.binary("sub", b.cast("bitcast", magnitude, "i32"), code.exponent_gap)
    normal = b.shift_to_nearest_even(rebased, 23 - code.mantissa)
    normal = b.select(b.compare("ugt", normal, code.largest), like(normal, code.overflow), normal)
    # The last bit of this addend is worth the smallest increment, so the sum does the rounding.
    shifted = b.binary("fadd", magnitude, 2.0 ** (23 + code.least_exponent - code.mantissa))
    subnormal = b.binary("and", b.cast("bitcast", shifted, "i32"), _SIGN - 1)
    result = b.select(b.compare("olt", magnitude, 2.0**code.least_exponent), subnormal, normal)
    has_one_nan = code.overflow == code.nan
    nan = (
        like(result, code.nan)
        if has_one_nan
        else narrow_nan(b, whole, code.mantissa, code.overflow)
    )
    result = b.select(b.compare("uno", value, 0), nan, result)
    signed = b.binary("or", result, b.binary("and", b.binary("lshr", whole, 24), _SIGN))
    if code.nan == _SIGN:  # It has taken the place of -0.
        signed = b.select(b.compare("eq", result, 0), result, signed)
    return b.cast("trunc", signed, "i8")
