"""Passes over weights a few tiles at a time, so that their float32 values never all exist."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from qjax.formats.decode import decode_rows, gather
from qjax.formats.format import Format
from qjax.formats.qarray import QArray
from qjax.formats.qarray.layout import TILE, pack_values
from qjax.formats.qarray.rows import drop_padding_rows
from qjax.formats.qarray.tiles import blank_tiles, from_tiles, rows_of_tiles, tiles_in_matrix
from qjax.formats.quantizers.groups import extreme, reciprocal

T = TypeVar("T")

_CHUNK_WEIGHTS = 1 << 17  # Quantized at once, so that a search's temporaries stay in cache.


class Survey(NamedTuple):
    """What went wrong in each row, as arrays `[..., N]`.

    Attributes:
      not_finite: how many of its weights are NaN or infinite.
      overflowed: whether any of them decodes so, or was clipped.
      column: of the first that is not finite, or else of the largest that overflowed.
      value: of that weight.
    """

    not_finite: Any
    overflowed: Any
    column: Any
    value: Any


class Magnitudes(NamedTuple):
    """How large each matrix's weights are, as arrays `[...]`.

    Attributes:
      largest: it is not finite if any weight is not.
      peak: the root mean square of the largest magnitude in each 32 weights.
    """

    largest: Any
    peak: Any


@functools.partial(jax.jit, static_argnames="format")
def quantize_in_chunks(
    weights: jax.Array | QArray, importance: jax.Array | None, format: Format
) -> tuple[QArray, Magnitudes]:
    """The QArray, made a few tiles at a time, and the size of the weights."""
    *leading, _, k = weights.shape
    tiles = tiles_in_matrix(weights)
    total = math.prod(leading) * tiles
    # Chunks are of one size, so that the search is compiled once. The last overlaps the one before.
    chunks = pl.cdiv(total, max(1, _CHUNK_WEIGHTS // (TILE * k)))
    size = pl.cdiv(total, max(1, chunks))

    def quantize_chunk(chunk: jax.Array, state: Any) -> Any:
        first = jnp.minimum(chunk * size, total - size)
        matrix, tile = jnp.divmod(first + jnp.arange(size, dtype=jnp.int32), tiles)
        blocks = _in_blocks(format, rows_of_tiles(weights, matrix, tile))
        words = _quantize_blocks(format, blocks, _importance_of_tiles(format, importance, matrix))
        # Short runs, which XLA fuses with loads.
        peaks = extreme(blocks.reshape(-1, 32), axis=1).reshape(size, TILE, -1)
        by_row = extreme(peaks, axis=2)[..., 0], jnp.square(peaks).mean(axis=2)
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(put, state, (words, by_row))

    # An empty sum: a zero that lies on the weights' mesh, and under shard_map varies as they do.
    zero = jax.tree.leaves(weights)[0].ravel()[:0].astype(jnp.float32).sum()
    words = blank_tiles(weights, format, zero)
    if not total:
        return from_tiles(weights, format, words), Magnitudes(zero, zero)
    state = words, (jnp.broadcast_to(zero, (total, TILE)),) * 2
    words, by_row = lax.fori_loop(jnp.int32(0), jnp.int32(chunks), quantize_chunk, state)
    result = from_tiles(weights, format, words)
    extremes, squares = (_without_padding(result, a) for a in by_row)
    return result, Magnitudes(abs(extreme(extremes, -1)[..., 0]), jnp.sqrt(squares.mean(-1)))


@jax.jit
def survey(weights: jax.Array | QArray, result: QArray) -> Survey:
    """Compares `weights` with what they were quantized to."""

    def survey_tile(matrix: jax.Array, tile: jax.Array) -> Survey:
        values, decoded = (rows_of_tiles(w, matrix, tile) for w in (weights, result))
        not_finite = ~jnp.isfinite(values)
        overflowed = ~jnp.isfinite(decoded) | (abs(values) > result.format.max_weight)
        blame = jnp.where(not_finite, jnp.inf, jnp.where(overflowed, abs(values), -1))
        column = blame.argmax(axis=1)
        value = jnp.take_along_axis(values, column[:, np.newaxis], axis=1)[:, 0]
        return Survey(not_finite.sum(axis=1), overflowed.any(axis=1), column, value)

    return _map_tiles(survey_tile, result)


@jax.jit
def errors_with_factors(
    weights: jax.Array | QArray, importance: jax.Array | None, result: QArray, factors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each matrix's NMSE in `result`, and what it would be with the weights times its factor."""
    format, k = result.format, result.shape[-1]

    def squares_in_tile(matrix: jax.Array, tile: jax.Array) -> list[jax.Array]:
        factor = gather(factors.ravel(), matrix).reshape(())
        values, decoded = (rows_of_tiles(w, matrix, tile) * factor for w in (weights, result))
        emphasis = _importance_of_tiles(format, importance, matrix)
        words = _quantize_blocks(format, _in_blocks(format, values), emphasis)
        again = decode_rows(format, words)[0, :k].T
        counts: Any = 1
        if emphasis is not None:
            counts = lax.collapse(emphasis * reciprocal(emphasis.max()), 1)[:, :k]
            counts = jnp.where(emphasis.any(), counts, 1)  # As for an expert that no token met.
        return [(counts * a**2).sum(axis=1) for a in (decoded - values, again - values, values)]

    error, other_error, total = (a.sum(axis=-1) for a in _map_tiles(squares_in_tile, result))
    return error * reciprocal(total), other_error * reciprocal(total)


