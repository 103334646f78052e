"""QArray: stored weights as a pytree, with an array's operators.

A transpose or reshape is a node around the matrices, so a checkpoint has its axes in leaves' paths.
"""

import dataclasses
import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.lib.array_utils import normalize_axis_index

from qjax.formats import registry
from qjax.formats.qarray import cut, reshape, views
from qjax.formats.qarray.axes import Parts
from qjax.formats.qarray.floats import without_untraced_leaves
from qjax.formats.qarray.indices import Indices, entries_of, is_everything, is_scalar, read_entry
from qjax.formats.qarray.layout import LAYOUT_VERSION, TILE, Words
from qjax.formats.qarray.shard_map_guard import check_any_shard_map, guarded, one_permutation
from qjax.formats.qarray.storage import Storage, ViewIndex
from qjax.formats.qarray.structure import AS_STORED, TRANSPOSED, Arrangement, Structure
from qjax.formats.qarray.vmap_guard import refuse_misread_vmap_axes, refuse_vmap_within_matrices


class Operations:
    """What `@`, `w[rows]` and `set` call. These take QArrays, so `qjax` sets them from above."""

    qmatmul: Callable[..., jax.Array]
    take: Callable[..., jax.Array]
    quantize: Callable[..., "QArray"]


class QArray(Storage):
    """Weights that are quantized along some of their axes, and kept packed.

    Make one with `quantize`, `from_fields`, `from_bytes` or `load_gguf`. `x @ w` and `w @ v` are
    `qmatmul`. `w[i]` is a view of a stack, and rows of a matrix.

    `shape`, `ndim`, `size`, `T`, `mT` and `swapaxes` are as for any array. `format` is its
    `Format`, and `dtype` the type that the weights stand for, and decode to by default.
    """

    __module__ = "qjax.formats.qarray"
    __slots__ = ("_flat",)
    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    # The leaves and the structure. Each call of a jitted function asks every QArray for them.
    _flat: tuple[Iterable[Any], Structure]

    def __init__(
        self,
        structure: Structure,
        words: Words,
        index: ViewIndex | None = None,
        permutation: jax.Array | None = None,
    ) -> None:
        super().__init__(structure, words, index, permutation)
        self._flat = guarded(structure, self._leaves), structure

    def _arranged(self, arrangement: Arrangement) -> "QArray":
        if arrangement == TRANSPOSED:
            return TransposedQArray(self)
        return self if arrangement == AS_STORED else ArrangedQArray(self, arrangement)

    @property
    def nbytes(self) -> int:
        """The memory that these weights take."""
        stored = self._matrices
        words = [stored._words[field.name] for field in self.format.fields]
        matrix = sum(math.prod(a.shape[-3:]) * a.dtype.itemsize for a in words)
        matrix += 4 * stored.shape[-1] * views.is_permuted(stored)
        return math.prod(stored.shape[:-2]) * matrix

    @property
    def T(self) -> "QArray":
        return self.mT if self.ndim == 2 else self.transpose()

    @property
    def mT(self) -> "QArray":
        return TransposedQArray(self) if self._matrices is self else self.swapaxes(-1, -2)

    @property
    def at(self) -> "At":
        """`w.at[index].get()` and `w.at[index].set(values)`, which keep the weights packed."""
        return At(self)

    def transpose(self, *axes: Any) -> "QArray":
        """A view with the axes in another order, as for any array."""
        axes = _as_sequence(axes) if axes not in ((), (None,)) else tuple(range(self.ndim))[::-1]
        return reshape.transpose(self, axes)

    def swapaxes(self, first: int, second: int) -> "QArray":
        axes = list(range(self.ndim))
        first, second = (normalize_axis_index(axis, len(axes)) for axis in (first, second))
        axes[first], axes[second] = second, first
        return reshape.transpose(self, axes)

    def reshape(self, *shape: Any) -> "QArray":
        """A view of another shape, which may not merge the quantized axes with others."""
        return reshape.reshape(self, _as_sequence(shape))

    def astype(self, dtype: DTypeLike) -> "QArray":
        """The same weights, standing for `dtype`. They are rounded to it only when decoded."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"Weights stand for a floating type, not {np.dtype(dtype)}.")
        stored, name = self._matrices, np.dtype(jax.dtypes.canonicalize_dtype(dtype)).name
        return stored._with(stored._words, stored._index, dtype=name)._arranged(self._arrangement)

    def __matmul__(self, v: Any) -> jax.Array:
        if not isinstance(v, jax.Array | np.ndarray | QArray):
            return NotImplemented
        _check_inner_sizes(shape := self.shape, v.shape)
        if len(shape) == 1:
            return (self[np.newaxis] @ v).squeeze(-min(v.ndim, 2))
        x: Any = v
        return Operations.qmatmul(x, self) if v.ndim < 2 else Operations.qmatmul(x.mT, self).mT

    def __rmatmul__(self, x: Any) -> jax.Array:
        shape = self.shape
        _check_inner_sizes(getattr(x, "shape", shape[-2:][:1]), shape)
        if len(shape) == 1:
            return Operations.qmatmul(x, self[np.newaxis]).squeeze(-1)
        return Operations.qmatmul(x, self.mT)

    def __getitem__(self, key: Any) -> Any:
        """`w.at[key].get()`, except that rows of a matrix are decoded, as by `take`."""
        entries, depth = entries_of(key), self.ndim - 2
        if not 0 <= depth < len(entries) or not all(map(is_scalar, entries[:depth])):
            return self.at[entries].get()
        rows, *rest = entries[depth:]
        rest = [] if len(rest) == 1 and is_everything(rest[0]) else rest
        if rows is None or rows is ... or (rest and not is_scalar(rows)):
            return self.at[entries].get()
        matrix = self.at[entries[:depth]].get() if depth else self
        if not isinstance(rows, Indices):
            rows, _ = read_entry(rows, len(matrix), matrix)
        picked = Operations.take(matrix, rows)
        return picked[tuple(rest)] if rest else picked

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        try:
            about, axes = f"shape={self.shape}", Parts.of(self).column_axes
            bits = f", bits={8 * self.nbytes / self.size:.4g}" if self.size else ""
        except (AttributeError, ValueError):  # Tree utilities put anything in the leaves.
            return f"QArray({self.format.name}, leaves={self._matrices._words})"
        if axes != (self.ndim - 1,):
            about += f", axis={axes if len(axes) > 1 else axes[0]}"
        about += "" if self.dtype == np.float32 else f", dtype={self.dtype}"
        return f"QArray({self.format.name}, {about}{bits})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            f"{self!r} does not turn into an array implicitly. Use qjax.dequantize(w) for its "
            "values, qjax.to_bytes(w) for its bytes, x @ w to multiply, or qjax.lift to run code "
            "that was written for arrays."
        )

    def __getstate__(self) -> Any:
        w = without_untraced_leaves(self)
        return w._structure.serialize(), w._words, w._index, w._permutation

    def __setstate__(self, state: Any) -> None:
        structure, *leaves = state
        QArray.__init__(self, Structure.deserialize(structure), *leaves)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        # Checkpoints keep only names and arrays, so the names say all that the shapes do not.
        rows, padding = self._structure.segment_rows, self._structure.k_padding
        prefix = f"{registry.label(self.format)}_v{LAYOUT_VERSION}_"
        prefix += f"rows{rows}_" if rows % TILE else ""
        prefix += f"pad{padding}_" if padding else ""
        prefix += "permuted_" if self._structure.permuted else ""
        leaves: list[tuple[str, Any]] = [
            (prefix + name, words) for name, words in self._words.items()
        ]
        if self._structure.indexed_axes:
            leaves.append(("view_index", self._index))
        if self._structure.permuted:
            leaves.append(("permutation", self._permutation))
        return [(jax.tree_util.DictKey(key), leaf) for key, leaf in leaves], self._structure

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return list(self._flat[0]), self._structure

    @classmethod
    def tree_unflatten(cls, structure: Any, leaves: Iterable[Any]) -> "QArray":
        refuse_misread_vmap_axes(leaves := list(leaves))
        leaves = [_without_stale_mesh(leaf) for leaf in leaves]
        names = [field.name for field in structure.leaf_format.fields]
        for leaf in leaves[: len(structure.format.fields)] + leaves[len(names) :]:
            if isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise TypeError(
                    f"A leaf of a {structure.format.name} QArray became {leaf.dtype}. Its leaves "
                    "are packed bits, which arithmetic and casts destroy. Keep QArrays out of "
                    "optimizers and casts, for example with is_leaf=qjax.is_qarray. To train the "
                    "scales, use qjax.scales."
                )
        index = leaves[len(names)] if structure.indexed_axes else None
        orders = one_permutation(leaves[-1], leaves[0]) if structure.permuted else None
        return cls(structure, dict(zip(names, leaves, strict=False)), index, orders)


class TransposedQArray(QArray):
    """`w.mT` of weights `[..., N, K]`, as is a kernel `[K, N]` that was quantized with `axis=0`."""

    __module__ = "qjax.formats.qarray"
    __slots__ = ("_inner",)

    def __init__(self, mT: QArray) -> None:
        self._inner = mT

    @property
    def mT(self) -> QArray:
        check_any_shard_map()  # JAX flattens this node by reading `mT`.
        return self._inner

    @property
    def _matrices(self) -> QArray:  # type: ignore[override]
        return self._inner

    @property
    def _arrangement(self) -> Arrangement:
        return TRANSPOSED

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, n, k = self._inner.shape
        return (*stack, k, n)

    def __getstate__(self) -> Any:
        return {"mT": self._inner}

    def __setstate__(self, state: Any) -> None:
        self._inner = state["mT"]


@jax.tree_util.register_pytree_with_keys_class
class ArrangedQArray(QArray):
    """Any other transpose or reshape."""

    __module__ = "qjax.formats.qarray"
    __slots__ = ("_inner", "_kept")

    def __init__(self, matrices: QArray, arrangement: Arrangement) -> None:
        self._inner, self._kept = matrices, arrangement

    @property
    def _matrices(self) -> QArray:  # type: ignore[override]
        if moved := self._kept.moved_stack_axes:
            refuse_vmap_within_matrices(next(iter(self._inner._words.values())), moved)
        return self._inner

    @property
    def _arrangement(self) -> Arrangement:
        return self._kept

    @property
    def shape(self) -> tuple[int, ...]:
        return Parts.of(self).shape

    def __getstate__(self) -> Any:
        return self._inner, self._kept

    def __setstate__(self, state: Any) -> None:
        self._inner, self._kept = state

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Arrangement]:
        return [(jax.tree_util.DictKey(str(self._kept)), self._inner)], self._kept

    def tree_flatten(self) -> tuple[list[Any], Arrangement]:
        check_any_shard_map()
        return [self._inner], self._kept

    @classmethod
    def tree_unflatten(cls, arrangement: Any, children: Iterable[Any]) -> QArray:
        [matrices] = children
        refuse_misread_vmap_axes(jax.tree.leaves(matrices), arrangement.moved_stack_axes)
        return cls(matrices, arrangement)


@dataclasses.dataclass(frozen=True)
class At:
    """`w.at`."""

    weights: QArray

    def __getitem__(self, key: Any) -> "Indexed":
        return Indexed(self.weights, key)


@dataclasses.dataclass(frozen=True)
class Indexed:
    """`w.at[key]`."""

    weights: QArray
    key: Any

    def get(self) -> QArray:
        """These weights, packed. As in JAX, indices in an array are clamped to their range."""
        return cut.get(self.weights, entries_of(self.key))

    def set(self, values: Any) -> QArray:
        """The weights with these replaced by `values`: a QArray, or an array, which is quantized.

        As in JAX, `values` broadcast, and those for indices that are out of range are dropped.
        """
        return cut.update(self.weights, entries_of(self.key), values, Operations.quantize)


def is_qarray(leaf: Any) -> bool:
    """Whether `leaf` is a QArray: an `is_leaf=` for tree utilities."""
    return isinstance(leaf, QArray)


def _as_sequence(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """A shape or axes, given as one argument or as several."""
    return tuple(arguments[0]) if len(arguments) == 1 and np.ndim(arguments[0]) else arguments


def _check_inner_sizes(left: tuple[int, ...], right: tuple[int, ...]) -> None:
    if not right or left[-1:] != right[-2:][:1]:
        raise ValueError(
            f"Shapes {left} @ {right} do not match. Weights that are [N, K], as in "
            "GGUF files, multiply as x @ w.T or w @ v."
        )


def _without_stale_mesh(leaf: Any) -> Any:
    """`device_put` to one device leaves the old mesh in an array's type, where products seek it."""
    if (
        isinstance(leaf, jax.Array)
        and not isinstance(leaf, jax.core.Tracer)
        and leaf.committed
        and leaf.sharding.num_devices == 1 < jax.typeof(leaf).sharding.mesh.size
    ):
        return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, [leaf])
    return leaf


jax.tree_util.register_pytree_with_keys(
    QArray, QArray.tree_flatten_with_keys, QArray.tree_unflatten, operator.attrgetter("_flat")
)
jax.export.register_pytree_node_serialization(
    QArray,
    serialized_name="qjax.QArray",
    serialize_auxdata=Structure.serialize,
    deserialize_auxdata=Structure.deserialize,
)
# Pickled tree structures have it as a dataclass.
jax.tree_util.register_dataclass(TransposedQArray, data_fields=["mT"], meta_fields=[])
jax.export.register_pytree_node_serialization(
    TransposedQArray,
    serialized_name="qjax.TransposedQArray",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)
jax.export.register_pytree_node_serialization(
    ArrangedQArray,
    serialized_name="qjax.ArrangedQArray",
    serialize_auxdata=lambda kept: json.dumps(dataclasses.astuple(kept)).encode(),
    deserialize_auxdata=lambda data: Arrangement(*map(tuple, json.loads(data))),
)
