"""take: some rows of a matrix, decoded without the others."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax._ops.call import as_traced, check_weights
from qjax.formats.qarray import QArray
from qjax.formats.qarray.axes import Parts, is_as_stored
from qjax.formats.qarray.convert import decoded_dtype, dequantize
from qjax.formats.qarray.floats import has_float_leaves
from qjax.formats.qarray.indices import as_indices, positions
from qjax.formats.qarray.layout import gathered
from qjax.formats.qarray.mesh import Placement, placement_of
from qjax.formats.qarray.permutation import with_column_order
from qjax.formats.qarray.rows import column_at, rows_at
from qjax.formats.qarray.views import in_stored_order, is_permuted


def take(w: QArray | ArrayLike, indices: Any, dtype: DTypeLike | None = None) -> jax.Array:
    """The rows of `w` `[N, K]` at integer `indices`, dequantized: `[*indices.shape, K]`.

    As in `jnp.take`, a negative index counts from the end, and one out of range gives NaN.
    `dtype` defaults to a QArray's own, and for a plain array to float32.
    """
    return _take(w, as_indices(indices), decoded_dtype(w, dtype))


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
    else:
        values = _stored_rows(w, rows) if is_as_stored(w) else _rows_of_view(w, rows)
    return jnp.where(lax.expand_dims(rows >= 0, [-1]), values.astype(dtype), jnp.nan)


def _stored_rows(w: QArray, rows: jax.Array) -> jax.Array:
    if is_permuted(w):
        stored = in_stored_order(w)
        return with_column_order(
            w, lambda order, rows: order.from_stored(_stored_rows(stored, rows)), rows
        )
    placement = placement_of(w, rows)
    return _over_mesh(w, rows, placement) if placement else rows_at(w, rows)


def _rows_of_view(w: QArray, rows: jax.Array) -> jax.Array:
    parts = Parts.of(w)
    each = gathered(rows).ravel().clip(0)
    if is_permuted(w) or len(parts.columns) > 1:
        values = gathered(dequantize(w, jnp.float32))[each]
    elif parts.column_axes == (1,):
        values = dequantize(w.at[each].get(), jnp.float32)
    else:  # These rows are stored as columns.
        values = lax.map(functools.partial(column_at, parts.matrices), each)
    return values.reshape(*rows.shape, w.shape[1])


def _over_mesh(w: QArray, rows: jax.Array, placement: Placement) -> jax.Array:
    """Each row comes from the device that holds it. Summing bits keeps the sign of a zero."""
    n_axes, k_axes = placement.visible
    spec = placement.split_rows(rows, free=[True] * rows.ndim)
    dtype = jnp.float32 if has_float_leaves(w) else jnp.int32  # No gradient passes through bits.

    def local(part: QArray, rows: jax.Array) -> jax.Array:
        rows -= lax.axis_index(n_axes) * len(part)
        here = lax.expand_dims((rows >= 0) & (rows < len(part)), [-1])
        return jnp.where(here, rows_at(part, rows).view(dtype), 0)

    total = placement.run(local, w, (rows, spec), result=(*spec, k_axes), summed=n_axes)
    return total.view(jnp.float32)
