"""The product's kernels as one compiled program."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from qjax import _jax_private
from qjax.formats.layout import TILE
from qjax.lowering import row_lanes
from qjax.lowering.compiler.target import Target
from qjax.lowering.cpu import grid, program
from qjax.pallas.matmul import Tiling
from qjax.pallas.problem import Problem

_UNROLL = 128  # Enough for all that a step does to a tile of sums.
_PREFETCH_WEIGHTS = 512  # How far ahead along each row of a tile.
_GRAIN = 1 << 16  # Multiply-adds that take about as long as handing them to another thread.


def operand_types(problem: Problem, tiling: Tiling) -> tuple[Any, Any, Any]:
    """The types of (x, ids, words) as the kernels take them."""
    rows = tiling.padded_m
    shape = (
        (rows // tiling.tile_m, problem.n, tiling.tile_m)
        if problem.transposed
        else (rows, problem.k)
    )
    words = {
        field.name: jax.ShapeDtypeStruct(
            (
                problem.matrices,
                problem.n // TILE,
                field.words * (1 if field.per_row else problem.blocks),
                TILE,
            ),
            field.dtype,
        )
        for field in problem.format.fields
    }
    x = jax.ShapeDtypeStruct((problem.groups, *shape), jnp.float32)
    return x, jax.ShapeDtypeStruct((problem.groups,), jnp.int32), words


@functools.cache
def compile_product(
    problem: Problem, tiling: Tiling, threads: int, target: Target
) -> program.Program:
    """A program from the leaves of (x, ids, words), whose last result is y."""
    kernel = row_lanes.kernel_for(problem, tiling, pl.pallas_call)
    with jax.enable_x64(False):
        jaxpr = jax.make_jaxpr(kernel)(*operand_types(problem, tiling)).jaxpr
    results = [variable for equation in jaxpr.eqns for variable in equation.outvars]
    slots: dict[Any, int] = dict(zip([*jaxpr.invars, *results], itertools.count()))
    # The weights are the first inputs of the last kernel, in the order of their names.
    fields = sorted(problem.format.fields, key=lambda field: field.name)
    prefetch = {
        number: max(
            64,
            _PREFETCH_WEIGHTS * TILE * field.count * field.bits // 8 // problem.format.block_size,
        )
        for number, field in enumerate(fields)
        if not field.per_row
    }
    work = problem.groups * tiling.padded_m * problem.k

    stages = []
    for equation in jaxpr.eqns:
        call = _jax_private.read_pallas_call(equation)
        multiplies = equation is jaxpr.eqns[-1]
        step_work = work * (problem.n if multiplies else TILE) / math.prod(call.grid)
        stages.append(
            program.Stage(
                call,
                [slots[variable] for variable in (*equation.invars, *equation.outvars)],
                grid.Hints(32 if problem.transposed else _UNROLL, prefetch if multiplies else {}),
                grain=math.ceil(_GRAIN / step_work),
            )
        )
    return program.build(stages, threads, target)
