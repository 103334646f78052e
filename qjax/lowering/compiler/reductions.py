"""Rules for reductions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.lowering.compiler import index as indices
from qjax.lowering.compiler import numbers
from qjax.lowering.compiler.arrays import Array, Buffer, Position
from qjax.lowering.compiler.elementwise import operation_for
from qjax.lowering.compiler.ir import Builder, Variable, Vector, splat
from qjax.lowering.compiler.rules import Site, inline, rule

_COMBINERS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}
_CHAINS = 4  # Independent partial results along a long row, to hide each operation's latency.


def _neutral(operation: str, dtype: numbers.DType) -> float:
    if operation not in ("max", "min"):
        # Adding -0.0 changes no float, so LLVM drops it.
        return {"add": -0.0, "or": 0, "mul": 1, "and": -1}[operation]
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if operation == "max" else np.iinfo(dtype).max
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return low if operation == "max" else high


def _across_lanes(b: Builder, combine: Callable[[Vector, Vector], Vector], x: Vector) -> Vector:
    while x.width % 2 == 0:
        half = x.width // 2
        x = combine(b.shuffle(x, range(half)), b.shuffle(x, range(half, x.width)))
    return functools.reduce(combine, [b.shuffle(x, [lane]) for lane in range(x.width)])


@rule(*_COMBINERS)
def _reduce(site: Site, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    c, b = site.c, site.c.b
    operation = _COMBINERS[site.equation.primitive.name]
    combine = functools.partial(operation_for(operation, x.dtype), b)
    axes = sorted(axes)
    reduced = tuple(x.shape[axis] for axis in axes)

    def start(width: int) -> Variable:
        return Variable(b, splat(_neutral(operation, x.dtype), numbers.element(x.dtype), width))

    def merge(kept: Position, inner: Position) -> Position:
        outer, within = iter(kept), iter(inner)
        return tuple(next(within if axis in axes else outer) for axis in range(len(x.shape)))

    result = Buffer.allocate(c, site.shape, site.dtype)
    if len(x.shape) - 1 not in axes:
        for kept, width in c.sweep(site.shape):
            total = start(width)
            for inner in indices.loops(b, reduced, c.unroll_for(c.vectors_in(x.shape))):
                total.set(combine(total.get(), x.at(merge(kept, inner), width)))
            result.store(kept, total.get())
        return result.read()

    lanes = c.target.lanes * (_CHAINS if x.shape[-1] >= 4 * _CHAINS * c.target.lanes else 1)
    widths = sorted({min(lanes, x.shape[-1]), x.shape[-1] % lanes} - {0}) or [1]
    unroll = c.unroll_for(c.vectors_in(x.shape)) // max(1, c.vectors_in(reduced))
    for kept in indices.loops(b, site.shape, max(1, unroll)):
        totals = {width: start(width) for width in widths}
        for inner, width in c.sweep(reduced, lanes):
            totals[width].set(combine(totals[width].get(), x.at(merge(kept, inner), width)))
        scalars = [_across_lanes(b, combine, total.get()) for total in totals.values()]
        result.store(kept, functools.reduce(combine, scalars))
    return result.read()


@rule("argmax", "argmin")
def _position_of_extreme(site: Site, x: Array, *, axes: Sequence[int], index_dtype: Any) -> Array:
    extreme = jnp.max if site.equation.primitive.name == "argmax" else jnp.min
    (axis,) = axes

    def first_match(x: jax.Array) -> jax.Array:
        matches = (x == extreme(x, axis, keepdims=True)) | (x != x)
        positions = lax.broadcasted_iota(index_dtype, x.shape, axis)
        return jnp.min(jnp.where(matches, positions, x.shape[axis]), axis)

    return inline(site.c, first_match, x)
