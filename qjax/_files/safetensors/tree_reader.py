"""Reads the leaves of a tree that was saved with no scheme."""

import collections
import math
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax._files.model import Listing, Model, on_device
from qjax._files.safetensors import tree_format
from qjax._files.safetensors.header import MAX_RANK, Entry, is_size
from qjax._files.safetensors.tree_format import TEXT_ERRORS, Record
from qjax._files.safetensors.writer import bytes_of
from qjax._files.source import reading
from qjax.formats import registry
from qjax.formats.format import Format
from qjax.formats.qarray import QArray, repack
from qjax.formats.qarray.axes import Parts
from qjax.formats.qarray.checks import check_extent
from qjax.formats.qarray.convert import from_stored

_CHECKED_BYTES = 1 << 18  # Read at once for a checksum.
_MOST_FACTORS = 4 * MAX_RANK
_ARRAY_TYPES = ("array", "numpy", "numpy_scalar")
_PYTHON_TYPES = ("bool", "int", "float", "complex", "str", "bytes")


def is_saved_tree(entries: Mapping[str, Entry]) -> bool:
    return any(tree_format.is_ours(entry.metadata) for entry in entries.values())


class SavedTree(Model):
    _entries: dict[str, Record]

    def __init__(self, path: str, config: dict[str, Any], tensors: dict[str, Entry]) -> None:
        self._path, self._tensors = path, tensors
        with reading(repr(path)):
            first, *others = tensors.values()
            if any(entry.source is not first.source for entry in others):
                raise ValueError("a saved tree is one file, but it is named as a shard. Rename it.")
            records, self._checksums = tree_format.decode_metadata(first.metadata, min(tensors))
            if odd := tensors.keys() ^ self._checksums.keys():
                cause = "is not in its metadata" if min(odd) in tensors else "is missing"
                raise ValueError(f"it is corrupt: tensor {min(odd)!r} {cause}. Copy it again.")
        self._shapes = {}
        for name, record in records.items():
            with self._reading(name):
                self._shapes[name] = self._shape_of(record)
        self._holders = collections.Counter(record["tensor"] for record in records.values())
        super().__init__(config, records)

    def __repr__(self) -> str:
        return f"<safetensors tree of {len(self)} leaves>"

    def _reading(self, name: str) -> Any:
        return reading(f"{name!r} of {self._path!r}")

    def _shape_of(self, record: Any) -> tuple[int, ...]:
        """Raises unless the record suits its tensors. A format's own checks wait for the lookup."""
        match record:
            case {"type": str(kind), "tensor": str(name), "dtype": str(dtype_name)} if (
                name in self._tensors and (dtype := tree_format.dtype_named(dtype_name)) is not None
            ):
                entry = self._tensors[name]
            case _:
                raise _misdescribed(record)
        if kind == "qarray":
            return self._shape_of_qarray(record, entry, dtype)
        shape = entry.shape
        if entry.dtype != dtype:
            if entry.type != "U8" or shape[-1:] != (dtype.itemsize,):
                raise _misdescribed(record, entry)
            shape = shape[:-1]
        if kind == "key" and isinstance(record.get("impl"), str) and entry.type == "U32" and shape:
            return shape[:-1]
        if kind in _PYTHON_TYPES and len(shape) <= (entry.dtype == dtype == np.uint8):
            return ()
        if kind not in _ARRAY_TYPES:
            raise _misdescribed(record, entry)
        return shape

    def _shape_of_qarray(self, record: Record, entry: Entry, dtype: np.dtype) -> tuple[int, ...]:
        match record:
            case {
                "format": str(),
                "rows": [*rows],
                "columns": [_, *_] as columns,
                "order": [*order],
            } if (
                len(rows + columns + order) <= 2 * _MOST_FACTORS
                and all(map(is_size, rows + columns + order))
                and jnp.issubdtype(dtype, jnp.floating)
            ):
                factors = (*entry.shape[:-2], *rows, *columns)
            case _:
                raise _misdescribed(record)
        if (entry.type, entry.shape[-2:-1]) != ("U8", (math.prod(rows),)) or (
            sorted(order) != list(range(len(factors)))
        ):
            raise _misdescribed(record, entry)
        if "permutation" in record:
            orders = self._tensors.get(str(record["permutation"]))
            wanted = "I32", (*entry.shape[:-2], math.prod(columns))
            if orders is None or (orders.type, orders.shape) != wanted:
                raise _misdescribed(record, orders)
        check_extent(factors)
        return tuple(factors[axis] for axis in order)

    def _matrices_shape(self, record: Record) -> tuple[int, ...]:
        return (*self._tensors[record["tensor"]].shape[:-1], math.prod(record["columns"]))

    def _format_of(self, record: Record) -> Format:
        """Looked up late, so that a user's own format may be registered after the file is open."""
        format, k = registry.get(record["format"]), math.prod(record["columns"])
        size = self._tensors[record["tensor"]].shape[-1]
        if not format.fits(k) or format.row_bytes(k) != size:
            raise ValueError(
                f"its rows have {size:,} bytes, which are not {k:,} weights of {format.name}. If "
                "the format is your own, register the declaration that it was saved with."
            )
        return format

    def _read(self, name: str) -> Any:
        record = self._entries[name]
        with self._reading(name):
            if record["type"] == "qarray":
                return _arranged(self._read_matrices(record), record)
            entry = self._tensors[record["tensor"]]
            array, dtype = self._read_array(entry), tree_format.dtype_named(record["dtype"])
            if entry.dtype != dtype:
                array = np.ndarray(entry.shape[:-1], dtype, array.data)
            return _leaf_from(array, record)

    def _read_array(self, entry: Entry) -> np.ndarray:
        self._check(entry, zlib.crc32(bytes_of(array := entry.read()).data))
        return array

    def _read_matrices(self, record: Record) -> QArray:
        format, entry = self._format_of(record), self._tensors[record["tensor"]]
        checksum = 0  # In a pass of its own, since threads repack the rows in no order.
        for done in range(0, entry.nbytes, _CHECKED_BYTES):
            raw = entry.source.read(entry.start + done, min(_CHECKED_BYTES, entry.nbytes - done))
            checksum = zlib.crc32(raw.data, checksum)
        self._check(entry, checksum)
        *stack, n, k = shape = self._matrices_shape(record)
        orders = None
        if "permutation" in record:
            orders = self._read_array(self._tensors[record["permutation"]])
            if orders.size and (np.sort(orders) != np.arange(k)).any():
                raise ValueError(f"its permutation does not hold each of 0 to {k - 1} once.")
        rows = entry.source.rows(entry.start, entry.shape[-1])
        stored = repack.unpack_bytes(format, rows, (math.prod(stack), n, k))
        return from_stored(format, shape, stored, orders)

    def _check(self, entry: Entry, checksum: int) -> None:
        if self._checksums[entry.name] != tree_format.spell(checksum):
            raise ValueError(
                f"the bytes of tensor {entry.name!r} do not match their checksum, so the file has "
                "been damaged or edited. Copy it again."
            )

    def _tie(self, name: str) -> str | None:
        holder = self._entries[name]["tensor"]
        return holder if self._holders[holder] > 1 else None

    def _tied(self, name: str, other: Any) -> Any:
        if not isinstance(other, QArray):
            return other
        w = _arranged(other._matrices, self._entries[name])
        return other if (w._arrangement, w.dtype) == (other._arrangement, other.dtype) else w

    def _listings(self) -> list[Listing]:
        return [self._listing(name, record) for name, record in self._entries.items()]

    def _listing(self, name: str, record: Record) -> Listing:
        holder, kind = record["tensor"], record["type"]
        names = [holder, record.get("permutation")] if holder == name else []
        nbytes = sum(self._tensors[each].nbytes for each in names if each in self._tensors)
        listing = Listing(name, kind, None, self._shapes[name], nbytes)
        if kind != "qarray":
            return listing._replace(kind=record["dtype"] if kind in _ARRAY_TYPES else kind)
        listing = listing._replace(kind=registry.name_of(record["format"]))
        try:
            with self._reading(name):
                format = self._format_of(record)
        except ValueError as error:
            return listing._replace(fault=str(error))
        return listing._replace(format=format, matrices=self._matrices_shape(record))

    def _first_rows(self, name: str, count: int) -> QArray:
        w = self._read(name)._matrices
        return w.at[(*[0] * (w.ndim - 2), slice(count))].get()


