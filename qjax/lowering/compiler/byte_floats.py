"""Rules that turn each byte of a word into a float, a whole register of bytes at a time."""

import functools
from collections.abc import Callable

import numpy as np

from qjax.formats.field import QUAD
from qjax.lowering.compiler import index as indices
from qjax.lowering.compiler.arrays import Array, Position, lane_by_lane
from qjax.lowering.compiler.ir import Builder, Vector, constant
from qjax.lowering.compiler.lookups import find_in_registers
from qjax.lowering.compiler.rules import Site, inline, rule
from qjax.pallas import primitives

_SEGMENT = 16  # Bytes. Shuffles are cheapest within such a part of a register.


def _by_place(site: Site, words: Array, floats: Callable[[Vector, int], Vector]) -> Array:
    """`[..., 4, rows]`, given the floats of one place of a register's words."""
    b = site.builder

    def emit(position: Position, width: int, axis: int) -> Vector:
        if width > 1 and axis != len(position) - 1:
            return lane_by_lane(b, lambda at: emit(at, 1, -1), position, width, axis)
        *outer, place, row = position
        whole = b.resize(words.at((*outer, row), width), site.target.lanes)
        if not isinstance(place, int):
            shift = b.cast("trunc", b.assemble([indices.emit(b, 8 * place)], "i64"), "i32")
            whole, place = b.binary("lshr", whole, b.broadcast(shift, whole.width)), 0
        return b.resize(floats(b.as_integers(whole, 8), place), width)

    return Array(site.ctx, site.shape, site.dtype, emit)


def _interleave(b: Builder, low: Vector, high: Vector, half: int) -> Vector:
    """Integers twice as wide, from the first or the second `half` of each segment of the two."""
    bits = int(low.element[1:])
    lanes = np.arange(low.width).reshape(-1, 2, _SEGMENT * 4 // bits)[:, half]
    pairs = np.stack([lanes, lanes + low.width], axis=-1)
    return b.as_integers(b.shuffle(low, pairs.ravel().tolist(), high), 2 * bits)


@rule(primitives.lookup_floats_p)
def _lookup_floats(site: Site, words: Array, *, table: primitives.Table) -> Array:
    b, target = site.builder, site.target
    if float_lookup := target.float_lookup:
        sixteen = constant(np.resize(table.values, 16).tolist(), "float")

        def at_once(codes: Vector, place: int) -> Vector:
            places = b.binary("lshr", b.as_integers(codes, 32), 8 * place)
            if len(table.values) > 16:
                return b.cast("bitcast", find_in_registers(b, table.values, places), "float")
            return b.call(float_lookup, sixteen, sixteen, places)

        return _by_place(site, words, at_once)
    if not (byte_lookup := target.byte_lookup):
        return inline(site.ctx, lambda a: primitives.plain_lookup_floats(a, table=table), words)
    # Each of a float's four bytes is looked up, and they are put together again.
    planes = np.resize(table.values, 16).view(np.uint8).reshape(16, 4).T.tolist()
    tables = [constant(plane * (target.lanes // 4), "i8") for plane in planes]

    def floats(codes: Vector, place: int) -> Vector:
        by_place = np.arange(codes.width).reshape(-1, QUAD, QUAD).swapaxes(1, 2)
        codes = site.ctx.hide(b.shuffle(codes, by_place.ravel().tolist()))
        found = [b.call(byte_lookup, entries, entries, codes) for entries in tables]
        low, high = (_interleave(b, found[at], found[at + 1], place // 2) for at in (0, 2))
        return b.cast("bitcast", _interleave(b, low, high, place % 2), "float")

    return _by_place(site, words, floats)


def _converted(b: Builder, unit: float, codes: Vector, place: int) -> Vector:
    """One of a word's four bytes, by an instruction that converts two."""
    assert b.target.float8_pair
    call, element = b.target.float8_pair
    word, half = b.as_integers(codes, 32), b.shuffle(b.as_integers(codes, 16), [place // 2])
    two = b.instruction(call, word=b.scalar(word), upper=place // 2, half=b.scalar(half))
    value = b.shuffle(Vector(two, element, 2), [place % 2])
    return b.binary("fmul", value if element == "float" else b.cast("fpext", value, "float"), unit)


@rule(primitives.float8_bytes_p)
def _float8_bytes(site: Site, words: Array, *, unit: float) -> Array:
    """As `field.float8_e4m3` does it, but on bytes until they are float16s."""
    b, target = site.builder, site.target
    if target.float8_pair:
        return _by_place(site, words, functools.partial(_converted, b, unit))
    if not (target.byte_lookup and target.converts_float16 and unit == primitives.FLOAT8_UNIT):
        return inline(site.ctx, lambda a: primitives.plain_float8_bytes(a, unit=unit), words)
    rows = target.lanes

    def floats(codes: Vector, place: int) -> Vector:
        # In this order, interleaving leaves the rows of each place side by side.
        by_place = np.arange(codes.width).reshape(rows, QUAD).T
        order = by_place.reshape(2, -1, _SEGMENT // 2).swapaxes(0, 1)
        codes = site.ctx.hide(b.shuffle(codes, order.ravel().tolist()))
        is_nan = b.binary("xor", codes, b.binary("and", b.binary("add", codes, 1), 0x80))
        wide = _interleave(b, is_nan, b.binary("ashr", codes, 7), place // 2)
        halves = site.ctx.hide(b.binary("shl", wide, 7))
        own = b.shuffle(halves, range(place % 2 * rows, (place % 2 + 1) * rows))
        return b.cast("fpext", b.cast("bitcast", own, "half"), "float")

    return _by_place(site, words, floats)
