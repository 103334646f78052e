"""A whole product from kernels whose programs go through their tiles in loops, as on a CPU."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from qjax.formats.qarray.layout import Words
from qjax.pallas import matmul, transposed
from qjax.pallas.matmul import Launch, Tiling
from qjax.pallas.problem import Problem
from qjax.pallas.shifted_step import step_of

# A function of (launch, x, ids, words) that does nothing but launch kernels, and what runs one.
Kernels = Callable[[Launch, jax.Array, jax.Array, Words], jax.Array]
Runner = Callable[[Kernels, jax.Array, jax.Array, Words], jax.Array]


def multiply(
    problem: Problem, tiling: Tiling, runner: Runner, x: jax.Array, ids: jax.Array, words: Words
) -> jax.Array:
    def forward(launch: Launch, x: jax.Array, ids: jax.Array, words: Words) -> jax.Array:
        step = step_of(problem, single_tile=tiling.tiles_m == 1, in_words=tiling.in_words)
        own = dataclasses.replace(problem, format=step.format)
        activations = matmul.prepare_by_kernel(own, tiling, step, launch, x)
        return matmul.forward(own, tiling, step, launch, words, activations, ids)

    x = x.astype(jnp.float32)
    if problem.transposed and problem.m <= transposed.FEW_ROWS:
        backward = functools.partial(transposed.backward_in_lanes, problem, tiling)
        return runner(backward, x, ids, dict(words)).mT
    if tiling.padded_m > problem.m:
        x = jnp.pad(x, ((0, 0), (0, tiling.padded_m - problem.m), (0, 0)))
    if problem.transposed:
        backward = functools.partial(transposed.backward, problem, tiling)
        y = runner(backward, transposed.to_lanes(x, tiling), ids, dict(words))
        y = transposed.from_lanes(y)
    else:
        y = runner(forward, x, ids, dict(words))
    return lax.slice_in_dim(y, 0, problem.m, axis=1)
