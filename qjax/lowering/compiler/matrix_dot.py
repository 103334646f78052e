"""The rule for `matrix_dot`, on a target's `TensorCore`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from qjax.formats.field import QUAD
from qjax.lowering.compiler import index as indices
from qjax.lowering.compiler.arrays import Array, Buffer, Context
from qjax.lowering.compiler.index import Index
from qjax.lowering.compiler.ir import Builder, Vector, like, splat
from qjax.lowering.compiler.permutes import hidden
from qjax.lowering.compiler.rules import Site, rule
from qjax.lowering.compiler.target import TensorCore
from qjax.pallas import primitives
from qjax.pallas.microkernels.tensor_core import TERMS

Rows = Sequence[Sequence[Vector]]  # Scalars, for each row of w or of x.
Tile = tuple[int, ...]  # The rows in one instruction.
Places = Sequence[tuple[Index, int, int]]

_ZERO = splat(0, "float", 1)
_X_WORDS = 16  # That a lane loads together. It holds two such stages at a time.
_SHORT_GROUP = 4  # Instructions. Up to here, a group's x can stay in registers while it is summed.


def _multiply(b: Builder, unit: TensorCore, x: Rows, w: Rows, fragment: Rows) -> Rows:
    """One instruction."""
    operands: dict[str, Any] = {
        name: [[b.scalar(value) for value in row] for row in rows]
        for name, rows in {"x": x, "w": w, "acc": fragment}.items()
    }
    result, item = unit.call.partition(" @")[0].format(), "extractvalue {} {}, {}"
    if unit.takes_vectors:
        item = "extractelement {} {}, i32 {}"
        operands = {
            "x": b.as_integers(b.assemble(operands["x"][0], "i32"), 16),
            "w": b.as_integers(b.assemble(operands["w"][0], "i32"), 16),
            "acc": b.assemble(operands["acc"][0], "float"),
        }
    name, place = b.instruction(unit.call, **operands), itertools.count()
    return [
        [b.assemble([b.pure(item.format(result, name, next(place)))], "float") for _ in row]
        for row in fragment
    ]


def _row_to_bring(ctx: Context, unit: TensorCore) -> tuple[Index, Index, Index]:
    """This lane's place in its group, that of the lanes for which it brings x, and which row."""
    b = ctx.builder
    rest, within = indices.divide(b, ctx.lane, unit.spacing)
    outer, member = indices.divide(b, rest, unit.group_lanes)
    group = outer * unit.spacing + within
    if unit.replicated:
        return member, *indices.divide(b, group, unit.group_lanes)[::-1]
    return member, *indices.divide(b, group, unit.x_rows)


def _constant_rows(b: Builder, unit: TensorCore, value: int, words: int) -> Rows:
    """An instruction's rows of w, all of one value."""
    word = splat(np.full(2, value, np.dtype("bfloat16")).view(np.int32)[0], "i32", 1)
    # Words that are known to be equal would be copied into adjacent registers before every use.
    distinct = itertools.count(1)
    return [[hidden(b, word, next(distinct)) for _ in range(words)] for _ in range(unit.w_rows)]


def _zero_after(b: Builder, values: Iterable[Vector]) -> Index:
    """An index of 0 that waits for `values`, as do the loads that it goes into.

    NVIDIA's assembler would start all the products of a long block at once, and spill.
    """
    if not b.target.hidden_zero:
        return 0
    zero = hidden(b, splat(0, "i32", 1))
    for value in values:
        zero = b.binary("and", zero, b.cast("bitcast", value, "i32"))
    return indices.unknown(b.scalar(b.cast("zext", zero, "i64")), 0, 1)


def _tiles(rows: int, room: int) -> list[Tile]:
    """The rows for each instruction. One that has room for more than are left repeats the last."""
    return [tuple(min(first + i, rows - 1) for i in range(room)) for first in range(0, rows, room)]


