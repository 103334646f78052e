"""QArrays to and from a file's bytes, and to dense arrays."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from qjax.formats import registry
from qjax.formats.decode import offset_at, weight_at
from qjax.formats.format import Format
from qjax.formats.qarray import layout, repack
from qjax.formats.qarray.array import QArray, is_qarray
from qjax.formats.qarray.axes import Parts, reshaped
from qjax.formats.qarray.checks import check_extent
from qjax.formats.qarray.floats import without_untraced_leaves
from qjax.formats.qarray.permutation import with_column_order
from qjax.formats.qarray.rows import decoded, drop_padding_rows
from qjax.formats.qarray.structure import Structure
from qjax.formats.qarray.untiled import as_stored, check_rows_come_last
from qjax.formats.qarray.views import in_stored_order, is_permuted, materialize


def from_bytes(raw: Any, format: str | Format, *, shape: Sequence[int]) -> QArray:
    """Weights of `shape`, `[..., N, K]`, from their bytes as ggml stores them.

    `raw` is any buffer or a uint8 array. It is repacked on the host, and not kept.
    """
    format = registry.find(format)
    shape = tuple(map(operator.index, shape))
    if len(shape) < 2 or min(shape) < 0:
        raise ValueError(f"shape must be [..., N, K], not {shape}. A single row is (1, K).")
    check_extent(shape)
    k = shape[-1]
    registry.check_row_length(format, k)
    data = as_bytes(raw)
    rows, row_bytes = math.prod(shape[:-1]), format.row_bytes(k)
    if data.size != rows * row_bytes:
        raise ValueError(
            f"{format.name} weights of shape {shape} take {rows * row_bytes} bytes ({rows} rows of "
            f"{row_bytes}), but {data.size} were given. Check the format, and that shape counts "
            "weights, not bytes."
        )
    if data.ndim > 1 and data.shape[-1] not in (row_bytes, format.block_bytes):
        raise ValueError(
            f"The bytes come in rows of {data.shape[-1]}, but a {format.name} row of K = {k} takes "
            f"{row_bytes}. shape is [..., N, K], the reverse of GGUF's order; if it is right, "
            "pass raw.ravel()."
        )
    data = data.reshape(rows, row_bytes)
    return from_rows(lambda first, count: data[first : first + count], format, shape)


def from_rows(read: repack.RowReader, format: Format, shape: Sequence[int]) -> QArray:
    """`from_bytes` for rows that are read a few at a time."""
    *leading, n, k = shape
    return from_stored(format, shape, repack.unpack_bytes(format, read, (math.prod(leading), n, k)))


def from_stored(
    format: Format, shape: Sequence[int], stored: repack.Stored, order: np.ndarray | None = None
) -> QArray:
    """Weights of `shape` from their words on the host, whose columns are in that `order`."""
    *leading, n, k = shape
    words = {name: array.reshape(*leading, *array.shape[1:]) for name, array in stored.items()}
    orders = None if order is None else np.broadcast_to(order.astype(np.int32), (*leading, k))
    words, orders = jax.device_put((words, orders))
    structure = Structure(format, n, -k % format.block_size, permuted=order is not None)
    return QArray(structure, words, None, orders)


def placeholder(format: Format, shape: Sequence[int]) -> QArray:
    """Weights that have a shape and no contents: the leaves are `jax.ShapeDtypeStruct`s."""
    *_, n, k = shape
    types: Any = layout.word_types(format, shape)
    return QArray(Structure(format, n, -k % format.block_size), types)


def as_bytes(raw: Any) -> np.ndarray:
    """Any buffer or uint8 array, as NumPy uint8."""
    if isinstance(raw, jax.core.Tracer):
        raise TypeError(
            "Bytes are repacked on the host. Do that outside jit, and pass the QArray in."
        )
    if not isinstance(raw, np.ndarray | jax.Array):
        return np.frombuffer(raw, np.uint8)
    if raw.dtype != np.uint8:
        raise TypeError(
            f"Bytes must be uint8, not {raw.dtype}. Use qjax.quantize for weights, or "
            "raw.view(np.uint8) if these are packed bytes."
        )
    return np.asarray(raw)


def to_bytes(w: QArray) -> np.ndarray:
    """The bytes of `w` as ggml stores them: NumPy uint8 `[..., N, row bytes]`."""
    if not isinstance(w, QArray):
        raise TypeError(
            f"to_bytes takes a QArray, not {type(w).__name__}. Use qjax.quantize first."
        )
    check_has_bytes(w)
    if w.ndim == 1:
        return to_bytes(w[np.newaxis])[0]
    *leading, n, k = (w := as_stored(without_untraced_leaves(w))).shape
    rows = w._structure.segment_rows
    segments = math.prod(leading) * (n // rows if rows else 0)
    stored = {
        name: np.asarray(words).reshape(segments, layout.tiles_for(rows), *words.shape[-2:])
        for name, words in materialize(w)._words.items()
    }
    return repack.pack_bytes(w.format, stored, rows, k).reshape(*leading, n, w.format.row_bytes(k))


def check_has_bytes(w: QArray) -> None:
    """Raises unless a file can hold `w`: as rows along its last axis, and nothing else."""
    check_rows_come_last(w)
    if is_permuted(w):
        raise ValueError(
            f"The columns of {w!r} are stored in another order, for which bytes have no room. Use "
            "qjax.to_fields or a checkpoint, or requantize it with qjax.quantize."
        )


def decoded_dtype(w: Any, dtype: DTypeLike | None) -> np.dtype[Any]:
    """`dtype` if it is given, else a QArray's own, else float32."""
    if dtype is None:
        return w.dtype if isinstance(w, QArray) else np.dtype(np.float32)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Weights dequantize to a floating type, not {np.dtype(dtype)}.")
    return np.dtype(dtype)


def dequantize(w: QArray | jax.Array | np.ndarray, dtype: DTypeLike | None = None) -> jax.Array:
    """The weights that `w` stands for, in its own dtype. In float32 they are ggml's, to the bit."""
    dtype = decoded_dtype(w, dtype)
    if isinstance(w, QArray):
        return _dequantize(w, dtype)
    if any(map(is_qarray, jax.tree.leaves(w, is_leaf=is_qarray))):
        raise TypeError(
            f"dequantize takes one QArray or array, not a {type(w).__name__}. Use "
            "qjax.dequantize_tree for a tree."
        )
    return jnp.asarray(w).astype(dtype)


def offsets(w: QArray) -> jax.Array:
    """For each weight, the size of its zero point and minimum."""
    return _dequantize(w, np.dtype(np.float32), offset_at)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _dequantize(
    w: QArray, dtype: np.dtype[Any], value_at: Callable[..., jax.Array] = weight_at
) -> jax.Array:
    parts = Parts.of(w)
    w = materialize(in_stored_order(parts.matrices))
    tiles = decoded(w, w._words, value_at).astype(dtype)
    rows = jax.lax.collapse(tiles.swapaxes(-1, -2), -3, -1)
    values = drop_padding_rows(w, rows, axis=-2)[..., : w.shape[-1]]
    if is_permuted(parts.matrices):
        stored = values
        values = with_column_order(
            parts.matrices, lambda order: order.for_rows().from_stored(stored)
        )
    return reshaped(values, parts.factors).transpose(parts.order)
