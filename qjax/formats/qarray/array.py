"""QArray: quantized weights as a pytree."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

import qjax  # The operators call up to its kernels.
from qjax.formats.format import Format
from qjax.formats.qarray import views
from qjax.formats.qarray.indices import as_indices
from qjax.formats.qarray.layout import LAYOUT_VERSION, TILE, Words, tiles_for
from qjax.formats.qarray.structure import Structure
from qjax.formats.qarray.vmap_guard import refuse_misread_vmap_axes

ViewIndex = jax.Array | np.ndarray
_State = tuple[bytes, dict[str, jax.Array], ViewIndex | None]


@jax.tree_util.register_pytree_with_keys_class
class QArray:
    """Weights `[..., N, K]`, quantized along K and kept packed.

    Make one with `quantize`, `from_bytes` or `load_gguf`. `x @ w.T` and `w @ v` are `qmatmul`.
    `w[i]` is a view of a stack, and rows of a matrix.
    """

    __module__ = "qjax.formats.qarray"
    __slots__ = ("_index", "_structure", "_words")
    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    _structure: Structure
    # Each field as [*index.shape, *indexed axes, *visible axes, tiles, words along K, TILE].
    _words: dict[str, jax.Array]
    # Only in a view: the position along the indexed axes, flattened, and within their range.
    _index: ViewIndex | None

    def __init__(self, structure: Structure, words: Words, index: ViewIndex | None = None) -> None:
        self._structure = structure
        self._words = {field.name: words[field.name] for field in structure.format.fields}
        self._index = index

    def _with(self, words: Words, index: ViewIndex | None = None, **structure: Any) -> "QArray":
        """A QArray of other leaves, whose structure is this one's but for what is named."""
        return QArray(dataclasses.replace(self._structure, **structure), words, index)

    @property
    def format(self) -> Format:
        return self._structure.format

    @property
    def shape(self) -> tuple[int, ...]:
        structure = self._structure
        field = self.format.block_fields[0]
        stored = np.shape(self._words[field.name])
        outer = 0 if self._index is None else np.ndim(self._index)
        segment_tiles = max(1, tiles_for(structure.segment_rows))
        if (
            len(stored) < outer + structure.indexed_axes + 3
            or stored[-1] != TILE
            or stored[-2] % field.words
            or stored[-3] % segment_tiles
        ):
            raise ValueError(
                f"This {self.format.name} QArray's leaves were cut within a matrix (to {stored}), "
                "as by vmap or scan over its rows. Map over the leading axis of a qjax.stack, "
                "select rows with qjax.take, or split a matrix with qjax.shard."
            )
        n = stored[-3] // segment_tiles * structure.segment_rows
        k = stored[-2] // field.words * self.format.block_size - structure.k_padding
        return (*stored[:outer], *stored[outer + structure.indexed_axes : -3], n, k)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that the weights decode to."""
        return np.dtype(np.float32)

    @property
    def nbytes(self) -> int:
        """The memory that these weights take."""
        matrix = sum(
            math.prod(words.shape[-3:]) * words.dtype.itemsize for words in self._words.values()
        )
        return math.prod(self.shape[:-2]) * matrix

    @property
    def T(self) -> "TransposedQArray":
        _check_matrix(self)
        return self.mT

    @property
    def mT(self) -> "TransposedQArray":
        return TransposedQArray(self)

    def __matmul__(self, v: Any) -> jax.Array:
        if not isinstance(v, jax.Array | np.ndarray):
            return NotImplemented
        return qjax.qmatmul(v, self) if v.ndim < 2 else qjax.qmatmul(v.mT, self).mT

    def __rmatmul__(self, x: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} is [N, K] and multiplies along K: write x @ w.T or w @ v. A kernel that is "
            "[K, N], as in Flax, must be transposed before it is quantized."
        )

    def __getitem__(self, key: Any) -> Any:
        """One integer gives a view of a stack, other indices a copy; of a matrix, decoded rows."""
        first, *rest = (key or (slice(None),)) if isinstance(key, tuple) else (key,)
        if first is None or first is ...:
            raise IndexError(
                f"A QArray is indexed by integers and slices, not by {first}. For its values use "
                "qjax.dequantize, and for Flax layers qjax.nnx.quantize_linears."
            )
        size = len(self)
        if isinstance(first, int | np.integer) and not -size <= first < size:
            raise IndexError(f"Index {first} is out of range for {self!r}.")
        index = as_indices(np.arange(size)[first] if isinstance(first, slice) else first)
        picked: QArray | jax.Array
        if self.ndim == 2:
            picked = qjax.take(self, index)
        elif index.ndim == 0:
            picked = views.view(self, index)
        else:
            picked = jax.tree.map(lambda words: jnp.asarray(words)[index], views.materialize(self))
        if not rest:
            return picked
        if index.ndim:
            raise IndexError(
                "Only a QArray's last index may be a slice or an array. Index in steps."
            )
        return picked[tuple(rest)]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        try:
            return f"QArray({self.format.name}, shape={self.shape})"
        except ValueError:  # Tree utilities put anything in the leaves.
            return f"QArray({self.format.name}, leaves={self._words})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            f"{self!r} does not turn into an array implicitly. Use qjax.dequantize(w) for its "
            "values, qjax.to_bytes(w) for its bytes, or qjax.qmatmul(x, w) to multiply."
        )

    def __getstate__(self) -> _State:
        return self._structure.serialize(), self._words, self._index

    def __setstate__(self, state: _State) -> None:
        structure, self._words, self._index = state
        self._structure = Structure.deserialize(structure)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Structure]:
        # Checkpoints keep only names and arrays, so the names say all that the shapes do not.
        rows, padding = self._structure.segment_rows, self._structure.k_padding
        prefix = f"{self.format.name}_v{LAYOUT_VERSION}_"
        prefix += f"rows{rows}_" if rows % TILE else ""
        prefix += f"pad{padding}_" if padding else ""
        leaves: list[tuple[str, Any]] = [
            (prefix + name, words) for name, words in self._words.items()
        ]
        if self._structure.indexed_axes:
            leaves.append(("view_index", self._index))
        return [(jax.tree_util.DictKey(key), leaf) for key, leaf in leaves], self._structure

    def tree_flatten(self) -> tuple[list[Any], Structure]:
        index = [self._index] if self._structure.indexed_axes else []
        return [*self._words.values(), *index], self._structure

    @classmethod
    def tree_unflatten(cls, structure: Structure, leaves: Iterable[Any]) -> "QArray":
        refuse_misread_vmap_axes(leaves := list(leaves))
        leaves = [_without_stale_mesh(leaf) for leaf in leaves]
        for leaf in leaves:
            if isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise TypeError(
                    f"A leaf of a {structure.format.name} QArray became {leaf.dtype}. Its leaves "
                    "are packed bits, which arithmetic and casts destroy. Keep QArrays out of "
                    "optimizers and casts, for example with is_leaf=qjax.is_qarray."
                )
        names = [field.name for field in structure.format.fields]
        return cls(structure, dict(zip(names, leaves, strict=False)), *leaves[len(names) :])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TransposedQArray:
    """`w.T`: the right side of `x @ w.T`."""

    __module__ = "qjax.formats.qarray"
    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    mT: QArray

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
        return qjax.qmatmul(x, self.mT)

    def __matmul__(self, other: Any) -> NoReturn:
        self.mT.__rmatmul__(other)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self.mT.__array__()


def _check_matrix(w: QArray) -> None:
    if w.ndim != 2:
        raise ValueError(f".T would reverse all the axes of {w!r}. Use .mT for the last two.")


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


jax.export.register_pytree_node_serialization(
    QArray,
    serialized_name="qjax.QArray",
    serialize_auxdata=Structure.serialize,
    deserialize_auxdata=Structure.deserialize,
)


def is_qarray(leaf: Any) -> bool:
    """Whether `leaf` is a QArray: an `is_leaf=` for tree utilities."""
    return isinstance(leaf, QArray)
