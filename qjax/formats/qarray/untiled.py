"""A QArray's words row by row, in which form rows can be picked and joined like any array's.

Each field is then `[*shape, words along K]`, where the quantized axes of `shape` have the size 1.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from qjax.formats.qarray.axes import Parts, inverse, is_as_stored
from qjax.formats.qarray.layout import Words, gathered
from qjax.formats.qarray.rows import drop_padding_rows, in_tiles
from qjax.formats.qarray.storage import Storage, Weights
from qjax.formats.qarray.structure import Sizes
from qjax.formats.qarray.views import is_permuted, materialize

PERMUTATION = "order of columns"  # Beside the fields: each row's, if the weights have one.


def without_columns(shape: Sequence[int], column_axes: Sequence[int]) -> Sizes:
    return tuple(1 if axis in column_axes else size for axis, size in enumerate(shape))


@jax.jit
def row_words(w: Storage) -> dict[str, jax.Array]:
    parts = Parts.of(w)
    matrices = materialize(parts.matrices)
    by_row = {
        name: drop_padding_rows(matrices, lax.collapse(a.swapaxes(-1, -2), -3, -1), axis=-2)
        for name, a in jax.tree.map(gathered, matrices._words).items()
    }
    if matrices._permutation is not None:
        each_row = jnp.expand_dims(gathered(matrices._permutation), -2)
        by_row[PERMUTATION] = jnp.broadcast_to(each_row, matrices.shape)
    outer = (*parts.factors[: -len(parts.columns)], *(1 for _ in parts.columns))
    return {
        name: a.reshape(*outer, a.shape[-1]).transpose(*parts.order, len(outer))
        for name, a in by_row.items()
    }


def from_row_words(
    like: Weights, words: Words, shape: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> Weights:
    """Weights of `shape`, in `like`'s format and dtype, with these axes as `rows` and `columns`.

    The other axes are the stack. If no axis is among `rows`, the stack's last is.
    """
    stack = [axis for axis in range(len(shape)) if axis not in (*rows, *columns)]
    if not rows and PERMUTATION not in words:
        stack, rows = stack[:-1], stack[-1:]
    stored = (*stack, *rows, *columns)
    sizes = [tuple(shape[axis] for axis in axes) for axes in (stack, rows, columns)]
    n, k = math.prod(sizes[1]), math.prod(sizes[2])
    leaves = _tiled(words, stored, (*sizes[0], n))
    orders, padding = leaves.get(PERMUTATION), -k % like.format.block_size
    matrices = like._matrices._with(
        leaves, None, orders, segment_rows=n, k_padding=padding, indexed_axes=0, spec=()
    )
    return Parts(matrices, sizes[1], sizes[2], inverse(stored)).joined()


@functools.partial(jax.jit, static_argnums=(1, 2))
def _tiled(words: Mapping[str, jax.Array], stored: Sizes, outer: Sizes) -> dict[str, jax.Array]:
    def tile(name: str, a: jax.Array) -> jax.Array:
        by_row = a.transpose(*stored, len(stored)).reshape(*outer, a.shape[-1])
        if name != PERMUTATION:
            return in_tiles(by_row, outer[-1])
        return by_row[..., :1, :].sum(-2, dtype=jnp.int32)  # The first row's, if there is one.

    return {name: tile(name, a) for name, a in words.items()}


def as_stored(w: Weights) -> Weights:
    """`w`, of two axes or more, stored as `[..., N, K]`: copied, if it is not so already."""
    if is_as_stored(w):
        return w
    check_rows_come_last(w)
    parts, shape = Parts.of(w), w.shape
    pieces = math.prod(parts.columns[:-1])
    words = {
        name: a.reshape(*shape[:-1], a.shape[-1] // pieces) for name, a in row_words(w).items()
    }
    words = {name: jnp.expand_dims(a, -2) for name, a in words.items()}
    mixed = w.ndim - 2 in parts.stack_axes and is_permuted(w) and shape[-2] > 1
    if mixed:
        raise ValueError(f"The rows of {w!r} have different orders of columns. Transpose it back.")
    return from_row_words(w, words, shape, [w.ndim - 2], [w.ndim - 1])


def check_rows_come_last(w: Storage) -> None:
    """Raises unless each run of `w` along its last axis is a whole row of its format."""
    parts, format = Parts.of(w), w.format
    axes = [axis for axis in parts.column_axes if w.shape[axis] != 1] or parts.column_axes[-1:]
    others = [size for axis, size in enumerate(w.shape) if axis > axes[0] and axis not in axes]
    if axes[-1] != w.ndim - 1 or list(axes) != sorted(axes) or math.prod(others) != 1:
        order = ", ".join(map(str, parts.stored_axes))
        raise ValueError(
            f"{w!r} is not quantized along its last axis, as bytes and fields are. Take "
            f"w.transpose({order}), or requantize it with qjax.quantize(w, {format.name!r})."
        )
    if len(axes) > 1 and (format.row_fields or is_permuted(w) or w.shape[-1] % format.block_size):
        raise ValueError(
            f"The last axis of {w!r} is only part of a row. Merge the quantized axes with reshape."
        )
