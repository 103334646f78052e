"""A QArray's rows, which are stored in segments of whole tiles, and in whole blocks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.decode import decode_rows, weight_at
from qjax.formats.qarray.layout import TILE, Words, gathered, tiles_for, words_of_blocks
from qjax.formats.qarray.storage import Storage
from qjax.formats.qarray.views import materialize, matrix_ids, stored_matrices


def drop_padding_rows(w: Storage, values: jax.Array, axis: int) -> jax.Array:
    """From `values` with an entry along `axis` for each stored row, those of the real rows."""
    rows = w._structure.segment_rows
    if rows % TILE == 0:
        return values
    axis %= values.ndim
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    values = values.reshape(*before, w.shape[-2] // rows, tiles_for(rows) * TILE, *after)
    values = lax.slice_in_dim(values, 0, rows, axis=axis + 1)
    return values.reshape(*before, w.shape[-2], *after)


def pad_rows(values: jax.Array, segment_rows: int, axis: int) -> jax.Array:
    """The inverse of `drop_padding_rows`, with zeros for the rows that are only padding."""
    if segment_rows % TILE == 0:
        return values
    axis %= values.ndim
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    values = values.reshape(*before, values.shape[axis] // segment_rows, segment_rows, *after)
    padding = [(0, -segment_rows % TILE * (place == axis + 1)) for place in range(values.ndim)]
    return lax.collapse(jnp.pad(values, padding), axis, axis + 2)


def in_tiles(by_row: jax.Array, segment_rows: int) -> jax.Array:
    """A field's stored array, from its words `[..., N, words along K]`."""
    *leading, rows, count = (padded := pad_rows(by_row, segment_rows, axis=-2)).shape
    return padded.reshape(*leading, rows // TILE, TILE, count).swapaxes(-1, -2)


def stored_rows(w: Storage, values: jax.Array) -> jax.Array:
    """`values` `[..., N]`, with a zero for each stored row of `w` that is only padding."""
    return pad_rows(values, w._structure.segment_rows, axis=-1)


def pad_columns(w: Storage, x: jax.Array) -> jax.Array:
    """x `[..., K]`, with a zero for each stored column of `w` that is only padding."""
    padding = w._structure.k_padding
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, padding)]) if padding else x


def tile_and_lane(w: Storage, rows: jax.Array | np.ndarray) -> tuple[jax.Array, jax.Array]:
    """Where `rows` are stored. Those past the last lie in no tile."""
    segment_rows = max(1, w._structure.segment_rows)
    segment, row = jnp.divmod(rows, segment_rows)
    return segment * tiles_for(segment_rows) + row // TILE, row % TILE


def decoded(w: Storage, words: Words, value_at: Callable[..., jax.Array] = weight_at) -> jax.Array:
    """`decode_rows` of some of `w`'s words. A gradient for the scales keeps only those."""

    def decode(words: Words) -> jax.Array:
        return decode_rows(w._structure.leaf_format, words, value_at)

    return jax.checkpoint(decode)(words) if w._structure.float_leaves else decode(words)


def rows_at(w: Storage, rows: jax.Array) -> jax.Array:
    """The float32 `rows` of a matrix. Those out of range are some other row."""
    tile, lane = tile_and_lane(w, jnp.clip(rows, 0, w.shape[0] - 1))
    matrix = jnp.broadcast_to(matrix_ids(w), rows.shape)
    words = {
        name: a.at[matrix, tile, :, lane].get(mode="clip")[..., np.newaxis]
        for name, a in stored_matrices(w).items()
    }
    return decoded(w, words)[..., : w.shape[1], 0]


def column_at(w: Storage, column: jax.Array) -> jax.Array:
    """Float32 `[*stack, N]`: one column of each matrix, decoded from the block that it is in."""
    block, place = jnp.divmod(column, w.format.block_size)
    stored = jax.tree.map(gathered, materialize(w)._words)
    words = {}
    for field in w._structure.leaf_format.fields:
        along_k = words_of_blocks(field, block, 1)
        words[field.name] = lax.dynamic_slice_in_dim(
            stored[field.name], along_k.start, field.words, axis=-2
        )
    tiles = lax.dynamic_index_in_dim(decoded(w, words), place, -2, keepdims=False)
    return drop_padding_rows(w, lax.collapse(tiles, -2), axis=-1)
