"""A QArray's rows, which are stored in segments of whole tiles, and in whole blocks."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.decode import decode_rows
from qjax.formats.qarray.array import QArray
from qjax.formats.qarray.layout import TILE, tiles_for
from qjax.formats.qarray.views import matrix_ids, stored_matrices


def drop_padding_rows(w: QArray, values: jax.Array, axis: int) -> jax.Array:
    """From `values` with an entry along `axis` for each stored row, those of the real rows."""
    rows = w._structure.segment_rows
    if rows % TILE == 0:
        return values
    axis %= values.ndim
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    values = values.reshape(*before, w.shape[-2] // rows, tiles_for(rows) * TILE, *after)
    values = lax.slice_in_dim(values, 0, rows, axis=axis + 1)
    return values.reshape(*before, w.shape[-2], *after)


def pad_columns(w: QArray, x: jax.Array) -> jax.Array:
    """x `[..., K]`, with a zero for each stored column of `w` that is only padding."""
    padding = w._structure.k_padding
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, padding)]) if padding else x


def rows_at(w: QArray, rows: jax.Array) -> jax.Array:
    """The float32 `rows` of a matrix. Those out of range are some other row."""
    segment_rows = w._structure.segment_rows
    segment, row = jnp.divmod(jnp.clip(rows, 0, w.shape[0] - 1), segment_rows)
    tile, lane = segment * tiles_for(segment_rows) + row // TILE, row % TILE
    matrix = jnp.broadcast_to(matrix_ids(w), rows.shape)
    words = {
        name: a.at[matrix, tile, :, lane].get(mode="clip")[..., np.newaxis]
        for name, a in stored_matrices(w).items()
    }
    return decode_rows(w.format, words)[..., : w.shape[1], 0]
