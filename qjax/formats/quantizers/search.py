"""The search behind every block format: the scales that minimize the weighted squared error.

A group's weights are approximated by a line, `step * level + offset`. The error jumps about as the
line moves, because weights change levels, so many lines are tried. Each is improved by least
squares on the levels that it gave. The best is then rounded to what the format can store.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.quantizers.alphabets import Alphabet
from qjax.formats.quantizers.groups import (
    Values,
    extreme,
    fold,
    reciprocal,
    to_blocks,
    to_groups,
    total,
)

T = TypeVar("T")

# Relative to a block's largest, so that a weight of no importance still gets a sensible code.
_LEAST_IMPORTANCE = 1e-8


class Line(NamedTuple):
    """For each group, `weight = step * level + offset`. Symmetric formats have no offset."""

    step: jax.Array
    offset: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Groups:
    """Weights in groups, their importance, and the levels that they may take."""

    weights: jax.Array
    importance: jax.Array
    alphabet: Alphabet

    @classmethod
    def of(
        cls, weights: jax.Array, importance: jax.Array | None, size: int, alphabet: Alphabet
    ) -> "Groups":
        """From a `Quantizer`'s arguments."""
        grouped = to_groups(weights, size)
        if importance is None:
            return cls(grouped, jnp.ones_like(grouped), alphabet)
        relative = importance * reciprocal(importance.max(axis=-1, keepdims=True))
        relative = jnp.broadcast_to(jnp.fmax(relative, _LEAST_IMPORTANCE), weights.shape)
        return cls(grouped, to_groups(relative, size), alphabet)

    def round(self, line: Line) -> tuple[jax.Array, jax.Array, Values]:
        """The nearest levels on `line`, what they leave of the weights, and their fields."""
        weights = self.weights if line.offset is None else self.weights - line.offset
        levels, fields = self.alphabet.nearest(weights * reciprocal(line.step), self.importance)
        return levels, weights - line.step * levels, fields

    def total(self, values: jax.Array) -> jax.Array:
        """Each group's sum, weighted by importance."""
        return total(self.importance * values)

    def error(self, line: Line) -> jax.Array:
        _, residuals, _ = self.round(line)
        return self.total(residuals**2)

    def improve(self, line: Line, max_offset: float) -> tuple[jax.Array, Line]:
        """The least-squares line through the levels that `line` gives, after its error.

        It fits the residuals, not the weights, so that float32 loses nothing to cancellation.
        """
        levels, residuals, _ = self.round(line)
        error, rl, ll = map(self.total, (residuals**2, residuals * levels, levels**2))
        offset = None
        if line.offset is not None:
            count, r, l1 = total(self.importance), self.total(residuals), self.total(levels)
            # The ridge steadies a group whose importance lies all on one level.
            shift = (ll * r - l1 * rl) * reciprocal(count * ll * (1 + 1e-5) - l1**2)
            offset = jnp.minimum(line.offset + shift, max_offset)
            shift = offset - line.offset
            error, rl = error + shift * (shift * count - 2 * r), rl - shift * l1
        stretch = rl * reciprocal(ll)
        return error - stretch * rl, Line(line.step + stretch, offset)


def best_of(count: int, attempt: Callable[[jax.Array, T], tuple[jax.Array, T]], start: T) -> T:
    """For each group, the best of `count` attempts, or `start` if none has a finite error.

    `attempt(number, best so far)` returns an error and a candidate.
    """

    def keep_better(number: jax.Array, state: tuple[jax.Array, T]) -> Any:
        rival = attempt(number, state[1])
        return jax.tree.map(lambda new, old: jnp.where(rival[0] < state[0], new, old), rival, state)

    worst = jnp.full_like(jax.tree.leaves(start)[0], jnp.inf, jnp.float32)
    return lax.fori_loop(0, count, keep_better, (worst, start))[1]


def entry(table: np.typing.ArrayLike, number: jax.Array) -> jax.Array:
    """An entry of a constant table: the last one, past its end."""
    return lax.dynamic_index_in_dim(np.asarray(table, np.float32), number, keepdims=False)


class Scales(Protocol):
    """How a format stores its lines."""

    @property
    def max_offset(self) -> float: ...

    def store(self, groups: Groups, line: Line) -> tuple[Line, Values]:
        """A line near `line` that the format can hold, and its fields."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    """A `Quantizer` that searches.

    Attributes:
      group_size: how many weights share a line.
      alphabet: the levels.
      scales: how the lines are stored.
      peaks: the levels at which to try a group's largest weight; in a format with no offset, the
        largest in magnitude.
      troughs: in a format with an offset, the levels at which to try the smallest weight.
      signed: whether a step may be negative.
      refinements: how many more times the best line is improved.
    """

    group_size: int
    alphabet: Alphabet
    scales: Scales
    peaks: Sequence[float]
    troughs: Sequence[float] = ()
    signed: bool = True
    refinements: int = 2

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        groups = Groups.of(weights, importance, self.group_size, self.alphabet)
        line, scales = self.scales.store(groups, self._best_line(groups))
        *_, codes = groups.round(line)
        return to_blocks(scales | codes, like=weights)

    def _best_line(self, groups: Groups) -> Line:
        """Its step is not finite in a group that has a weight that is not."""
        max_offset = self.scales.max_offset
        if self.troughs:
            peak = fold(lax.max, groups.weights)
            trough = jnp.minimum(fold(lax.min, groups.weights), max_offset)
        else:
            peak = extreme(groups.weights) if self.signed else abs(extreme(groups.weights))
        tops, bottoms = (grid.ravel() for grid in np.meshgrid(self.peaks, self.troughs or [0]))

        def guess(number: jax.Array) -> Line:
            top, bottom = entry(tops, number), entry(bottoms, number)
            if not self.troughs:
                return Line(peak / top)
            step = (peak - trough) / (top - bottom)
            return Line(step, trough - bottom * step)

        def attempt(number: jax.Array, best: Line) -> tuple[jax.Array, Line]:
            line = jax.tree.map(
                lambda fresh, known: jnp.where(number < len(tops), fresh, known),
                guess(number),
                best,
            )
            return groups.improve(line, max_offset)

        return best_of(len(tops) + self.refinements, attempt, guess(jnp.int32(0)))


def spread(first: float, last: float, count: int) -> tuple[float, ...]:
    """Evenly spaced levels, for `Search.peaks` and `Search.troughs`."""
    return tuple(np.linspace(first, last, count).tolist())
