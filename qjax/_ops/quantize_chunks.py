"""Passes over weights a few tiles at a time, so that their float32 values never all exist."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from qjax.formats.decode import gather
from qjax.formats.format import Format
from qjax.formats.qarray import QArray
from qjax.formats.qarray.layout import TILE, pack_values
from qjax.formats.qarray.rows import drop_padding_rows
from qjax.formats.qarray.tiles import blank_tiles, from_tiles, rows_of_tiles, tiles_in_matrix
from qjax.formats.quantizers.groups import extreme

_CHUNK_WEIGHTS = 1 << 17  # Quantized at once, so that a search's temporaries stay in cache.


class Survey(NamedTuple):
    """What went wrong in each row, as arrays `[..., N]`.

    Attributes:
      not_finite: how many of its weights are NaN or infinite.
      overflowed: whether any of them decodes so.
      column: of the first that is not finite, or else of the largest that overflowed.
      value: of that weight.
    """

    not_finite: Any
    overflowed: Any
    column: Any
    value: Any


@functools.partial(jax.jit, static_argnames="format")
def quantize_in_chunks(
    weights: jax.Array | QArray, importance: jax.Array | None, format: Format
) -> tuple[QArray, jax.Array]:
    """The QArray, made a few tiles at a time, and the largest magnitude among the weights."""
    *leading, _, k = weights.shape
    tiles = tiles_in_matrix(weights)
    total = math.prod(leading) * tiles
    # Chunks are of one size, so that the search is compiled once. The last overlaps the one before.
    chunks = pl.cdiv(total, max(1, _CHUNK_WEIGHTS // (TILE * k)))
    size = pl.cdiv(total, max(1, chunks))

    def quantize_chunk(chunk: jax.Array, state: Any) -> Any:
        words, largest = state
        first = jnp.minimum(chunk * size, total - size)
        matrix, tile = jnp.divmod(first + jnp.arange(size, dtype=jnp.int32), tiles)
        blocks = _in_blocks(format, rows_of_tiles(weights, matrix, tile))
        emphasis = None
        if importance is not None:
            by_row = importance.reshape(-1, k)
            by_row = by_row if len(by_row) == 1 else gather(by_row, matrix.repeat(TILE))
            emphasis = _in_blocks(format, by_row)
        words = {
            name: lax.dynamic_update_slice_in_dim(words[name], part, first, axis=0)
            for name, part in _quantize_blocks(format, blocks, emphasis).items()
        }
        peaks = extreme(blocks.reshape(-1, 32), axis=1)  # Short runs, which XLA fuses with loads.
        return words, abs(extreme(jnp.append(peaks, largest))[0])

    # An empty sum: a zero that lies on the weights' mesh, and under shard_map varies as they do.
    largest = jax.tree.leaves(weights)[0].ravel()[:0].astype(jnp.float32).sum()
    words = blank_tiles(weights, format, largest)
    if total:
        state = words, largest
        words, largest = lax.fori_loop(jnp.int32(0), jnp.int32(chunks), quantize_chunk, state)
    return from_tiles(weights, format, words), largest


@jax.jit
def survey(weights: jax.Array | QArray, result: QArray) -> Survey:
    """Compares `weights` with what they were quantized to."""
    leading, tiles = result.shape[:-2], tiles_in_matrix(result)

    def survey_tile(index: jax.Array) -> Survey:
        place = jnp.divmod(index[np.newaxis], tiles)
        values, overflowed = (
            rows_of_tiles(weights, *place),
            ~jnp.isfinite(rows_of_tiles(result, *place)),
        )
        not_finite = ~jnp.isfinite(values)
        blame = jnp.where(not_finite, jnp.inf, jnp.where(overflowed, abs(values), -1))
        column = blame.argmax(axis=1)
        value = jnp.take_along_axis(values, column[:, np.newaxis], axis=1)[:, 0]
        return Survey(not_finite.sum(axis=1), overflowed.any(axis=1), column, value)

    by_tile = lax.map(survey_tile, jnp.arange(math.prod(leading) * tiles, dtype=jnp.int32))
    return Survey(*(drop_padding_rows(result, a.reshape(*leading, -1), axis=-1) for a in by_tile))


def _in_blocks(format: Format, rows: jax.Array) -> jax.Array:
    rows = jnp.pad(rows, ((0, 0), (0, -rows.shape[-1] % format.block_size)))
    return rows.reshape(len(rows), -1, format.block_size)


def _quantize_blocks(
    format: Format, blocks: jax.Array, importance: jax.Array | None
) -> dict[str, jax.Array]:
    """The stored arrays of float32 `[tiles * TILE, blocks, block size]`."""
    assert format.quantize is not None
    values = format.quantize(blocks, importance)
    expected = {
        field.name: (len(blocks), 1 if field.per_row else blocks.shape[1], field.count)
        for field in format.fields
    }
    if (shapes := {name: jnp.shape(array) for name, array in values.items()}) != expected:
        raise ValueError(
            f"For weights of shape {blocks.shape}, {format.name}'s quantizer must return arrays of "
            f"shapes {expected}, not {shapes}."
        )
    words = {}
    for field in format.fields:
        if jnp.issubdtype(values[field.name].dtype, jnp.floating):
            raise TypeError(
                f"{format.name}'s quantizer returned {values[field.name].dtype} for "
                f"{field.name!r}. Fields hold integers: cast codes, and view a float as its bits."
            )
        # Whatever a NaN became must not spill into the values that share its word.
        mask = np.uint32(2**field.width - 1).view(np.int32)
        words[field.name] = pack_values(format, field, values[field.name].astype(jnp.int32) & mask)
    return words
