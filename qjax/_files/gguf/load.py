"""load_gguf: a model's tensors, from one file or its shards, repacked on demand."""

import dataclasses
import math
import os
import re
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from qjax._files.gguf import bitnet, bitnet_arm, rotations, scales, tensor_types
from qjax._files.gguf.header import Entry, read_header
from qjax._files.model import Listing, Model, on_device
from qjax._files.source import Source, reading
from qjax._mover import aligned_empty
from qjax._ops.trees import Tensor
from qjax.formats.format import Format
from qjax.formats.qarray import QArray
from qjax.formats.qarray.checks import check_extent
from qjax.formats.qarray.convert import dequantize, from_rows
from qjax.formats.ternary import I2_S

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.DOTALL | re.IGNORECASE)
# ComfyUI flattens a tensor whose rows are not whole blocks, and notes its shape under this prefix.
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_PIECE_WEIGHTS = 1 << 18  # Unpacked at once, where a tensor must load dense.


class GGUFModel(Model):
    """The file's tensors, less the scales that are applied to them.

    Attributes:
      _stored: every tensor, as the file has it.
      _scales: by the name of the tensor that each multiplies.
      _scale_faults: likewise, why a scale cannot be applied.
    """

    _entries: dict[str, Entry]

    def __init__(self, metadata: dict[str, Any], stored: dict[str, Entry]) -> None:
        self._stored, self._scales = stored, scales.paired(stored)
        self._scale_faults = scales.faults(stored, self._scales)
        faults = dict.fromkeys(rotations.rotated(stored, metadata), rotations.FAULT)
        faults |= self._scale_faults
        applied = {scale.name for scale in self._scales.values()}
        entries = {
            name: dataclasses.replace(entry, fault=entry.fault or faults.get(name))
            for name, entry in stored.items()
            if name not in applied
        }
        super().__init__(metadata, entries)

    def __repr__(self) -> str:
        return f"<GGUF model of {len(self)} tensors and {len(self.metadata)} metadata keys>"

    def _read(self, name: str) -> Tensor:
        entry = self._entries[name]
        entry.check()
        shape = self._true_shape(entry)
        if name not in self._scales:
            return _tensor(entry, entry.start, shape)
        factors = scales.read(self._scales[name])
        format = scales.format_for(entry.type_id)
        if format and shape == entry.shape and len(shape) >= 2 and shape[-1]:
            return _packed_with_scales(entry, factors, format, shape)
        return _dense_with_scales(_tensor(entry, entry.start, shape), factors)

    def _listings(self) -> list[Listing]:
        return list(map(self._listing, self._entries.values()))

    def _listing(self, entry: Entry) -> Listing:
        format, nbytes = tensor_types.format_of(entry.type_id), entry.nbytes
        if scale := self._scales.get(entry.name):
            format, nbytes = scales.format_for(entry.type_id), nbytes + scale.nbytes
        kind = format.name if format else tensor_types.name_of(entry.type_id)
        fault = entry.fault and entry.describe(entry.fault)
        return Listing(entry.name, kind, format, entry.shape, nbytes, fault)

    def _first_rows(self, name: str, count: int) -> QArray:
        entry = self._entries[name]
        if name in self._scales and (format := scales.format_for(entry.type_id)):
            first = scales.read(self._scales[name])[:1]
            return _packed_with_scales(entry, first, format, (count, entry.shape[-1]))
        return cast(QArray, read_rows(entry, 0, count))

    def _true_shape(self, entry: Entry) -> tuple[int, ...]:
        key = _TRUE_SHAPE + entry.name
        if key not in self.metadata:
            return entry.shape
        sizes = np.asarray(self.metadata[key])
        is_shape = sizes.ndim == 1 and sizes.dtype.kind in "iu" and (sizes >= 0).all()
        if not is_shape or math.prod(sizes.tolist()) != math.prod(entry.shape):
            raise ValueError(
                entry.describe(f"it has shape {entry.shape}, which {key!r} contradicts")
            )
        with reading(f"{key!r} of {entry.source.path!r}"):
            check_extent(sizes.tolist())
        return tuple(sizes.tolist())


def load_gguf(path: str | os.PathLike[str]) -> Model:
    """Opens a GGUF file, or all the shards of which it is one, and reads each tensor on demand.

    The result maps names to tensors, and has the file's keys and values as `.metadata`. A tensor in
    a block format is a QArray `[..., N, K]`, and any other an array of its own type. A `.scale`
    that multiplies a `.weight` becomes part of it, and is not listed.
    """
    return open_gguf(os.fsdecode(path))


def open_gguf(path: str) -> GGUFModel:
    header = read_header(path)
    count = _shard_count(header[0])
    shards = _read_shards(path, count) if count > 1 else [header]

    entries: dict[str, Entry] = {}
    for _, shard_entries in shards:
        for entry in shard_entries:
            if entries.setdefault(entry.name, entry) is not entry:
                raise ValueError(f"Cannot read {path!r}: two tensors are named {entry.name!r}.")
    metadata = shards[0][0]
    expected = metadata.get("split.tensors.count", len(entries))
    if count > 1 and expected != len(entries):
        raise ValueError(
            f"Cannot read {path!r}: its shards hold {len(entries)} tensors, not {expected!s:.20}. "
            "Check that they all come from one model."
        )
    return GGUFModel(metadata, entries | bitnet_arm.misordered(entries))


