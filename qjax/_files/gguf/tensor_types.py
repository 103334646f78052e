"""What GGUF's tensor type ids stand for."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax._files.gguf import bitnet
from qjax.formats import registry, ternary
from qjax.formats.format import Format
from qjax.formats.qarray.convert import dequantize, from_bytes

_PLAIN: dict[int, tuple[str, Any]] = {
    0: ("f32", np.float32),
    1: ("f16", np.float16),
    24: ("i8", np.int8),
    25: ("i16", np.int16),
    26: ("i32", np.int32),
    27: ("i64", np.int64),
    28: ("f64", np.float64),
    30: ("bf16", jnp.bfloat16),
    43: ("f8_e4m3", jnp.float8_e4m3fn),
}
DTYPES: dict[int, np.dtype[Any]] = {id: np.dtype(dtype) for id, (_, dtype) in _PLAIN.items()}

_FOREIGN = {
    "ggml has removed that type; quantize the model again": (4, 5, *range(31, 34), 37, 38),
    "ggml uses that type only for activations": (9, 15),
    "that type is ik_llama.cpp's own": (*range(97, 100), *range(133, 169), *range(202, 400)),
}


def format_of(type_id: int) -> Format | None:
    """The block format with this id, which may be a registered one."""
    if type_id in DTYPES:
        return None
    return _first_with(type_id) or (ternary.I2_S if type_id == bitnet.TYPE else None)


def _first_with(type_id: int) -> Format | None:
    formats = map(registry.find, registry.names())
    return next((format for format in formats if format.ggml_type == type_id), None)


def id_named(name: str) -> int:
    """The id of a format, or of "f32"."""
    if name.lower() == "f32":
        return 0
    format = registry.find(name)
    if format.ggml_type is None:
        raise ValueError(f"GGUF has no type for {format.name}. Use one of ggml's, such as q4_k.")
    return format.ggml_type


def is_ggmls(type_id: int) -> bool:
    format = format_of(type_id)
    return type_id in DTYPES or bool(format and format.ggml_type and registry.is_built_in(format))


def id_of(name: str, kind: Format | np.dtype[Any]) -> int:
    """The id under which tensor `name`, of this format or dtype, loads as itself."""
    if not isinstance(kind, Format):
        ids = {dtype: type_id for type_id, dtype in DTYPES.items()}
        if kind not in ids:
            raise TypeError(
                f"Tensor {name!r} is {kind}, for which GGUF has no type. Cast it to one of "
                f"{', '.join(map(str, ids))}."
            )
        return ids[kind]
    if kind.ggml_type is None:
        raise TypeError(
            f"Tensor {name!r} is {kind.name}, a format with no type in GGUF. Quantize it to one of "
            "ggml's, such as q8_0, or give a format of your own a ggml_type."
        )
    owner = _first_with(kind.ggml_type)
    if owner is not None and owner is not kind and not _decode_alike(owner, kind):
        raise TypeError(
            f"Tensor {name!r} is {kind.name}, whose ggml_type, {kind.ggml_type}, is "
            f"{owner.name}'s, so it would load as other weights. Declare it with an unused one, "
            "such as 1000."
        )
    return kind.ggml_type


@functools.cache
def _decode_alike(first: Format, second: Format) -> bool:
    """Whether two formats mean the same by their bytes, as when only their quantizers differ."""
    rows, k = 64, 256
    if first.row_bytes(k) != second.row_bytes(k):
        return False
    raw = np.random.default_rng(0).bytes(rows * first.row_bytes(k))
    one, other = (
        dequantize(from_bytes(raw, format, shape=(rows, k))) for format in (first, second)
    )
    return np.array_equal(one, other, equal_nan=True)


def name_of(type_id: int) -> str:
    if format := format_of(type_id):
        return format.name
    return _PLAIN[type_id][0] if type_id in _PLAIN else f"type {type_id}"


def size_of(type_id: int, shape: tuple[int, ...]) -> int:
    """The bytes that a tensor takes in a file. A ValueError says why that is not known."""
    if type_id in DTYPES:
        return math.prod(shape) * DTYPES[type_id].itemsize
    format = format_of(type_id)
    if format is None:
        reasons = (reason for reason, ids in _FOREIGN.items() if type_id in ids)
        raise ValueError(next(reasons, "that type is unknown to this version of qjax"))
    if format is ternary.I2_S:
        return bitnet.size_of(shape)
    if 0 in shape:
        return 0
    *rows, k = shape or (1,)
    if not format.fits(k):
        raise ValueError(f"its rows of {k} are not whole blocks of {format.block_size}")
    return math.prod(rows) * format.row_bytes(k)
