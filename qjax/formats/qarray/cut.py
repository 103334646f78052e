"""`w.at[index]`: getting and setting rows, or whole blocks of them, while they stay packed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

import qjax  # `set` calls up to its quantizers.
from qjax.formats.qarray import views
from qjax.formats.qarray.axes import Parts, arranged
from qjax.formats.qarray.indices import (
    Indices,
    entries_of,
    is_scalar,
    read_entry,
    select,
)
from qjax.formats.qarray.layout import Words, gathered
from qjax.formats.qarray.place import (
    Place,
    column_axes_of,
    gather,
    permutations_at,
    place_of,
    scatter,
    written_rows,
)
from qjax.formats.qarray.untiled import from_row_words, row_words, without_columns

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

    place, columns = place_of(w, selection), column_axes_of(parts, selection)
    # The result's rows are the axes that come from rows, in the order that those are stored in.
    rank = {axis: number for number, axis in enumerate(parts.row_axes)}
    ranks = [min((rank[a] for a in axes if a in rank), default=-1) for axes in selection.sources]
    rows = sorted((axis for axis, found in enumerate(ranks) if found >= 0), key=ranks.__getitem__)
    if views.is_permuted(w) and any(a.shape[axis] > 1 for a in place.stack for axis in rows):
        raise ValueError(
            f"Each matrix of {w!r} has its own order of columns, so rows of several cannot become "
            "one. Index the stack first, and then the rows."
        )
    words = gather(views.single_view(parts.matrices), place)
    return from_row_words(w, words, selection.shape, rows, columns)


def _set(w: QArray, entries: tuple[Any, ...], values: Any) -> QArray:
    parts, selection = Parts.of(w), select(entries, w)
    place, columns = place_of(w, selection), column_axes_of(parts, selection)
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
    updated = scatter(matrices, written_rows(matrices, place, selection), words)
    return arranged(updated, w._arrangement)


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
    matrices: QArray, place: Place, values: jax.Array, shape: Sequence[int], columns: list[int]
) -> Words:
    rank = len(shape)
    sizes = [shape[axis] if axis in columns else size for axis, size in enumerate(values.shape)]
    outer, k = without_columns(sizes, columns), math.prod(shape[axis] for axis in columns)
    values = jnp.broadcast_to(gathered(values), sizes)
    values = jnp.moveaxis(values, columns, range(rank - len(columns), rank)).reshape(*outer, k)
    if views.is_permuted(matrices):
        values, orders = jnp.broadcast_arrays(values, permutations_at(matrices, place))
        values = jnp.take_along_axis(values, orders, axis=-1)
    rows = qjax.quantize(values.reshape(-1, k), matrices.format)
    return {name: a.reshape(*values.shape[:-1], a.shape[-1]) for name, a in row_words(rows).items()}
