"""`w.at[index]`: getting and setting rows, or whole blocks of them, while they stay packed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax.formats.format import Format
from qjax.formats.qarray import views
from qjax.formats.qarray.axes import Parts
from qjax.formats.qarray.floats import has_float_leaves, with_float_leaves
from qjax.formats.qarray.indices import Indices, is_scalar, read_entry, select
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
from qjax.formats.qarray.reshape import reshape
from qjax.formats.qarray.storage import Storage, Weights
from qjax.formats.qarray.untiled import from_row_words, row_words, without_columns

Quantizer = Callable[[jax.Array, Format], Storage]


def get(w: Weights, entries: tuple[Any, ...]) -> Weights:
    matrices, (first, *rest) = w._matrices, entries
    leads_the_leaves = matrices.ndim - 2 > w._arrangement.moved_stack_axes
    if leads_the_leaves and first is not None and first is not ...:
        index, _ = read_entry(first, len(matrices), w)
        # Beside an array, NumPy would move the axes about.
        if is_scalar(first) and not any(isinstance(e, Indices) and e.ndim for e in rest):
            picked = views.view(matrices, index)._arranged(w._arrangement)
            return get(picked, tuple(rest)) if rest else picked
        if not rest:
            picked = jax.tree.map(lambda a: jnp.asarray(a)[index], views.materialize(matrices))
            return picked._arranged(w._arrangement)
    parts, selection = Parts.of(w), select(entries, w)
    if all(selection.whole):
        return reshape(w, selection.shape)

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


def update(w: Weights, entries: tuple[Any, ...], values: Any, quantize: Quantizer) -> Weights:
    parts, selection = Parts.of(w), select(entries, w)
    place, columns = place_of(w, selection), column_axes_of(parts, selection)
    if place.blocks is not None and w.format.row_fields:
        raise ValueError(
            f"A row of {w!r} has one scale, so it can only be set whole. Use a format with blocks."
        )
    matrices = parts.matrices
    matrices = views.materialize(matrices) if views.is_view(matrices) else matrices
    is_traced = any(isinstance(a, Storage) and has_float_leaves(a) for a in (w, values))

    def alike(weights: Any) -> Any:
        return with_float_leaves(weights) if is_traced else weights

    if isinstance(values, Storage):
        values = reshape(values, _aligned(values.shape, selection.shape))
        words = _packed_rows(w, alike(values), selection.shape, columns)
    else:
        values = _as_real(values)
        values = values.reshape(_aligned(values.shape, selection.shape))
        rows = _dense_rows(matrices, place, values, selection.shape, columns)
        words = row_words(alike(quantize(rows.reshape(-1, rows.shape[-1]), w.format)))
        words = {name: a.reshape(*rows.shape[:-1], a.shape[-1]) for name, a in words.items()}
    updated = scatter(alike(matrices), written_rows(matrices, place, selection), words)
    return updated._arranged(w._arrangement)


def _as_real(values: Any) -> jax.Array:
    array = jnp.asarray(values)
    if jnp.iscomplexobj(array):
        raise TypeError(f"Weights are real, and cannot be set to {array.dtype}.")
    return array.astype(jnp.float32)


def _aligned(given: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The values' shape with as many axes as `shape`, to which it must broadcast."""
    sizes = (1,) * (len(shape) - len(given)) + given
    while len(sizes) > len(shape) and sizes[0] == 1:
        sizes = sizes[1:]
    if len(sizes) > len(shape) or any(a not in (1, b) for a, b in zip(sizes, shape, strict=True)):
        raise ValueError(f"Values of shape {given} do not broadcast to the index's, {shape}.")
    return sizes


def _packed_rows(w: Storage, values: Storage, shape: Sequence[int], columns: list[int]) -> Words:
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


def _dense_rows(
    matrices: Storage, place: Place, values: jax.Array, shape: Sequence[int], columns: list[int]
) -> jax.Array:
    rank = len(shape)
    sizes = [shape[axis] if axis in columns else size for axis, size in enumerate(values.shape)]
    outer, k = without_columns(sizes, columns), math.prod(shape[axis] for axis in columns)
    values = jnp.broadcast_to(gathered(values), sizes)
    values = jnp.moveaxis(values, columns, range(rank - len(columns), rank)).reshape(*outer, k)
    if views.is_permuted(matrices):
        values, orders = jnp.broadcast_arrays(values, permutations_at(matrices, place))
        values = jnp.take_along_axis(values, orders, axis=-1)
    return values