def is_shard(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is one of the files of a split model."""
    name = os.fsdecode(path)
    if not _SHARD_NAME.fullmatch(name) or not os.path.isfile(name):
        return False
    try:
        return _shard_count(read_header(name)[0]) > 1
    except ValueError:
        return False


def _shard_count(metadata: Mapping[str, Any]) -> int:
    count = metadata.get("split.count", 1)
    return int(count) if isinstance(count, int | np.integer) else 1


def _read_shards(path: str, count: int) -> list[tuple[dict[str, Any], list[Entry]]]:
    match = _SHARD_NAME.fullmatch(path)
    if not match:
        raise ValueError(
            f"Cannot read {path!r}: it is one of {count} shards, and the others are found by name. "
            f"Name them all like model-00001-of-{count:05}.gguf."
        )
    shards = []
    for index in range(count):
        name = f"{match[1]}-{index + 1:05}-of-{count:05}{match[2]}"
        if not os.path.exists(name):
            raise FileNotFoundError(f"Cannot read {path!r}: its shard {name!r} is missing.")
        metadata, entries = read_header(name)
        place = [
            np.asarray(metadata.get(key), object).tolist() for key in ("split.no", "split.count")
        ]
        if place != [index, count]:
            raise ValueError(
                f"Cannot read {name!r}: its metadata does not say that it is shard {index + 1} of "
                f"{count}. Check that the shards have their original names."
            )
        shards.append((metadata, entries))
    return shards


def read_rows(entry: Entry, first: int, count: int) -> Tensor:
    """Some rows of a sound tensor, counted through all its matrices: `[count, K]`."""
    k = entry.shape[-1]
    if tensor_types.format_of(entry.type_id) is I2_S:
        rows = bitnet.rows(entry.source, entry.start, entry.shape, k)
        return from_rows(lambda at, some: rows(first + at, some), I2_S, (count, k))
    start = entry.start + first * tensor_types.size_of(entry.type_id, (k,))
    return _tensor(entry, start, (count, k))


def _tensor(entry: Entry, start: int, shape: tuple[int, ...]) -> Tensor:
    format = tensor_types.format_of(entry.type_id)
    if format is None:
        return on_device(entry.source.read_array(start, shape, tensor_types.DTYPES[entry.type_id]))
    if format is I2_S:
        w = from_rows(
            bitnet.rows(entry.source, start, shape, shape[-1]),
            format,
            (*(shape[:-1] or (1,)), shape[-1]),
        )
        return w if len(shape) >= 2 else dequantize(w)[0]
    if len(shape) >= 2 and format.fits(shape[-1]):
        return _packed(entry.source, start, format, shape)
    if 0 in shape:
        return jnp.zeros(shape, jnp.float32)
    return _dense(entry, format, shape)


def _packed(source: Source, start: int, format: Format, shape: tuple[int, ...]) -> QArray:
    return from_rows(source.rows(start, format.row_bytes(shape[-1])), format, shape)


def _packed_with_scales(
    entry: Entry, factors: np.ndarray, format: Format, shape: tuple[int, ...]
) -> QArray:
    rows = entry.source.rows(entry.start, tensor_types.size_of(entry.type_id, shape[-1:]))
    rows_each = math.prod(shape[:-1]) // max(1, len(factors))
    return from_rows(scales.prefixed(rows, factors, rows_each), format, shape)


def _dense_with_scales(tensor: Tensor, factors: np.ndarray) -> Tensor:
    """For what loads dense. Each factor multiplies an equal part."""
    dtype = np.float64 if tensor.dtype == np.float64 else np.float32
    values = aligned_empty(tensor.shape, np.dtype(dtype))
    if values.size:
        values[...] = dequantize(tensor) if isinstance(tensor, QArray) else tensor
        parts = values.reshape(len(factors), -1)
        parts *= factors[:, np.newaxis]
    return on_device(values)


def _dense(entry: Entry, format: Format, shape: tuple[int, ...]) -> jax.Array:
    """Float32 weights of `shape`, made a piece at a time."""
    weights = aligned_empty(shape, np.dtype(np.float32))
    # A block that stands alone can be a row. One long row would be padded to a whole tile.
    k = entry.shape[-1] if format.row_fields or format.any_length else format.block_size
    rows, at_once = weights.reshape(-1, k), max(1, _PIECE_WEIGHTS // k)
    for first in range(0, len(rows), at_once):
        piece, start = rows[first : first + at_once], entry.start + first * format.row_bytes(k)
        piece[:] = dequantize(_packed(entry.source, start, format, piece.shape))
    return jax.device_put(weights)
