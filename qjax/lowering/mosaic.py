"""The backend for Hopper GPUs, through Mosaic GPU: where, and in what sizes.

It has no kernel for the transposed product, and hands that to the xla backend.
"""

import dataclasses
from collections.abc import Iterable

import jax
from jax.experimental import pallas as pl

from qjax.formats.qarray.layout import Words
from qjax.lowering import hardware, tiling, xla
from qjax.lowering.backend import Device, Plan, check_multiple, with_defaults
from qjax.pallas import shells
from qjax.pallas.problem import Config, Problem, given

_OLDEST_JAX = (0, 11, 2)
_LONGEST_AXIS = 65535  # Of a CUDA grid, after the first.

# By the most rows of x that the entry is for.
_TILES = {
    8: Config(block_m=8, block_n=64, block_k=256, num_stages=3),
    16: Config(block_m=16, block_n=64, block_k=256, num_stages=3),
    32: Config(block_m=32, block_n=64, block_k=256, num_stages=2),
    64: Config(block_m=64, block_n=64, block_k=256, num_stages=2),
    128: Config(block_m=128, block_n=64, block_k=256, num_stages=2),
}
_LIMITS = {"block_m": (8, 256), "block_n": (64, 128), "block_k": (64, 512)}


def refusal(problem: Problem, device: Device) -> str | None:
    if hardware.identify(device).name != "hopper":
        return f"it needs a Hopper GPU, such as an H100, not {device.kind or device.platform}"
    if jax.__version_info__ < _OLDEST_JAX:
        return f"it needs jax {'.'.join(map(str, _OLDEST_JAX))} or later, not {jax.__version__}"
    if device.exporting:
        return "exported programs hold only plain StableHLO"
    if shells.large_tables(problem.format):
        return f"{problem.format.name} is decoded through a table, and Mosaic GPU has no gather"
    if max(problem.groups, pl.cdiv(problem.n, _LIMITS["block_n"][0])) > _LONGEST_AXIS:
        return f"{problem.groups} products with {problem.n} rows each do not fit in its grid"
    if problem.precise:
        return "it multiplies in bfloat16, which is less than the precision asked for"
    return None


def plan(problem: Problem, device: Device, config: Config) -> Plan:
    if problem.transposed:
        return dataclasses.replace(xla.plan(problem, device, config), backend="mosaic")
    config = _configure(problem, device, config)

    def run(x: jax.Array, ids: jax.Array, words: Words) -> jax.Array:
        from qjax.lowering import mosaic_shell  # Slow to import, and needs a recent jax.

        return mosaic_shell.multiply(problem, config, x, ids, words)

    return Plan("mosaic", config, run)


def _configure(problem: Problem, device: Device, config: Config) -> Config:
    sizes = tiling.tiles_for_rows(_TILES, problem.m)
    split_k = tiling.default_split(problem, sizes | given(config), hardware.identify(device).cores)
    config = with_defaults("mosaic", config, **sizes, split_k=split_k)
    tiling.check_powers_of_two("mosaic", config, **_LIMITS)
    check_multiple("mosaic", config, "block_k", problem.format.block_size, "a block of this format")
    return config


def candidates(problem: Problem, device: Device) -> Iterable[Config]:
    if problem.transposed:
        return xla.candidates(problem, device)
    default = _configure(problem, device, Config())
    sizes = given(default)
    changes = [
        {"split_k": sizes["split_k"] * 2},
        {"split_k": max(1, sizes["split_k"] // 2)},
        {"block_n": 128},
        {"block_k": max(128, problem.format.block_size), "num_stages": 3},
        {"num_stages": 4 if problem.m <= 32 else 3},
    ]
    return list(dict.fromkeys([default, *(dataclasses.replace(default, **c) for c in changes)]))
