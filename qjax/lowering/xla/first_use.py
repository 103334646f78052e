"""The check on first use, for MLX's fused product, which no Apple GPU has run from qjax."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from qjax.lowering import first_use
from qjax.lowering.backend import Device, Disabled, disable, disabled_reason
from qjax.lowering.first_use import Multiply, Result
from qjax.lowering.threads import in_thread
from qjax.pallas.problem import Activations, Config, Problem

# MLX has one kernel for a few rows of x, and another for more. Where they meet depends on the GPU.
_FEW_ROWS, _MANY_ROWS = 5, 40


def check(
    unchecked: Callable[[Problem, Config], Multiply],
    problem: Problem,
    device: Device,
    config: Config,
) -> None:
    """Raises `Disabled` unless a small product like `problem` is right, fused as `config` says."""
    is_batch = problem.groups > 1 and problem.matrices > 1
    rows = problem.m if is_batch else problem.groups * problem.m
    small = dataclasses.replace(
        problem,
        matrices=min(2, problem.matrices),
        groups=1 + is_batch,
        m=1 if rows <= _FEW_ROWS else _MANY_ROWS,
        n=first_use.N,
        k=first_use.K,
        dtype=np.dtype(np.float32),
        activations=Activations.FLOAT,
    )
    variant = (
        f"groups of {config.group_size} (matrices={small.matrices}, groups={small.groups}, "
        f"m={small.m}, precision={small.precision})"
    )
    checker = first_use.Checker(
        reference=lambda problem: unchecked(problem, Config(algorithm="dot")),
        place=lambda device: device.local,
        compile=lambda *arguments: functools.partial(_result_of, *arguments),
        give_up=functools.partial(_give_up, device),
    )
    trial = unchecked(small, Config(algorithm="fused", group_size=config.group_size))
    with first_use.checking(variant, small, device, trial, checker):
        pass
    if disabled_reason(device):
        raise Disabled


def _result_of(multiply: Multiply, operands: Any, place: Any) -> np.ndarray:
    """Another thread is outside the caller's trace and mesh. But an MLX stream belongs to one
    thread, so only the lowering happens there."""

    def lower() -> Any:
        with first_use.own_options(place):
            return jax.jit(multiply).lower(*operands)

    with first_use.own_options(place):
        return np.asarray(in_thread(lower).result().compile()(*operands), np.float64)[0]


def _give_up(device: Device, reason: str, _: Result) -> None:
    disable(device, reason)
    warnings.warn(
        "qjax cannot use MLX's fused product on this device, so it decodes the weights from now "
        f"on, which is slower: {reason}. None of your results came from that product. Upgrade the "
        f"plugin (jax-mps needs 0.10.9), or else report this. ({device.platform} on {device.kind}, "
        f"{' '.join(device.local.client.platform_version.split())}, jax {jax.__version__})",
        RuntimeWarning,
        stacklevel=2,
    )
