"""The rule for `dot_general`: a tile of sums in registers, and outer products added to it."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax.lowering.compiler import index as indices
from qjax.lowering.compiler import numbers
from qjax.lowering.compiler.arrays import Array, Buffer, Context, Position, Shape, moved
from qjax.lowering.compiler.elementwise import operation_for
from qjax.lowering.compiler.ir import Variable, Vector, splat
from qjax.lowering.compiler.rules import Site, Unsupported, rule

_SPARE_REGISTERS = 4  # For the operands.
_CHAINS = 6  # Independent sums that it takes to hide a multiply-add's latency.
_CHAIN_LENGTH = 16  # Shorter chains cost more to add up than they gain, unless there is only one.
_UNROLL = 8
_SHARERS = 4  # Tiles that must use the same columns of rhs for a copy of them to pay.
_LOOP_TERMS = 64  # Terms of computed operands in one trip of a loop over the batch.

Factor = Callable[[Position, int], Vector]  # (position in the result, then in the sum; width)


def _tile_for(c: Context, rows: int, columns: int) -> tuple[int, int]:
    """The rows and columns of results that are summed together."""
    room = c.target.registers - _SPARE_REGISTERS
    vectors = min(-(-columns // c.target.lanes), max(c.target.registers // 8, room // rows))
    return min(rows, room // vectors), vectors * c.target.lanes


def _sum_type(dtype: numbers.DType) -> numbers.DType:
    return np.dtype(jnp.float32) if numbers.element(dtype) == "float" else dtype


@rule("dot_general")
def _dot(site: Site, lhs: Array, rhs: Array, *, dimension_numbers: Any, **_: Any) -> Array:
    c, b = site.c, site.c.b
    if site.dtype == bool:
        raise Unsupported("it works on bools")
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    summed = tuple(lhs.shape[axis] for axis in lhs_summed)
    rank, batch = len(site.shape), len(lhs_batch)
    lhs_free = len(lhs.shape) - batch - len(summed)

    def sources(operand: Array, batched: Shape, contracted: Shape, first_free: int) -> list[int]:
        """For each of an operand's axes, its place among the result's axes and then the summed."""
        free = itertools.count(first_free)
        known = {axis: place for place, axis in enumerate(batched)}
        known |= {axis: rank + place for place, axis in enumerate(contracted)}
        return [known[axis] if axis in known else next(free) for axis in range(len(operand.shape))]

    places = (
        sources(lhs, lhs_batch, lhs_summed, batch),
        sources(rhs, rhs_batch, rhs_summed, batch + lhs_free),
    )
    row_axis = min(batch + lhs_free, rank - 1) - 1
    rows = site.shape[row_axis] if row_axis >= 0 else 1
    columns = site.shape[-1] if rank else 1
    result = Buffer.allocate(c, site.shape, site.dtype)
    if 0 in site.shape:
        return result.read()
    tile_rows, tile_columns = _tile_for(c, rows, columns)

    # An operand that takes work is computed in place if each element is needed only once.
    one_tile = math.prod(site.shape[batch:]) == min(rows, tile_rows) * min(columns, tile_columns)
    one_batch = c.vectors_in(rhs.shape) // math.prod(site.shape[:batch])
    in_place = one_tile and (c.unrolls(rhs) or one_batch <= c.unroll)
    operands = [x if x.in_memory or in_place else x.stored() for x in (lhs, rhs)]
    from_memory = all(x.in_memory for x in operands)
    unroll = _UNROLL if from_memory else max(1, math.prod(summed))

    dtype = _sum_type(site.dtype)
    add, multiply = (functools.partial(operation_for(name, dtype), b) for name in ("add", "mul"))

    def factor(side: int, position: Position, width: int) -> Vector:
        x, own = operands[side], tuple(position[place] for place in places[side])
        if rank - 1 in places[side]:
            vector = x.at(own, width, places[side].index(rank - 1))
        else:
            vector = x.at(own)
        vector = numbers.convert(b, c.target, vector, x.dtype, dtype)
        return vector if vector.width == width else b.broadcast(vector, width)

    def packed_rhs(corner: Position, width: int) -> Factor:
        """Some columns of rhs, copied side by side. Far apart, they would evict each other."""
        panel = Buffer.allocate(c, (*summed, width), dtype)
        for (*inner, column), lanes in c.sweep(panel.shape):
            panel.store(
                (*inner, column), factor(1, (*moved(corner, rank - 1, column), *inner), lanes)
            )
        values = panel.read()
        return lambda at, lanes: values.at((*at[rank:], at[rank - 1] + corner[-1] * -1), lanes)

    def sum_tile(cells: list[tuple[Position, int]], rhs_at: Factor) -> None:
        chains = min(-(-_CHAINS // len(cells)), max(2, math.prod(summed) // _CHAIN_LENGTH))
        element = numbers.element(dtype)
        sums = [[Variable(b, splat(0, element, w)) for _, w in cells] for _ in range(chains)]
        for number, inner in enumerate(indices.loops(b, summed, unroll)):
            for total, (cell, width) in zip(sums[number % chains], cells, strict=True):
                product = multiply(factor(0, cell + inner, width), rhs_at(cell + inner, width))
                total.set(c.pin(add(total.get(), product)))
        for (cell, _), partials in zip(cells, zip(*sums, strict=True), strict=True):
            result.store(cell, functools.reduce(add, [partial.get() for partial in partials]))

    outer = [1 if axis in (row_axis, rank - 1) else size for axis, size in enumerate(site.shape)]
    corners = 1 if from_memory else max(1, _LOOP_TERMS // max(1, math.prod(summed)))
    for corner in indices.loops(b, outer, math.prod(outer) if rhs.unrolled else corners):
        for first_column, width in indices.pieces(b, columns, tile_columns):
            rhs_at: Factor = functools.partial(factor, 1)
            if rows > _SHARERS * tile_rows and rank - 1 in places[1] and row_axis not in places[1]:
                rhs_at = packed_rhs(moved(corner, rank - 1, first_column), width)
            for first_row, height in indices.pieces(b, rows, tile_rows):
                cells = []
                for row, column in itertools.product(
                    range(height), range(0, width, c.target.lanes)
                ):
                    cell = moved(corner, rank - 1, first_column + column) if rank else corner
                    cell = moved(cell, row_axis, first_row + row) if row_axis >= 0 else cell
                    cells.append((cell, min(c.target.lanes, width - column)))
                sum_tile(cells, rhs_at)
    return result.read()
