"""The matrices under a QArray, and views of a stack that copy none of them."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats.qarray.axes import is_as_stored
from qjax.formats.qarray.layout import TILE, Words, as_one_stack, gathered, word_types
from qjax.formats.qarray.storage import Storage, Weights
from qjax.formats.qarray.vmap_guard import refuse_vmap_within_matrices


def view(w: Weights, index: jax.Array | np.ndarray) -> Weights:
    """`w[index]` for a stack and one int32 that is in range."""
    w = single_view(w)
    if is_view(w):
        index = _index_of(w) * len(w) + index
    if isinstance(index, np.generic):  # Orbax takes an array for a leaf, but no scalar.
        index = np.asarray(index)
    return w._with(w._words, index, indexed_axes=w._structure.indexed_axes + 1)


def is_view(w: Storage) -> bool:
    return bool(w._structure.indexed_axes)


def view_index(w: Any) -> jax.Array | np.ndarray | None:
    """The `i` of `stack[i]`, or None for anything else."""
    return w._matrices._index if isinstance(w, Storage) else None


def _index_of(view: Storage) -> jax.Array | np.ndarray:
    if view._index is None:  # Tree utilities put anything in the leaves.
        raise ValueError(
            "This view of a stack has lost its leaf `view_index`. Keep all its leaves."
        )
    return view._index


def storage_key(w: Storage) -> Hashable:
    """Equal for QArrays of the very same words, as `w` and `w.T` are, while both are alive."""
    matrices = w._matrices
    index = matrices._index
    position = index.tobytes() if isinstance(index, np.ndarray) else id(index)
    return *map(id, matrices._words.values()), position


def hidden_indices(w: Storage) -> tuple[jax.Array, ...]:
    """The position of a single view along each of the stored axes that it hides."""
    if not is_view(w):
        return ()
    sizes = w._words[w.format.fields[0].name].shape[: w._structure.indexed_axes]
    return jnp.unravel_index(_index_of(w), sizes)


def is_permuted(w: Storage) -> bool:
    return w._matrices._structure.permuted


def permutations_of(w: Storage, k_parts: int = 1) -> jax.Array:
    """int32 `[*stack, K]`: which column of the weights each stored column is.

    If `w` is one of `k_parts` along K, they are the columns of the whole.
    """
    stored = w._words[w.format.block_fields[0].name].shape[:-3]
    orders: Any = w._permutation
    if np.shape(orders) != (shape := (*stored, w.shape[-1] * k_parts)):
        raise ValueError(
            f"The leaf `permutation` of {w!r} has the shape {np.shape(orders)}, not {shape}. Cut "
            "it only along the stack's axes. A part that shard_map has split along K can be "
            "multiplied and decoded; cut, join or requantize the whole weights."
        )
    if not is_view(w):
        return jnp.asarray(orders)
    return gathered(jnp.asarray(orders)).reshape(-1, shape[-1]).at[matrix_ids(w)].get(mode="clip")


def in_stored_order(w: Weights) -> Weights:
    """`w` less its permutation: with its columns in the order that they are stored in."""
    return w._with(w._words, w._index, permuted=False)


def is_whole_matrix(w: Storage) -> bool:
    """Whether `w` is one matrix whose leaves are just its own tiles, in order."""
    if not is_as_stored(w) or is_permuted(w):
        return False
    return w.ndim == 2 and not is_view(w) and len(w) == w._structure.segment_rows


def leaves_by_field(w: Storage) -> Words:
    """The leaves as they are, unchecked. Within a kernel they are refs."""
    return w._words


def stored_matrices(w: Storage) -> dict[str, jax.Array]:
    """All the matrices under `w` as one stack: each field as `[E, tiles, words, TILE]`.

    No weight is copied, which is what makes a view cheap.
    """
    return {name: as_one_stack(words) for name, words in checked_words(w).items()}


def checked_words(w: Storage) -> dict[str, jax.Array]:
    """The leaves, sure to agree with each other, since a kernel trusts their sizes."""
    format, words = w._structure.leaf_format, dict(w._words)
    k = w.shape[-1]
    first = words[format.block_fields[0].name]
    refuse_vmap_within_matrices(first)
    outer = first.shape[:-2]
    expected = word_types(format, (*outer[:-1], outer[-1] * TILE, k))
    for field in format.fields:
        a = words[field.name]
        if field.per_row and a.shape[-2:-1] > (field.words,):  # A copy for each shard along K.
            a = words[field.name] = a.reshape(*outer, -1, field.words, TILE).max(axis=-3)
        shape = expected[field.name].shape
        if (a.shape, a.dtype) != (shape, field.word_dtype):
            raise ValueError(
                f"The leaf {field.name!r} of {w!r} is {a.dtype}{list(a.shape)}, but must be "
                f"{field.word_dtype}{list(shape)}. Do not cast or cut a QArray's leaves."
            )
    return words


def matrix_ids(w: Storage) -> jax.Array | np.ndarray:
    """Which of `stored_matrices` each matrix of `w` is: int32, of shape `w.shape[:-2]`."""
    leading = w.shape[:-2]
    if not is_view(w):  # A constant, where an iota would be computed at each call.
        return np.arange(math.prod(leading), dtype=np.int32).reshape(leading)
    if not leading:
        return jnp.asarray(_index_of(w))
    outer = np.ndim(_index_of(w))
    stored = w._words[w.format.fields[0].name].shape
    choices = math.prod(stored[outer : outer + w._structure.indexed_axes])
    visible = math.prod(leading[outer:])
    index = jnp.reshape(_index_of(w), (-1, 1))
    first = (np.arange(len(index), dtype=np.int32)[:, np.newaxis] * choices + index) * visible
    return (first + np.arange(visible, dtype=np.int32)[np.newaxis]).reshape(leading)


def materialize(w: Weights) -> Weights:
    """`w` in its plainest form: copied out of its stack if it is a view."""
    orders = permutations_of(w) if is_permuted(w) else None
    if not is_view(w):
        return w._with(checked_words(w))
    ids = matrix_ids(w)
    picked = {name: jnp.take(a, ids, axis=0, mode="clip") for name, a in stored_matrices(w).items()}
    spec = w._structure.spec[np.ndim(_index_of(w)) - w.ndim :]
    return w._with(picked, None, orders, indexed_axes=0, spec=spec)


def copied(w: Weights) -> Weights:
    """Any QArray, with its matrices materialized."""
    return materialize(w._matrices)._arranged(w._arrangement)


def with_stack(w: Weights, stack: tuple[int, ...], tiles: int, **structure: Any) -> Weights:
    """`w`'s tiles, in their order, as a `stack` of matrices of so many `tiles`."""
    w = single_view(w)
    depth, orders = w._structure.indexed_axes, w._permutation

    def restack(a: jax.Array, *last: int) -> jax.Array:
        return a.reshape(*a.shape[:depth], *stack, *last)

    words = {name: restack(a, tiles, *a.shape[-2:]) for name, a in w._words.items()}
    if orders is not None:
        copies = math.prod(stack) // max(1, math.prod(w.shape[:-2]))
        orders = restack(jnp.repeat(jnp.expand_dims(orders, -2), copies, -2), w.shape[-1])
    return w._with(words, w._index, orders, **structure)


def single_view(w: Weights) -> Weights:
    """`w`, copied out if it is a batch of views, as vmap returns: no one stack lies under those."""
    return materialize(w) if is_view(w) and np.ndim(_index_of(w)) else w