def _map_tiles(function: Callable[[jax.Array, jax.Array], T], w: QArray) -> T:
    """`function(matrix, tile)` gives values for a tile's rows, and this for all: `[..., N]`."""
    tiles = tiles_in_matrix(w)
    numbers = jnp.arange(math.prod(w.shape[:-2]) * tiles, dtype=jnp.int32)
    by_tile = lax.map(lambda number: function(*jnp.divmod(number[np.newaxis], tiles)), numbers)
    by_row: T = jax.tree.map(functools.partial(_without_padding, w), by_tile)
    return by_row


def _without_padding(w: QArray, by_tile: jax.Array) -> jax.Array:
    """`[tiles of all matrices, TILE]` as `[..., N]`."""
    return drop_padding_rows(w, by_tile.reshape(*w.shape[:-2], -1), axis=-1)


def _importance_of_tiles(
    format: Format, importance: jax.Array | None, matrix: jax.Array
) -> jax.Array | None:
    if importance is None:
        return None
    by_row = importance.reshape(-1, importance.shape[-1])
    return _in_blocks(format, by_row if len(by_row) == 1 else gather(by_row, matrix.repeat(TILE)))


def _in_blocks(format: Format, rows: jax.Array) -> jax.Array:
    rows = jnp.pad(rows, ((0, 0), (0, -rows.shape[-1] % format.block_size)))
    return rows.reshape(len(rows), -1, format.block_size)


def _quantize_blocks(
    format: Format, blocks: jax.Array, importance: jax.Array | None
) -> dict[str, jax.Array]:
    """The stored arrays of float32 `[tiles * TILE, blocks, block size]`."""
    values = field_values(format, blocks, importance)
    return {field.name: pack_values(format, field, values[field.name]) for field in format.fields}


def field_values(
    format: Format, blocks: jax.Array, importance: jax.Array | None
) -> dict[str, jax.Array]:
    """What the format's quantizer gives, checked, as int32."""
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
    masked = {}
    for field in format.fields:
        if jnp.issubdtype(values[field.name].dtype, jnp.floating):
            raise TypeError(
                f"{format.name}'s quantizer returned {values[field.name].dtype} for "
                f"{field.name!r}. Fields hold integers: cast codes, and view a float as its bits."
            )
        # Whatever a NaN became must not spill into the values that share its word.
        mask = np.uint32(2**field.width - 1).view(np.int32)
        masked[field.name] = values[field.name].astype(jnp.int32) & mask
    return masked
