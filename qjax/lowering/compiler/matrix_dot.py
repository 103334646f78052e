"""The rule for `matrix_dot`, on a target's `TensorCore`."""

import itertools
from collections.abc import Iterable, Sequence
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

_ZERO = splat(0, "float", 1)
_X_WORDS = 32  # That a lane loads together. It holds two such stages at a time.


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


def _tiles(rows: int, room: int) -> list[list[int]]:
    """The rows for each instruction. One that has room for more than are left repeats the last."""
    return [[min(first + i, rows - 1) for i in range(room)] for first in range(0, rows, room)]


class _Dots:
    """One lane's side of the products of each group's levels with x."""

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
        # For each instruction of a group, the (part, quad, pair) of the words that the lane brings.
        self.instructions = [
            list(itertools.product(parts, range(first, first + at_once), range(2)))
            for first in range(0, quads, at_once)
        ]
        self.zeros: Rows = [[_ZERO] * self.unit.x_rows] * self.unit.w_rows

    def x_words(self, group: int, first: int, delay: Index) -> list[Rows]:
        """For each instruction, those that give the lanes their kept rows from `first` on."""
        b, is_shared = self.b, self.group_lanes > 1
        own = indices.clamp(b, first + self.brought, 0, self.kept - 1)
        row = self.first_row + self.taker * (self.kept * is_shared) + own + delay
        row = indices.clamp(b, row, 0, self.x.shape[0] - 1)
        words = [[self.x.at((row, group, *place)) for place in each] for each in self.instructions]
        if is_shared:
            return [[each] for each in words]
        # Each lane has weights of its own, so the other members' must meet zeros.
        same = b.pure(f"icmp eq i64 {indices.emit(b, self.taker)}, {indices.emit(b, self.member)}")
        is_own = b.assemble([same], "i1")
        return [[[b.select(is_own, word, like(word, 0)) for word in each]] for each in words]

    def with_constant(self, value: int, x_words: Sequence[Rows]) -> Rows:
        w, fragment = (
            _constant_rows(self.b, self.unit, value, len(self.instructions[0])),
            self.zeros,
        )
        for x in x_words:
            fragment = _multiply(self.b, self.unit, x, w, fragment)
        return fragment

    def with_levels(
        self, group: int, rows: list[int], x_words: Sequence[Rows], start: Rows
    ) -> Rows:
        fragment, pairs = start, self.pairs
        for x, places in zip(x_words, self.instructions, strict=True):
            for first in range(0, len(pairs), 2):
                w = [
                    [
                        pairs[first + pair].at((group, part, quad, row))
                        for part, quad, pair in places
                    ]
                    for row in rows
                ]
                fragment = _multiply(self.b, self.unit, x, w, fragment)
        return fragment


@rule(primitives.matrix_dot_p)
def _matrix_dot(site: Site, *operands: Array, structure: Any, bias: int) -> Array:
    before, pairs, x, first_row, share, (given_sums, scales) = structure.unflatten(operands)
    dots = _Dots(site, pairs, x, first_row.as_index(), share.as_index())
    b, unit, factor = site.builder, dots.unit, primitives.factor_of_sums(bias)
    (kept, rows), groups = site.shape, pairs[0].shape[0]
    x_tiles, w_tiles = _tiles(kept, unit.x_rows), _tiles(rows, unit.w_rows)
    accs = {cell: before.at(cell) for cell in itertools.product(range(kept), range(rows))}

    def add(group: int, cell: tuple[int, int], dot: Vector, total: Vector) -> None:
        delta = scales.delta.at((group, cell[1]))
        acc = b.binary("fadd contract", accs[cell], b.binary("fmul contract", dot, delta))
        if scales.minimum:  # It takes the bias away too.
            minimum = b.binary("fmul contract", scales.minimum.at((group, cell[1])), 1 / factor)
            minimum = b.binary("fsub contract", minimum, delta) if bias else minimum
            acc = b.binary("fsub contract", acc, b.binary("fmul contract", total, minimum))
        accs[cell] = acc

    def add_group(group: int, x_rows: list[int], delay: Index) -> None:
        x_words, sums = dots.x_words(group, x_rows[0], delay), dots.zeros
        if given_sums:
            sums = [[given_sums.at((row, group)) for row in x_rows]] * unit.w_rows
        elif bias or scales.minimum:
            sums = dots.with_constant(factor, x_words)
        for w_rows in w_tiles:
            found = dots.with_levels(group, w_rows, x_words, dots.zeros if scales.minimum else sums)
            for x_row, w_row in itertools.product(dict.fromkeys(x_rows), dict.fromkeys(w_rows)):
                i, j = w_rows.index(w_row), x_rows.index(x_row)
                add(group, (x_row, w_row), found[i][j], sums[0][j])

    # A group is finished before the next begins, so that little is in registers at once.
    in_stage = max(1, _X_WORDS // (len(x_tiles) * sum(map(len, dots.instructions))))
    delays: list[Index] = [0, 0]
    for stage, first in enumerate(range(0, groups, in_stage)):
        for group, x_rows in itertools.product(range(groups)[first : first + in_stage], x_tiles):
            add_group(group, x_rows, delays[stage])
        delays.append(_zero_after(b, accs.values()))
    result = Buffer.allocate(site.ctx, site.shape, site.dtype)
    for cell, acc in accs.items():
        result.store(cell, acc)
    return result.read()
