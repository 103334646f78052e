"""The stored layout.

Each field is an integer array `[..., tiles, words along K, TILE]`. A tile is `TILE` rows of the
weight, side by side, so that a SIMD lane or a GPU thread owns a row.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qjax.formats.field import Field
from qjax.formats.format import Format

Words = Mapping[str, jax.Array]  # Each field's stored array, by its name.

TILE = 16
LAYOUT_VERSION = 1  # Part of each leaf's name, so that a checkpoint says how to read it.


def tiles_for(rows: int) -> int:
    return pl.cdiv(rows, TILE)


def word_types(format: Format, shape: Sequence[int]) -> dict[str, jax.ShapeDtypeStruct]:
    """The type of each field's stored array, for weights `[..., N, K]`."""
    *leading, n, k = shape
    blocks = pl.cdiv(k, format.block_size)
    return {
        field.name: jax.ShapeDtypeStruct(
            (*leading, tiles_for(n), words_of_blocks(field, 0, blocks).size, TILE), field.word_dtype
        )
        for field in format.fields
    }


def words_of_blocks(field: Field, first: Any, count: int) -> pl.Slice:
    """Where along K a field's words lie, for `count` blocks from the `first` on."""
    if field.per_row:
        return pl.ds(0, field.words)
    return pl.ds(first * field.words, count * field.words)


def values_in_row(format: Format, field: Field, k: int) -> int:
    """How many values a field has in a row of `k` weights."""
    return field.count if field.per_row else pl.cdiv(k * field.count, format.block_size)


def stored_shape(format: Format, words: Mapping[str, Any]) -> tuple[int, ...]:
    """The inverse of `word_types`: `[..., N, K]`, with the rows and columns that are padding."""
    field = format.block_fields[0]
    *leading, tiles, count, _ = words[field.name].shape
    return (*leading, tiles * TILE, count // field.words * format.block_size)


def as_one_stack(words: jax.Array) -> jax.Array:
    """A field's stored array with one leading axis: `[matrices, tiles, words along K, TILE]`."""
    return jnp.reshape(words, (math.prod(words.shape[:-3]), *words.shape[-3:]))


def gathered(array: Any) -> Any:
    """`array`, no longer split over explicit mesh axes, across which few operations can cut."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


def pack_values(format: Format, field: Field, values: jax.Array) -> jax.Array:
    """A field's stored array, from its values `[tiles * TILE, blocks, count]`."""
    rows, blocks, _ = values.shape
    shifts = field.shifts(format.block_size).astype(np.int32)
    values = values.reshape(rows // TILE, TILE, blocks * field.words, len(shifts))
    words = jnp.sum(values << shifts.reshape(1, 1, 1, -1), axis=-1, dtype=jnp.int32)
    return words.astype(field.word_dtype).swapaxes(-1, -2)


def unpack_values(format: Format, field: Field, words: jax.Array) -> jax.Array:
    """The inverse of `pack_values`."""
    shifts = field.shifts(format.block_size).astype(np.int32).reshape(1, 1, 1, -1)
    by_row = words.swapaxes(-1, -2).astype(jnp.int32)[..., np.newaxis]
    values = (by_row >> shifts) & np.uint32(2**field.width - 1).view(np.int32)
    return values.reshape(len(words) * TILE, -1, field.count)
