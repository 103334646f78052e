"""Rules for reading constant tables, and for moving bytes within words."""

from collections.abc import Sequence

import numpy as np

from qjax.lowering.compiler import index as indices
from qjax.lowering.compiler import permutes
from qjax.lowering.compiler.arrays import Array, Position, lane_by_lane
from qjax.lowering.compiler.elementwise import map_vectors
from qjax.lowering.compiler.ir import Builder, Vector, constant, like
from qjax.lowering.compiler.rules import Site, rule
from qjax.pallas import primitives

_MOST_REGISTERS = 16  # Of a table. Searching more takes longer than a load for each lane.


@rule(primitives.lookup_p)
def _lookup(site: Site, index: Array, *, table: primitives.Table) -> Array:
    """A load for each lane, which beats the gather instructions of many processors."""
    ctx, b, values = site.ctx, site.builder, table.values
    pointer, element = b.table(values), "float" if values.dtype.kind == "f" else "i32"

    def clamped(places: Vector) -> Vector:
        return b.intrinsic("umin", places, like(places, len(values) - 1))

    most = _MOST_REGISTERS * ctx.target.lanes * (2 if _gap(values) else 1)
    if ctx.target.word_lookup and len(values) <= most:

        def find(places: Vector) -> Vector:
            found = find_in_registers(b, values, b.resize(clamped(places), ctx.target.lanes))
            return b.cast("bitcast", b.resize(found, places.width), element)

        return map_vectors(site, find, index)

    # Lanes leave a register faster through memory than by extraction, provided that they are
    # stored well before they are loaded. `volatile` keeps LLVM from undoing that.
    spills: dict[Vector, str] = {}
    if ctx.target.has_stack and ctx.unrolls(index):
        for position, width in ctx.machine_loop_over_vectors(index.shape):
            if (places := index.at(position, width)) not in spills:
                spills[places] = b.allocate(4 * width)
                b.statement(f"store volatile {clamped(places)}, ptr {spills[places]}, align 4")

    def entry(places: Vector, lane: int) -> str:
        if places in spills:
            place = b.pure(f"load volatile i32, ptr {b.offset(spills[places], 4 * lane)}")
        else:
            place = b.pure(f"extractelement {clamped(places)}, i32 {lane}")
        wide = b.pure(f"zext i32 {place} to i64")
        in_turn = "volatile" if places in spills else ""  # Or all places are loaded first.
        return b.pure(f"load {in_turn} {element}, {b.typed(b.offset(pointer, wide, element))}")

    def gather(places: Vector) -> Vector:
        return b.assemble([entry(places, lane) for lane in range(places.width)], element)

    return map_vectors(site, gather, index)


def _gap(table: np.ndarray) -> int:
    """A shift after which a word's bits miss those of all the others, or 0 if there is none."""
    used = int(np.bitwise_or.reduce(table.view(np.uint32)))
    return next((by for by in range(1, 33 - used.bit_length()) if not used & (used << by)), 0)


def find_in_registers(b: Builder, table: np.ndarray, places: Vector) -> Vector:
    """Looks in each two registers of the table. Each higher bit then halves what was found."""
    assert b.target.word_lookup
    lanes = b.target.lanes
    words = np.resize(table.view(np.uint32), max(2 * lanes, 1 << (len(table) - 1).bit_length()))
    if len(words) > 2 * lanes and (gap := _gap(words)):  # Its two halves fit the same words.
        low, high = words.reshape(2, -1)
        both = find_in_registers(b, low | (high << gap), places)
        own = _chosen(b, [both, b.binary("lshr", both, gap)], places, len(low))
        return b.binary("and", own, int(np.bitwise_or.reduce(words)))
    found = [
        b.call(b.target.word_lookup, places, constant(low, "i32"), places, constant(high, "i32"))
        for low, high in words.view(np.int32).reshape(-1, 2, lanes).tolist()
    ]
    return _chosen(b, found, places, 2 * lanes)


def _chosen(b: Builder, entries: Sequence[Vector], codes: Vector, bit: int) -> Vector:
    """Each bit of the codes, from the one of this value up, halves the entries that remain."""
    if len(entries) == 1:
        return entries[0]
    half = len(entries) // 2
    low, high = (_chosen(b, part, codes, bit) for part in (entries[:half], entries[half:]))
    return b.select(b.compare("ne", b.binary("and", codes, bit * half), 0), high, low)


@rule(primitives.lookup_bytes_p)
def _lookup_bytes(site: Site, words: Array, *, table: tuple[int, ...]) -> Array:
    b, target = site.builder, site.target
    sixteen = np.resize(table, 16).tolist()
    entries = constant(sixteen * (target.lanes // 4), "i8")

    def look_up(vector: Vector) -> Vector:
        if target.permute:
            return permutes.look_up_bytes(b, sixteen, vector)
        if not target.byte_lookup or vector.width > target.lanes:
            codes = b.as_integers(vector, 8)
            return b.as_integers(_chosen(b, [like(codes, e) for e in sixteen], codes, 1), 32)
        codes = b.as_integers(b.resize(vector, target.lanes), 8)
        found = b.call(target.byte_lookup, entries, entries, codes)
        return b.resize(b.as_integers(found, 32), vector.width)

    return map_vectors(site, look_up, words)


@rule(primitives.top_bytes_p)
def _top_bytes(site: Site, words: Array, *, zero: int) -> Array:
    b = site.builder

    def emit(position: Position, width: int, axis: int) -> Vector:
        if width > 1 and axis != len(position) - 1:
            return lane_by_lane(b, lambda at: emit(at, 1, -1), position, width, axis)
        *outer, place, row = position
        if site.target.lanes == 1 and isinstance(place, int):  # No instruction works on bytes.
            top = b.binary("shl", b.binary("lshr", words.at((*outer, row), width), 8 * place), 24)
            return b.binary("sub", top, zero << 24)
        levels = b.binary("sub", b.as_integers(words.at((*outer, row), width), 8), zero)
        if not isinstance(place, int):
            shift = b.cast("trunc", b.assemble([indices.emit(b, 8 * place)], "i64"), "i32")
            moved = b.binary("lshr", b.as_integers(levels, 32), b.broadcast(shift, width))
            return b.binary("shl", moved, 24)
        blank = levels.width
        order = [i for word in range(width) for i in (blank, blank, blank, 4 * word + place)]
        return b.as_integers(b.shuffle(levels, order, like(levels, 0)), 32)

    return Array(site.ctx, site.shape, site.dtype, emit)
