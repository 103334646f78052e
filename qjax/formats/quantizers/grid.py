"""Alphabets whose codes pick a point of a grid, for four or eight weights at once."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.quantizers.alphabets import nearest_entry
from qjax.formats.quantizers.groups import Values, along_first_axis

_INDEX_BITS = 11  # Enough for the largest grid.
_INDEX_MASK = 2**_INDEX_BITS - 1


class Grid:
    """Points `[count, 4 or 8]` whose coordinates take a few integer values.

    Rounding each coordinate of a target gives a cell, which is seldom a point of the grid. A table
    lists the `neighbours` points nearest to each cell, and only those are compared.
    """

    def __init__(self, points: np.ndarray, neighbours: int = 16) -> None:
        self._points, self._neighbours = points, neighbours
        self._values = np.unique(points)
        self._width = points.shape[1]
        self._digit_bits = (len(self._values) - 1).bit_length()
        self._has_high_bits = len(points) > 256

    @functools.cached_property
    def _entries(self) -> np.ndarray:
        """For each point: its index, and above that which value each coordinate takes."""
        shifts = _INDEX_BITS + self._digit_bits * np.arange(self._width)
        digits = np.searchsorted(self._values, self._points)
        return ((digits << shifts).sum(axis=1) + np.arange(len(digits))).astype(np.int32)

    @functools.cached_property
    def _table(self) -> np.ndarray:
        """`[cells, neighbours]`: the entries of the points nearest to each cell."""
        digits = np.indices([len(self._values)] * self._width).reshape(self._width, -1)
        distances = (self._points**2).sum(axis=1) - 2 * self._values[digits.T] @ self._points.T
        # The index breaks ties, so that the table is the same under any NumPy.
        keys = (distances.astype(np.int32) << _INDEX_BITS) | (self._entries & _INDEX_MASK)
        keys.partition(self._neighbours, axis=1)
        return self._entries[keys[:, : self._neighbours] & _INDEX_MASK]

    def _coordinate(self, entries: jax.Array, place: jax.Array | int) -> jax.Array:
        digits = (entries >> (_INDEX_BITS + self._digit_bits * place)) & (2**self._digit_bits - 1)
        return nearest_entry(digits.astype(jnp.float32), np.arange(len(self._values)), self._values)

    def nearest(self, targets: jax.Array, importance: jax.Array) -> tuple[jax.Array, Values]:
        shape = targets.shape
        targets, importance = (_in_runs(a, self._width) for a in (targets, importance))
        base = np.arange(len(self._values), dtype=np.int32)
        digits = nearest_entry(targets, self._values, base)
        cells = functools.reduce(
            lambda cell, digit: cell * len(base) + digit, digits.swapaxes(0, 1)
        )
        candidates = jnp.take(self._table, cells, axis=0, mode="clip")
        distances = sum(
            importance[:, place, ..., np.newaxis]
            * (self._coordinate(candidates, place) - targets[:, place, ..., np.newaxis]) ** 2
            for place in range(self._width)
        )
        # Positive floats order as their bits do, so one integer minimum gives the index too.
        keys = lax.bitcast_convert_type(distances, jnp.int32) & ~_INDEX_MASK
        index = (keys | (candidates & _INDEX_MASK)).min(axis=-1) & _INDEX_MASK
        entries = jnp.take(self._entries, index, mode="clip")
        places = jnp.arange(self._width, dtype=jnp.int32).reshape(1, -1, 1, 1)
        levels = self._coordinate(entries[:, np.newaxis], places).reshape(shape)
        return levels, {"index": index} | (
            {"index_high": index >> 8} if self._has_high_bits else {}
        )


def _in_runs(values: jax.Array, length: int) -> jax.Array:
    """Splits each group into runs: `[runs in a group, length, groups, blocks]`."""
    return values.reshape(-1, length, *values.shape[1:])


@dataclasses.dataclass(frozen=True)
class SignedGrid:
    """A grid of magnitudes, and a sign for each weight.

    With `even`, each eight weights must have an even number of minus signs.
    """

    grid: Grid
    even: bool = False

    def nearest(self, targets: jax.Array, importance: jax.Array) -> tuple[jax.Array, Values]:
        negative = targets < 0
        if self.even:
            negative ^= _sign_to_give_up(targets, importance)
        signs = jnp.where(negative, -1.0, 1.0)
        magnitudes, fields = self.grid.nearest(targets * signs, importance)
        return magnitudes * signs, fields | {"signs": negative}


def _sign_to_give_up(targets: jax.Array, importance: jax.Array) -> jax.Array:
    """In each eight with an odd number of negative targets, the one a wrong sign hurts least."""
    eights = _in_runs(targets, 8)
    # A wrong sign puts a weight at its own magnitude from zero, and a small level beyond.
    small_level = abs(eights).mean(axis=1, keepdims=True) / 3
    harm = _in_runs(importance, 8) * abs(eights) * (abs(eights) + 2 * small_level)
    places = along_first_axis(np.arange(8, dtype=np.int32))[np.newaxis]
    keys = (lax.bitcast_convert_type(harm, jnp.int32) & ~7) | places
    odd = ((eights < 0).sum(axis=1, keepdims=True, dtype=jnp.int32) & 1) == 1
    return (odd & (places == (keys.min(axis=1, keepdims=True) & 7))).reshape(targets.shape)


@dataclasses.dataclass(frozen=True)
class ShiftedGrid:
    """A grid whose points all move up or down by `shift`, one way for each `span` weights."""

    grid: Grid
    shift: float
    span: int

    def nearest(self, targets: jax.Array, importance: jax.Array) -> tuple[jax.Array, Values]:
        def shifted(shift: jax.Array) -> tuple[jax.Array, jax.Array, Values]:
            points, fields = self.grid.nearest(targets - shift, importance)
            errors = importance * (points + shift - targets) ** 2
            return _in_runs(errors, self.span).sum(axis=1), points + shift, fields

        errors, *both = lax.map(shifted, np.array([self.shift, -self.shift], np.float32))
        down = errors[1] < errors[0]

        def choose(pair: jax.Array) -> jax.Array:
            return jnp.where(down.repeat(pair.shape[1] // len(down), axis=0), pair[1], pair[0])

        levels, fields = jax.tree.map(choose, both)
        return levels, fields | {"down": down}
