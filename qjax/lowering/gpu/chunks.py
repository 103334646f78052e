"""The `dequantize` algorithm, for many rows and the gradient: a dense GEMM of decoded chunks.

A chunk has the whole of the summed axis and a part of the other, or else several whole matrices.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from qjax.formats.qarray.layout import Words
from qjax.lowering.operands import operand_dtype, pad_to, prepare
from qjax.lowering.sizes import check_fields
from qjax.pallas import dequantize
from qjax.pallas.dequantize import Chunk
from qjax.pallas.problem import Config, Problem, given

_LARGEST = 1 << 26  # Weights in a chunk, by default.
_MOST_UNROLLED = 16  # Parts. A loop takes launches of its own, and fills its result with zeros.
_RIDGE = 256  # Rows of x up to which a dense GEMM takes about as long as reading its weights.

# (chunk, ids, part, words, before) -> `dequantize.dequantize` of those.
Decode = Callable[[Chunk, jax.Array, jax.Array, Words, jax.Array | None], jax.Array]


def _cut_axis(problem: Problem, subgroup_size: int) -> tuple[str, int, int]:
    """The axis that chunks divide: its field in Config, its size, and the unit of a part."""
    if problem.transposed:
        return "block_k", problem.k, dequantize.RUN
    return "block_n", problem.n, dequantize.LANES * subgroup_size


def configure(problem: Problem, subgroup_size: int, config: Config) -> Config:
    field, size, unit = _cut_axis(problem, subgroup_size)
    check_fields("gpu", config, ["algorithm", field, "subgroup_size"])
    _, terms, run = _cut_axis(
        dataclasses.replace(problem, transposed=not problem.transposed), subgroup_size
    )
    hint = getattr(config, field) or _LARGEST // (pl.cdiv(terms, run) * run)
    parts = pl.cdiv(size, max(hint // unit, 1) * unit)
    cut: dict[str, Any] = {field: pl.cdiv(size, parts * unit) * unit}
    return Config(algorithm="dequantize", subgroup_size=subgroup_size, **cut)


def candidates(problem: Problem, default: Config) -> Iterator[Config]:
    field, _, _ = _cut_axis(problem, given(default)["subgroup_size"])
    for parts in 1, 2, 4, 8:
        yield dataclasses.replace(default, **{field: getattr(default, field) // parts})


def group_size(load: int) -> int:
    """The rows of a group, for experts that get `load` on average.

    Every group reads a decoded matrix, and up to `_RIDGE` its rows cost little more. From there
    on, padding is weighed against launches.
    """
    return 2 ** round(math.log2(min(2 * load, max(_RIDGE, 8 * math.sqrt(load)))))


def multiply(
    problem: Problem, config: Config, decode: Decode, x: jax.Array, ids: jax.Array, words: Words
) -> jax.Array:
    """The groups and their rows are those of x, whatever `problem` says."""
    sizes, (groups, m, _) = given(config), x.shape
    field, size, _ = _cut_axis(problem, sizes["subgroup_size"])
    width, x = sizes[field], prepare(problem, x, operand_dtype(problem))
    if problem.transposed:  # Rows past the edge meet zeros.
        x = pad_to(x, dequantize.LANES * sizes["subgroup_size"])
    terms, parts = x.shape[-1], pl.cdiv(size, width)
    turns = pl.cdiv(groups, max(1, _LARGEST // (width * terms)) if parts == 1 else 1)
    slots = pl.cdiv(groups, turns)
    chunk = Chunk(slots, *((width, terms) if problem.transposed else (terms, width)))
    # Each slot of the chunk goes through adjacent groups, and keeps a matrix that comes again.
    x = pad_to(x, turns, 1, 1).reshape(slots, turns, m, terms).swapaxes(0, 1)
    ids = jnp.pad(ids, (0, slots * turns - groups), constant_values=-1).reshape(slots, turns).T
    ids = jnp.concatenate([ids[:1], jnp.where(ids[1:] == ids[:-1], -1, ids[1:])])
    is_narrow = problem.result_dtype == x.dtype

    def multiply_chunk(
        part: jax.Array, before: jax.Array | None, x: jax.Array, ids: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        # Left to itself, XLA would decode before x is there, and keep the chunk for its next use:
        # a dense copy of every layer.
        x, packed = lax.optimization_barrier((x, words))
        weights = decode(chunk, ids, part, packed, before)
        return weights, lax.dot_general(
            x,
            weights,
            (((2,), (2 if problem.transposed else 1,)), ((0,), (0,))),
            precision=lax.Precision.HIGHEST if problem.precise else lax.Precision.DEFAULT,
            preferred_element_type=x.dtype if is_narrow else jnp.float32,
        )

    def multiply_part(x: jax.Array, part: jax.Array) -> tuple[jax.Array, jax.Array]:
        if turns == 1:
            y = multiply_chunk(part, None, x[0], ids[0])[1][jnp.newaxis]
        else:
            unwritten = lax.empty(chunk, x.dtype)
            y = lax.scan(lambda w, turn: multiply_chunk(part, w, *turn), unwritten, (x, ids))[1]
        return lax.optimization_barrier((x, y))  # The next part waits for this one.

    numbers = jnp.asarray(np.arange(parts, dtype=np.int32)[:, np.newaxis])
    _, y = lax.scan(multiply_part, x, numbers, unroll=parts <= _MOST_UNROLLED)
    return y.transpose(2, 1, 3, 0, 4).reshape(-1, m, parts * width)[:groups, :, :size]
