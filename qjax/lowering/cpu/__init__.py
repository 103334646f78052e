"""The `cpu` backend: Pallas kernels compiled by LLVM, which XLA calls on its own thread pool.

`grid` makes a function of each kernel, and `program` joins those into one call, which `runtime`
loads.
"""

import os
import sys
from collections.abc import Iterable, Mapping

import jax

from qjax.lowering import row_lanes
from qjax.lowering.backend import Device
from qjax.lowering.compiler.target import Target
from qjax.lowering.cpu import machine, product, program, targets
from qjax.pallas.problem import Config, Problem


def obstacle(device: Device) -> str | None:
    """Why no kernel can be compiled for `device`, if so."""
    if device.platform != "cpu":
        return f"it makes code for CPUs, and the platform is {device.platform}"
    if device.exporting:
        return "its code lives in this process, so jax.export cannot take it along"
    if os.name != "posix" or sys.maxsize < 2**32:
        return "it needs a 64-bit Linux or macOS"
    return None


def refusal(problem: Problem, device: Device) -> str | None:
    return obstacle(device)


def describe_target() -> str:
    """Which code this CPU gets, so that a slow fallback shows."""
    target = machine.host().target
    slow = " (slow: it has neither AVX2 nor NEON's dot products)"
    return f"target {target.name}{slow if target is targets.PORTABLE else ''}"


def registers_of(target: Target) -> row_lanes.Registers:
    return row_lanes.Registers(target.lanes, target.registers)


def configure(problem: Problem, device: Device, config: Config) -> Config:
    registers, threads = registers_of(machine.host().target), program.available_threads()
    return row_lanes.configure("cpu", problem, registers, config, num_threads=threads)


def candidates(problem: Problem, device: Device) -> Iterable[Config]:
    # Fewer threads are not tried: they win while a core is busy, and the result would outlast that.
    return row_lanes.candidates(problem, configure(problem, device, Config()))


def run(
    problem: Problem,
    device: Device,
    config: Config,
    x: jax.Array,
    ids: jax.Array,
    words: Mapping[str, jax.Array],
) -> jax.Array:
    tiling = row_lanes.tiling_for(problem, config)
    threads = min(config.num_threads or 1, machine.cores())
    compiled = product.compile_product(problem, tiling, threads, machine.host().target)
    return row_lanes.run(
        problem, tiling, lambda *operands: compiled(*jax.tree.leaves(operands))[-1], x, ids, words
    )
