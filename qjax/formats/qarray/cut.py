"""`w.at[index]`: getting and setting rows, or whole blocks of them, while they stay packed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import qjax  # `set` calls up to its quantizers.
from qjax.formats.format import Format
from qjax.formats.qarray import views
from qjax.formats.qarray.axes import Parts, arranged
from qjax.formats.qarray.indices import (
    Indices,
    Selection,
    entries_of,
    is_scalar,
    read_entry,
    select,
)
from qjax.formats.qarray.layout import Words, gathered
from qjax.formats.qarray.rows import tile_and_lane
from qjax.formats.qarray.untiled import PERMUTATION, from_row_words, row_words, without_columns

if TYPE_CHECKING:
    from qjax.formats.qarray.array import QArray


@dataclasses.dataclass(frozen=True)
class At:
    """`w.at`."""

    weights: QArray

    def __getitem__(self, key: Any) -> Indexed:
        return Indexed(self.weights, key)


@dataclasses.dataclass(frozen=True)
class Indexed:
    """`w.at[key]`."""

    weights: QArray
    key: Any

    def get(self) -> QArray:
        """These weights, packed. As in JAX, indices in an array are clamped to their range."""
        return _get(self.weights, entries_of(self.key))

    def set(self, values: Any) -> QArray:
        """The weights with these replaced by `values`: a QArray, or an array, which is quantized.

        As in JAX, `values` broadcast, and those for indices that are out of range are dropped.
        """
        return _set(self.weights, entries_of(self.key), values)


class _Place(NamedTuple):
    """Where some weights are stored.

    Attributes:
      stack, row: the indices of each of their rows, with an axis for each of theirs.
      blocks: `[blocks]` along K, or None for all.
    """

    stack: tuple[Indices, ...]
    row: Indices
    blocks: Indices | None


def _get(w: QArray, entries: tuple[Any, ...]) -> QArray:
    matrices, (first, *rest) = w._matrices, entries
    leads_the_leaves = matrices.ndim - 2 > w._arrangement.moved_stack_axes
    if leads_the_leaves and first is not None and first is not ...:
        index, _ = read_entry(first, len(matrices), w)
        # Beside an array, NumPy would move the axes about.
        if is_scalar(first) and not any(isinstance(e, Indices) and e.ndim for e in rest):
            picked = arranged(views.view(matrices, index), w._arrangement)
            return _get(picked, tuple(rest)) if rest else picked
        if not rest:
            picked = jax.tree.map(lambda a: jnp.asarray(a)[index], views.materialize(matrices))
            return arranged(picked, w._arrangement)
    parts, selection = Parts.of(w), select(entries, w)
    if all(selection.whole):
        return w.reshape(selection.shape)

    place, columns = _place_of(w, selection), _column_axes(parts, selection)
    rank = {axis: place for place, axis in enumerate(parts.row_axes)}
    ranks = [min((rank[a] for a in axes if a in rank), default=-1) for axes in selection.sources]
    rows = sorted((axis for axis, found in enumerate(ranks) if found >= 0), key=ranks.__getitem__)
    if views.is_permuted(w) and any(a.shape[axis] > 1 for a in place.stack for axis in rows):
        raise ValueError(
            f"Each matrix of {w!r} has its own order of columns, so rows of several cannot become "
            "one. Index the stack first, and then the rows."
        )
    words = _gather(views.single_view(parts.matrices), place)
    return from_row_words(w, words, selection.shape, rows, columns)


def _set(w: QArray, entries: tuple[Any, ...], values: Any) -> QArray:
    parts, selection = Parts.of(w), select(entries, w)
    place, columns = _place_of(w, selection), _column_axes(parts, selection)
    if place.blocks is not None and w.format.row_fields:
        raise ValueError(
            f"A row of {w!r} has one scale, so it can only be set whole. Use a format with blocks."
        )
    matrices = parts.matrices
    matrices = views.materialize(matrices) if views.is_view(matrices) else matrices
    if qjax.is_qarray(values):
        words = _packed_rows(w, _aligned(values, selection.shape), selection.shape, columns)
    else:
        values = _aligned(_as_real(values), selection.shape)
        words = _quantized_rows(matrices, place, values, selection.shape, columns)
    return arranged(_scatter(matrices, place, selection.in_range, words), w._arrangement)


def _column_axes(parts: Parts, selection: Selection) -> list[int]:
    """The quantized axes of what is selected."""
    sources = selection.sources
    return [sources.index((axis,)) for axis in parts.column_axes if (axis,) in sources]


def _place_of(w: QArray, selection: Selection) -> _Place:
    parts, positions = Parts.of(w), selection.positions
    row: Any = np.zeros((1,) * len(selection.shape), np.int32)
    for axis, size in zip(parts.row_axes, parts.rows, strict=True):
        row = row * size + positions[axis]
    whole = all(selection.whole[axis] for axis in parts.column_axes)
    blocks = None if whole else _blocks_of(w, selection)
    return _Place(tuple(positions[axis] for axis in parts.stack_axes), row, blocks)


def _blocks_of(w: QArray, selection: Selection) -> Indices:
    parts, size = Parts.of(w), w.format.block_size
    if views.is_permuted(w):
        raise ValueError(
            f"The columns of {w!r} are stored in another order, so it cannot be cut along them. "
            "Requantize it first."
        )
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
    if not (np.array_equal(known, in_blocks) and known.size and _column_axes(parts, selection)):
        raise ValueError(
            f"Along its quantized axes, {w!r} can only be cut into one or more whole blocks of "
            f"{size}. For other parts, index qjax.dequantize(w)."
        )
    return (starts + traced[::size]) // size


def _by_blocks(format: Format, words: Words, place: _Place) -> dict[str, tuple[jax.Array, Any]]:
    """Each field as `[..., tiles, runs, words in a run, TILE]`, and which of the runs are meant."""
    found = {}
    for field in format.fields:
        *outer, count, lanes = (a := words[field.name]).shape
        if field.per_row:  # Weights that are split along K have a copy in each part.
            runs, run = np.arange(count // field.words, dtype=np.int32), field.words
        elif place.blocks is None:
            runs, run = np.zeros(1, np.int32), count
        else:
            runs, run = place.blocks, field.words  # type: ignore[assignment]
        found[field.name] = a.reshape(*outer, count // run, run, lanes), runs
    return found


def _index(matrices: QArray, place: _Place, runs: Indices) -> tuple[Any, ...]:
    """The index into one of `_by_blocks`' arrays that gives `[*shape, runs, words in a run]`."""
    *outer, lane = (a[..., np.newaxis] for a in (*place.stack, *tile_and_lane(matrices, place.row)))
    runs = runs.reshape(*(1 for _ in place.row.shape), -1)
    return (*views.hidden_indices(matrices), *outer, runs, slice(None), lane)


