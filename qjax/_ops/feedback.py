"""Error feedback, as in GPTQ: the columns that are still to be rounded make up for each error.

A format's own quantizer chooses each block's scales, for the weights as the earlier blocks' errors
have left them. Its own decode then says which values each weight of the block can take.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.scipy.linalg import solve_triangular

from qjax._ops.quantize_chunks import field_values
from qjax.formats.decode import decode, decode_rows, weight_at
from qjax.formats.field import EACH_BYTE, QUAD, EvenSigns, Field
from qjax.formats.format import Format
from qjax.formats.qarray import QArray
from qjax.formats.qarray.layout import TILE, Words, pack_values, unpack_values
from qjax.formats.qarray.tiles import from_tiles, rows_of_tiles, tiles_in_matrix
from qjax.formats.qarray.views import stored_matrices
from qjax.formats.quantizers.groups import reciprocal

Values = dict[str, jax.Array]  # Of each field: `[count, rows]` in one block.

# Of each column's own diagonal. GPTQ's usual 1% of their mean fits the calibration too closely.
_DAMPING = 0.5
# Of their median, so that a column which the calibration hardly used takes on no large errors.
_FLOOR = 0.05
_LEAST_DIAGONAL = 1e-8  # Relative to the largest.
_CHUNK_ROWS = 512
_MOST_CODE_BITS = 8
_FARTHEST = 2**31 - 2**_MOST_CODE_BITS

_dot = functools.partial(jnp.matmul, precision="highest")


class _Factors(NamedTuple):
    """A damped Hessian, with its columns in the order that they are rounded in.

    Attributes:
      order: `[blocks, block size]`: those columns. The ones of a block stay together.
      spread: unit upper triangular. Row j says how the later columns absorb an error in column j.
      cost: of a squared error in each column, once they have.
    """

    order: jax.Array
    spread: jax.Array
    cost: jax.Array


class Hessian:
    """`x.T @ x` for the activations that meet a matrix. It is factorized once for a block size."""

    def __init__(self, array: jax.Array | np.ndarray) -> None:
        self.factors = functools.lru_cache(maxsize=1)(functools.partial(_factorize, array))


# Gives the Hessian of a stack's matrix, by its flat index, or None if nothing is known of it.
Hessians = Callable[[int], Hessian | None]


def for_all(hessian: Hessian | None) -> Hessians:
    return lambda _: hessian


def with_feedback(weights: jax.Array | QArray, rounded: QArray, hessians: Hessians) -> QArray:
    """`rounded`, which is `weights` `[*stack, N, K]` quantized, with less error in products."""
    format, matrices = rounded.format, []
    if not rounded.size or (format.row_fields and not _code_fields(format)):
        return rounded
    starts = stored_matrices(rounded)
    for matrix in range(math.prod(weights.shape[:-2])):
        words: Words = {name: stack[matrix] for name, stack in starts.items()}
        if (hessian := hessians(matrix)) is not None:
            factors = hessian.factors(format.block_size)
            words = _round_matrix(weights, np.int32(matrix), words, factors, format)
        matrices.append(words)
    return from_tiles(weights, format, jax.tree.map(lambda *a: jnp.concatenate(a), *matrices))


@functools.partial(jax.jit, static_argnums=1)
def _factorize(hessian: jax.Array, block_size: int) -> _Factors:
    hessian *= reciprocal(hessian.diagonal().max())
    floor = _FLOOR * jnp.median(hessian.diagonal())
    hessian = jnp.pad(hessian, (0, -len(hessian) % block_size))
    diagonal = jnp.maximum(hessian.diagonal() + floor, _LEAST_DIAGONAL).reshape(-1, block_size)
    # The columns that count most come first, while many are left to make up for them.
    blocks = jnp.argsort(-diagonal.sum(axis=1)).astype(jnp.int32)
    within = jnp.argsort(-diagonal[blocks], axis=1).astype(jnp.int32)
    order = blocks[:, np.newaxis] * block_size + within
    # Correlations are factorized, since they are well conditioned whatever the columns' sizes.
    backwards = order.ravel()[::-1]
    sizes = jnp.sqrt(diagonal.ravel()[backwards])
    correlations = hessian[backwards][:, backwards] / jnp.outer(sizes, sizes)
    identity = jnp.eye(len(sizes), dtype=jnp.float32)
    lower = jnp.linalg.cholesky(jnp.where(identity == 1, 1 + _DAMPING, correlations))
    pivots = lower.diagonal() * sizes
    inverse = solve_triangular(lower, identity, lower=True) * jnp.outer(pivots, 1 / sizes)
    return _Factors(order, inverse[::-1, ::-1], jnp.square(pivots)[::-1])


@functools.partial(jax.jit, static_argnames="format")
def _round_matrix(
    weights: jax.Array | QArray, matrix: jax.Array, start: Words, factors: _Factors, format: Format
) -> Words:
    """One matrix's words, a few tiles at a time. The last chunk overlaps the one before."""
    tiles = tiles_in_matrix(weights)
    chunks = pl.cdiv(tiles * TILE, _CHUNK_ROWS)
    size = pl.cdiv(tiles, chunks)

    def round_chunk(chunk: jax.Array, words: Words) -> Words:
        first = jnp.minimum(chunk * size, tiles - size)
        rows = rows_of_tiles(
            weights, jnp.full(size, matrix), first + jnp.arange(size, dtype=jnp.int32)
        )
        old = {name: lax.dynamic_slice_in_dim(a, first, size) for name, a in start.items()}
        new = _round_rows(format, rows, old, factors)
        return {n: lax.dynamic_update_slice_in_dim(words[n], new[n], first, 0) for n in words}

    return lax.fori_loop(jnp.int32(0), jnp.int32(chunks), round_chunk, start)


