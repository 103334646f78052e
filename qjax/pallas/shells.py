"""What the shells share: the backends that have a product loop of their own around the decode.

The decode is elementwise, so a shell is free to choose which weight each element of a tile is.
It says so with `Quads`, and fetches the words that those name.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.decode import Lookup, terms_at
from qjax.formats.field import Field
from qjax.formats.format import Format, Terms
from qjax.pallas.activations import round_to_int8
from qjax.pallas.problem import Problem

DEPTH = 16  # The terms of each sum in one matrix instruction, and so the width of a tile.
SMALL_TABLE = 16  # The most entries that `select` is worth using for.

Index = Any  # An int, or an int32 array of NumPy or JAX.


class Quads(NamedTuple):
    """The quads `start + offset` of a row, where `offset < unit` and `unit` divides `start`.

    All counts are powers of two, so no carry passes between the two parts. Each is divided alone,
    and what follows from the one that is a constant is known while tracing.
    """

    start: Index
    offset: Index
    unit: int

    def over(self, quads: int) -> "Quads":
        """The same places, counted in units of `quads`."""
        shift = quads.bit_length() - 1
        offset = self.offset >> shift if quads < self.unit else 0
        return Quads(self.start >> shift, offset, max(1, self.unit >> shift))

    def within(self, count: int) -> Index:
        """The remainder by `count`."""
        if count <= self.unit:
            return self.offset & (count - 1)
        return (self.start & (count - 1)) + self.offset

    def terms(
        self, format: Format, read: Callable[[Field, "Quads"], jax.Array], lookup: Lookup
    ) -> Terms:
        """The terms here, where `read` gives a field's stored words at positions along K."""

        def words(field: Field) -> jax.Array:
            position = self.over(field.quads_per_word(format.block_size))
            if field.per_row:
                position = position._replace(start=position.start & (field.words - 1))
            return read(field, position)

        def number(part: int, whole: int) -> Index:
            return self.over(part).within(whole // part)

        return terms_at(format, words, number, lookup)


def large_tables(format: Format) -> list[np.ndarray]:
    """The tables that the decode looks up and that are too long for `select`."""
    levels = np.asarray(format.levels, np.float32) if isinstance(format.levels, Sequence) else None
    return [t for t in (format.codebook, levels) if t is not None and len(t) > SMALL_TABLE]


def select(table: np.ndarray, index: jax.Array) -> jax.Array:
    """A `Lookup` that touches no memory: the bits of `index` choose among constants."""
    table = np.pad(table, (0, max(4, 1 << (len(table) - 1).bit_length()) - len(table)), "edge")
    if not np.isin(table, np.arange(-128, 128)).all():
        return _choose(list(table), index, bit=1)
    # Small integers go four to a word, which saves three selects in four.
    word = _choose(list(table.astype(np.int8).view("<i4")), index, bit=4)
    return ((word << (24 - 8 * (index & 3))) >> 24).astype(table.dtype)


def _choose(options: list[Any], index: jax.Array, bit: int) -> jax.Array:
    while len(options) > 1:
        is_set = (index & bit) != 0
        pairs = zip(options[::2], options[1::2], strict=True)
        options, bit = [jnp.where(is_set, odd, even) for even, odd in pairs], bit * 2
    return jnp.asarray(options[0])


def operand_dtype(problem: Problem) -> np.dtype[Any]:
    """The type of both factors. It is never float16, whose range the weights can exceed."""
    return np.dtype(jnp.float32 if problem.precise else jnp.bfloat16)


def prepare(problem: Problem, x: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """The values that x stands for, in `dtype`."""
    return (round_to_int8(x, problem.format.block_size) if problem.int8 else x).astype(dtype)


def dot(left: jax.Array, right: jax.Array, axes: tuple[int, int]) -> jax.Array:
    """The product of two matrices over one axis of each, summed in float32."""
    return lax.dot_general(
        left,
        right,
        ((axes[:1], axes[1:]), ((), ())),
        precision=lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT,
        preferred_element_type=jnp.float32,
    )


def pad_to(array: jax.Array, *units: int) -> jax.Array:
    """`array` with zeros added until its last axes are multiples of `units`."""
    units = (1,) * (array.ndim - len(units)) + units
    padding = [(0, -size % unit) for size, unit in zip(array.shape, units, strict=True)]
    return jnp.pad(array, padding)
