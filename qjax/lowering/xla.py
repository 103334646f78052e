"""The product as plain StableHLO, a chunk of rows at a time, for any device."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

from qjax.formats.decode import decode_rows
from qjax.formats.layout import TILE
from qjax.lowering.backend import Device, check_multiple, with_defaults
from qjax.pallas.activations import round_to_int8
from qjax.pallas.problem import Config, Problem


def refusal(problem: Problem, device: Device) -> str | None:
    return None


def configure(problem: Problem, device: Device, config: Config) -> Config:
    config = with_defaults("xla", config, block_n=max(TILE, problem.n // 32 // TILE * TILE))
    check_multiple("xla", config, "block_n", TILE, "rows are stored in tiles")
    return config


def candidates(problem: Problem, device: Device) -> Iterable[Config]:
    return [Config(block_n=rows) for rows in (64, 256, 1024) if rows <= problem.n]


def run(
    problem: Problem,
    device: Device,
    config: Config,
    x: jax.Array,
    ids: jax.Array,
    words: Mapping[str, jax.Array],
) -> jax.Array:
    x = round_to_int8(x, problem.format.block_size) if problem.int8 else x.astype(jnp.float32)
    assert config.block_n is not None
    tiles = problem.n // TILE
    step = max(t for t in range(1, config.block_n // TILE + 1) if tiles % t == 0)

    def group(operands: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows, matrix = operands

        def weights(chunk: jax.Array) -> jax.Array:
            def cut(a: jax.Array) -> jax.Array:
                zero = jnp.int32(0)
                start = (jnp.maximum(matrix, 0), chunk * step, zero, zero)
                return lax.dynamic_slice(a, start, (1, step, *a.shape[2:]))[0]

            return decode_rows(problem.format, jax.tree.map(cut, dict(words)))

        chunks = jnp.arange(tiles // step, dtype=jnp.int32)
        if problem.transposed:
            parts = rows.reshape(problem.m, -1, step, TILE)

            def add(total: jax.Array, chunk: jax.Array) -> tuple[jax.Array, None]:
                part = jnp.einsum(
                    "mtl,tkl->mk", parts[:, chunk], weights(chunk), precision="highest"
                )
                return total + part, None

            return lax.scan(add, jnp.zeros((problem.m, problem.k), jnp.float32), chunks)[0]
        y = lax.map(
            lambda c: jnp.einsum("mk,tkl->mtl", rows, weights(c), precision="highest"), chunks
        )
        return y.swapaxes(0, 1).reshape(problem.m, problem.n)

    return lax.map(group, (x, ids))
