"""Quantizers for formats whose scale is one byte: it has so few values that they are tried."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from qjax.formats.quantizers.alphabets import Table
from qjax.formats.quantizers.groups import Values, extreme, map_groups, reciprocal
from qjax.formats.quantizers.search import Groups, Line, best_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByteScaleSearch:
    """A `Quantizer` for a table of levels under a scale that is an unsigned 8-bit float.

    Attributes:
      group_size: how many weights share a scale.
      levels: what the codes stand for.
      field: the name of the scale's field.
      decode: the value of a scale's bits.
      encode: the bits of the largest scale that does not exceed a value.
      valid: the bits that may be chosen.
      trials: what to add to the bits that put a group's largest weight just past the top level.
      overflow: the bits, if any, under which the top level is infinite.
    """

    group_size: int
    levels: Sequence[float]
    field: str
    decode: Callable[[jax.Array], jax.Array]
    encode: Callable[[jax.Array], jax.Array]
    valid: range
    trials: range
    overflow: int | None = None

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        return map_groups(self._quantize, weights, importance, self.group_size)

    def _quantize(self, weights: jax.Array, importance: jax.Array) -> Values:
        largest = abs(extreme(weights))
        first = self.encode(largest / max(self.levels)) + self.trials.start
        first = jnp.clip(first, self.valid[0], self.valid[-1])
        # Such a scale may span all of float32's range, where squares would overflow.
        unit = reciprocal(self.decode(first))
        groups = Groups(weights * unit, importance, Table(self.levels))

        def propose(number: jax.Array | int, _: object = None) -> tuple[Line, jax.Array]:
            bits = jnp.minimum(first + number, self.valid[-1])
            return Line(self.decode(bits) * unit), bits

        line, bits = best_of(
            len(self.trials), propose, lambda it: (groups.error(it[0]), it), propose(0)
        )
        codes = groups.round(line)[2]["codes"]
        if self.overflow is not None:
            finite = lax.is_finite(largest)
            bits = jnp.where(finite, bits, self.overflow)
            codes = jnp.where(finite, codes, self.levels.index(max(self.levels)))
        return {self.field: bits, "codes": codes}
