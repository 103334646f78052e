"""stack, concatenate and split: weights joined and parted while they stay packed."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from qjax.formats.qarray.array import QArray
from qjax.formats.qarray.axes import Parts, is_as_stored
from qjax.formats.qarray.floats import has_float_leaves, with_float_leaves
from qjax.formats.qarray.layout import TILE
from qjax.formats.qarray.shard import is_sharded
from qjax.formats.qarray.untiled import PERMUTATION, from_row_words, row_words
from qjax.formats.qarray.views import copied, is_permuted


def stack(ws: Iterable[QArray], axis: int = 0) -> QArray:
    """Weights of one format and shape along a new `axis`, like `jnp.stack`."""
    ws = _of_one_format("stack", ws)
    axis = normalize_axis_index(axis, ws[0].ndim + 1)
    for position, w in enumerate(ws):
        if w.shape != ws[0].shape:
            raise ValueError(
                f"A stack has one shape, but item 0 is {ws[0]!r} and item {position} is {w!r}. "
                "Keep these in a list."
            )
    ws = list(map(copied, ws))
    if len({jax.tree.structure(w) for w in ws}) == 1:
        # Among the leading axes, the new one is stored where it belongs, for vmap and scan.
        leading = ws[0]._matrices.ndim - 2 - ws[0]._arrangement.moved_stack_axes
        stored = axis if axis <= leading and not is_sharded(ws[0]) else 0
        joined = jax.tree.map(lambda *leaves: jnp.stack(leaves, stored), *ws)
    elif any(map(is_sharded, ws)):
        raise ValueError("These weights are sharded differently. Stack first, then qjax.shard.")
    else:
        stored, joined = 0, concatenate([w[np.newaxis] for w in ws])
    order = [other for other in range(joined.ndim) if other != stored]
    return joined.transpose(*order[:axis], stored, *order[axis:])


def concatenate(ws: Iterable[QArray], axis: int = 0) -> QArray:
    """Weights of one format, joined along `axis` like `jnp.concatenate`.

    All are quantized along the same axes. If they are joined along one of those, each but the last
    is whole blocks.
    """
    ws = _of_one_format("concatenate", ws)
    axis = normalize_axis_index(axis, ws[0].ndim)
    sizes = [(*w.shape[:axis], *w.shape[axis + 1 :], w.ndim) for w in ws]
    if len(set(sizes)) > 1:
        position = next(place for place, size in enumerate(sizes) if size != sizes[0])
        raise ValueError(
            f"To be joined along axis {axis}, weights must agree in their other axes, but item 0 "
            f"is {ws[0]!r} and item {position} is {ws[position]!r}."
        )
    shape = (*ws[0].shape[:axis], sum(w.shape[axis] for w in ws), *ws[0].shape[axis + 1 :])
    if axis == len(shape) - 2 and all(map(_is_whole_tiles, ws)):  # Then no row changes its lane.
        words = jax.tree.map(lambda *a: jnp.concatenate(a, -3), *(copied(w)._words for w in ws))
        return ws[0]._with(words, segment_rows=shape[axis], indexed_axes=0)
    # An axis of size 1 could be of any kind, so the longest item says what `axis` is.
    model = Parts.of(max(ws, key=lambda w: (w.shape[axis] != 1, w.shape[axis])))
    columns = [a for a in model.column_axes if shape[a] != 1] or model.column_axes[-1:]
    for position, w in enumerate(ws):
        own = [a for a in Parts.of(w).column_axes if w.shape[a] != 1]
        if own != [a for a in columns if w.shape[a] != 1]:
            raise ValueError(
                f"Item {position}, {w!r}, is quantized along other axes than {model.joined()!r}. "
                "Requantize it with qjax.quantize(w, format, axis=...)."
            )
    rows = [a for a in model.row_axes if model.shape[a] != 1] or model.row_axes[:1]
    pieces = [row_words(w) for w in ws]
    if axis in columns:
        _check_whole_blocks(ws, axis, columns)
    elif axis in rows and PERMUTATION in pieces[0]:
        _check_one_permutation(pieces, axis)
    along = -1 if axis in columns else axis
    words = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, along), *pieces)
    return from_row_words(ws[0], words, shape, rows, columns)


def split(w: QArray, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[QArray]:
    """`w` in equal sections, or cut at these indices, like `jnp.split`. Each part is packed."""
    if not isinstance(w, QArray):
        raise TypeError(f"split takes a QArray, not a {type(w).__name__}. Use jnp.split.")
    axis = normalize_axis_index(axis, w.ndim)
    size, given = w.shape[axis], np.asarray(indices_or_sections).tolist()
    if isinstance(given, list):
        ends = [0, *map(operator.index, given), size]
    elif operator.index(given) < 1 or size % given:
        raise ValueError(f"Axis {axis} of {w!r} does not divide into {given} equal sections.")
    else:
        ends = [size // given * section for section in range(given + 1)]
    before = [slice(None)] * axis
    return [w.at[*before, start:stop].get() for start, stop in itertools.pairwise(ends)]


def _of_one_format(function: str, items: Iterable[Any]) -> list[QArray]:
    """`items` as a list, all standing for the type that theirs promote to."""
    if not (ws := list(items)):
        raise ValueError(f"{function} needs at least one QArray.")
    first = ws[0]
    for position, w in enumerate(ws):
        if not isinstance(w, QArray):
            raise TypeError(
                f"{function} takes QArrays, but item {position} is a {type(w).__name__}. Use "
                f"jnp.{function} for plain arrays."
            )
        if w.format is not first.format and w.format.name == first.format.name:
            raise ValueError(
                f"Items 0 and {position} have different declarations of {w.format.name!r}, which "
                "was registered again. Make them with the same one."
            )
        if w.format is not first.format:
            raise ValueError(
                f"{function} takes one format, but item 0 is {first!r} and item {position} is "
                f"{w!r}. Keep these in a list, or requantize with qjax.quantize."
            )
        if is_permuted(w) != is_permuted(first):
            raise ValueError(
                f"Of items 0 and {position}, only one has its columns stored in another order. "
                "Keep these in a list, or requantize with qjax.quantize."
            )
    if any(map(has_float_leaves, ws)):
        ws = list(map(with_float_leaves, ws))
    dtype = jnp.result_type(*(w.dtype for w in ws))
    return [w.astype(dtype) for w in ws]


def _is_whole_tiles(w: QArray) -> bool:
    if not is_as_stored(w) or is_permuted(w) or is_sharded(w):
        return False
    return w._structure.segment_rows % TILE == 0


def _check_whole_blocks(ws: list[QArray], axis: int, columns: Sequence[int]) -> None:
    format = ws[0].format
    if len(ws) > 1 and (format.row_fields or is_permuted(ws[0])):
        raise ValueError(
            f"Each row of {ws[0]!r} has a scale or an order of columns of its own, so rows cannot "
            "be joined end to end. Join the dense weights, and quantize the result."
        )
    if len(ws) > 1 and (
        axis != columns[0] or any(w._matrices.shape[-1] % format.block_size for w in ws[:-1])
    ):
        raise ValueError(
            f"Joining {ws[0]!r} and the others along axis {axis} would cut into blocks of "
            f"{format.block_size}. Of the quantized axes, only the first can be joined, and each "
            "item but the last must be whole blocks."
        )


def _check_one_permutation(pieces: list[dict[str, jax.Array]], axis: int) -> None:
    firsts = [
        jax.lax.slice_in_dim(a, 0, min(1, a.shape[axis]), axis=axis)
        for a in (p[PERMUTATION] for p in pieces)
    ]
    orders = jnp.concatenate(firsts, axis)
    same = (orders == jnp.roll(orders, 1, axis)).all()
    if len(pieces) > 1 and (isinstance(same, jax.core.Tracer) or not same):
        raise ValueError(
            "Rows can be joined only if their columns are stored in the same order, which can be "
            "seen only outside jit. Keep these weights in a list."
        )
