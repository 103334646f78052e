"""The lossless moves between a file's rows of blocks and the stored words, on the host."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jax.experimental import pallas as pl

from qjax._cores import cores
from qjax._mover import WORD, Route, aligned_empty, move, moved
from qjax.formats.field import Field
from qjax.formats.format import Format
from qjax.formats.qarray.layout import TILE, tiles_for, word_types

_CHUNK_BYTES = 1 << 20  # Repacked at once: enough to hide Python's overhead, and stay in cache.
_THREAD_CHUNKS = 3  # The fewest that are worth a thread, and the memory in which it works.
_MOST_THREADS = 8  # More would only wait for Python's lock.

# Given the first and how many, rows as a file has them: `[count, anything]`.
RowReader = Callable[[int, int], np.ndarray]
Stored = Mapping[str, np.ndarray]  # Each field's `[matrices, tiles, words along K, TILE]`.


def empty_words(format: Format, shape: tuple[int, int, int]) -> Stored:
    types = word_types(format, shape)
    return {name: aligned_empty(type.shape, type.dtype) for name, type in types.items()}


def for_each_chunk(
    work: Callable[[int, int, Stored], None],
    stored: Stored,
    n: int,
    row_bytes: int,
    copies: int = 1,
) -> None:
    """Calls `work` with the first row of each run of tiles, how many, and views of their words.

    Several threads may do so at once.
    """
    if not (first := next(iter(stored.values()))).size:
        return
    tiles = max(1, _CHUNK_BYTES // (row_bytes * TILE))
    chunks = [(matrix, at) for matrix in range(len(first)) for at in range(0, tiles_for(n), tiles)]

    def run(matrix: int, at: int) -> None:
        words = {name: array[matrix, at : at + tiles] for name, array in stored.items()}
        work(matrix * n + at * TILE, min(tiles * TILE, n - at * TILE), words)

    _in_threads(run, chunks, len(first) * n * row_bytes // copies)


def for_each_range(work: Callable[[int, int], None], size: int, unit: int, nbytes: int) -> None:
    """Calls `work` with the first and how many of `size` things, which have `nbytes` in all."""
    step = max(1, _CHUNK_BYTES * size // nbytes // unit) * unit
    _in_threads(work, [(at, min(step, size - at)) for at in range(0, size, step)], nbytes)


def _in_threads(
    work: Callable[[int, int], None], chunks: Sequence[tuple[int, int]], nbytes: int
) -> None:
    def run(share: Sequence[tuple[int, int]]) -> None:
        for chunk in share:
            work(*chunk)

    worthwhile = nbytes // (_THREAD_CHUNKS * _CHUNK_BYTES)
    threads = max(1, min(worthwhile, len(chunks), _MOST_THREADS, cores()))
    size = pl.cdiv(len(chunks), threads)
    shares, helped = [chunks[at : at + size] for at in range(0, len(chunks), size)], []
    with ThreadPoolExecutor(threads) as pool:
        with contextlib.suppress(RuntimeError):  # No thread starts once Python has begun to exit.
            while len(shares) > 1:
                helped.append(pool.submit(run, shares[-1]))
                shares.pop()
        for share in shares:
            run(share)
        for future in helped:
            future.result()


def unpack_bytes(format: Format, read: RowReader, shape: tuple[int, int, int]) -> Stored:
    """The stored arrays of weights `[matrices, N, K]`."""
    stored, (_, n, k) = empty_words(format, shape), shape

    def unpack(first: int, count: int, words: Stored) -> None:
        chunk = read(first, count)
        header, body = chunk[:, : format.header_bytes], chunk[:, format.header_bytes :]
        if format.transcoding:
            body = format.transcoding.expand(
                np.ascontiguousarray(body).reshape(-1, format.block_bytes)
            )
        for fields, rows in (format.row_fields, header), (format.block_fields, body):
            if fields:
                routes = _reading(tuple(fields), format.block_size)
                move(rows.reshape(count, -1), [(routes[name], words[name]) for name in routes])

    copies = 4 if format.transcoding else 1  # Of a chunk, in memory at once.
    for_each_chunk(unpack, stored, n, format.row_bytes(k), copies)
    return stored


def pack_bytes(format: Format, stored: Stored, n: int, k: int) -> np.ndarray:
    """The inverse of `unpack_bytes`."""
    raw = np.empty((len(stored[format.fields[0].name]), n, format.row_bytes(k)), np.uint8)

    def pack(first: int, count: int, words: Stored) -> None:
        chunk = raw.reshape(-1, raw.shape[-1])[first : first + count]
        header, body = np.split(chunk, [format.header_bytes], axis=1)
        blocks = blocks_of(format.block_fields, format.block_size, words)[:count]
        if format.transcoding:
            blocks = format.transcoding.contract(blocks.reshape(-1, blocks.shape[-1]))
        body[:] = blocks.reshape(count, -1)[:, : body.shape[1]]
        if format.row_fields:
            header[:] = blocks_of(format.row_fields, format.block_size, words)[:count, 0]

    for_each_chunk(pack, stored, n, raw.shape[-1])
    return raw


def sign_bits(field: Field, block_size: int) -> int:
    """What turns a stored word from two's complement into offset binary, and back."""
    return sum(1 << (int(shift) + field.width - 1) for shift in field.shifts(block_size))


def blocks_of(fields: Sequence[Field], block_size: int, words: Stored) -> np.ndarray:
    """uint8 `[tiles * TILE, blocks, bytes]`."""
    tiles, count, _ = words[fields[0].name].shape
    blocks, size = count // fields[0].words, _bytes_of(fields)
    parts = [
        words[field.name].astype(WORD).reshape(tiles, blocks, field.words, TILE)
        ^ WORD.type(field.signed * sign_bits(field, block_size))
        for field in fields
    ]
    columns = np.concatenate(parts, axis=2).reshape(tiles, -1, TILE).swapaxes(0, 1)
    route = _writing(tuple(fields), block_size)
    rows = moved(columns.reshape(-1, tiles * TILE).T, route, blocks * len(route.table))
    return rows.view(np.uint8).reshape(len(rows), blocks, -1)[..., :size]


def _bytes_of(fields: Sequence[Field]) -> int:
    return sum(field.source.size for field in fields) // 8


@functools.cache
def _reading(fields: tuple[Field, ...], block_size: int) -> dict[str, Route]:
    size = _bytes_of(fields)
    blocks = WORD.itemsize // math.gcd(size, WORD.itemsize)  # So many are whole words.

    def route(field: Field) -> Route:
        bits = np.hstack([field.copies(block_size), field.parities(block_size)])
        step = np.array([[8 * size], [32 * field.words]])
        bits = np.hstack([bits + block * step for block in range(blocks)])
        flips = field.signed * sign_bits(field, block_size)
        return Route.of(bits, blocks * field.words, blocks * size // WORD.itemsize, flips)

    return {field.name: route(field) for field in fields}


@functools.cache
def _writing(fields: tuple[Field, ...], block_size: int) -> Route:
    """From a block's stored words, field after field, to its bytes, filled up to whole words."""
    *starts, words = np.cumsum([0, *(field.words for field in fields)]).tolist()
    bits = [
        field.copies(block_size)[::-1] + np.array([[32 * start], [0]])
        for field, start in zip(fields, starts, strict=True)
    ]
    return Route.of(np.hstack(bits), pl.cdiv(_bytes_of(fields), WORD.itemsize), words)
