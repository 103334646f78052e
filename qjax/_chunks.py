"""Passes over weights a few tiles at a time, so that their float32 values never all exist."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from qjax.formats.decode import decode_rows
from qjax.formats.format import Format
from qjax.formats.layout import TILE, pack_values, tiles_for
from qjax.formats.qarray import QArray, Structure, drop_padding_rows, matrix_ids, stored_matrices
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
    *leading, n, k = weights.shape
    segment_rows = weights._structure.segment_rows if isinstance(weights, QArray) else n
    tiles = n // segment_rows * tiles_for(segment_rows) if n else 0
    total = math.prod(leading) * tiles
    # Chunks are of one size, so that the search is compiled once. The last overlaps the one before.
    chunks = -(-total // max(1, _CHUNK_WEIGHTS // (TILE * k)))
    size = -(-total // max(1, chunks))

    def quantize_chunk(chunk: jax.Array, state: Any) -> Any:
        words, largest = state
        first = jnp.minimum(chunk * size, total - size)
        matrix, tile = jnp.divmod(first + jnp.arange(size, dtype=jnp.int32), tiles)
        blocks = _in_blocks(format, _rows(weights, matrix, tile))
        emphasis = None
        if importance is not None:
            by_row = importance.reshape(-1, k)
            by_row = by_row if len(by_row) == 1 else _take(by_row, matrix.repeat(TILE))
            emphasis = _in_blocks(format, by_row)
        words = {
            name: lax.dynamic_update_slice_in_dim(words[name], part, first, axis=0)
            for name, part in _quantize_blocks(format, blocks, emphasis).items()
        }
        peaks = extreme(blocks.reshape(-1, 32), axis=1)  # Short runs, which XLA fuses with loads.
        return words, abs(extreme(jnp.append(peaks, largest))[0])

    words, largest = _blank(weights, format, total)
    if total:
        state = words, largest
        words, largest = lax.fori_loop(jnp.int32(0), jnp.int32(chunks), quantize_chunk, state)
    words = {name: a.reshape(*leading, tiles, *a.shape[1:]) for name, a in words.items()}
    return QArray(Structure(format, segment_rows, -k % format.block_size), words), largest


@jax.jit
def survey(weights: jax.Array | QArray, result: QArray) -> Survey:
    """Compares `weights` with what they were quantized to."""
    *leading, tiles, _, _ = jax.tree.leaves(result)[0].shape

    def survey_tile(index: jax.Array) -> Survey:
        place = jnp.divmod(index[np.newaxis], tiles)
        values, overflowed = _rows(weights, *place), ~jnp.isfinite(_rows(result, *place))
        not_finite = ~jnp.isfinite(values)
        blame = jnp.where(not_finite, jnp.inf, jnp.where(overflowed, abs(values), -1))
        column = blame.argmax(axis=1)
        value = jnp.take_along_axis(values, column[:, np.newaxis], axis=1)[:, 0]
        return Survey(not_finite.sum(axis=1), overflowed.any(axis=1), column, value)

    by_tile = lax.map(survey_tile, jnp.arange(math.prod(leading) * tiles, dtype=jnp.int32))
    return Survey(*(drop_padding_rows(result, a.reshape(*leading, -1), axis=-1) for a in by_tile))


def _blank(
    weights: jax.Array | QArray, format: Format, tiles: int
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Zeros for each field of `tiles` tiles, and for the largest magnitude."""
    # An empty sum: a zero that lies on the weights' mesh, and under shard_map varies as they do.
    zero = jax.tree.leaves(weights)[0].ravel()[:0].astype(jnp.float32).sum()
    blocks = -(-weights.shape[-1] // format.block_size)
    words = {
        field.name: jnp.broadcast_to(
            zero.astype(field.dtype), (tiles, (1 if field.per_row else blocks) * field.words, TILE)
        )
        for field in format.fields
    }
    return words, zero


def _rows(weights: jax.Array | QArray, matrix: jax.Array, tile: jax.Array) -> jax.Array:
    """Float32 `[tiles * TILE, K]`: consecutive tiles, by their matrix and their place in it."""
    if isinstance(weights, QArray):
        return _stored_rows(weights, matrix, tile)
    return _dense_rows(weights, matrix, tile)


def _dense_rows(weights: jax.Array, matrix: jax.Array, tile: jax.Array) -> jax.Array:
    *_, n, k = weights.shape
    row = (tile[:, np.newaxis] * TILE + jnp.arange(TILE, dtype=jnp.int32)[np.newaxis]).ravel()
    index = matrix.repeat(TILE) * n + row
    # On a CPU, XLA would widen the whole of a bfloat16 array to slice it, so it is sliced as
    # integers. The barrier keeps that view in the loop, where it copies nothing.
    weights, index = lax.optimization_barrier((weights, index))
    bits = weights.reshape(-1, k).view(f"uint{8 * weights.dtype.itemsize}")
    if n % TILE == 0:  # A slice is faster than a gather.
        bits = lax.dynamic_slice_in_dim(bits, index[0], len(index))
    else:
        bits = jnp.where(row[:, np.newaxis] < n, _take(bits, index), 0)
    return bits.view(weights.dtype).astype(jnp.float32)


def _stored_rows(weights: QArray, matrix: jax.Array, tile: jax.Array) -> jax.Array:
    ids = _take(matrix_ids(weights).ravel(), matrix)
    words = {name: a.at[ids, tile].get(mode="clip") for name, a in stored_matrices(weights).items()}
    columns = decode_rows(weights.format, words)[:, : weights.shape[-1]]
    return lax.collapse(columns.swapaxes(1, 2), 0, 2)


def _take(array: ArrayLike, indices: jax.Array) -> jax.Array:
    return jnp.take(array, indices, axis=0, mode="clip")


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
