"""QArray: quantized weights as a pytree."""

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats import registry
from qjax.formats.format import Format
from qjax.formats.layout import LAYOUT_VERSION, TILE, tiles_for
from qjax.formats.vmap_guard import refuse_vmap_within_matrices

Axes = tuple[str, ...]  # The mesh axes that split one axis of an array.
Spec = tuple[Axes, ...]


@dataclasses.dataclass(frozen=True)
class Structure:
    """The static part of a QArray.

    It holds no shape, because `vmap`, `scan` and `shard_map` change the leaves under it.

    Attributes:
      format: how the leaves decode.
      segment_rows: the rows are stored in segments of this many, each padded to whole tiles.
      k_padding: weights that fill up the last block of each row.
      indexed_axes: in a view `stack[i]`, how many of the stored leading axes the index stands for.
      spec: how `shard` split the last stored axes, ending in N and K. Over automatic mesh axes,
        the leaves' types name the mesh but not this.
    """

    format: Format
    segment_rows: int
    k_padding: int = 0
    indexed_axes: int = 0
    spec: Spec = ()

    def serialize(self) -> bytes:
        fields = vars(self) | {"format": self.format.name, "layout": LAYOUT_VERSION}
        return json.dumps(fields).encode()

    @classmethod
    def deserialize(cls, data: bytes) -> "Structure":
        fields = json.loads(data)
        if (layout := fields.pop("layout")) != LAYOUT_VERSION:
            raise ValueError(
                f"This QArray was stored in layout {layout}, but this qjax reads layout "
                f"{LAYOUT_VERSION}. Upgrade qjax."
            )
        format, spec = registry.get(fields.pop("format")), fields.pop("spec")
        return cls(format=format, spec=tuple(map(tuple, spec)), **fields)


@jax.tree_util.register_pytree_with_keys_class
class QArray:
    """Weights `[..., N, K]`, quantized along K and kept packed.

    Make one with `quantize`, `from_bytes` or `load_gguf`. `x @ w.T` and `w @ v` are `qmatmul`.
    `w[i]` is a view of a stack, and rows of a matrix.
    """

    __slots__ = ("_index", "_structure", "_words")
    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    def __init__(self, structure: Structure, words: Mapping[str, Any], index: Any = None) -> None:
        self._structure = structure
        # Each field as [*index.shape, *indexed axes, *visible axes, tiles, words along K, TILE].
        self._words = {field.name: words[field.name] for field in structure.format.fields}
        # In a view: the position along the indexed axes, flattened, and within their range.
        self._index = index

    @property
    def format(self) -> Format:
        return self._structure.format

    @property
    def shape(self) -> tuple[int, ...]:
        structure = self._structure
        field = self.format.block_fields[0]
        stored = np.shape(self._words[field.name])
        outer = np.ndim(self._index) if structure.indexed_axes else 0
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

    def __getstate__(self) -> tuple[bytes, dict[str, Any], Any]:
        return self._structure.serialize(), self._words, self._index

    def __setstate__(self, state: tuple[bytes, dict[str, Any], Any]) -> None:
        structure, self._words, self._index = state
        self._structure = Structure.deserialize(structure)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Structure]:
        # Checkpoints keep only names and arrays, so the names say all that the shapes do not.
        rows, padding = self._structure.segment_rows, self._structure.k_padding
        prefix = f"{self.format.name}_v{LAYOUT_VERSION}_"
        prefix += f"rows{rows}_" if rows % TILE else ""
        prefix += f"pad{padding}_" if padding else ""
        leaves = [(prefix + name, words) for name, words in self._words.items()]
        if self._structure.indexed_axes:
            leaves.append(("view_index", self._index))
        return [(jax.tree_util.DictKey(key), leaf) for key, leaf in leaves], self._structure

    def tree_flatten(self) -> tuple[list[Any], Structure]:
        index = [self._index] if self._structure.indexed_axes else []
        return [*self._words.values(), *index], self._structure

    @classmethod
    def tree_unflatten(cls, structure: Structure, leaves: Iterable[Any]) -> "QArray":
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

    if TYPE_CHECKING:  # These need the kernels, so qjax._operators supplies them.

        @property
        def T(self) -> Any: ...
        @property
        def mT(self) -> Any: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __getitem__(self, index: Any) -> Any: ...
        def __matmul__(self, other: Any) -> jax.Array: ...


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


