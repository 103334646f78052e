"""QArray's operators. They need the kernels, which lie above the class, so they are added here."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from qjax._qmatmul import qmatmul
from qjax._stack import view
from qjax._take import as_indices, take
from qjax.formats.qarray import QArray, materialize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TransposedQArray:
    """`w.T`: the right side of `x @ w.T`."""

    mT: QArray
    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    @property
    def T(self) -> QArray:
        _check_matrix(self.mT)
        return self.mT

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, n, k = self.mT.shape
        return (*leading, k, n)

    @property
    def ndim(self) -> int:
        return self.mT.ndim

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.mT.dtype

    def __rmatmul__(self, x: Any) -> jax.Array:
        return qmatmul(x, self.mT)

    def __matmul__(self, other: Any) -> NoReturn:
        _refuse_sum_over_rows(self.mT, other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self.mT.__array__()


def _check_matrix(w: QArray) -> None:
    if w.ndim != 2:
        raise ValueError(f".T would reverse all the axes of {w!r}. Use .mT for the last two.")


def _transpose(w: QArray) -> TransposedQArray:
    _check_matrix(w)
    return TransposedQArray(w)


def _matmul(w: QArray, v: Any) -> jax.Array:
    if not isinstance(v, jax.Array | np.ndarray):
        return NotImplemented
    return qmatmul(v, w) if v.ndim < 2 else qmatmul(v.mT, w).mT


def _refuse_sum_over_rows(w: QArray, other: Any) -> NoReturn:
    raise TypeError(
        f"{w!r} is [N, K] and multiplies along K: write x @ w.T or w @ v. A kernel that is "
        "[K, N], as in Flax, must be transposed before it is quantized."
    )


def _getitem(w: QArray, key: Any) -> QArray | jax.Array:
    """One integer gives a view of a stack, other indices a copy; of a matrix, decoded rows."""
    first, *rest = (key or (slice(None),)) if isinstance(key, tuple) else (key,)
    if first is None or first is ...:
        raise IndexError(
            f"A QArray is indexed by integers and slices, not by {first}. For its values use "
            "qjax.dequantize, and for Flax layers qjax.nnx.quantize_linears."
        )
    size = len(w)
    if isinstance(first, int | np.integer) and not -size <= first < size:
        raise IndexError(f"Index {first} is out of range for {w!r}.")
    index = as_indices(np.arange(size)[first] if isinstance(first, slice) else first)
    picked: QArray | jax.Array
    if w.ndim == 2:
        picked = take(w, index)
    elif index.ndim == 0:
        picked = view(w, index)
    else:
        picked = jax.tree.map(lambda words: jnp.asarray(words)[index], materialize(w))
    if not rest:
        return picked
    if index.ndim:
        raise IndexError("Only a QArray's last index may be a slice or an array. Index in steps.")
    return picked[tuple(rest)]


def _iterate(w: QArray) -> Iterator[QArray | jax.Array]:
    return (_getitem(w, index) for index in range(len(w)))


_OPERATORS = {
    "T": property(_transpose),
    "mT": property(TransposedQArray),
    "__matmul__": _matmul,
    "__rmatmul__": _refuse_sum_over_rows,
    "__getitem__": _getitem,
    "__iter__": _iterate,
}
for _name, _operator in _OPERATORS.items():
    setattr(QArray, _name, _operator)
