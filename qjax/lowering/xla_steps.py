"""The steps of the xla backend: ways to multiply x by one chunk of the weight.

Each takes the chunk's words, `[tiles, words along K, TILE]`, and returns float32 `[m, outputs]`.
"""

import functools
import itertools
import math
from collections.abc import Mapping

import jax
import numpy as np
from jax import lax

from qjax.formats.decode import gather, split_quads, weight_at
from qjax.formats.field import QUAD, Field
from qjax.formats.format import Format, Terms
from qjax.formats.layout import TILE
from qjax.pallas import shells
from qjax.pallas.problem import Problem
from qjax.pallas.shells import Quads

Words = Mapping[str, jax.Array]


def dot(problem: Problem, x: jax.Array, words: Words) -> jax.Array:
    """Decodes the chunk to memory, for `dot_general`."""
    tiles = _weights(problem.format, words).astype(x.dtype)
    weights = lax.collapse(tiles.swapaxes(0, 1), 1, 3)
    return shells.dot(x, weights, axes=(1, int(problem.transposed)))


def multiply_add(problem: Problem, x: jax.Array, words: Words, *, width: int) -> jax.Array:
    """Multiplies elementwise, and adds up in `width` partial sums, or as many as divide evenly."""
    tiles = _weights(problem.format, words)
    if problem.transposed:
        tiles = lax.collapse(tiles.swapaxes(1, 2), 0, 2)[np.newaxis]
    products = x[:, np.newaxis, :, np.newaxis] * tiles[np.newaxis]
    return _split(products, width).sum(axis=3).sum(axis=2).reshape(len(x), -1)


def fused_multiply_add(problem: Problem, x: jax.Array, words: Words, *, width: int) -> jax.Array:
    """`multiply_add` in a form that XLA compiles, for a GPU, to one pass over the packed weights.

    XLA would make the axis of a plain sum the minor one, by transposing the weights in memory. It
    leaves a reduction of two operands alone, so each takes half of every quad.
    """
    terms = _terms(problem.format, words)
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
    return (shells.select if len(table) <= shells.SMALL_TABLE else gather)(table, index)


def _terms(format: Format, words: Words) -> Terms:
    """The terms `[tiles, blocks, *quads of a block, TILE]`.

    The quads have an axis for each size of word, so that a plain broadcast spreads every field.
    A reshape within the decode would keep XLA from fusing it.
    """
    spans = {shells.quads_per_word(format, field) for field in format.fields}
    sizes = sorted({format.block_size // QUAD, *spans, 1}, reverse=True)
    axes = [larger // smaller for larger, smaller in itertools.pairwise(sizes)]

    def read(field: Field, position: Quads) -> jax.Array:
        own = sizes.index(shells.quads_per_word(format, field))
        shape = *axes[:own], *[1] * (len(axes) - own)
        return words[field.name].reshape(len(words[field.name]), -1, *shape, TILE)

    quad = np.arange(sizes[0], dtype=np.int32).reshape(1, 1, *axes, 1)
    return shells.terms_at(format, Quads(quad, 0, 1), read, _lookup)


def _weights(format: Format, words: Words) -> jax.Array:
    """`[tiles, columns, TILE]`."""
    return lax.collapse(weight_at(format, *split_quads(_terms(format, words)), _lookup), 1, -1)
