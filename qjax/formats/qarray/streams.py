"""QArrays from rows of packed codes that have their scales apart, as checkpoints keep them."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from qjax._mover import WORD, Route, aligned_empty, move, move_in_place, moved
from qjax.formats.field import Field, bits_from
from qjax.formats.format import Format
from qjax.formats.qarray import repack
from qjax.formats.qarray.array import QArray
from qjax.formats.qarray.convert import from_stored
from qjax.formats.qarray.fields import parts_of
from qjax.formats.qarray.layout import TILE, tiles_for, words_of_blocks
from qjax.formats.qarray.repack import RowReader, Stored

_WHOLE_WORDS = 128  # So many columns fill a cache line at four bits, and whole words at any.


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


class Columns(NamedTuple):
    """Codes of one matrix that a file keeps column by column.

    Attributes:
      read: given the first column and how many, reads them as `[N, anything]`.
    """

    read: RowReader


class Contents(NamedTuple):
    """What weights `[..., N, K]` are made of. Rows count through all the matrices.

    Attributes:
      codes: reads the field of that name, as `packing` has its rows.
      fields: each other field as `[rows, values along K]`, in a type of its own size.
      permutation: the order in which to store the columns. `fields` are for that order.
    """

    codes: RowReader | Columns
    packing: Packing
    fields: Mapping[str, np.ndarray]
    permutation: np.ndarray | None = None


def from_contents(format: Format, shape: Sequence[int], contents: Contents) -> QArray:
    (*leading, n, k), size = shape, format.block_size
    stored, parts = repack.empty_words(format, (math.prod(leading), n, k)), parts_of(format)
    (codes, packing, fields, order), planes = contents, tuple(parts.pop("codes"))
    assert parts.keys() == fields.keys()
    routes, reorder = _routes(planes, size, packing), {}
    if order is not None and len(planes) == 1 and packing == Packing.stream(packing.bits):
        routes = _routes(planes, size, as_stored(planes[0], size))  # Copies whole words.
        reorder = {"codes": _reordering(planes[0], size, order, packing)}
    elif order is not None:
        reorder = {f.name: _reordering(f, size, order, as_stored(f, size)) for f in planes}

    def fill_columns(read: RowReader, first: int, count: int) -> None:
        spans = {f.name: words_of_blocks(f, first // size, pl.cdiv(count, size)) for f in planes}
        jobs = [(routes[f], stored[f][0, :, s.start : s.start + s.size]) for f, s in spans.items()]
        move(read(first, count), jobs)

    def fill_rows(first: int, count: int, words: Stored) -> None:
        if not isinstance(codes, Columns):
            move(codes(first, count), [(routes[name], words[name]) for name in routes])
        for name, route in reorder.items():
            move_in_place(words[name], route)
        for name, (field,) in parts.items():
            values = fields[name][first : first + count]
            assert values.itemsize * 8 == field.width
            in_words = _routes((field,), size, Packing(field.width, (0,), 32))
            move(values.view(f"u{values.itemsize}").astype(WORD), [(in_words[name], words[name])])

    if isinstance(codes, Columns):
        work = functools.partial(fill_columns, codes.read)
        repack.for_each_range(work, k, max(size, _WHOLE_WORDS), n * format.row_bytes(k))
    is_done = isinstance(codes, Columns) and not reorder
    widened = sum(values.shape[1] for values in fields.values()) * WORD.itemsize
    repack.for_each_chunk(fill_rows, stored, n, widened if is_done else format.row_bytes(k))
    return from_stored(format, shape, stored, order)


def as_stored(field: Field, block_size: int) -> Packing:
    """The packing that takes the least work to read into a field."""
    return Packing(field.width, tuple(field.shifts(block_size).tolist()), 32)


def unpack(rows: np.ndarray, packing: Packing, count: int) -> np.ndarray:
    """The first `count` values of each row, as uint8."""
    period = math.lcm(32, len(packing.starts))
    origins = bits_from(packing.positions(np.arange(period)), packing.bits)
    bits = np.stack([origins, bits_from(8 * np.arange(period), packing.bits)]).reshape(2, -1)
    route = Route.of(bits, period // 4, packing.words_for(period))
    return moved(rows, route, pl.cdiv(count, 4)).view(np.uint8)[:, :count]


def transpose(rows: np.ndarray, packing: Packing, into: Packing) -> np.ndarray:
    """The columns of a matrix from its rows, which are uint8. Both packings span one word."""
    columns, side = rows.shape[1] * 8 // packing.bits, 32 // packing.bits
    if missing := -len(rows) % side:
        rows = np.pad(rows, ((0, missing), (0, 0)))
    # Read as one row, `side` rows make one word of each column.
    out = aligned_empty((tiles_for(len(rows) // side), columns, TILE), WORD)
    move(rows.reshape(len(rows) // side, -1), [(_transposing(packing, into, columns), out)])
    runs = out.view(f"V{TILE * WORD.itemsize}")[..., 0]  # Copied far faster than short loops.
    return runs.T.copy().view(np.uint8)


@functools.lru_cache(16)
def _transposing(packing: Packing, into: Packing, columns: int) -> Route:
    side, row_bits = 32 // packing.bits, columns * packing.bits
    column, row = np.divmod(np.arange(side * side), side)
    bits = row * row_bits + packing.positions(column), 32 * column + into.positions(row)
    return Route.of(np.stack(bits), side, 1, width=packing.bits)


@functools.cache
def _routes(planes: tuple[Field, ...], block_size: int, packing: Packing) -> dict[str, Route]:
    """For the fields that hold the values' bits, from the lowest up."""
    period = math.lcm(planes[0].count, len(packing.starts))
    starts, routes, lowest = packing.positions(np.arange(period)), {}, 0
    for field in planes:
        words = period // field.count * field.words
        bits = [
            bits_from(a, field.width) for a in (starts + lowest, _places(field, block_size, words))
        ]
        lowest += field.width
        flips = (packing.signed and lowest == packing.bits) * repack.sign_bits(field, block_size)
        routes[field.name] = Route.of(
            np.reshape(bits, (2, -1)), words, packing.words_for(period), flips
        )
    assert lowest == packing.bits
    return routes


def _reordering(field: Field, block_size: int, order: np.ndarray, packing: Packing) -> Route:
    words = pl.cdiv(len(order), block_size) * field.words
    places = _places(field, block_size, words)
    origins = packing.positions(np.concatenate([order, np.arange(len(order), len(places))]))
    return Route.of(np.stack([origins, places]), words, words, width=field.width)


def _places(field: Field, block_size: int, words: int) -> np.ndarray:
    """Where each value starts in the first stored words of a row."""
    return (32 * np.arange(words)[:, np.newaxis] + field.shifts(block_size)).ravel()
