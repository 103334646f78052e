"""The CPU's kernel in Pallas's interpreter: slow, but a check on the compiler, on any device."""

import functools
from collections.abc import Iterable, Mapping

import jax
from jax.experimental import pallas as pl

from qjax.lowering import row_lanes
from qjax.lowering.backend import Device
from qjax.pallas.problem import Config, Problem

_REGISTERS = row_lanes.Registers(lanes=8, number=16)


def refusal(problem: Problem, device: Device) -> str | None:
    return None


def configure(problem: Problem, device: Device, config: Config) -> Config:
    return row_lanes.configure("interpret", problem, _REGISTERS, config)


def candidates(problem: Problem, device: Device) -> Iterable[Config]:
    return ()


def run(
    problem: Problem,
    device: Device,
    config: Config,
    x: jax.Array,
    ids: jax.Array,
    words: Mapping[str, jax.Array],
) -> jax.Array:
    tiling = row_lanes.tiling_for(problem, config)
    kernel = row_lanes.kernel_for(
        problem, tiling, functools.partial(pl.pallas_call, interpret=True)
    )
    with jax.enable_x64(False):
        return row_lanes.run(problem, tiling, kernel, x, ids, words)
