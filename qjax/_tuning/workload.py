"""A product with made-up operands, to be checked and timed apart from the function it is in."""

import dataclasses
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from qjax._mover import aligned_empty
from qjax._ops.call import Call
from qjax._ops.explain import repacks
from qjax._ops.primitive import product
from qjax._tuning.timing import CACHE_BYTES
from qjax.formats.qarray.convert import dequantize
from qjax.formats.qarray.layout import TILE
from qjax.formats.qarray.views import stored_matrices
from qjax.lowering.tuned import Choice
from qjax.pallas.problem import Problem
from qjax.pallas.routing import Routing
from qjax.testing import assert_parity, random_qarray

# The operands repeat after this many rows, so a small reference vouches for all of a large result.
# Primes, so that a kernel that takes the wrong row or tile seldom lands on an equal one.
_X_PERIOD = 13
_W_PERIOD = 7 * TILE

# A call runs the product several times over, as a model would, or dispatch would hide its time.
_MULTIPLIES_A_CALL = 1 << 26
_MOST_REPEATS = 64


def matrix_bytes(problem: Problem) -> int:
    return problem.n * problem.format.row_bytes(problem.k)


class Workload:
    """The product of `problem`, going round `footprint` bytes of weights as its function does.

    Attributes:
      repeats: how many products one call runs.
    """

    def __init__(self, call: Call, problem: Problem, footprint: int) -> None:
        groups, m, n, k = problem.groups, problem.m, problem.n, problem.k
        used, routing = min(problem.matrices, groups), None
        if problem.load:  # Each expert gets the same number of rows.
            groups, m, routing = used * problem.load, 1, Routing(used, used)
        self._call, self._problem = dataclasses.replace(call, routing=routing), problem
        self.repeats = min(max(1, _MULTIPLIES_A_CALL // (groups * m * n * k)), _MOST_REPEATS)

        width = n if problem.transposed else k
        self._rows = np.random.default_rng(0).standard_normal((_X_PERIOD, width), np.float32)
        self._rows = (np.rint(self._rows * 16) if problem.zero_point else self._rows).astype(
            problem.dtype
        )
        self._x = jax.device_put(np.resize(self._rows, (groups, m, width)))

        copies = max(used, pl.cdiv(min(footprint, CACHE_BYTES), matrix_bytes(problem)))
        w = random_qarray(problem.format, (_W_PERIOD, k))
        self._dense = np.asarray(dequantize(w))
        self._stacks = [_repeat(a, copies, n // TILE) for a in stored_matrices(w).values()]

        calls = pl.cdiv(copies, self.repeats * used)
        first = np.arange(calls * self.repeats).reshape(calls, self.repeats, 1) * used
        ids = (first + np.arange(groups) * used // groups) % copies
        self._ids = itertools.cycle(jax.device_put(list(ids.astype(np.int32))))

    def prepare(self, choice: Choice) -> Callable[[], jax.Array]:
        call = dataclasses.replace(self._call, backend=choice.backend, config=choice.config)

        if repacks(self._x):  # It fuses in no loop, and only for constant ids.
            ids, call = np.asarray(next(self._ids)), call.replace(constant_ids=True)

            @jax.jit
            def unrolled(x: jax.Array, words: list[jax.Array]) -> jax.Array:
                return jnp.stack([product(x, chosen, *words, call=call) for chosen in ids])

            return lambda: unrolled(self._x, self._stacks)

        @jax.jit
        def run(x: jax.Array, ids: jax.Array, words: list[jax.Array]) -> jax.Array:
            return lax.map(lambda chosen: product(x, chosen, *words, call=call), ids)

        return lambda: run(self._x, next(self._ids), self._stacks)

    def check(self, result: jax.Array) -> None:
        """Raises unless the first product of a call is right in every element."""
        problem = self._problem
        y = np.asarray(result)[0].reshape(-1, result.shape[-1])
        x, w = self._rows[: len(y)], self._dense
        if problem.transposed:
            x = np.pad(x.astype(np.float64), ((0, 0), (0, -problem.n % _W_PERIOD)))
            x, w = x.reshape(len(x), -1, _W_PERIOD).sum(axis=1).astype(problem.dtype), w.T
        else:
            w = w[: problem.n]
        for extreme in np.minimum, np.maximum:
            folded = _fold(extreme, _fold(extreme, y, len(x)).T, len(w)).T
            assert_parity(
                jnp.asarray(folded),  # On the device, since the promise depends on it.
                x,
                w,
                "int8" if problem.int8 else None,
                precision=problem.precision.value,
            )


def _repeat(words: jax.Array, copies: int, tiles: int) -> jax.Array:
    """`[copies, tiles, ...]`, filled with the tiles of `words` `[1, some tiles, ...]`."""
    stack = aligned_empty((copies, tiles, *words.shape[2:]), words.dtype)
    stack[:] = np.resize(np.asarray(words), stack.shape[1:])
    return jax.device_put(stack)


def _fold(extreme: np.ufunc, y: np.ndarray, period: int) -> np.ndarray:
    """The `extreme` of the rows of `y` that are a multiple of `period` apart."""
    whole, rest = divmod(len(y), period)
    folded = extreme.reduce(y[: whole * period].reshape(whole, period, -1))
    folded[:rest] = extreme(folded[:rest], y[whole * period :])
    return folded
