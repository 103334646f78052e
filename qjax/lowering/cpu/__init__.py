"""The `cpu` backend: Pallas kernels compiled by LLVM, which XLA calls on its own thread pool.

`grid` makes a function of each kernel, and `program` joins those into one call, which `runtime`
loads.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

from qjax import _compat
from qjax.lowering import decodes, row_lanes
from qjax.lowering.backend import Device, Plan, withdrawal
from qjax.lowering.compiler.target import Target
from qjax.lowering.cpu import machine, product, program, targets
from qjax.pallas import in_loops
from qjax.pallas.problem import Config, Problem
from qjax.pallas.steps import Skills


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
    if reason := obstacle(device) or withdrawal(device):
        return reason
    _compat.check_kernel_api()
    return decodes.obstacle(product.emit_decode, machine.host().target, problem.format)


def describe_target() -> str:
    """Which code this CPU gets, so that a slow fallback shows."""
    target = machine.host().target
    slow = " (slow: it has neither AVX2 nor NEON's dot products)"
    return f"target {target.name}{slow if target is targets.PORTABLE else ''}"


def registers_of(target: Target, cpu: str = "generic") -> row_lanes.Registers:
    float_table = 2 * target.lanes if target.word_lookup else 0
    skills = Skills(in_words=bool(target.quad_dot), float_table=float_table)
    prefers_one_stream = cpu == "znver5"  # Measured: a tenth faster than four.
    return row_lanes.Registers(target.lanes, target.registers, skills, prefers_one_stream)


def plan(problem: Problem, device: Device, config: Config) -> Plan:
    host, available = machine.host(), program.available_threads()
    config, tiling = row_lanes.sizes_for(
        "cpu", problem, registers_of(host.target, host.cpu), config, num_threads=available
    )
    threads = min(config.num_threads or 1, machine.cores())

    def bound(multiply: Callable[..., Any], routed: bool) -> Callable[..., Any]:
        runner = product.runner(problem, tiling, threads, host.target, routed=routed)
        return functools.partial(multiply, problem, tiling, runner)

    run_routed = None if problem.transposed else bound(in_loops.multiply_routed, routed=True)
    return Plan("cpu", config, bound(in_loops.multiply, routed=False), run_routed)


def candidates(problem: Problem, device: Device) -> Iterable[Config]:
    # Fewer threads are not tried: they win while a core is busy, and the result would outlast that.
    return row_lanes.candidates(problem, plan(problem, device, Config()).config)