class _Lane:
    """The words that a lane brings to each instruction.

    Attributes:
      instructions: for each one of a group, the (part, quad, pair) of those words.
    """

    def __init__(
        self, site: Site, pairs: Sequence[Array], x: Array, first_row: Index, share: Index
    ):
        assert site.target.tensor_core
        self.b, self.unit, self.pairs, self.x = site.builder, site.target.tensor_core, pairs, x
        self.kept, self.first_row = site.shape[0], first_row
        _, self.group_lanes, quads, _ = pairs[0].shape
        self.member, self.taker, self.brought = _row_to_bring(site.ctx, self.unit)
        parts: Sequence[Index] = range(self.group_lanes) if self.unit.replicated else [share]
        at_once = TERMS // QUAD // self.unit.group_lanes
        self.instructions = [
            list(itertools.product(parts, range(first, first + at_once), range(2)))
            for first in range(0, quads, at_once)
        ]

    def x_words(self, group: int, places: Places, first: int, delay: Index) -> Rows:
        """Those that give the lanes their kept rows from `first` on."""
        b, is_shared = self.b, self.group_lanes > 1
        own = indices.clamp(b, first + self.brought, 0, self.kept - 1)
        row = self.first_row + self.taker * (self.kept * is_shared) + own + delay
        row = indices.clamp(b, row, 0, self.x.shape[0] - 1)
        words = [self.x.at((row, group, *place)) for place in places]
        if is_shared:
            return [words]
        # Each lane has weights of its own, so the other members' must meet zeros.
        same = b.pure(f"icmp eq i64 {indices.emit(b, self.taker)}, {indices.emit(b, self.member)}")
        return [[b.select(b.assemble([same], "i1"), word, like(word, 0)) for word in words]]

    def w_words(self, group: int, places: Places, rows: Tile) -> Iterator[Rows]:
        """Once for each part of the levels."""
        for first in range(0, len(self.pairs), 2):
            two = self.pairs[first : first + 2]
            yield [
                [two[i].at((group, part, quad, row)) for part, quad, i in places] for row in rows
            ]


def _scaled_onto(
    b: Builder, acc: Vector, dot: Vector, total: Vector, delta: Vector, offset: Vector | None
) -> Vector:
    acc = b.binary("fadd contract", acc, b.binary("fmul contract", dot, delta))
    return (
        b.binary("fadd contract", acc, b.binary("fmul contract", total, offset)) if offset else acc
    )


@rule(primitives.matrix_dot_p)
def _matrix_dot(site: Site, *operands: Array, structure: Any, bias: int) -> Array:
    before, pairs, x, first_row, share, (given_sums, scales) = structure.unflatten(operands)
    lane = _Lane(site, pairs, x, first_row.as_index(), share.as_index())
    b, unit, factor = site.builder, lane.unit, primitives.factor_of_sums(bias)
    (kept, rows), groups = site.shape, pairs[0].shape[0]
    x_tiles, w_tiles = _tiles(kept, unit.x_rows), _tiles(rows, unit.w_rows)
    accs = {cell: before.at(cell) for cell in itertools.product(range(kept), range(rows))}
    zeros: Rows = [[_ZERO] * unit.x_rows] * unit.w_rows
    # The bias goes with the minimum, if there is one. Else it costs least as the start of a dot.
    starts_from_sums = not scales.minimum and len(lane.instructions) <= _SHORT_GROUP

    def sums_of(group: int, x_rows: Tile, delay: Index) -> Rows:
        if given_sums:
            return [[given_sums.at((row, group)) for row in x_rows]] * unit.w_rows
        fragment = zeros
        for places in lane.instructions if bias or scales.minimum else ():
            x_words = lane.x_words(group, places, x_rows[0], delay)
            constants = _constant_rows(b, unit, factor, len(places))
            fragment = _multiply(b, unit, x_words, constants, fragment)
        return fragment

    def offset_of(group: int, row: int) -> Vector | None:
        """What the sums are to be multiplied by."""
        offset = scales.delta.at((group, row)) if bias and not starts_from_sums else None
        if not scales.minimum:
            return offset
        minimum = b.binary("fmul contract", scales.minimum.at((group, row)), -1 / factor)
        return b.binary("fadd contract", minimum, offset) if offset else minimum

    def add_group(group: int, delay: Index) -> None:
        sums = {x_rows: sums_of(group, x_rows, delay) for x_rows in x_tiles}
        tiles = itertools.product(w_tiles, x_tiles)
        dots = {tile: sums[tile[1]] if starts_from_sums else zeros for tile in tiles}
        for places, (w_rows, x_rows) in itertools.product(lane.instructions, dots):
            x_words = lane.x_words(group, places, x_rows[0], delay)
            for w_words in lane.w_words(group, places, w_rows):
                dots[w_rows, x_rows] = _multiply(b, unit, x_words, w_words, dots[w_rows, x_rows])
        for (w_rows, x_rows), found in dots.items():
            for x_row, w_row in itertools.product(dict.fromkeys(x_rows), dict.fromkeys(w_rows)):
                i, j = w_rows.index(w_row), x_rows.index(x_row)
                terms = sums[x_rows][0][j], scales.delta.at((group, w_row)), offset_of(group, w_row)
                accs[x_row, w_row] = _scaled_onto(b, accs[x_row, w_row], found[i][j], *terms)

    # A group is finished before the next begins, so that little is in registers at once.
    in_stage = max(1, _X_WORDS // (len(x_tiles) * sum(map(len, lane.instructions))))
    delays: list[Index] = [0, 0]
    for stage, first in enumerate(range(0, groups, in_stage)):
        for group in range(groups)[first : first + in_stage]:
            add_group(group, delays[stage])
        delays.append(_zero_after(b, accs.values()))
    result = Buffer.allocate(site.ctx, site.shape, site.dtype)
    for cell, acc in accs.items():
        result.store(cell, acc)
    return result.read()
