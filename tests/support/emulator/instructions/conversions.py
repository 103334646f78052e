"""The forms of `cvt`."""

import numpy as np

from tests.support.emulator.dtypes import DTYPES, join, split
from tests.support.emulator.instructions import rounding
from tests.support.emulator.instructions.table import Operation, defines, operation_for


def _conversion(function, to, source):
    return Operation(function, [to], [source], allows_wider_registers=True)


@defines(r"cvt\.([su]8|INTEGER)\.([su]8|INTEGER)")
@defines(r"cvt\.(f32|f64)\.(bf16|f16)")
@defines(r"cvt\.(f64)\.(f32)")
@defines(r"cvt\.rn\.(bf16|f16)\.(f32)")
@defines(r"cvt\.rn\.(f32|f64)\.([su]8|INTEGER|f64)")
def _as_numpy_does(to, source):
    return _conversion(lambda a: a.astype(DTYPES[to]), to, source)


@defines(r"cvt\.(r[nzmp])\.(FLOAT)\.([su](?:8|16|32)|FLOAT)")
@defines(r"cvt\.(r[nzmp])\.(f16)\.([su]64)")  # What float64 cannot hold overflows anyway.
def _to_float(mode, to, source):
    def convert(a):
        return rounding.to_type(a.astype(np.float64), DTYPES[to], mode)

    return _conversion(convert, to, source)


@defines(r"cvt\.(rn|rz)\.(bf16|f16)x2\.f32")
def _to_pair(mode, half):
    convert = operation_for(f"cvt.{mode}.{half}.f32").function
    return Operation(lambda high, low: join([convert(low), convert(high)]), ["b32"], ["f32"] * 2)


@defines(r"cvt\.rn\.f16x2\.e4m3x2")
def _from_float8_pair():
    def convert(pair):
        return join(split(pair, np.dtype("float8_e4m3fn")).astype(np.float16).T)

    return Operation(convert, ["b32"], ["b16"])


@defines(r"cvt\.(r[nzmp])i\.(FLOAT)\.\2")
def _to_whole_number(mode, type):
    return _conversion(rounding.TO_INTEGER[mode], type, type)


@defines(r"cvt\.(r[nzmp])i(?:\.sat)?\.([su]8|INTEGER)\.(FLOAT)")
def _to_integer(mode, to, source):
    """Saturates with or without `.sat`."""
    limits = np.iinfo(DTYPES[to])
    is_wide = "64" in to or source == "f64"
    from_nan = np.array(1 << (limits.bits - 1) if is_wide else 0).astype(limits.dtype)

    def convert(a):
        whole = rounding.TO_INTEGER[mode](a.astype(np.float64))
        result = np.maximum(whole, limits.min).astype(limits.dtype)
        result[whole >= float(limits.max)] = limits.max
        result[np.isnan(whole)] = from_nan
        return result

    return _conversion(convert, to, source)


@defines(r"cvt\.sat\.f32\.f32")
def _to_unit_interval():
    return _conversion(lambda a: np.where(a > 0, np.minimum(a, 1), 0), "f32", "f32")