def _misdescribed(record: Any, entry: Entry | None = None) -> ValueError:
    found = f", but {entry.name!r} is {entry.type}{list(entry.shape)}" if entry else ""
    return ValueError(
        f"it is described as {record!r:.300}{found}. Either the file is corrupt, or this needs a "
        "later jax or qjax."
    )


def _arranged(matrices: QArray, record: Record) -> QArray:
    rows, columns, order = (tuple(record[key]) for key in ("rows", "columns", "order"))
    return Parts(matrices.astype(record["dtype"]), rows, columns, order).joined()


def _leaf_from(array: np.ndarray, record: Record) -> Any:
    match record["type"]:
        case "numpy":
            return array
        case "numpy_scalar":
            return array[()]
        case "array":
            leaf = on_device(array)
            is_weak = record.get("weak") and isinstance(leaf, jax.Array)
            return _weakly_typed(leaf).block_until_ready() if is_weak else leaf
        case "key":
            return jax.random.wrap_key_data(jnp.asarray(array), impl=record["impl"])
        case "str":
            return array.tobytes().decode(errors=TEXT_ERRORS)
        case "bytes":
            return array.tobytes()
        case "int" if array.ndim:
            return int.from_bytes(array.tobytes(), "little", signed=True)
    return array.item()


@jax.jit
def _weakly_typed(array: jax.Array) -> jax.Array:
    """As is `jnp.full(shape, 0.5)`, which does not widen a bfloat16 that it meets."""
    weak = jnp.full(array.shape, np.zeros((), array.dtype).item())
    return weak.at[...].set(array) if weak.dtype == array.dtype else array
