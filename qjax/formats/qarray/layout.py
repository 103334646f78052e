"""The stored layout, and the lossless moves between it and a file's bytes.

Each field is an integer array `[..., tiles, words along K, TILE]`. A tile is `TILE` rows of the
weight, side by side, so that a SIMD lane or a GPU thread owns a row.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qjax.formats.field import Field
from qjax.formats.format import Format
from qjax.formats.qarray.repack import read_fields, write_fields

Words = Mapping[str, jax.Array]  # Each field's stored array, by its name.

TILE = 16
LAYOUT_VERSION = 1  # Part of each leaf's name, so that a checkpoint says how to read it.

_CHUNK_BYTES = 1 << 20  # Repacked at once: enough to hide Python's overhead, and stay in cache.
_ALIGNMENT = 64  # XLA adopts a host buffer so aligned, instead of copying it.

# Given the first and how many, rows as a file has them: uint8 `[count, row bytes]`.
RowReader = Callable[[int, int], np.ndarray]


def tiles_for(rows: int) -> int:
    return pl.cdiv(rows, TILE)


def word_types(format: Format, shape: Sequence[int]) -> dict[str, jax.ShapeDtypeStruct]:
    """The type of each field's stored array, for weights `[..., N, K]`."""
    *leading, n, k = shape
    blocks = pl.cdiv(k, format.block_size)
    return {
        field.name: jax.ShapeDtypeStruct(
            (*leading, tiles_for(n), words_of_blocks(field, 0, blocks).size, TILE), field.word_dtype
        )
        for field in format.fields
    }


def words_of_blocks(field: Field, first: Any, count: int) -> pl.Slice:
    """Where along K a field's words lie, for `count` blocks from the `first` on."""
    if field.per_row:
        return pl.ds(0, field.words)
    return pl.ds(first * field.words, count * field.words)


def stored_shape(format: Format, words: Mapping[str, Any]) -> tuple[int, ...]:
    """The inverse of `word_types`: `[..., N, K]`, with the rows and columns that are padding."""
    field = format.block_fields[0]
    *leading, tiles, count, _ = words[field.name].shape
    return (*leading, tiles * TILE, count // field.words * format.block_size)


def as_one_stack(words: jax.Array) -> jax.Array:
    """A field's stored array with one leading axis: `[matrices, tiles, words along K, TILE]`."""
    return jnp.reshape(words, (math.prod(words.shape[:-3]), *words.shape[-3:]))


def gathered(array: Any) -> Any:
    """`array`, no longer split over explicit mesh axes, across which few operations can cut."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


def pack_values(format: Format, field: Field, values: jax.Array) -> jax.Array:
    """A field's stored array, from its values `[tiles * TILE, blocks, count]`."""
    rows, blocks, _ = values.shape
    shifts = field.shifts(format.block_size).astype(np.int32)
    values = values.reshape(rows // TILE, TILE, blocks * field.words, len(shifts))
    words = jnp.sum(values << shifts.reshape(1, 1, 1, -1), axis=-1, dtype=jnp.int32)
    return words.astype(field.word_dtype).swapaxes(-1, -2)


def unpack_bytes(
    format: Format, read: RowReader, shape: tuple[int, int, int]
) -> dict[str, np.ndarray]:
    """The stored arrays `[matrices, tiles, words, TILE]` of weights `[matrices, N, K]`."""
    matrices, n, k = shape
    types = word_types(format, shape)
    stored = {name: aligned_empty(type.shape, type.dtype) for name, type in types.items()}
    whole = format.header_bytes + pl.cdiv(k, format.block_size) * format.block_bytes
    for first, count, words in _chunks((matrices, n, format.row_bytes(k)), stored):
        chunk = read(first, count)
        if len(chunk) % TILE or chunk.shape[1] < whole:
            chunk = np.pad(chunk, ((0, -len(chunk) % TILE), (0, whole - chunk.shape[1])))
        header, body = chunk[:, : format.header_bytes], chunk[:, format.header_bytes :]
        if format.transcoding:
            body = format.transcoding.expand(body.reshape(-1, format.block_bytes))
        read_fields(format.block_fields, format.block_size, body.reshape(len(chunk), -1), words)
        if format.row_fields:
            read_fields(format.row_fields, format.block_size, header, words)
    return stored


def pack_bytes(format: Format, stored: Mapping[str, np.ndarray], n: int, k: int) -> np.ndarray:
    """The inverse of `unpack_bytes`."""
    raw = np.empty((len(stored[format.fields[0].name]), n, format.row_bytes(k)), np.uint8)
    for first, count, words in _chunks(raw.shape, stored):
        chunk = raw.reshape(-1, raw.shape[-1])[first : first + count]
        header, body = chunk[:, : format.header_bytes], chunk[:, format.header_bytes :]
        blocks = write_fields(format.block_fields, format.block_size, words)
        if format.transcoding:
            blocks = format.transcoding.contract(blocks)
        body[:] = blocks.reshape(tiles_for(len(chunk)) * TILE, -1)[: len(chunk), : body.shape[1]]
        if format.row_fields:
            header[:] = write_fields(format.row_fields, format.block_size, words)[: len(chunk)]
    return raw


def _chunks(
    shape: tuple[int, ...], stored: Mapping[str, np.ndarray]
) -> Iterator[tuple[int, int, dict[str, np.ndarray]]]:
    """Runs of about `_CHUNK_BYTES`: the first row, how many, and views of their tiles."""
    if 0 in shape:
        return
    matrices, n, row_bytes = shape
    tiles = max(1, _CHUNK_BYTES // (row_bytes * TILE))
    for matrix, first in itertools.product(range(matrices), range(0, tiles_for(n), tiles)):
        words = {name: array[matrix, first : first + tiles] for name, array in stored.items()}
        yield matrix * n + first * TILE, min(tiles * TILE, n - first * TILE), words


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that `jax.device_put` need not copy on the host."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
