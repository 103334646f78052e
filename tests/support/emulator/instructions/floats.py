"""Floating-point arithmetic, rounded to nearest."""

import numpy as np

from tests.support.emulator.dtypes import DTYPES, join, split
from tests.support.emulator.instructions import rounding
from tests.support.emulator.instructions.table import defines, operation_for, uniform

_BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_UNARY = {"neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "rcp": np.reciprocal}
_BITS_BELOW_A_FLOAT32_TIE = (1 << 28) - 1


@defines(r"(add|sub|mul)(?:\.rn)?\.(FLOAT)")
@defines(r"(div)\.rn\.(f32|f64)")
def _binary(name, type):
    return uniform(_BINARY[name], type, 2)


@defines(r"(neg|abs)\.(FLOAT)")
@defines(r"(sqrt|rcp)\.rn\.(f32|f64)")
def _unary(name, type):
    return uniform(_UNARY[name], type, 1)


@defines(r"copysign\.(f32|f64)")
def _copy_sign(type):
    return uniform(lambda sign, magnitude: np.copysign(magnitude, sign), type, 2)


@defines(r"(min|max)(\.NaN)?\.(FLOAT)")
def _extreme(name, propagates_nan, type):
    def choose(a, b):
        # NumPy's own functions do not put -0 below +0.
        a_is_lower = (a < b) | ((a == b) & np.signbit(a))
        a_wins = a_is_lower if name == "min" else ~a_is_lower
        a_wins = np.where(np.isnan(a) | np.isnan(b), np.isnan(a if propagates_nan else b), a_wins)
        return np.where(a_wins, a, b)

    return uniform(choose, type, 2)


def _fused(a, b, c):
    product = a.astype(np.float64) * b.astype(np.float64)  # Exact.
    return rounding.to_type(rounding.sum_to_odd(product, c.astype(np.float64)), a.dtype, "rn")


def _fused_float32(a, b, c):
    """The same, but faster: rounding twice can only go wrong where the first gives a tie."""
    total = np.multiply(a, b, dtype=np.float64) + c
    result = total.astype(np.float32)
    may_be_tie = ((total.view(np.uint64) & _BITS_BELOW_A_FLOAT32_TIE) == 0) & (result != total)
    if may_be_tie.any():
        ties = np.flatnonzero(may_be_tie)
        result[ties] = _fused(a[ties], b[ties], c[ties])
    return result


@defines(r"fma\.rn\.(bf16|f16|f32)")
def _fma(type):
    return uniform(_fused_float32 if type == "f32" else _fused, type, 3)


@defines(r"((?:add|sub|mul|fma|neg|abs|min|max)(?:\.\w+)*)\.(bf16|f16)x2")
def _on_pairs(name, type):
    single = operation_for(f"{name}.{type}")

    def apply(*words):
        halves = [split(word, DTYPES[type]).T for word in words]
        return join([single.function(*operands) for operands in zip(*halves, strict=True)])

    return uniform(apply, f"{type}x2", len(single.sources))
