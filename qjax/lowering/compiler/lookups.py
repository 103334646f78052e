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


@rule(primitives.lookup_p)
def _lookup(site: Site, index: Array, *, table: primitives.Table) -> Array:
    """A load for each lane, which beats the gather instructions of many processors."""
    ctx, b, values = site.ctx, site.builder, table.values
    pointer, element = b.table(values), "float" if values.dtype.kind == "f" else "i32"

    def clamped(places: Vector) -> Vector:
        return b.intrinsic("umin", places, like(places, len(values) - 1))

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
        return b.pure(f"load {element}, {b.typed(b.offset(pointer, wide, element))}")

    def gather(places: Vector) -> Vector:
        return b.assemble([entry(places, lane) for lane in range(places.width)], element)

    return map_vectors(site, gather, index)


def _by_selection(b: Builder, table: Sequence[int], codes: Vector) -> Vector:
    """Each bit of the codes halves the entries that remain."""
    remaining = [like(codes, entry) for entry in table]
    for bit in range(4):
        is_set = b.compare("ne", b.binary("and", codes, 1 << bit), 0)
        remaining = [
            b.select(is_set, odd, even)
            for even, odd in zip(remaining[::2], remaining[1::2], strict=True)
        ]
    return remaining[0]


@rule(primitives.lookup_bytes_p)
def _lookup_bytes(site: Site, words: Array, *, table: tuple[int, ...]) -> Array:
    b, target = site.builder, site.target
    sixteen = np.resize(table, 16).tolist()
    entries = constant(sixteen * (target.lanes // 4), "i8")

    def look_up(vector: Vector) -> Vector:
        if target.permute:
            return permutes.look_up_bytes(b, sixteen, vector)
        if not target.byte_lookup or vector.width > target.lanes:
            return b.as_integers(_by_selection(b, sixteen, b.as_integers(vector, 8)), 32)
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