def _round_rows(format: Format, rows: jax.Array, start: Words, factors: _Factors) -> Words:
    """The words of `rows` `[tiles * TILE, K]`. A row keeps those of `start` if they are better."""
    size, order = format.block_size, factors.order
    columns = jnp.pad(rows.T, ((0, order.size - rows.shape[1]), (0, 0)))[order.ravel()]
    given = _unpacked(format, start)
    allowed = _codes_in_use(format, given)

    def round_block(errors: jax.Array, number: jax.Array) -> tuple[jax.Array, Values]:
        own = functools.partial(
            lax.dynamic_slice_in_dim, start_index=number * size, slice_size=size
        )
        spread, (blocks, places) = own(factors.spread, axis=1), jnp.divmod(order[number], size)
        wanted, back = own(columns) - _dot(spread.T, errors), jnp.argsort(places)
        if format.row_fields:  # The quantizer chose those from whole rows, and so all scales stay.
            values = {f.name: given[f.name][0 if f.per_row else blocks[0]] for f in format.fields}
        else:
            values = _quantize_block(format, wanted[back], own(factors.cost)[back])
        if allowed is None:
            words = _packed(format, {name: a[np.newaxis] for name, a in values.items()})
            missed = _not_absorbed(own(spread), wanted - _decoded(format, words)[places])
        else:
            codes, missed = _round_columns(format, values, allowed, wanted, places, own(spread))
            values |= _split(format, codes[back])
        return lax.dynamic_update_slice_in_dim(errors, missed, number * size, 0), values

    def loss(words: Words) -> jax.Array:
        missed = _not_absorbed(factors.spread, columns - _decoded(format, words)[order.ravel()])
        return _dot(factors.cost, jnp.square(missed)).reshape(-1, 1, TILE)

    numbers = jnp.arange(len(order), dtype=jnp.int32)
    _, values = lax.scan(round_block, jnp.zeros_like(columns), numbers)
    words = _packed(format, {name: a[jnp.argsort(order[:, 0])] for name, a in values.items()})
    is_better = loss(words) < loss(start)  # Not so if anything has become NaN.
    return {name: jnp.where(is_better, words[name], start[name]) for name in start}


