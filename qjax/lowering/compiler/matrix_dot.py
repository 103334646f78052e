"""The rule for `matrix_dot`, on a target's `MatrixUnit`, and that for making its operands."""

import itertools
from collections.abc import Sequence

from qjax.lowering.compiler import index as indices
from qjax.lowering.compiler.arrays import Array, Buffer, Context
from qjax.lowering.compiler.elementwise import map_vectors
from qjax.lowering.compiler.index import Index
from qjax.lowering.compiler.ir import Builder, Vector, splat
from qjax.lowering.compiler.rules import Site, rule
from qjax.lowering.compiler.target import MatrixUnit
from qjax.pallas.matrix_step import TEAM

Sums = list[list[Vector]]  # By row of w, and then by row of x.


@rule("qjax_bfloat16_pair")
def _bfloat16_pair(site: Site, low: Array, high: Array) -> Array:
    b = site.c.b

    def pair(low: Vector, high: Vector) -> Vector:
        both = b.shuffle(
            low, [lane + half * low.width for lane in range(low.width) for half in (0, 1)], high
        )
        return b.cast("bitcast", b.cast("fptrunc", both, "bfloat"), "i32", low.width)

    return map_vectors(site, pair, low, high)


def _multiply(
    b: Builder, unit: MatrixUnit, x: Sequence[Vector], w: Sequence[Sequence[Vector]], sums: Sums
) -> Sums:
    """One instruction."""

    def names(rows: Sequence[Sequence[Vector]]) -> list[list[str]]:
        return [[b.scalar(value) for value in row] for row in rows]

    operands = {"x": names([x]), "w": names(w), "sums": names(sums)}
    count, result = unit.w_rows * unit.x_rows, unit.call.partition(" @")[0]
    if result.startswith("<"):
        x_vector, w_vector = (
            b.as_integers(b.assemble(operands[name][0], "i32"), 16) for name in "xw"
        )
        sums_vector = b.assemble(operands["sums"][0], "float")
        name = b.instruction(unit.call, x=x_vector, w=w_vector, sums=sums_vector)
        items = [b.pure(f"extractelement {result} {name}, i32 {i}") for i in range(count)]
    else:
        name = b.instruction(unit.call, **operands)
        items = [b.pure(f"extractvalue {result.format()} {name}, {i}") for i in range(count)]
    values = [b.assemble([item], "float") for item in items]
    return [values[start : start + unit.x_rows] for start in range(0, count, unit.x_rows)]


def _row_to_bring(c: Context, unit: MatrixUnit, kept: int, first: int, shared: bool) -> Index:
    """The row of x that this lane brings, for the sums of each lane's kept rows from `first` on."""
    b = c.b
    rest, within = indices.divide(b, c.lane, unit.spacing)
    outer, member = indices.divide(b, rest, TEAM)
    taker, row = indices.divide(b, outer * unit.spacing + within, unit.x_rows)
    if shared:
        return taker * kept + first + row
    # Each lane has weights of its own, so the other members' must meet the row of zeros.
    own = b.pure(f"icmp eq i64 {indices.emit(b, taker)}, {indices.emit(b, member)}")
    wanted = indices.emit(b, indices.clamp(b, first + row, 0, kept))
    return indices.unknown(b.pure(f"select i1 {own}, i64 {wanted}, i64 {kept}"), 0, kept)


@rule("qjax_matrix_dot")
def _matrix_dot(
    site: Site, x: Array, offsets: Array, step: Array, share: Array, *pairs: Array
) -> Array:
    c, b, unit = site.c, site.c.b, site.c.target.matrix_unit
    assert unit
    (kept, rows), (groups, sharers, quads, _) = site.shape, pairs[0].shape
    part = share.as_index()
    # Where an instruction has room for more rows than there are, it repeats the last.
    w_tiles, x_tiles = (
        [[min(first + i, size - 1) for i in range(room)] for first in range(0, size, room)]
        for size, room in ((rows, unit.w_rows), (kept, unit.x_rows))
    )
    totals = dict.fromkeys(itertools.product(range(kept), range(rows)), splat(-0.0, "float", 1))
    for group, w_rows, x_rows in itertools.product(range(groups), w_tiles, x_tiles):
        brought = _row_to_bring(c, unit, kept, x_rows[0], sharers > 1)
        sums = [[offsets.at((row, group)) for row in x_rows] for _ in w_rows]
        for quad, first in itertools.product(range(quads), range(0, len(pairs), 2)):
            x_quad = [x.at((brought, group, part, quad, half)) for half in range(2)]
            two = pairs[first : first + 2]
            w_quads = [[words.at((group, part, quad, row)) for words in two] for row in w_rows]
            sums = _multiply(b, unit, x_quad, w_quads, sums)
        found = {
            (x_row, w_row): value
            for w_row, values in reversed(list(zip(w_rows, sums, strict=True)))
            for x_row, value in reversed(list(zip(x_rows, values, strict=True)))
        }
        for cell, value in found.items():
            scaled = b.binary("fmul contract", value, step.at((group, cell[1])))
            totals[cell] = b.binary("fadd contract", totals[cell], scaled)
    result = Buffer.allocate(c, site.shape, site.dtype)
    for cell, total in totals.items():
        result.store(cell, total)
    return result.read()
