"""From stored words to terms, and from terms to weights: the decode that every backend shares."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.field import QUAD, Field
from qjax.formats.format import Fields, Format, Terms

# Reads a constant table at int32 indices. How that is done best is a backend's own business.
Lookup = Callable[[np.ndarray, jax.Array], jax.Array]


def gather(table: np.ndarray | jax.Array, index: jax.Array) -> jax.Array:
    """The `Lookup` of plain JAX."""
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)


def decode(
    format: Format, values: Mapping[str, jax.Array], quad: jax.Array, lookup: Lookup = gather
) -> Terms:
    """The terms at some quads, given each field's `Field.extract` there. Elementwise."""

    def read_codebook(index: jax.Array) -> jax.Array:
        if format.codebook is None:
            raise ValueError(f"{format.name}: decode calls lookup, so declare a codebook.")
        return lookup(format.codebook, index)

    terms = format.decode(Fields(values, quad, read_codebook))
    is_one_word = isinstance(terms.codes, tuple) and len(terms.codes) == 1
    return terms._replace(codes=terms.codes[0]) if is_one_word else terms


def decode_blocks(format: Format, words: Mapping[str, jax.Array], lookup: Lookup = gather) -> Terms:
    """The terms of whole blocks, from each field's words `[..., field.words, rows]`.

    The terms broadcast to `[..., groups, quads in a group, rows]`.
    """
    groups, quads = format.block_size // format.group_size, format.group_size // QUAD
    values = {field.name: _spread(format, field, words[field.name]) for field in format.fields}
    rank = next(iter(values.values())).ndim
    quad = lax.iota(jnp.int32, groups * quads).reshape((1,) * (rank - 3) + (groups, quads, 1))
    return decode(format, values, quad, lookup)


def _spread(format: Format, field: Field, words: jax.Array) -> jax.Array:
    """A field's items as `[..., groups or 1, quads or 1, rows]`."""
    *batch, _, rows = words.shape
    slots = (1,) * (len(batch) + 1) + (field.items_per_word(format.block_size), 1)
    slot = lax.broadcasted_iota(jnp.int32, slots, len(batch) + 1)
    items = field.extract(lax.expand_dims(words, [-2]), slot, format.block_size)

    span = field.span(format.block_size)
    groups = 1 if span == format.block_size else format.block_size // format.group_size
    quads = 1 if span >= format.group_size else format.group_size // QUAD
    count = format.block_size // span
    items = items.reshape(*batch, count, 1, rows)
    items = jnp.broadcast_to(items, (*batch, count, groups * quads // count, rows))
    return items.reshape(*batch, groups, quads, rows)


def code_at(terms: Terms, place: jax.Array | int) -> jax.Array:
    """The code of the weight at `place`, 0 to 3, in each quad. Elementwise."""
    low, *higher = terms.codes if isinstance(terms.codes, tuple) else (terms.codes,)
    code = low >> 8 * place & 0xFF
    for byte, word in enumerate(higher, 1):
        code |= (word >> 8 * place & 0xFF) << 8 * byte
    return code


def step_of(terms: Terms) -> jax.Array | None:
    """`scale * sub`: the distance between neighbouring levels."""
    return _product(terms.scale, terms.sub)


def minimum_of(terms: Terms) -> jax.Array | None:
    """`min_scale * submin`: what is subtracted from each weight."""
    return _product(terms.min_scale, terms.submin)


def _product(scale: jax.Array | None, factor: jax.Array | None) -> jax.Array | None:
    if factor is None:
        return scale
    return factor.astype(jnp.float32) if scale is None else scale * factor.astype(jnp.float32)


def level_of(format: Format, code: jax.Array, lookup: Lookup = gather) -> jax.Array:
    """The float32 that a code stands for, before any scale. Elementwise."""
    if isinstance(format.levels, Sequence):
        return lookup(np.asarray(format.levels, np.float32), code)
    if format.levels is not None:
        return format.levels(code).astype(jnp.float32)
    return (code - format.zero if format.zero else code).astype(jnp.float32)


def scaled(level: jax.Array, terms: Terms) -> jax.Array:
    """The weight that a level stands for. Elementwise."""
    weight = level if (step := step_of(terms)) is None else step * level
    return weight if (minimum := minimum_of(terms)) is None else weight - minimum


def weight_at(
    format: Format, terms: Terms, place: jax.Array | int, lookup: Lookup = gather
) -> jax.Array:
    """The float32 weight at `place`, 0 to 3, in each quad, exact to the bit. Elementwise."""
    return scaled(level_of(format, code_at(terms, place), lookup), terms)


def split_quads(terms: Terms) -> tuple[Terms, jax.Array]:
    """`decode_blocks`' terms with an axis before the rows, and the places 0 to 3 along it."""
    terms = jax.tree.map(lambda term: lax.expand_dims(term, [-2]), terms)
    rank = jax.tree.leaves(terms)[0].ndim
    return terms, lax.broadcasted_iota(jnp.int32, (1,) * (rank - 2) + (QUAD, 1), rank - 2)


def decode_rows(format: Format, words: Mapping[str, jax.Array]) -> jax.Array:
    """Float32 weights `[..., K, rows]` from each field's words `[..., words along K, rows]`."""
    blocks = {}
    for field in format.fields:
        *batch, count, rows = words[field.name].shape
        blocks[field.name] = words[field.name].reshape(
            *batch, count // field.words, field.words, rows
        )
    weights = weight_at(format, *split_quads(decode_blocks(format, blocks)))
    return lax.collapse(weights, -5, -1)
