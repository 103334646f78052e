"""How each dtype lives in registers and in memory, and the conversions between dtypes.

Narrow floats are float32 in registers, rounded after each operation. A bool is an i1 in
registers and a byte in memory.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax.lowering.compiler import float8
from qjax.lowering.compiler.ir import Builder, Vector, like, splat
from qjax.lowering.compiler.target import Target

DType = np.dtype[Any]

_NARROW = ("float16", "bfloat16", *float8.NAMES)
_FLOATS = {**dict.fromkeys(_NARROW, "float"), "float32": "float", "float64": "double"}
_INTEGERS = {f"{sign}int{bits}": f"i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
ELEMENTS = {"bool": "i1", **_INTEGERS, **_FLOATS}


def element(dtype: DType) -> str:
    """The LLVM type in a register."""
    return ELEMENTS[dtype.name]


def stored_element(dtype: DType) -> str:
    """The LLVM type in memory."""
    return f"i{8 * dtype.itemsize}" if dtype.name in ("bool", *_NARROW) else element(dtype)


def kind(dtype: DType) -> str:
    """ "f" for floats, "s" for signed integers, "u" for unsigned ones and bools."""
    return "f" if dtype.name in _FLOATS else "s" if dtype.kind == "i" else "u"


def from_memory(b: Builder, target: Target, stored: Vector, dtype: DType) -> Vector:
    if dtype.name == "bool":
        return b.compare("ne", stored, 0)
    if dtype.name in float8.NAMES:
        return float8.widen(b, stored, dtype)
    if dtype.name == "bfloat16" and target.converts_bfloat16:
        return b.cast("fpext", b.cast("bitcast", stored, "bfloat"), "float")
    if dtype.name == "bfloat16":
        return b.cast("bitcast", b.binary("shl", b.cast("zext", stored, "i32"), 16), "float")
    if dtype.name != "float16":
        return stored
    if target.converts_float16:
        return b.cast("fpext", b.cast("bitcast", stored, "half"), "float")
    return _widen_float16(b, b.cast("zext", stored, "i32"))


def to_memory(b: Builder, target: Target, value: Vector, dtype: DType) -> Vector:
    if dtype.name == "bool":
        return b.cast("zext", value, "i8")
    if dtype.name in float8.NAMES:
        return float8.narrow(b, value, dtype)
    if dtype.name == "bfloat16" and target.converts_bfloat16:
        return b.cast("bitcast", b.cast("fptrunc", value, "bfloat"), "i16")
    if dtype.name == "bfloat16":
        bits = b.cast("bitcast", value, "i32")
        # A NaN keeps its top bits, and stays a NaN even if only the others were set.
        lost = b.cast("zext", b.compare("ne", b.binary("and", bits, 0xFFFF), 0), "i32")
        nan = b.binary("or", b.binary("lshr", bits, 16), lost)
        rounded = b.shift_to_nearest_even(bits, 16)
        return b.cast("trunc", b.select(b.compare("uno", value, 0), nan, rounded), "i16")
    if dtype.name != "float16":
        return value
    if target.converts_float16:
        return b.cast("bitcast", b.cast("fptrunc", value, "half"), "i16")
    return b.cast("trunc", _narrow_to_float16(b, value), "i16")


def round_to(b: Builder, target: Target, value: Vector, dtype: DType) -> Vector:
    """The result of float32 arithmetic, with only the precision that `dtype` has."""
    if dtype.name not in _NARROW:
        return value
    return from_memory(b, target, to_memory(b, target, value, dtype), dtype)


_EXPONENT_GAP = (127 - 15) << 23  # Between the exponent biases of float32 and float16.


def _widen_float16(b: Builder, bits: Vector) -> Vector:
    # Nothing here makes a float32 subnormal, which XLA's threads would flush to zero.
    magnitude = b.binary("and", bits, 0x7FFF)
    normal = b.binary("add", b.binary("shl", magnitude, 13), _EXPONENT_GAP)
    subnormal = b.cast(
        "bitcast", b.binary("fmul", b.cast("sitofp", magnitude, "float"), 2**-24), "i32"
    )
    result = b.select(b.compare("ult", magnitude, 0x0400), subnormal, normal)
    result = b.select(
        b.compare("uge", magnitude, 0x7C00), b.binary("or", normal, 0xFF << 23), result
    )
    sign = b.binary("shl", b.binary("and", bits, 0x8000), 16)
    return b.cast("bitcast", b.binary("or", result, sign), "float")


def _narrow_to_float16(b: Builder, value: Vector) -> Vector:
    magnitude = b.intrinsic("fabs", value)
    bits = b.cast("bitcast", magnitude, "i32")
    normal = b.shift_to_nearest_even(b.binary("sub", bits, _EXPONENT_GAP), 13)
    normal = b.intrinsic("umin", normal, like(normal, 0x7C00))
    # The last bit of 0.5 is worth float16's smallest increment, so this sum does the rounding.
    subnormal = b.binary("and", b.cast("bitcast", b.binary("fadd", magnitude, 0.5), "i32"), 0x7FF)
    result = b.select(b.compare("olt", magnitude, 2**-14), subnormal, normal)
    result = b.select(b.compare("uno", value, 0), float8.narrow_nan(b, bits, 10, 0x7C00), result)
    sign = b.binary("and", b.binary("lshr", b.cast("bitcast", value, "i32"), 16), 0x8000)
    return b.binary("or", result, sign)


def convert(b: Builder, target: Target, value: Vector, source: DType, dtype: DType) -> Vector:
    """`value.astype(dtype)`, as XLA defines it."""
    if source == dtype:
        return value
    if dtype.name == "bool":
        return b.compare("une" if kind(source) == "f" else "ne", value, 0)
    if kind(dtype) != "f":
        if kind(source) == "f":
            return _saturate(b, value, dtype)
        return resize_integer(b, value, element(dtype), signed=kind(source) == "s")
    if kind(source) != "f":
        value = b.cast(f"{kind(source)}itofp", value, element(dtype))
    elif value.element != element(dtype):
        value = b.cast("fpext" if value.element == "float" else "fptrunc", value, element(dtype))
    return round_to(b, target, value, dtype)


def resize_integer(b: Builder, value: Vector, element: str, *, signed: bool) -> Vector:
    if value.element == element:
        return value
    if int(value.element[1:]) > int(element[1:]):
        return b.cast("trunc", value, element)
    return b.cast("sext" if signed else "zext", value, element)


def _saturate(b: Builder, value: Vector, dtype: DType) -> Vector:
    # LLVM's own saturating conversion may work a lane at a time.
    limits = jnp.iinfo(dtype)
    result = b.cast(f"fpto{kind(dtype)}i", value, "i64" if limits.bits == 64 else "i32")
    for predicate, limit, outcome in (
        ("ole", limits.min, limits.min),
        ("oge", limits.max, limits.max),
        ("uno", 0, 0),
    ):
        replacement = splat(outcome, result.element, result.width)
        result = b.select(b.compare(predicate, value, limit), replacement, result)
    return resize_integer(b, result, element(dtype), signed=False)
