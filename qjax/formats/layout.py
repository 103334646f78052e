"""The stored layout, and the lossless moves between it and a file's bytes.

Each field is an integer array `[..., tiles, words along K, TILE]`. A tile is `TILE` rows of the
weight, side by side, so that a SIMD lane or a GPU thread owns a row.
"""

import itertools
import math
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats.field import Field
from qjax.formats.format import Format
from qjax.formats.repack import read_fields, write_fields

TILE = 16
LAYOUT_VERSION = 1  # Part of each leaf's name, so that a checkpoint says how to read it.

_CHUNK_BYTES = 1 << 20  # Repacked at once: enough to hide Python's overhead, and stay in cache.
_ALIGNMENT = 64  # XLA adopts a host buffer so aligned, instead of copying it.


def tiles_for(rows: int) -> int:
    return -(-rows // TILE)


def pack_values(format: Format, field: Field, values: jax.Array) -> jax.Array:
    """A field's stored array, from its values `[tiles * TILE, blocks, count]`."""
    rows, blocks, _ = values.shape
    shifts = field.shifts(format.block_size).astype(np.int32)
    values = values.reshape(rows // TILE, TILE, blocks * field.words, len(shifts))
    words = jnp.sum(values << shifts.reshape(1, 1, 1, -1), axis=-1, dtype=jnp.int32)
    return words.astype(field.dtype).swapaxes(-1, -2)


def unpack_bytes(format: Format, raw: np.ndarray, k: int) -> dict[str, np.ndarray]:
    """The stored arrays `[matrices, tiles, words, TILE]` of uint8 `[matrices, N, row bytes]`."""
    matrices, n, _ = raw.shape
    blocks = -(-k // format.block_size)
    stored = {
        field.name: aligned_empty(
            (matrices, tiles_for(n), (1 if field.per_row else blocks) * field.words, TILE),
            field.dtype,
        )
        for field in format.fields
    }
    whole = format.header_bytes + blocks * format.block_bytes
    for chunk, words in _chunks(raw, stored):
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
    for chunk, words in _chunks(raw, stored):
        header, body = chunk[:, : format.header_bytes], chunk[:, format.header_bytes :]
        blocks = write_fields(format.block_fields, format.block_size, words)
        if format.transcoding:
            blocks = format.transcoding.contract(blocks)
        body[:] = blocks.reshape(tiles_for(len(chunk)) * TILE, -1)[: len(chunk), : body.shape[1]]
        if format.row_fields:
            header[:] = write_fields(format.row_fields, format.block_size, words)[: len(chunk)]
    return raw


def _chunks(
    raw: np.ndarray, stored: Mapping[str, np.ndarray]
) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Views of about `_CHUNK_BYTES` of the rows, each with views of the tiles that hold them."""
    if not raw.size:
        return
    matrices, n, row_bytes = raw.shape
    step = max(1, _CHUNK_BYTES // (row_bytes * TILE))
    for matrix, tile in itertools.product(range(matrices), range(0, tiles_for(n), step)):
        words = {name: array[matrix, tile : tile + step] for name, array in stored.items()}
        yield raw[matrix, tile * TILE : (tile + step) * TILE], words


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that `jax.device_put` need not copy on the host."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