def stored_matrices(w: QArray) -> dict[str, jax.Array]:
    """All the matrices under `w` as one stack: each field as `[E, tiles, words, TILE]`.

    No weight is copied, which is what makes a view cheap.
    """
    return {
        name: jnp.reshape(a, (math.prod(a.shape[:-3]), *a.shape[-3:]))
        for name, a in checked_words(w).items()
    }


def checked_words(w: QArray) -> dict[str, Any]:
    """The leaves, sure to agree with each other, since a kernel trusts their sizes."""
    format, words = w.format, dict(w._words)
    blocks = (w.shape[-1] + w._structure.k_padding) // format.block_size
    first = words[format.block_fields[0].name]
    refuse_vmap_within_matrices(first)
    outer = first.shape[:-2]
    for field in format.fields:
        a = words[field.name]
        if field.per_row and a.shape[-2:-1] > (field.words,):  # A copy for each shard along K.
            a = words[field.name] = a.reshape(*outer, -1, field.words, TILE).max(axis=-3)
        shape = (*outer, field.words * (1 if field.per_row else blocks), TILE)
        if (a.shape, a.dtype) != (shape, field.dtype):
            raise ValueError(
                f"The leaf {field.name!r} of {w!r} is {a.dtype}{list(a.shape)}, but must be "
                f"{field.dtype}{list(shape)}. Do not cast or cut a QArray's leaves."
            )
    return words


def matrix_ids(w: QArray) -> jax.Array | np.ndarray:
    """Which of `stored_matrices` each matrix of `w` is: int32, of shape `w.shape[:-2]`."""
    leading = w.shape[:-2]
    if not w._structure.indexed_axes:  # A constant, where an iota would be computed at each call.
        return np.arange(math.prod(leading), dtype=np.int32).reshape(leading)
    if not leading:
        return jnp.asarray(w._index)
    outer = np.ndim(w._index)
    stored = w._words[w.format.fields[0].name].shape
    choices = math.prod(stored[outer : outer + w._structure.indexed_axes])
    visible = math.prod(leading[outer:])
    index = jnp.reshape(w._index, (-1, 1))
    first = (np.arange(len(index), dtype=np.int32)[:, np.newaxis] * choices + index) * visible
    return (first + np.arange(visible, dtype=np.int32)[np.newaxis]).reshape(leading)


def materialize(w: QArray) -> QArray:
    """`w` in its plainest form: copied out of its stack if it is a view."""
    if not w._structure.indexed_axes:
        return QArray(w._structure, checked_words(w))
    ids = matrix_ids(w)
    picked = {name: jnp.take(a, ids, axis=0, mode="clip") for name, a in stored_matrices(w).items()}
    spec = w._structure.spec[np.ndim(w._index) - w.ndim :]
    return QArray(dataclasses.replace(w._structure, indexed_axes=0, spec=spec), picked)


def single_view(w: QArray) -> QArray:
    """`w`, copied out if it is a batch of views, as vmap returns: no one stack lies under those."""
    return materialize(w) if np.ndim(w._index) else w


def drop_padding_rows(w: QArray, values: jax.Array, axis: int) -> jax.Array:
    """From `values` with an entry along `axis` for each stored row, those of the real rows."""
    rows = w._structure.segment_rows
    if rows % TILE == 0:
        return values
    axis %= values.ndim
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    values = values.reshape(*before, w.shape[-2] // rows, tiles_for(rows) * TILE, *after)
    values = jax.lax.slice_in_dim(values, 0, rows, axis=axis + 1)
    return values.reshape(*before, w.shape[-2], *after)
