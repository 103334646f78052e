"""The ways in which the xla backend multiplies x by one chunk of the weight.

Each takes the chunk's words, `[tiles, words along K, TILE]`, and returns float32 `[m, outputs]`.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.decode import Lookup, Scales, gather, level_of, split_quads, terms_at, weight_at
from qjax.formats.field import QUAD, Field
from qjax.formats.format import Format, Terms
from qjax.formats.qarray.layout import TILE, Words, stored_shape
from qjax.lowering.backend import Device
from qjax.lowering.operands import (
    SMALL_TABLE,
    dense_dot,
    select,
)
from qjax.lowering.xla.platforms import unmatched
from qjax.pallas.problem import Problem


def dot(problem: Problem, x: jax.Array, words: Words) -> jax.Array:
    """Decodes the chunk to memory, for `dot_general`."""
    tiles = _weights(problem.format, words).astype(x.dtype)
    weights = lax.collapse(tiles.swapaxes(0, 1), 1, 3)
    return dense_dot(x, weights, axes=(1, int(problem.transposed)))


def dot_in_few_operations(
    problem: Problem, x: jax.Array, words: Words, *, width: int, device: Device
) -> jax.Array:
    """`dot` for where each operation is a pass over memory, in up to `width` partial sums."""
    # A rounded x is codes times scales too.
    x, weights = unmatched(device, x), unmatched(device, _weights_by_rows(problem.format, words))
    (m, terms), axis = x.shape, int(not problem.transposed)
    # The partial sums must take no more memory than the weights.
    most = width if jax.export.is_symbolic_dim(m) else max(1, terms // m)
    parts = math.gcd(width, terms, 1 << (most.bit_length() - 1))
    if parts == 1:
        return dense_dot(x, weights, axes=(1, axis))
    weights = weights.reshape(*weights.shape[:axis], parts, -1, *weights.shape[axis + 1 :])
    axes = ([2], [axis + 1]), ([1], [axis])
    return lax.dot_general(x.reshape(m, parts, -1), weights, axes, lax.Precision.HIGHEST).sum(0)


def multiply_add(problem: Problem, x: jax.Array, words: Words, *, width: int) -> jax.Array:
    """Multiplies elementwise, and adds up in `width` partial sums, or as many as divide evenly."""
    tiles = _weights(problem.format, words)
    if problem.transposed:
        tiles = lax.collapse(tiles.swapaxes(1, 2), 0, 2)[np.newaxis]
    products = x[:, np.newaxis, :, np.newaxis] * tiles[np.newaxis]
    return _split(products, width).sum(axis=3).sum(axis=2).reshape(x.shape[0], -1)


def fused_multiply_add(problem: Problem, x: jax.Array, words: Words, *, width: int) -> jax.Array:
    """`multiply_add` in a form that XLA compiles, for a GPU, to one pass over the packed weights.

    XLA would make the axis of a plain sum the minor one, by transposing the weights in memory. It
    leaves a reduction of two operands alone, so each takes half of every quad.
    """
    terms = _terms(problem.format, words, _lookup, in_tiles=True)
    weights = [weight_at(problem.format, terms, place, _lookup) for place in range(QUAD)]
    x = x.reshape(len(x), 1, *weights[0].shape[1:-1], QUAD, 1)
    a, b, c, d = (x[..., place, :] * w[np.newaxis] for place, w in enumerate(weights))
    halves = [_split(lax.collapse(half, 2, -1), max(1, width // 2)) for half in (a + b, c + d)]
    add = functools.partial(jax.tree.map, lax.add)
    first, second = lax.reduce(halves, [np.float32(0)] * 2, add, [3])
    return (first + second).sum(axis=2).reshape(len(x), -1)


def _split(products: jax.Array, parts: int) -> jax.Array:
    m, tiles, terms, lanes = products.shape
    return products.reshape(m, tiles, math.gcd(parts, terms), -1, lanes)


def _lookup(table: np.ndarray, index: jax.Array) -> jax.Array:
    return (select if len(table) <= SMALL_TABLE else gather)(table, index)


def _terms(format: Format, words: Words, lookup: Lookup, *, in_tiles: bool) -> Terms:
    """The terms `[tiles, blocks, *quads of a block, TILE]`, or else `[rows, blocks, *quads]`.

    The quads have an axis for each size of word, so that a plain broadcast spreads every field.
    A reshape within the decode would keep it from being fused.

    By rows, an item that quads share is decoded once, which saves passes over memory. In tiles it
    is decoded for each quad, or XLA would store the scales rather than fuse them into the sum.
    """
    block_size = format.block_size
    per_word = {field: field.quads_per_word(block_size) for field in format.fields}
    per_item = [] if in_tiles else [field.quads_per_item(block_size) for field in format.fields]
    sizes = sorted({block_size // QUAD, *per_word.values(), *per_item, 1}, reverse=True)

    def axes(whole: int, part: int) -> list[int]:
        """The shape that numbers the runs of `part` quads within one of `whole`."""
        pairs = itertools.pairwise(sizes)
        return [outer // inner if whole >= outer > part else 1 for outer, inner in pairs]

    def number(part: int, whole: int) -> np.ndarray:
        if in_tiles:
            quad = np.arange(sizes[0], dtype=np.int32).reshape(1, 1, *axes(sizes[0], 1), 1)
            return (quad % whole) // part
        return np.arange(whole // part, dtype=np.int32).reshape(1, 1, *axes(whole, part))

    def read(field: Field) -> jax.Array:
        stored, shape = words[field.name], axes(sizes[0], per_word[field])
        if in_tiles:
            return stored.reshape(len(stored), -1, *shape, TILE)
        return stored.swapaxes(1, 2).reshape(len(stored) * TILE, -1, *shape)

    terms, (rows, columns) = terms_at(format, read, number, lookup), stored_shape(format, words)
    quads = columns // block_size, *axes(sizes[0], 1)
    shape = (rows // TILE, *quads, TILE) if in_tiles else (rows, *quads)
    return terms._replace(codes=jax.tree.map(lambda a: jnp.broadcast_to(a, shape), terms.codes))


def _weights(format: Format, words: Words) -> jax.Array:
    """`[tiles, columns, TILE]`."""
    terms = _terms(format, words, _lookup, in_tiles=True)
    return lax.collapse(weight_at(format, *split_quads(terms), _lookup), 1, -1)


def terms_by_rows(format: Format, words: Words) -> Terms:
    return _terms(format, words, gather, in_tiles=False)


def _weights_by_rows(format: Format, words: Words) -> jax.Array:
    """`[rows, columns]`. Only packed words are transposed, and a quad's bytes need no shift."""
    terms = terms_by_rows(format, words)
    codes = [word.astype(jnp.int32) for word in jax.tree.leaves(terms.codes)]
    low, *higher = (lax.bitcast_convert_type(word, jnp.uint8) for word in codes)
    # A byte converts to a float in one operation, and takes its zero off there just as exactly.
    code = low.astype(jnp.float32 if format.levels is None and not higher else jnp.int32)
    for place, byte in enumerate(higher, 1):
        code |= byte.astype(jnp.int32) << (8 * place)
    scales = jax.tree.map(lambda term: lax.expand_dims(term, [-1]), Scales.of(terms))
    return lax.collapse(scales.apply(level_of(format, code)), 1)
