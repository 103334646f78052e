"""The product's kernels as one compiled program."""

import functools
import itertools
import math
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.extend.core import Jaxpr

from qjax import _compat
from qjax.formats.qarray.layout import TILE
from qjax.lowering import blame
from qjax.lowering.compiler.target import Target
from qjax.lowering.cpu import grid, program
from qjax.pallas.in_loops import Kernels, Runner
from qjax.pallas.matmul import Tiling
from qjax.pallas.problem import Problem

_UNROLL = 128  # Enough for all that a step does to a tile of sums.
_PREFETCH_WEIGHTS = 512  # How far ahead along each row of a tile.
_GRAIN = 1 << 16  # Multiply-adds that take about as long as handing them to another thread.

_programs: dict[tuple[Problem, Tiling, int, Target], program.Program] = {}


def runner(problem: Problem, tiling: Tiling, threads: int, target: Target) -> Runner:
    """Compiles the product's kernels, the first time that they are asked for, and calls them."""

    def run(kernels: Kernels, *operands: Any) -> jax.Array:
        if (key := (problem, tiling, threads, target)) not in _programs:
            types = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), operands)
            with jax.enable_x64(False):
                jaxpr = jax.make_jaxpr(functools.partial(kernels, pl.pallas_call))(*types).jaxpr
            with blame.jax_unless_declared(problem.format):
                _programs[key] = program.build(_stages(problem, tiling, jaxpr), threads, target)
        return _programs[key](*jax.tree.leaves(operands))[-1]

    return run


def _stages(problem: Problem, tiling: Tiling, jaxpr: Jaxpr) -> list[program.Stage]:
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
        call = _compat.read_pallas_call(equation)
        multiplies = equation is jaxpr.eqns[-1]
        program_work = work * (problem.n if multiplies else TILE) / math.prod(call.grid)
        stages.append(
            program.Stage(
                call,
                [slots[variable] for variable in (*equation.invars, *equation.outvars)],
                grid.Hints(32 if problem.transposed else _UNROLL, prefetch if multiplies else {}),
                grain=math.ceil(_GRAIN / program_work),
            )
        )
    return stages
