"""The approximate functions that XLA's kernels use. Exact results would flatter them."""

import numpy as np

from tests.support.emulator.instructions.table import defines, uniform

_FUNCTIONS = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}
_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def _flushed(values):
    return np.where(np.abs(values) < _SMALLEST_NORMAL, np.copysign(0, values), values)


@defines(rf"({'|'.join(_FUNCTIONS)})\.approx(\.ftz)?\.f32")
def _function(name, flushes):
    """The last bit is lost."""
    flush = _flushed if flushes else np.asarray

    def apply(a):
        rounded = flush(_FUNCTIONS[name](flush(a).astype(np.float64)).astype(np.float32))
        return rounded.view(np.uint32) & ~np.uint32(1)

    return uniform(apply, "f32", 1)


@defines(r"div\.full\.f32")
def _divide():
    """By the rounded reciprocal, which is scaled so that it neither overflows nor underflows."""

    def divide(a, b):
        fraction, exponent = np.frexp(b)
        return np.ldexp(a * np.reciprocal(fraction).astype(np.float64), -exponent).astype(a.dtype)

    return uniform(divide, "f32", 2)
