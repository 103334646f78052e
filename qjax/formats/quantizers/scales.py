"""The ways in which formats store a group's line, and how the search rounds to each."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats.field import float16
from qjax.formats.quantizers.groups import (
    IN_BLOCK,
    Values,
    along_first_axis,
    clamp,
    extreme,
    float16_bits,
    reciprocal,
    total,
)
from qjax.formats.quantizers.search import Groups, Line, best_of, entry

_SMALLEST_FLOAT16 = 2.0**-24
# Relative to the scale under which the largest factor just fits.
_BLOCK_SCALE_TRIALS = np.append(1, np.linspace(0.9, 1.2, 15)).astype(np.float32)


def _scale_bits(scale: jax.Array) -> jax.Array:
    """`scale` as a float16, which is zero only if `scale` is."""
    return float16_bits(jnp.sign(scale) * jnp.maximum(abs(scale), _SMALLEST_FLOAT16))


class Float16:
    """A block is one group: its delta is the float16 `d`, and any offset the float16 `m`."""

    max_offset = math.inf

    def store(self, groups: Groups, line: Line) -> tuple[Line, Values]:
        d = _scale_bits(line.delta)
        if line.offset is None:
            return Line(float16(d)), {"d": d}
        m = float16_bits(line.offset)
        return Line(float16(d), float16(m)), {"d": d, "m": m}


@dataclasses.dataclass(frozen=True)
class SubScales:
    """A delta is the block's float16 `d` times a factor, which is stored as its place in `factors`.

    An offset is `-dmin` times another such factor.

    Attributes:
      factors: what the integer `sub` stands for, in order.
      unit: a constant by which the format multiplies `d`.
      reach: how many factors on each side of the nearest are also tried.
      split_at: the bits of `sub` from here up go in a second field.
    """

    factors: range
    _: dataclasses.KW_ONLY
    unit: float = 1
    reach: int = 1
    split_at: int | None = None

    max_offset = 0.0

    def store(self, groups: Groups, line: Line) -> tuple[Line, Values]:
        spread = groups.weights if line.offset is None else groups.weights - line.offset
        stiffness = groups.total((spread * reciprocal(line.delta)) ** 2)
        wanted, scales = [line.delta / self.unit], {}
        scales["d"] = self._block_scale(wanted[0], stiffness)
        if line.offset is not None:
            wanted.append(-line.offset)
            scales["dmin"] = self._block_scale(wanted[1], total(groups.importance))
        units = [float16(bits) for bits in scales.values()]
        nearest = [self._nearest(value, unit) for value, unit in zip(wanted, units, strict=True)]

        moves = np.indices([2 * self.reach + 1] * len(nearest)).reshape(len(nearest), -1)
        moves = (moves - self.reach) * self.factors.step

        def propose(number: jax.Array, _: object = None) -> tuple[Line, list[jax.Array]]:
            factors = [
                clamp(factor + entry(move, number), self.factors[0], self.factors[-1])
                for factor, move in zip(nearest, moves, strict=True)
            ]
            offset = None if line.offset is None else -units[1] * factors[1]
            return Line(units[0] * self.unit * factors[0], offset), factors

        stored, factors = best_of(
            moves.shape[1], propose, lambda it: (groups.error(it[0]), it), propose(jnp.int32(0))
        )
        for name, factor in zip(("sub", "submin"), factors, strict=False):
            scales[name] = jnp.rint((factor - self.factors.start) / self.factors.step).astype(
                jnp.int32
            )
        if self.split_at is not None:
            scales["sub_high"] = scales["sub"] >> self.split_at
        return stored, scales

    def _nearest(self, wanted: jax.Array, scale: jax.Array) -> jax.Array:
        """The factors that bring `scale` nearest to `wanted`."""
        start, stride = self.factors.start, self.factors.step
        places = clamp((wanted * reciprocal(scale) - start) / stride, 0, len(self.factors) - 1)
        return start + stride * jnp.rint(places)

    def _block_scale(self, wanted: jax.Array, stiffness: jax.Array) -> jax.Array:
        """The float16 whose multiples best match `wanted`. A miss costs `stiffness * miss**2`."""
        fitting = extreme(wanted, IN_BLOCK) / max(self.factors, key=abs)
        trials = fitting * along_first_axis(_BLOCK_SCALE_TRIALS)
        factors = self._nearest(wanted, trials)

        def weighted(values: jax.Array) -> jax.Array:
            return (stiffness * values).sum(IN_BLOCK, keepdims=True)

        # Least squares on each trial's factors, so that one group that outweighs the rest is met.
        misses = wanted - trials * factors
        bits = _scale_bits(trials + weighted(misses * factors) * reciprocal(weighted(factors**2)))
        costs = weighted((wanted - float16(bits) * factors) ** 2)
        return jnp.take_along_axis(bits, costs.argmin(axis=0, keepdims=True), axis=0, mode="clip")
