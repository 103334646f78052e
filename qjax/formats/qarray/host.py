"""Weights on the host, a few rows at a time, for those who write them to a file."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from qjax.formats.field import Field, packed
from qjax.formats.format import Format
from qjax.formats.qarray import repack
from qjax.formats.qarray.array import QArray
from qjax.formats.qarray.fields import parts_of
from qjax.formats.qarray.floats import without_untraced_leaves
from qjax.formats.qarray.layout import TILE, tiles_for
from qjax.formats.qarray.views import materialize

_CHUNK_BYTES = 1 << 18  # Repacking holds several copies of so much.


def spans_processes(array: Any) -> bool:
    """Whether only all processes together have its values."""
    return isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    )


def on_host(array: Any) -> np.ndarray:
    """Like `np.asarray`, which would keep its copy for as long as a device's array lives."""
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    if spans_processes(array):
        return multihost_utils.process_allgather(array, tiled=True)

    def values(part: jax.Array) -> np.ndarray:
        alias = jax.make_array_from_single_device_arrays(part.shape, part.sharding, [part])
        return np.asarray(alias)

    if array.is_fully_replicated:
        return values(array.addressable_data(0))
    whole = np.empty(array.shape, array.dtype)
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            whole[shard.index] = values(shard.data)
    return whole


class HostRows:
    """The rows of all the matrices `[*stack, N, K]`, with their columns in stored order."""

    def __init__(self, matrices: QArray) -> None:
        self.format, self.shape = matrices.format, matrices.shape
        *stack, n, self._k = self.shape
        plain = materialize(without_untraced_leaves(matrices))
        self._segment_rows = rows = plain._structure.segment_rows
        self._segments = math.prod(stack) * (n // rows if rows else 0)
        self._words = {
            name: on_host(words).reshape(self._segments, tiles_for(rows), *words.shape[-2:])
            for name, words in plain._words.items()
        }
        self._permutation = plain._permutation

    def permutations(self) -> np.ndarray:
        return on_host(self._permutation)

    def file_bytes(self, format: Format) -> Iterator[np.ndarray]:
        """Runs of rows as `to_bytes` has them, for a format that stores its words alike."""
        for count, words in self._chunks():
            one = {name: array[np.newaxis] for name, array in words.items()}
            yield repack.pack_bytes(format, one, count, self._k)

    def stream(self, *names: str) -> Iterator[np.ndarray]:
        """Runs of rows of one field, as uint8: value after value, lowest bit first.

        The values are those of `to_fields`, but go on to the end of the last block. Any further
        fields that are named give each value's higher bits.
        """
        fields = _as_stream(self.format, names)
        for count, words in self._chunks():
            blocks = repack.blocks_of(fields, self.format.block_size, words)
            yield np.ascontiguousarray(blocks[:count]).reshape(count, -1)

    def values(self, name: str) -> Iterator[np.ndarray]:
        """Runs of `[rows, values along K]`, of a field whose values are whole bytes."""
        (field,) = parts_of(self.format)[name]
        return (chunk.view(field.float_dtype or np.uint8) for chunk in self.stream(name))

    def _chunks(self) -> Iterator[tuple[int, repack.Stored]]:
        tiles = max(1, _CHUNK_BYTES // (self.format.row_bytes(self._k) * TILE))
        for segment in range(self._segments):
            for at in range(0, tiles_for(self._segment_rows), tiles):
                words = {name: a[segment, at : at + tiles] for name, a in self._words.items()}
                yield min(tiles * TILE, self._segment_rows - at * TILE), words


@functools.cache
def _as_stream(format: Format, names: tuple[str, ...]) -> tuple[Field, ...]:
    """The stored fields behind these, declared as if a block held only their values, in order."""
    planes = [plane for name in names for plane in parts_of(format)[name]]
    *starts, bits = np.cumsum([0, *(plane.width for plane in planes)]).tolist()
    source = packed(byte=0, count=planes[0].count, bits=bits)
    return tuple(
        Field(plane.name, source[:, start : start + plane.width])
        for plane, start in zip(planes, starts, strict=True)
    )