def _whole_sharding(a: jax.Array) -> Any:
    sharding = jax.typeof(a).sharding
    return sharding.update(spec=jax.P()) if any(sharding.spec) else None


@jax.jit
def _gather(matrices: QArray, place: _Place) -> dict[str, jax.Array]:
    place = jax.tree.map(gathered, place)
    words = {}
    for name, (a, runs) in _by_blocks(
        matrices.format, views.checked_words(matrices), place
    ).items():
        picked = a.at[_index(matrices, place, runs)].get(out_sharding=_whole_sharding(a))
        words[name] = jax.lax.collapse(picked, -2)
    if views.is_permuted(matrices):
        outer = next(iter(words.values())).shape[:-1]
        orders = _permutations_at(matrices, place)
        words[PERMUTATION] = jnp.broadcast_to(orders, (*outer, orders.shape[-1]))
    return words


def _permutations_at(matrices: QArray, place: _Place) -> jax.Array:
    orders = gathered(views.permutations_of(matrices))[place.stack]
    return jax.lax.broadcast_to_rank(orders, place.row.ndim + 1)


@jax.jit
def _scatter(matrices: QArray, place: _Place, in_range: Any, words: Words) -> QArray:
    views.checked_words(matrices)
    place, in_range, words = jax.tree.map(gathered, (place, in_range, words))
    place = place._replace(row=jnp.where(in_range, place.row, matrices.shape[-2]))
    updated = {}
    for name, (a, runs) in _by_blocks(matrices.format, matrices._words, place).items():
        *outer, count = words[name].shape
        new = words[name].reshape(*outer, count // a.shape[-2], a.shape[-2])
        sharding = jax.typeof(a).sharding if _whole_sharding(a) else None
        a = a.at[_index(matrices, place, runs)].set(new, mode="drop", out_sharding=sharding)
        updated[name] = a.reshape(matrices._words[name].shape)
    return matrices._with(updated)


def _as_real(values: Any) -> jax.Array:
    array = jnp.asarray(values)
    if jnp.iscomplexobj(array):
        raise TypeError(f"Weights are real, and cannot be set to {array.dtype}.")
    return array.astype(jnp.float32)


def _aligned(values: Any, shape: tuple[int, ...]) -> Any:
    """`values` with as many axes as `shape`, to which they must broadcast."""
    sizes = (1,) * (len(shape) - values.ndim) + values.shape
    while len(sizes) > len(shape) and sizes[0] == 1:
        sizes = sizes[1:]
    if len(sizes) > len(shape) or any(a not in (1, b) for a, b in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"Values of shape {values.shape} do not broadcast to the index's, {shape}."
        )
    return values.reshape(sizes)


def _packed_rows(w: QArray, values: QArray, shape: Sequence[int], columns: list[int]) -> Words:
    def sizes(of: Sequence[int], axes: Sequence[int]) -> list[tuple[int, int]]:
        return [(axis, of[axis]) for axis in axes if of[axis] != 1]

    if (
        values.format is not w.format
        or sizes(values.shape, Parts.of(values).column_axes) != sizes(shape, columns)
        or views.is_permuted(w)
        or views.is_permuted(values)
    ):
        raise ValueError(
            f"{values!r} cannot be copied into {w!r}, which takes the same format, the same "
            "quantized axes, and no permutation of columns. Set qjax.dequantize(values)."
        )
    return row_words(values)


def _quantized_rows(
    matrices: QArray, place: _Place, values: jax.Array, shape: Sequence[int], columns: list[int]
) -> Words:
    rank = len(shape)
    sizes = [shape[axis] if axis in columns else size for axis, size in enumerate(values.shape)]
    outer, k = without_columns(sizes, columns), math.prod(shape[axis] for axis in columns)
    values = jnp.broadcast_to(gathered(values), sizes)
    values = jnp.moveaxis(values, columns, range(rank - len(columns), rank)).reshape(*outer, k)
    if views.is_permuted(matrices):
        values, orders = jnp.broadcast_arrays(values, _permutations_at(matrices, place))
        values = jnp.take_along_axis(values, orders, axis=-1)
    rows = qjax.quantize(values.reshape(-1, k), matrices.format)
    return {name: a.reshape(*values.shape[:-1], a.shape[-1]) for name, a in row_words(rows).items()}
