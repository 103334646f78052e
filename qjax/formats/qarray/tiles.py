"""Weights, dense or packed, as one run of tiles: for making a QArray a few tiles at a time."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.decode import gather
from qjax.formats.format import Format
from qjax.formats.qarray.array import QArray
from qjax.formats.qarray.checks import refuse_gradient
from qjax.formats.qarray.layout import TILE, Words, tiles_for, word_types
from qjax.formats.qarray.rows import decoded
from qjax.formats.qarray.structure import Structure
from qjax.formats.qarray.views import matrix_ids, stored_matrices

_NO_GRADIENT = (
    "qjax.quantize has no gradient for the scales of the weights that it requantizes. Requantize "
    "before qjax.with_scales, or pass jax.lax.stop_gradient(weights)."
)


def _segment_rows(weights: jax.Array | QArray) -> int:
    return weights._structure.segment_rows if isinstance(weights, QArray) else weights.shape[-2]


def tiles_in_matrix(weights: jax.Array | QArray) -> int:
    n, rows = weights.shape[-2], _segment_rows(weights)
    return n // rows * tiles_for(rows) if n else 0


def blank_tiles(weights: jax.Array | QArray, format: Format, zero: jax.Array) -> Words:
    """`[tiles of all matrices, words along K, TILE]` for each field, filled with `zero`."""
    rows = math.prod(weights.shape[:-2]) * tiles_in_matrix(weights) * TILE
    types = word_types(format, (rows, weights.shape[-1]))
    return {name: jnp.broadcast_to(zero.astype(t.dtype), t.shape) for name, t in types.items()}


def from_tiles(weights: jax.Array | QArray, format: Format, words: Words) -> QArray:
    """The QArray, shaped as `weights`, of `blank_tiles` that have been filled."""
    *leading, _, k = weights.shape
    tiles = tiles_in_matrix(weights)
    words = {name: a.reshape(*leading, tiles, *a.shape[1:]) for name, a in words.items()}
    return QArray(Structure(format, _segment_rows(weights), -k % format.block_size), words)


def rows_of_tiles(weights: jax.Array | QArray, matrix: jax.Array, tile: jax.Array) -> jax.Array:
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
        bits = jnp.where(row[:, np.newaxis] < n, jnp.take(bits, index, axis=0, mode="clip"), 0)
    return bits.view(weights.dtype).astype(jnp.float32)


def _stored_rows(weights: QArray, matrix: jax.Array, tile: jax.Array) -> jax.Array:
    ids = gather(matrix_ids(weights).ravel(), matrix)
    words = {name: a.at[ids, tile].get(mode="clip") for name, a in stored_matrices(weights).items()}
    columns = decoded(weights, words)[:, : weights.shape[-1]]
    if weights._structure.float_leaves:
        columns = refuse_gradient(columns, _NO_GRADIENT)
    return lax.collapse(columns.swapaxes(1, 2), 0, 2)
