"""lift: a function of dense weights, run on packed ones."""

import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from qjax._ops.einsum import dot_general
from qjax._ops.experts import gather_qmatmul
from qjax._ops.lift.followed import (
    Followed,
    Use,
    indexes_rows,
    is_followed,
    may_be_positions,
    owners_of_rows,
)
from qjax._ops.lift.interpreter import Decoded, follow
from qjax._ops.lift.mutation import Snapshot, store, structure_of
from qjax._ops.take import take
from qjax._ops.trees import map_shared
from qjax.formats.qarray import QArray, is_qarray
from qjax.formats.qarray.axes import Parts
from qjax.formats.qarray.convert import dequantize
from qjax.formats.qarray.floats import has_float_leaves
from qjax.formats.qarray.join import concatenate
from qjax.formats.qarray.reshape import with_rows_stacked
from qjax.formats.qarray.views import copied


def _message(w: "Packed", use: Use) -> str:
    return (
        f"{' and '.join(w.paths)}, {w.weights!r}, is decoded for `{use.what}` at {use.where}. "
        + (use.reason or "Only products, lookups of rows and views run packed.")
        + " Leave that leaf unquantized, or pass dense='allow' to qjax.lift."
    )


def _raise(w: "Packed", use: Use) -> None:
    raise Decoded(_message(w, use))


Reaction = Callable[["Packed", Use], None]
_REACTIONS: dict[str, Reaction] = {
    "warn": lambda w, use: warnings.warn(_message(w, use), stacklevel=1),
    "raise": _raise,
    "allow": lambda w, use: None,
}


def lift(fn: Callable[..., Any], dense: str = "warn") -> Callable[..., Any]:
    """`fn`, which was written for dense arrays, as a function that takes QArrays in their place.

    `fn` is traced at each call, so put `jax.jit` around the result. Its products, lookups of rows,
    views, scales and low-rank updates run packed. Any other use decodes the weights.

    Args:
      fn: any function. QArrays may be anywhere in its arguments, whose other leaves reach it as
        they are. What it stores in them, as a stateful model does, is stored.
      dense: what to do when weights must be decoded: "warn", "raise" or "allow".
    """
    if not callable(fn):
        raise TypeError(f"lift takes a function, such as model.apply, not a {type(fn).__name__}.")
    if dense not in _REACTIONS:
        raise ValueError(f"dense is one of {tuple(_REACTIONS)}, not {dense!r}.")

    def unwrap(leaf: Any) -> Any:
        if isinstance(leaf, Packed):
            return leaf.weights
        return leaf.dense(Use("return", "the function's end")) if is_followed(leaf) else leaf

    def lifted(*args: Any, **kwargs: Any) -> Any:
        # A model that is both a pytree and a function, as in Equinox, holds its own weights.
        given = {"fn": fn, "args": args, "kwargs": kwargs}
        weights: dict[int, Packed] = {}
        for path, leaf in jax.tree.leaves_with_path(given, is_leaf=is_qarray):
            if is_qarray(leaf) and id(leaf) not in weights:
                name = path[0].key + jax.tree_util.keystr(path[1:])
                weights[id(leaf)] = Packed(leaf, (name,), _REACTIONS[dense])
        changes: dict[jax.tree_util.KeyPath, Any] = {}
        structures = []

        def call(arrays: dict[int, jax.Array]) -> Any:
            copies = map_shared(lambda _, leaf: arrays.get(id(leaf), leaf), given)
            before = Snapshot.of(copies)
            result = copies["fn"](*copies["args"], **copies["kwargs"])
            changes.update(before.changes(copies, (), set()))
            structures.append(structure_of(copies))
            return result, list(changes.values())

        result, stored = jax.tree.map(unwrap, follow(call, weights), is_leaf=is_followed)
        store(given, list(zip(changes, stored, strict=True)), *structures)
        return result

    return functools.wraps(fn)(lifted) if inspect.isfunction(fn) else lifted


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed(Followed):
    """A QArray within `lift`.

    Attributes:
      paths: of the arguments that it came from.
      reaction: is told when it must be decoded.
      may_be_positions: whether the last window was, as the function of that name says.
    """

    weights: QArray
    paths: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    reaction: Reaction = dataclasses.field(metadata={"static": True})
    may_be_positions: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def has_gradient(self) -> bool:
        return has_float_leaves(self.weights)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    def _as(self, weights: QArray, **changes: Any) -> Self:
        return dataclasses.replace(self, weights=weights, **changes)

    def transpose(self, axes: Sequence[int]) -> Self:
        return self._as(self.weights.transpose(tuple(axes)))

    def reshape(self, shape: Sequence[int]) -> Self:
        return self._as(self.weights.reshape(tuple(shape)))

    def astype(self, dtype: DTypeLike) -> Self:
        return self._as(self.weights.astype(dtype))

    def window(self, axis: int, index: Any) -> Self | jax.Array:
        w = self.weights.swapaxes(0, axis)
        size, part = _size_and_part(index, len(w))
        of_rows = indexes_rows(self.shape, axis) and 0 not in Parts.of(w).column_axes
        if of_rows and size == 1:
            return take(w.reshape(len(w), -1), [part]).reshape(1, *w.shape[1:]).swapaxes(0, axis)
        # One of several equal parts is a view of a stack, where any other slice is a copy.
        stack = None if part is None else with_rows_stacked(w.reshape(-1, size, *w.shape[1:]))
        picked = w.at[index].get() if stack is None else stack.at[part].get()
        positions = of_rows and may_be_positions(self.shape, axis, index)
        return self._as(picked.swapaxes(0, axis), may_be_positions=positions)

    def pick(self, indices: jax.Array) -> Self | jax.Array:
        w, columns = self.weights, Parts.of(self.weights).column_axes
        if w.ndim == 2 or math.prod(w.shape[axis] for axis in columns) * len(w) == w.size:
            rows = take(w.reshape(len(w), math.prod(w.shape[1:])), indices)
            return rows.reshape(*indices.shape, *w.shape[1:])
        return self._as(w.at[indices].get())

    def join(self, others: Sequence[Self], axis: int) -> Self:
        items = [self, *others]
        return self._as(
            concatenate([item.weights for item in items], axis),
            paths=tuple(dict.fromkeys(path for item in items for path in item.paths)),
            may_be_positions=False,
        )

    def multiply(self, x: jax.Array, on_left: bool, **parameters: Any) -> jax.Array:
        lhs, rhs = (self.weights, x) if on_left else (x, self.weights)
        return dot_general(lhs, rhs, **parameters)

    def route(self, x: jax.Array, sizes: jax.Array, **parameters: Any) -> jax.Array:
        experts = owners_of_rows(sizes, len(x))
        y = gather_qmatmul(x, self.weights.mT, experts[:, None], **parameters)[:, 0]
        return jnp.where(experts[:, None] < len(sizes), y, 0)

    def values(self) -> jax.Array:
        return dequantize(self.weights)

    def dense(self, use: Use) -> jax.Array:
        if not (self.may_be_positions and use.adds):
            self.reaction(self, use)
        return self.values()

    def stackable(self, use: Use) -> Self:
        return self._as(copied(self.weights))


def _size_and_part(index: Any, length: int) -> tuple[int, Any]:
    """A window's size, and which it is of the axis's parts of that size, or None if it is none."""
    if not isinstance(index, slice):
        return index.size, index.start if index.size == 1 else None
    kept = range(length)[index]
    size = len(kept)
    is_part = size == 1 or (size and kept.step == 1 and length % size == kept.start % size == 0)
    return size, kept.start // size if is_part else None
