"""Rules for targets whose instruction for moving bytes is a `Permute` of two words."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from qjax.formats.field import EACH_BYTE
from qjax.lowering.compiler import index as indices
from qjax.lowering.compiler.arrays import Array, Position, lane_by_lane
from qjax.lowering.compiler.elementwise import map_vectors
from qjax.lowering.compiler.ir import Builder, Vector, like
from qjax.lowering.compiler.rules import Site, rule
from qjax.pallas import primitives

_EACH_NIBBLE = 0x11111111


def _permute(b: Builder, low: Vector, high: Vector, selectors: Vector) -> Vector:
    assert b.target.permute
    return b.on_words(b.target.permute.call, low=low, high=high, selectors=selectors)


def _selectors(b: Builder, order: Sequence[int]) -> int:
    assert b.target.permute
    return sum(byte << (place * b.target.permute.selector_bits) for place, byte in enumerate(order))


@rule(primitives.permute_bytes_p)
def _permute_bytes(site: Site, low: Array, high: Array, *, order: Sequence[int]) -> Array:
    b = site.builder
    return map_vectors(
        site, lambda low, high: _permute(b, low, high, like(low, _selectors(b, order))), low, high
    )


def hidden(b: Builder, word: Vector, copy: int = 1) -> Vector:
    """A constant that the assembler keeps in a register, with another for each `copy`."""
    if not (call := b.target.hidden_zero):
        return word
    zero = b.binary("mul", b.assemble([b.instruction(call)], "i32"), copy)
    return b.binary("add", b.broadcast(zero, word.width), word)


def _among_eight(b: Builder, table: np.ndarray, selectors: Vector) -> Vector:
    low, high = (like(selectors, word) for word in table.astype(np.uint8).view("<i4"))
    return _permute(b, hidden(b, low), high, selectors)


def _among_sixteen(b: Builder, table: np.ndarray, codes: Vector, shift: Vector | int = 0) -> Vector:
    """The entries for the four codes from bit `shift` on, which are spaced as selectors are."""
    assert b.target.permute
    nibbles = b.target.permute.selector_bits == 4
    each, places = (_EACH_NIBBLE, 0x32103210) if nibbles else (EACH_BYTE, 0x03020100)
    # The shift comes last, so that both halves of a word share what comes before.
    within = b.binary("lshr", b.binary("and", codes, 7 * each), shift)
    which = b.binary("or", b.binary("and", b.binary("lshr", codes, 1), 4 * each), places)
    low, high = (_among_eight(b, half, within) for half in table.reshape(2, 8))
    return _permute(b, low, high, b.binary("lshr", which, shift))


@functools.cache
def _near_a_base(table: tuple[int, ...]) -> tuple[int, list[int]] | None:
    """A base, and for each half of the table the side of it, 1 or -1, where it lies within 127."""
    for base, *sides in itertools.product(range(256), (1, -1), (1, -1)):
        halves = zip((table[:8], table[8:]), sides, strict=True)
        if all(0 <= (entry - base) * side < 128 for half, side in halves for entry in half):
            return base, sides
    return None


def _by_nibbles(b: Builder, table: np.ndarray, codes: Vector, shift: Vector | int = 0) -> Vector:
    """`_among_sixteen`, in fewer instructions if the table allows.

    Given a code of the other half, a permute of seven-bit entries gives their sign, which is zero.
    So the two halves can be added up, with no choice between them.
    """
    if not (found := _near_a_base(tuple(table.tolist()))):
        return _among_sixteen(b, table, codes, shift)
    base, sides = found
    total = like(codes, base * EACH_BYTE)
    for half, side, top in zip(table.reshape(2, 8), sides, (0, 8), strict=True):
        selectors = b.binary("lshr", b.binary("xor", codes, top * _EACH_NIBBLE), shift)
        distances = _among_eight(b, np.abs(half - base), selectors)
        total = b.binary("add" if side > 0 else "sub", total, distances)
    return total


def look_up_bytes(b: Builder, table: Sequence[int], codes: Vector) -> Vector:
    """The entry of each byte of `codes`, in a table of 16."""
    assert b.target.permute
    if b.target.permute.selector_bits == 8:
        return _among_sixteen(b, np.asarray(table), codes)
    twos = b.binary("or", codes, b.binary("lshr", codes, 4))
    nibbles = _permute(b, twos, twos, like(twos, _selectors(b, (0, 2, 0, 2))))
    return _by_nibbles(b, np.asarray(table), nibbles)


@rule(primitives.lookup_nibbles_p)
def _lookup_nibbles(site: Site, words: Array, *, table: tuple[int, ...]) -> Array:
    b = site.builder

    def entries(position: Position) -> Vector:
        *outer, half, row = position
        shift = b.cast("trunc", b.assemble([indices.emit(b, 16 * half)], "i64"), "i32")
        return _by_nibbles(b, np.resize(table, 16), words.at((*outer, row)), shift)

    def emit(position: Position, width: int, axis: int) -> Vector:
        return lane_by_lane(b, entries, position, width, axis)

    return Array(site.ctx, site.shape, site.dtype, emit)
