"""Rows of x that each have a matrix of their own, sorted into groups that share one."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_DECODE_COST = 4  # Decoding a matrix takes about as long as multiplying it by this many rows.


@dataclasses.dataclass(frozen=True)
class Routing:
    """A product of x `[rows / uses, 1, k]` and ids `[rows]`, which gives `[rows, 1, n]`.

    The result of a negative id may be anything. In the transpose, such a row counts as zero.

    Attributes:
      matrices: the most that the ids name.
      choices: among how many matrices each id was chosen, counting those on other devices.
      uses: how many consecutive ids share a row of x.
    """

    matrices: int
    choices: int
    uses: int = 1

    def group_size(self, rows: int) -> int:
        """The size that is cheapest if groups are padded.

        A matrix with `load` rows fills `load / size + 1/2` groups, and each costs
        `size + _DECODE_COST`. This is the power of two nearest to where the product is least.
        """
        return 2 ** round(math.log2(math.sqrt(2 * _DECODE_COST * rows / self.choices)))

    def groups(self, rows: int, size: int) -> int:
        """How many the worst ids need."""
        return (rows + min(self.matrices, rows) * (size - 1)) // size


class Routes(NamedTuple):
    """Groups of one size. A matrix's are adjacent, and only its last is padded.

    Attributes:
      ids: each group's matrix. Groups that are not needed come last, and have -1.
      sources: `[groups, size]`: the row in each slot. Padding repeats the row before it.
      before, left: how many of its matrix's rows come before each group, and how many do not.
      slots: where each row is. One with a negative id is past the end.
    """

    ids: jax.Array
    sources: jax.Array
    before: jax.Array
    left: jax.Array
    slots: jax.Array


def sort_into_groups(ids: jax.Array, routing: Routing, size: int) -> Routes:
    rows, groups = len(ids), routing.groups(len(ids), size)
    ranks = jnp.arange(rows, dtype=jnp.int32)
    ids, order = lax.sort_key_val(ids, ranks)
    before = ranks - lax.cummax(jnp.where(ids != jnp.roll(ids, 1), ranks, 0))
    last = lax.cummin(jnp.where(ids != jnp.roll(ids, -1), ranks, rows - 1), reverse=True)
    opens = (ids >= 0) & (before % size == 0)
    group = jnp.where(ids < 0, groups, jnp.cumsum(opens, dtype=jnp.int32) - 1)
    slots = jnp.zeros_like(ranks).at[order].set(group * size + before % size, unique_indices=True)

    first = jnp.full(groups, rows, jnp.int32).at[group].min(ranks, mode="drop")
    is_needed, first = first < rows, jnp.minimum(first, rows - 1)
    members = first[:, None] + lax.broadcasted_iota(jnp.int32, (1, size), 1)
    return Routes(
        ids=jnp.where(is_needed, ids[first], -1),
        sources=order[jnp.minimum(members, last[first][:, None])],
        before=before[first],
        left=jnp.where(is_needed, last[first] + 1 - first, 0),
        slots=slots,
    )


def in_padded_groups(
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    routing: Routing,
    x: jax.Array,
    ids: jax.Array,
    transposed: bool = False,
    size: int | None = None,
) -> jax.Array:
    """`Routing`'s product, by a `multiply` of copies `[groups, size, k]` and the groups' ids."""
    routes = sort_into_groups(ids, routing, size or routing.group_size(len(ids)))
    # Padding reads no row, or whatever it is multiplied by would reach that row's gradient.
    is_row = lax.broadcasted_iota(jnp.int32, routes.sources.shape, 1) < routes.left[:, None]
    sources = jnp.where(is_row, routes.sources // (1 if transposed else routing.uses), len(x))
    y = multiply(x[:, 0].at[sources].get(mode="fill", fill_value=0), routes.ids)
    y = lax.collapse(y, 0, 2).at[routes.slots, None].get(mode="fill", fill_value=0)
    return y.reshape(-1, routing.uses, *y.shape[1:]).sum(1) if transposed else y
