"""QArrays from rows of packed codes that have their scales apart, as checkpoints keep them."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from qjax._mover import WORD, Route, aligned_empty, move, moved
from qjax.formats.field import Field, bits_from
from qjax.formats.format import Format
from qjax.formats.qarray import repack
from qjax.formats.qarray.array import QArray
from qjax.formats.qarray.convert import from_stored
from qjax.formats.qarray.fields import parts_of
from qjax.formats.qarray.layout import TILE, tiles_for
from qjax.formats.qarray.repack import RowReader, Stored


@dataclasses.dataclass(frozen=True)
class Packing:
    """Where the values of a row lie in its bytes, each with its lowest bit first.

    Attributes:
      starts: the position of each of the first values. So it goes on, after each `span` bits.
      signed: they are two's complement, and get half their range added.
    """

    bits: int
    starts: tuple[int, ...]
    span: int
    signed: bool = False

    @classmethod
    def stream(cls, bits: int, signed: bool = False) -> "Packing":
        """Each value straight after the last."""
        return cls(bits, (0,), bits, signed)

    def positions(self, indices: np.ndarray) -> np.ndarray:
        units, places = np.divmod(indices, len(self.starts))
        return units * self.span + np.take(self.starts, places)

    def words_for(self, count: int) -> int:
        return pl.cdiv(pl.cdiv(count, len(self.starts)) * self.span, 32)


class Contents(NamedTuple):
    """What weights `[..., N, K]` are made of. Rows count through all the matrices.

    Attributes:
      codes: reads the rows of the field of that name, as `packing` has them.
      fields: each other field as `[rows, values along K]`, in a type of its own size.
      permutation: the order in which to store the columns. `fields` are for that order.
    """

    codes: RowReader
    packing: Packing
    fields: Mapping[str, np.ndarray]
    permutation: np.ndarray | None = None


def from_contents(format: Format, shape: Sequence[int], contents: Contents) -> QArray:
    *leading, n, k = shape
    stored, parts = repack.empty_words(format, (math.prod(leading), n, k)), parts_of(format)
    planes, packing, order = tuple(parts.pop("codes")), contents.packing, contents.permutation
    assert parts.keys() == contents.fields.keys()
    if order is None:
        routes = _routes(planes, format.block_size, packing)
    else:
        routes = _routes_for(order, planes, format.block_size, packing)

    def fill(first: int, count: int, words: Stored) -> None:
        move(contents.codes(first, count), [(routes[name], words[name]) for name in routes])
        for name, (field,) in parts.items():
            values = contents.fields[name][first : first + count]
            assert values.itemsize * 8 == field.width
            in_words = _routes((field,), format.block_size, Packing(field.width, (0,), 32))
            move(values.view(f"u{values.itemsize}").astype(WORD), [(in_words[name], words[name])])

    repack.for_each_chunk(fill, stored, n, format.row_bytes(k))
    return from_stored(format, shape, stored, order)


def reader_of(rows: np.ndarray) -> RowReader:
    return lambda first, count: rows[first : first + count]


def unpack(rows: np.ndarray, packing: Packing, count: int) -> np.ndarray:
    """The first `count` values of each row, as uint8."""
    period = math.lcm(32, len(packing.starts))
    origins = bits_from(packing.positions(np.arange(period)), packing.bits)
    bits = np.stack([origins, bits_from(8 * np.arange(period), packing.bits)]).reshape(2, -1)
    route = Route.of(bits, period // 4, packing.words_for(period))
    return moved(rows, route, pl.cdiv(count, 4)).view(np.uint8)[:, :count]


def transpose(read: RowReader, packing: Packing, shape: tuple[int, int]) -> RowReader:
    """Reads the columns of a matrix, as streams. Its own rows are whole words."""
    (rows, columns), side = shape, 32 // packing.bits
    # Read as one row, `side` rows make one word of each column.
    out = aligned_empty((1, tiles_for(words := pl.cdiv(rows, side)), columns, TILE), WORD)
    route = _transposing(packing, columns)

    def fill(first: int, count: int, part: Stored) -> None:
        chunk = read(first * side, min(count * side, rows - first * side))
        if missing := count * side - len(chunk):
            chunk = np.pad(chunk, ((0, missing), (0, 0)))
        move(chunk.reshape(count, -1), [(route, part["codes"])])

    repack.for_each_chunk(fill, {"codes": out}, words, columns * WORD.itemsize)
    runs = out[0].view(f"V{TILE * WORD.itemsize}")[..., 0].T  # Copied far faster than short loops.
    return lambda first, count: runs[first : first + count].copy().view(np.uint8)


@functools.lru_cache(16)
def _transposing(packing: Packing, columns: int) -> Route:
    side, row_bits = 32 // packing.bits, columns * packing.bits
    column, row = np.divmod(np.arange(side * side), side)
    origins = bits_from(row * row_bits + packing.positions(column), packing.bits)
    return Route.of(np.stack([origins.ravel(), np.arange(origins.size)]), side, 1)


@functools.cache
def _routes(planes: tuple[Field, ...], block_size: int, packing: Packing) -> dict[str, Route]:
    period = math.lcm(planes[0].count, len(packing.starts))
    return _routes_for(np.arange(period), planes, block_size, packing)


def _routes_for(
    order: np.ndarray, planes: Sequence[Field], block_size: int, packing: Packing
) -> dict[str, Route]:
    """For the fields that hold the values' bits, from the lowest up."""
    starts, routes, lowest = packing.positions(order), {}, 0
    for field in planes:
        words = pl.cdiv(len(order), field.count) * field.words
        places = 32 * np.arange(words)[:, np.newaxis] + field.shifts(block_size)
        bits = [bits_from(a, field.width) for a in (starts + lowest, places.ravel()[: len(order)])]
        lowest += field.width
        flips = (packing.signed and lowest == packing.bits) * repack.sign_bits(field, block_size)
        advance = packing.words_for(len(order))
        routes[field.name] = Route.of(np.reshape(bits, (2, -1)), words, advance, flips)
    assert lowest == packing.bits
    return routes
