"""lift: a function of dense weights, run on packed ones."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax.typing import DTypeLike

from qjax._ops.einsum import dot_general
from qjax._ops.lift.followed import Followed, Use, is_followed, is_table
from qjax._ops.lift.interpreter import Decoded, follow
from qjax._ops.take import take
from qjax.formats.qarray import QArray, is_qarray
from qjax.formats.qarray.axes import Parts
from qjax.formats.qarray.convert import dequantize
from qjax.formats.qarray.join import concatenate
from qjax.formats.qarray.reshape import with_rows_stacked
from qjax.formats.qarray.views import copied

_REACTIONS = ("warn", "raise", "allow")


def lift(fn: Callable[..., Any], dense: str = "warn") -> Callable[..., Any]:
    """`fn`, which was written for dense arrays, as a function that takes QArrays in their place.

    `fn` is traced at each call, so put `jax.jit` around the result. Its products, lookups of rows,
    transposes, reshapes, casts and slices run packed. Any other use decodes the weights.

    Args:
      fn: any function. QArrays may be anywhere in its arguments, whose other leaves reach it as
        they are.
      dense: what to do when weights must be decoded: "warn", "raise" or "allow".
    """
    if not callable(fn):
        raise TypeError(f"lift takes a function, such as model.apply, not a {type(fn).__name__}.")
    if dense not in _REACTIONS:
        raise ValueError(f"dense is one of {_REACTIONS}, not {dense!r}.")

    def wrap(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        name = "args" + jax.tree_util.keystr(path[1:]) if path[0].idx == 1 else ""
        name = name or ("kwargs" if path[0].idx else "fn") + jax.tree_util.keystr(path[1:])
        return Packed(leaf, name, dense) if is_qarray(leaf) else leaf

    def unwrap(leaf: Any) -> Any:
        return leaf if not is_followed(leaf) else leaf.values() if leaf.is_lookup else leaf.weights

    def lifted(*args: Any, **kwargs: Any) -> Any:
        # A model that is both a pytree and a function, as in Equinox, holds its own weights.
        given = jax.tree.map_with_path(wrap, (fn, args, kwargs), is_leaf=is_qarray)
        result = follow(lambda fn, args, kwargs: fn(*args, **kwargs), *given)
        return jax.tree.map(unwrap, result, is_leaf=is_followed)

    return functools.update_wrapper(lifted, fn, updated=())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed(Followed):
    """A QArray within `lift`.

    Attributes:
      path: of the argument that it came from.
      reaction: `lift`'s `dense`.
    """

    weights: QArray
    path: str = dataclasses.field(metadata={"static": True})
    reaction: str = dataclasses.field(metadata={"static": True})
    some_rows: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    @property
    def is_lookup(self) -> bool:
        return self.some_rows

    def _as(self, weights: QArray, **changes: Any) -> Self:
        return dataclasses.replace(self, weights=weights, **changes)

    def transpose(self, axes: Sequence[int]) -> Self:
        return self._as(self.weights.transpose(tuple(axes)))

    def reshape(self, shape: Sequence[int]) -> Self:
        return self._as(self.weights.reshape(tuple(shape)))

    def astype(self, dtype: DTypeLike) -> Self:
        return self._as(self.weights.astype(dtype))

    def window(self, axis: int, index: Any) -> Self:
        w, length = self.weights.swapaxes(0, axis), self.shape[axis]
        if isinstance(index, slice):
            kept = range(length)[index]
            size, whole_parts = (
                len(kept),
                kept.step == 1 and not math.gcd(kept.start, length) % max(1, len(kept)),
            )
            part = kept.start // size if whole_parts and size else None
        else:
            size, part = index.size, index.start if index.size == 1 else None
        # One of several equal parts is a view of a stack, where any other slice is a copy.
        parts = (
            None
            if part is None
            else with_rows_stacked(w.reshape(length // size, size, *w.shape[1:]))
        )
        picked = w.at[index].get() if parts is None else parts.at[part].get()
        of_table = is_table(self.shape, axis) and axis not in Parts.of(self.weights).column_axes
        return self._as(picked.swapaxes(0, axis), some_rows=self.some_rows or of_table)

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
            path=" and ".join(dict.fromkeys(item.path for item in items)),
            some_rows=all(item.some_rows for item in items),
        )

    def multiply(self, x: jax.Array, on_left: bool, **parameters: Any) -> jax.Array:
        lhs, rhs = (self.weights, x) if on_left else (x, self.weights)
        return dot_general(lhs, rhs, **parameters)

    def values(self) -> jax.Array:
        return dequantize(self.weights)

    def dense(self, use: Use) -> jax.Array:
        if not self.is_lookup and self.reaction != "allow":
            message = (
                f"{self.path}, {self.weights!r}, is decoded for `{use.what}` at {use.where}. "
                + (use.obstacle or "Only products, lookups of rows and views run packed.")
                + " Leave that leaf unquantized, or pass dense='allow' to qjax.lift."
            )
            if self.reaction == "raise":
                raise Decoded(message)
            warnings.warn(message, stacklevel=1)
        return self.values()

    def stackable(self, use: Use) -> Self | jax.Array:
        return self.values() if self.is_lookup else self._as(copied(self.weights))
