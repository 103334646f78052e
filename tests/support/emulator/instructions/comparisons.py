"""Comparisons, and choices that depend on them."""

import numpy as np

from tests.support.emulator.instructions.table import Operation, defines, operation_for

# All are false if either side is a NaN.
_ORDERED = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}
# Each is true where the ordered comparison is false.
_OPPOSITES = {
    "equ": "ne",
    "neu": "eq",
    "ltu": "ge",
    "leu": "gt",
    "gtu": "le",
    "geu": "lt",
    "nan": "num",
}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


@defines(r"setp\.(eq|ne)\.(BITS)")
@defines(r"setp\.(eq|ne|lt|le|gt|ge)\.(INTEGER|FLOAT)")
@defines(r"setp\.(lo|ls|hi|hs)\.(u16|u32|u64)")
@defines(r"setp\.(num)\.(FLOAT)")
def _ordered(name, type):
    return Operation(_ORDERED[_UNSIGNED.get(name, name)], ["pred"], [type] * 2)


@defines(r"setp\.(equ|neu|ltu|leu|gtu|geu|nan)\.(FLOAT)")
def _unordered(name, type):
    opposite = _ORDERED[_OPPOSITES[name]]
    return Operation(lambda a, b: ~opposite(a, b), ["pred"], [type] * 2)


@defines(r"selp\.(BITS|INTEGER|f32|f64)")
def _select(type):
    return Operation(lambda a, b, holds: np.where(holds, a, b), [type], [type, type, "pred"])


@defines(r"setp\.(\w+)\.(and|or|xor)\.(\w+)")
def _compare_and_combine(comparison, logic, type):
    compare = operation_for(f"setp.{comparison}.{type}").function
    combine = operation_for(f"{logic}.pred").function
    return Operation(lambda a, b, c: combine(compare(a, b), c), ["pred"], [type, type, "pred"])
