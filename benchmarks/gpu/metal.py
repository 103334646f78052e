"""The StableHLO operations that one product runs on each Metal plugin. It needs no Mac.

    python -m benchmarks.gpu metal [FORMAT...]

A loop's operations count once for each iteration. Constants, reshapes, broadcasts and barriers
compute nothing, and do not count.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir

import qjax
from benchmarks.support.tables import table

_N = _K = 4096
_FREE = ("constant", "reshape", "broadcast_in_dim", "optimization_barrier", "return")
_COLUMNS = (("mps", 1), ("mps", 256), ("mtl", 1), ("mtl", 256))


class Work(NamedTuple):
    """Of one call.

    Attributes:
      iterations: of all loops together.
      largest: the most values in a result.
    """

    operations: int
    iterations: int
    largest: int


def work_of(platform: str, function: Any, *operands: Any) -> Work:
    module = jax.jit(function).trace(*operands).lower(lowering_platforms=(platform,)).compiler_ir()
    bodies = {function.name.value: function.regions[0] for function in module.body}

    def walk(region: Any) -> Iterator[Work]:
        for op in (view.operation for view in region.blocks[0]):
            if op.name == "func.call":
                yield from walk(bodies[op.attributes["callee"].value])
            elif op.name == "stablehlo.while":
                iterations = _iterations(op.regions[0])
                yield Work(0, iterations, 0)
                yield from [part for inner in op.regions for part in walk(inner)] * iterations
            elif op.name.split(".")[1] not in _FREE:
                yield Work(1, 0, max(math.prod(result.type.shape) for result in op.results))

    operations, iterations, sizes = zip(*walk(bodies["main"]), strict=True)
    return Work(sum(operations), sum(iterations), max(sizes))


def _iterations(condition: Any) -> int:
    """A counted loop compares its counter with one constant."""
    (limit,) = (op for op in condition.blocks[0] if op.operation.name == "stablehlo.constant")
    return ir.DenseIntElementsAttr(limit.attributes["value"])[0]


def main(*formats: str) -> None:
    add_row = table("format", *(f"`{platform}`, M={m}" for platform, m in _COLUMNS))
    for format in formats or qjax.formats.names():
        dense = jax.ShapeDtypeStruct((_N, _K), jnp.float32)
        w = jax.eval_shape(functools.partial(qjax.quantize, format=format), dense)
        cells = []
        for platform, m in _COLUMNS:
            work = work_of(platform, qjax.qmatmul, jax.ShapeDtypeStruct((m, _K), jnp.float32), w)
            loop = f" in {work.iterations} iterations" if work.iterations else ""
            cells.append(f"{work.operations}{loop}")
        add_row(format, *cells)
