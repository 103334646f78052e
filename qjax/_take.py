"""take: some rows of a matrix, decoded without the others."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax._call import as_traced, check_weights
from qjax._mesh import Placement, placement_of
from qjax.formats.decode import decode_rows
from qjax.formats.layout import TILE, tiles_for
from qjax.formats.qarray import QArray, matrix_ids, stored_matrices


def take(w: QArray | ArrayLike, indices: Any, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The rows of `w` `[N, K]` at integer `indices`, dequantized: `[*indices.shape, K]`.

    As in `jnp.take`, a negative index counts from the end, and one out of range gives NaN.
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Rows dequantize to a floating type, not {np.dtype(dtype)}.")
    return _take(w, as_indices(indices), np.dtype(dtype))


def as_indices(indices: Any) -> jax.Array | np.ndarray:
    """`indices` as an integer array that `jax.jit` takes without a change of value."""
    if not isinstance(indices, jax.Array):
        traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(indices))
        indices = jnp.asarray(indices) if traced else np.asarray(indices)
    if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"Indices must be integers, not {indices.dtype}.")
    if indices.dtype == np.int32:
        return indices
    if indices.dtype.itemsize >= 4 and indices.size:  # A cast would wrap some into range.
        limits = np.iinfo(np.int32)
        indices = indices.clip(max(limits.min, np.iinfo(indices.dtype).min), limits.max)
    return indices.astype(np.int32)


def positions(indices: jax.Array, size: int) -> jax.Array:
    """`indices` counted from the start of an axis of `size`; negative where out of range."""
    return jnp.where(indices < 0, indices + size, jnp.where(indices < size, indices, -1))


@functools.partial(jax.jit, static_argnums=2)
def _take(w: QArray | jax.Array, indices: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    w, indices = as_traced(w, indices)
    check_weights(w)
    if w.ndim != 2:
        raise ValueError(f"take reads a matrix, not weights of shape {w.shape}. Pick one: w[i].")
    n, k = w.shape
    if n == 0:
        return jnp.full((*indices.shape, k), jnp.nan, dtype)
    rows = positions(indices, n)
    if not isinstance(w, QArray):
        values = w.at[rows].get(mode="clip")
    elif placement := placement_of(w, rows):
        values = _over_mesh(w, rows, placement)
    else:
        values = _decode(w, rows)
    return jnp.where(lax.expand_dims(rows >= 0, [-1]), values.astype(dtype), jnp.nan)


def _over_mesh(w: QArray, rows: jax.Array, placement: Placement) -> jax.Array:
    """Each row comes from the device that holds it. Summing bits keeps the sign of a zero."""
    n_axes, k_axes = placement.visible
    spec = placement.split_rows(rows, free=[True] * rows.ndim)

    def local(part: QArray, rows: jax.Array) -> jax.Array:
        rows -= lax.axis_index(n_axes) * len(part)
        here = lax.expand_dims((rows >= 0) & (rows < len(part)), [-1])
        return jnp.where(here, _decode(part, rows).view(jnp.int32), 0)

    bits = placement.run(local, w, (rows, spec), result=(*spec, k_axes), summed=n_axes)
    return bits.view(jnp.float32)


def _decode(w: QArray, rows: jax.Array) -> jax.Array:
    """The float32 `rows` of w. Those out of range are some other row."""
    segment_rows = w._structure.segment_rows
    segment, row = jnp.divmod(jnp.clip(rows, 0, w.shape[0] - 1), segment_rows)
    tile, lane = segment * tiles_for(segment_rows) + row // TILE, row % TILE
    matrix = jnp.broadcast_to(matrix_ids(w), rows.shape)
    words = {
        name: a.at[matrix, tile, :, lane].get(mode="clip")[..., np.newaxis]
        for name, a in stored_matrices(w).items()
    }
    return decode_rows(w.format, words)[..., : w.shape[1], 0]
