"""The rule for `matrix_dot`, on a target's `TensorCore`."""

import itertools
from collections.abc import Sequence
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


def _tiles(rows: int, room: int) -> list[list[int]]:
    """The rows for each instruction. One that has room for more than are left repeats the last."""
    return [[min(first + i, rows - 1) for i in range(room)] for first in range(0, rows, room)]


@rule(primitives.matrix_dot_p)
def _matrix_dot(site: Site, *operands: Array, structure: Any, bias: int) -> Array:
    ctx, b, unit = site.ctx, site.builder, site.target.tensor_core
    assert unit
    before, pairs, x, first_row, share, (given_sums, scales) = structure.unflatten(operands)
    (groups, group_lanes, quads, rows), kept = pairs[0].shape, site.shape[0]
    member, taker, brought = _row_to_bring(ctx, unit)
    factor = primitives.factor_of_sums(bias)

    # The (part, quad, pair) of each word that a lane brings, for each instruction of a group.
    parts: Sequence[Index] = range(group_lanes) if unit.replicated else [share.as_index()]
    at_once = TERMS // QUAD // unit.group_lanes
    steps = [
        list(itertools.product(parts, range(first, first + at_once), range(2)))
        for first in range(0, quads, at_once)
    ]

    constants = _constant_rows(b, unit, factor, len(steps[0]))

    def x_words(group: int, first: int, step: Sequence[Any]) -> Rows:
        own = indices.clamp(b, first + brought, 0, kept - 1) + taker * kept * (group_lanes > 1)
        row = indices.clamp(b, first_row.as_index() + own, 0, x.shape[0] - 1)
        words = [x.at((row, group, *place)) for place in step]
        if group_lanes > 1:
            return [words]
        # Each lane has weights of its own, so the other members' must meet zeros.
        is_own = b.pure(f"icmp eq i64 {indices.emit(b, taker)}, {indices.emit(b, member)}")
        return [[b.select(b.assemble([is_own], "i1"), word, like(word, 0)) for word in words]]

    def sums_of(group: int, x_rows: list[int]) -> Rows:
        """Once for each of an instruction's rows of w."""
        if given_sums:
            return [[given_sums.at((row, group)) for row in x_rows]] * unit.w_rows
        fragment: Rows = [[_ZERO] * unit.x_rows] * unit.w_rows
        for step in steps if bias or scales.minimum else ():
            fragment = _multiply(b, unit, x_words(group, x_rows[0], step), constants, fragment)
        return fragment

    def dots(group: int, w_rows: list[int], x_rows: list[int], sums: Rows) -> Rows:
        fragment = sums if bias and not scales.minimum else [[_ZERO] * unit.x_rows] * unit.w_rows
        for step, first in itertools.product(steps, range(0, len(pairs), 2)):
            w = [
                [pairs[first + pair].at((group, part, quad, row)) for part, quad, pair in step]
                for row in w_rows
            ]
            fragment = _multiply(b, unit, x_words(group, x_rows[0], step), w, fragment)
        return fragment

    # A group is finished before the next begins, so that little is in registers at once.
    accs = {cell: before.at(cell) for cell in itertools.product(range(kept), range(rows))}
    for group, w_rows, x_rows in itertools.product(
        range(groups), _tiles(rows, unit.w_rows), _tiles(kept, unit.x_rows)
    ):
        sums = sums_of(group, x_rows)
        found = dots(group, w_rows, x_rows, sums)
        for x_row, w_row in itertools.product(dict.fromkeys(x_rows), dict.fromkeys(w_rows)):
            dot = found[w_rows.index(w_row)][x_rows.index(x_row)]
            delta = scales.delta.at((group, w_row))
            acc = b.binary(
                "fadd contract", accs[x_row, w_row], b.binary("fmul contract", dot, delta)
            )
            if scales.minimum:  # It takes the bias away too.
                minimum = b.binary("fmul contract", scales.minimum.at((group, w_row)), 1 / factor)
                minimum = b.binary("fsub contract", minimum, delta) if bias else minimum
                taken = b.binary("fmul contract", sums[0][x_rows.index(x_row)], minimum)
                acc = b.binary("fsub contract", acc, taken)
            accs[x_row, w_row] = acc
    result = Buffer.allocate(ctx, site.shape, site.dtype)
    for cell, acc in accs.items():
        result.store(cell, acc)
    return result.read()