def _quantize_block(format: Format, columns: jax.Array, importance: jax.Array) -> Values:
    found = field_values(format, columns.T[:, np.newaxis], importance.reshape(1, 1, -1))
    return {name: values[:, 0].T for name, values in found.items()}


def _not_absorbed(spread: jax.Array, errors: jax.Array) -> jax.Array:
    """What is left of each column's error, beside that which it took on for the earlier ones."""
    return solve_triangular(spread, errors, trans="T", unit_diagonal=True)


def _round_columns(
    format: Format,
    values: Values,
    allowed: jax.Array,
    wanted: jax.Array,
    places: jax.Array,
    spread: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The codes and errors of a block's columns at `places`, under the scales in `values`."""
    every_code = jnp.arange(len(allowed), dtype=jnp.int32)[:, np.newaxis]

    def round_column(wanted: jax.Array, column: Any) -> tuple[jax.Array, Any]:
        number, place, shares = column
        target = lax.dynamic_index_in_dim(wanted, number)
        distances = abs(_weight(format, values, every_code, place) - target)
        # Positive floats order as their bits do, so one integer minimum gives the code too.
        keys = lax.bitcast_convert_type(distances, jnp.int32) & -len(allowed)
        keys = jnp.where(allowed[:, np.newaxis], keys, _FARTHEST) | every_code
        codes = keys.min(axis=0, keepdims=True) % len(allowed)
        missed = target - _weight(format, values, codes, place)
        return wanted - shares[:, np.newaxis] * missed, (codes[0], missed[0])

    columns = jnp.arange(len(places), dtype=jnp.int32), places, spread
    return lax.scan(round_column, wanted, columns)[1]


def _weight(format: Format, values: Values, codes: jax.Array, place: jax.Array) -> jax.Array:
    """What `codes` would decode to at one `place` of a block that has these `values`."""
    items = {
        name: lax.dynamic_index_in_dim(a, place * len(a) // format.block_size)
        for name, a in values.items()
    }
    items |= {name: part * EACH_BYTE for name, part in _split(format, codes).items()}
    return weight_at(format, decode(format, items, place // QUAD), place % QUAD)


def _code_fields(format: Format) -> list[Field]:
    """The fields that give each weight a code of its own, if it has one that is short."""
    fields = [field for field in format.block_fields if field.count == format.block_size]
    are_tied = format.codebook is not None or any(isinstance(f, EvenSigns) for f in fields)
    return [] if are_tied or sum(field.width for field in fields) > _MOST_CODE_BITS else fields


def _split(format: Format, codes: jax.Array) -> Values:
    parts = {}
    for field in _code_fields(format):
        parts[field.name], codes = codes & (2**field.width - 1), codes >> field.width
    return parts


def _codes_in_use(format: Format, values: Values) -> jax.Array | None:
    """Which codes the quantizer has given. It may avoid some, which other programs read wrongly."""
    codes, bits = jnp.int32(0), 0
    for field in _code_fields(format):
        codes, bits = codes | (values[field.name] << bits), bits + field.width
    return jnp.zeros(2**bits, bool).at[codes].set(True, mode="drop") if bits else None


def _unpacked(format: Format, words: Words) -> Values:
    """Each field as `[blocks, count, rows]`."""
    return {
        field.name: unpack_values(format, field, words[field.name]).transpose(1, 2, 0)
        for field in format.fields
    }


def _packed(format: Format, values: Values) -> Words:
    """The inverse. A row's own fields may come once for each block."""
    words = {}
    for field in format.fields:
        blocks = values[field.name][:1] if field.per_row else values[field.name]
        words[field.name] = pack_values(format, field, blocks.transpose(2, 0, 1))
    return words


def _decoded(format: Format, words: Words) -> jax.Array:
    """`[K, rows]`."""
    return lax.collapse(decode_rows(format, words).swapaxes(0, 1), 1)
