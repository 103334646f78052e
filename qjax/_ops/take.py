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
from qjax.formats.qarray.indices import as_indices, positions
from qjax.formats.qarray.mesh import Placement, placement_of
from qjax.formats.qarray.rows import rows_at


def take(w: QArray | ArrayLike, indices: Any, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The rows of `w` `[N, K]` at integer `indices`, dequantized: `[*indices.shape, K]`.

    As in `jnp.take`, a negative index counts from the end, and one out of range gives NaN.
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Rows dequantize to a floating type, not {np.dtype(dtype)}.")
    return _take(w, as_indices(indices), np.dtype(dtype))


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
        values = rows_at(w, rows)
    return jnp.where(lax.expand_dims(rows >= 0, [-1]), values.astype(dtype), jnp.nan)


def _over_mesh(w: QArray, rows: jax.Array, placement: Placement) -> jax.Array:
    """Each row comes from the device that holds it. Summing bits keeps the sign of a zero."""
    n_axes, k_axes = placement.visible
    spec = placement.split_rows(rows, free=[True] * rows.ndim)

    def local(part: QArray, rows: jax.Array) -> jax.Array:
        rows -= lax.axis_index(n_axes) * len(part)
        here = lax.expand_dims((rows >= 0) & (rows < len(part)), [-1])
        return jnp.where(here, rows_at(part, rows).view(jnp.int32), 0)

    bits = placement.run(local, w, (rows, spec), result=(*spec, k_axes), summed=n_axes)
    return bits.view(jnp.float32)
