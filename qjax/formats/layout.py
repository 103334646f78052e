"""The stored layout, and the lossless moves between it and a file's bytes.

Each field is an integer array `[..., tiles, words along K, TILE]`. A tile is `TILE` rows of the
weight, side by side, so that a SIMD lane or a GPU thread owns a row.
"""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats.field import Field
from qjax.formats.format import Format

TILE = 16
LAYOUT_VERSION = 1  # Part of each leaf's name, so that a checkpoint says how to read it.

_CHUNK_BLOCKS = 1 << 15  # Repacked at once: enough to hide Python's overhead, and stay in cache.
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
    for matrix, tiles, rows in _chunks(matrices, n, blocks):
        chunk = raw[matrix, rows]
        whole = format.header_bytes + blocks * format.block_bytes
        if len(chunk) % TILE or chunk.shape[1] < whole:
            chunk = np.pad(chunk, ((0, -len(chunk) % TILE), (0, whole - chunk.shape[1])))
        header, body = np.split(chunk, [format.header_bytes], axis=1)
        body = body.reshape(-1, format.block_bytes)
        if format.transcoding:
            body = format.transcoding.expand(body)
        for fields, part in (format.row_fields, header), (format.block_fields, body):
            if fields:
                source = _file_words(part, len(chunk))
                for field in fields:
                    _read_field(format, field, source, stored[field.name][matrix, tiles])
    return stored


def pack_bytes(format: Format, stored: Mapping[str, np.ndarray], n: int, k: int) -> np.ndarray:
    """The inverse of `unpack_bytes`."""
    matrices = len(stored[format.fields[0].name])
    raw = np.empty((matrices, n, format.row_bytes(k)), np.uint8)
    for matrix, tiles, rows in _chunks(matrices, n, -(-k // format.block_size)):
        chunk = {name: words[matrix, tiles] for name, words in stored.items()}
        body = _write_fields(format, format.block_fields, chunk)
        if format.transcoding:
            body = format.transcoding.contract(body)
        target = raw[matrix, rows]
        header, blocks = np.split(target, [format.header_bytes], axis=1)
        blocks[:] = body.reshape(tiles_for(len(target)) * TILE, -1)[
            : len(target), : blocks.shape[1]
        ]
        if format.row_fields:
            header[:] = _write_fields(format, format.row_fields, chunk)[: len(target)]
    return raw


def _chunks(matrices: int, n: int, blocks: int) -> list[tuple[int, slice, slice]]:
    """Pieces of about `_CHUNK_BLOCKS` blocks, as (matrix, tiles, rows)."""
    step = max(1, _CHUNK_BLOCKS // (blocks * TILE))
    return [
        (matrix, slice(tile, tile + step), slice(tile * TILE, (tile + step) * TILE))
        for matrix in range(matrices)
        for tile in range(0, tiles_for(n), step)
    ]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


class _Move(NamedTuple):
    """Bits that go together: `stored[word] |= (file[source] << shift) & mask`."""

    word: int
    source: int
    shift: int
    mask: int


@functools.cache
def _moves(field: Field, block_size: int) -> list[_Move]:
    shifts = field.shifts(block_size)
    masks: dict[tuple[int, int, int], int] = collections.defaultdict(int)
    for (value, bit), position in np.ndenumerate(field.source):
        word, slot = divmod(value, len(shifts))
        source, source_bit = divmod(int(position), 32)
        stored_bit = int(shifts[slot]) + bit
        masks[word, source, stored_bit - source_bit] |= 1 << stored_bit
    return [_Move(*key, mask) for key, mask in masks.items()]


def _sign_bits(field: Field, block_size: int) -> int:
    """What turns a word of two's complement values into offset binary, and back."""
    top = field.source.shape[1] - 1
    return sum(1 << int(shift) + top for shift in field.shifts(block_size)) if field.signed else 0


def _shift(words: np.ndarray, left: int) -> np.ndarray:
    return words << left if left >= 0 else words >> -left


def _file_words(blocks: np.ndarray, rows: int) -> np.ndarray:
    """uint8 `[rows * blocks, bytes]` as uint32 `[words, tiles, blocks, TILE]`."""
    padded = np.empty((len(blocks), -(-blocks.shape[1] // 4) * 4), np.uint8)
    padded[:, : blocks.shape[1]] = blocks
    words = padded.view("<u4").reshape(rows // TILE, TILE, len(blocks) // rows, -1)
    return np.ascontiguousarray(words.transpose(3, 0, 2, 1))


def _read_field(format: Format, field: Field, source: np.ndarray, out: np.ndarray) -> None:
    words = np.full(
        (field.words, *source.shape[1:]), _sign_bits(field, format.block_size), np.uint32
    )
    for move in _moves(field, format.block_size):
        words[move.word] ^= _shift(source[move.source], move.shift) & move.mask
    out.reshape(len(out), -1, field.words, TILE)[...] = words.transpose(1, 2, 0, 3)


def _write_fields(
    format: Format, fields: Sequence[Field], stored: Mapping[str, np.ndarray]
) -> np.ndarray:
    """The file's uint8 `[rows * blocks, bytes]` that `fields` make up."""
    size = sum(field.source.size for field in fields) // 8
    tiles, count, _ = stored[fields[0].name].shape
    blocks = count // fields[0].words
    file = np.zeros((-(-size // 4), tiles, blocks, TILE), "<u4")
    for field in fields:
        words = stored[field.name].reshape(tiles, blocks, field.words, TILE).transpose(2, 0, 1, 3)
        words = words.astype(np.uint32, order="C") ^ _sign_bits(field, format.block_size)
        for move in _moves(field, format.block_size):
            file[move.source] |= _shift(words[move.word] & move.mask, -move.shift)
    rows = np.ascontiguousarray(file.transpose(1, 3, 2, 0))
    return rows.view(np.uint8).reshape(tiles * TILE * blocks, -1)[:, :size]
