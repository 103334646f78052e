"""Where the weights that an index selects are stored, and their words read or written there."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats.qarray import views
from qjax.formats.qarray.axes import Parts
from qjax.formats.qarray.indices import Indices, Selection
from qjax.formats.qarray.layout import Words, gathered
from qjax.formats.qarray.rows import tile_and_lane
from qjax.formats.qarray.storage import Storage, Weights
from qjax.formats.qarray.untiled import PERMUTATION


class Place(NamedTuple):
    """Where some weights are stored.

    Attributes:
      stack, row: the indices of each of their rows, with an axis for each of theirs.
      blocks: `[blocks]` along K, or None for all.
    """

    stack: tuple[Indices, ...]
    row: Indices
    blocks: Indices | None


def column_axes_of(parts: Parts, selection: Selection) -> list[int]:
    """The quantized axes of what is selected."""
    sources = selection.sources
    return [sources.index((axis,)) for axis in parts.column_axes if (axis,) in sources]


def place_of(w: Storage, selection: Selection) -> Place:
    parts, positions = Parts.of(w), selection.positions
    row: Any = np.zeros((1,) * len(selection.shape), np.int32)
    for axis, size in zip(parts.row_axes, parts.rows, strict=True):
        row = row * size + positions[axis]
    whole = all(selection.whole[axis] for axis in parts.column_axes)
    blocks = None if whole else _blocks_of(w, selection)
    return Place(tuple(positions[axis] for axis in parts.stack_axes), row, blocks)


def _blocks_of(w: Storage, selection: Selection) -> Indices:
    """Which blocks along K are selected. Raises unless they are whole."""
    parts, size = Parts.of(w), w.format.block_size
    if views.is_permuted(w):
        raise ValueError(
            f"The columns of {w!r} are stored in another order, so it cannot be cut along them. "
            "Requantize it first."
        )
    # Each selected column is the sum of a known part, and of a traced one that is whole blocks.
    known, traced, stride = np.zeros(1, np.int32), jnp.zeros(1, jnp.int32), math.prod(parts.columns)
    for axis, factor in zip(parts.column_axes, parts.columns, strict=True):
        stride //= factor
        at = selection.positions[axis].ravel()
        if selection.by_array[axis] or (isinstance(at, jax.core.Tracer) and stride % size):
            raise ValueError(
                f"Axis {axis} of {w!r} is quantized, so it takes no index array, and a traced "
                f"index only if each step is whole blocks. Reshape it to (blocks, {size}), and "
                "index the first of those."
            )
        if isinstance(at, jax.core.Tracer):
            traced, known = (traced[:, None] + at[None] * stride).ravel(), known.repeat(at.size)
        else:
            known = np.add.outer(known, np.asarray(at) * stride).ravel()
            traced = traced.repeat(at.size)
    starts = known[::size]
    in_blocks = np.add.outer(starts - starts % size, np.arange(size)).ravel()
    in_blocks = in_blocks[in_blocks < math.prod(parts.columns)]  # The last may be partial.
    if not (np.array_equal(known, in_blocks) and known.size and column_axes_of(parts, selection)):
        raise ValueError(
            f"Along its quantized axes, {w!r} can only be cut into one or more whole blocks of "
            f"{size}. For other parts, index qjax.dequantize(w)."
        )
    return (starts + traced[::size]) // size


def _by_blocks(w: Storage, words: Words, place: Place) -> dict[str, tuple[jax.Array, Any]]:
    """Each field as `[..., tiles, runs, words in a run, TILE]`, and which of the runs are meant."""
    found = {}
    for field in w._structure.leaf_format.fields:
        *outer, count, lanes = (a := words[field.name]).shape
        if field.per_row:  # Weights that are split along K have a copy in each part.
            runs, run = np.arange(count // field.words, dtype=np.int32), field.words
        elif place.blocks is None:
            runs, run = np.zeros(1, np.int32), count
        else:
            runs, run = place.blocks, field.words  # type: ignore[assignment]
        found[field.name] = a.reshape(*outer, count // run, run, lanes), runs
    return found


def _index(matrices: Storage, place: Place, runs: Indices) -> tuple[Any, ...]:
    """The index into one of `_by_blocks`' arrays that gives `[*shape, runs, words in a run]`."""
    *outer, lane = (a[..., np.newaxis] for a in (*place.stack, *tile_and_lane(matrices, place.row)))
    runs = runs.reshape(*(1 for _ in place.row.shape), -1)
    return (*views.hidden_indices(matrices), *outer, runs, slice(None), lane)


def _whole_sharding(a: jax.Array) -> Any:
    sharding = jax.typeof(a).sharding
    return sharding.update(spec=jax.P()) if any(sharding.spec) else None


@jax.jit
def gather(matrices: Storage, place: Place) -> dict[str, jax.Array]:
    place = jax.tree.map(gathered, place)
    words, stored = {}, views.checked_words(matrices)
    for name, (a, runs) in _by_blocks(matrices, stored, place).items():
        picked = a.at[_index(matrices, place, runs)].get(out_sharding=_whole_sharding(a))
        words[name] = jax.lax.collapse(picked, -2)
    if views.is_permuted(matrices):
        outer = next(iter(words.values())).shape[:-1]
        orders = permutations_at(matrices, place)
        words[PERMUTATION] = jnp.broadcast_to(orders, (*outer, orders.shape[-1]))
    return words


def permutations_at(matrices: Storage, place: Place) -> jax.Array:
    orders = gathered(views.permutations_of(matrices))[place.stack]
    return jax.lax.broadcast_to_rank(orders, place.row.ndim + 1)


def written_rows(matrices: Storage, place: Place, selection: Selection) -> Place:
    """`place`, with the rows that are not to be written moved past the last.

    Those are out of range, or named again later: a device may write each field in another order.
    """
    place, kept = jax.tree.map(gathered, (place, selection.in_range))
    if any(selection.by_array) and 0 not in selection.shape:
        flat = jnp.ravel_multi_index((*place.stack, place.row), matrices.shape[:-1], mode="clip")
        flat = jnp.where(kept, flat, -1)
        order = jnp.argsort(flat.ravel())
        is_last = jnp.diff(flat.ravel()[order], append=-1) != 0
        kept = kept & jnp.zeros(flat.size, bool).at[order].set(is_last).reshape(flat.shape)
    return place._replace(row=jnp.where(kept, place.row, matrices.shape[-2]))


@jax.jit
def scatter(matrices: Weights, place: Place, words: Words) -> Weights:
    views.checked_words(matrices)
    words = jax.tree.map(gathered, words)
    updated = {}
    for name, (a, runs) in _by_blocks(matrices, matrices._words, place).items():
        *outer, count = words[name].shape
        new = words[name].reshape(*outer, count // a.shape[-2], a.shape[-2])
        sharding = jax.typeof(a).sharding if _whole_sharding(a) else None
        a = a.at[_index(matrices, place, runs)].set(new, mode="drop", out_sharding=sharding)
        updated[name] = a.reshape(matrices._words[name].shape)
    return matrices._with(updated)
