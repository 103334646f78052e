"""What codes can stand for, and how to find the nearest: integers, or the entries of a table."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats.quantizers.groups import Values, clamp


class Alphabet(Protocol):
    def nearest(self, targets: jax.Array, importance: jax.Array) -> tuple[jax.Array, Values]:
        """The levels nearest to `targets`, which are in groups, and the fields that say so."""


@dataclasses.dataclass(frozen=True)
class Integers:
    """The integers from `low` to `high`. A code's bits from `split_at` up go in a second field."""

    low: int
    high: int
    split_at: int | None = None

    def nearest(self, targets: jax.Array, importance: jax.Array) -> tuple[jax.Array, Values]:
        levels = jnp.rint(clamp(targets, self.low, self.high))
        return levels, self.fields(levels.astype(jnp.int32) - self.low)

    def fields(self, codes: jax.Array) -> Values:
        if self.split_at is None:
            return {"codes": codes}
        return {"codes": codes, "high": codes >> self.split_at}


@dataclasses.dataclass(frozen=True)
class Table:
    """A level for each code, in any order."""

    levels: Sequence[float]

    def nearest(self, targets: jax.Array, importance: jax.Array) -> tuple[jax.Array, Values]:
        levels, codes = np.unique(np.asarray(self.levels, np.float32), return_index=True)
        chosen = [nearest_entry(targets, levels, row) for row in (levels, codes.astype(np.int32))]
        return chosen[0], {"codes": chosen[1]}


def nearest_entry(targets: jax.Array, levels: np.ndarray, entries: np.ndarray) -> jax.Array:
    """For each target, the entry of the nearest of the ascending `levels`."""
    chosen = jnp.full(targets.shape, entries[0])
    for (below, above), entry in zip(itertools.pairwise(levels), entries[1:], strict=True):
        chosen = jnp.where(targets > float(below + above) / 2, entry, chosen)
    return chosen
