"""The check on first use, for NVIDIA's and AMD's cards: where it runs, and what a fault does.

The kernels have been checked in an emulator, and by no vendor's hardware.
"""

import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import llvmlite
import numpy as np

from qjax.lowering import first_use, hardware, xla
from qjax.lowering.backend import Device, disable
from qjax.lowering.first_use import Multiply, Result
from qjax.lowering.gpu.driver import Driver
from qjax.lowering.threads import in_thread
from qjax.pallas.problem import Config, Problem

T = TypeVar("T")


def _card_in_use(device: Device) -> Any:
    """Where to check. A card's first array makes XLA reserve most of its memory.

    A lowering is not told which card it is for, so this is one that has held arrays: the default,
    or else the fullest.
    """
    capabilities = {device.capability, *device.alternatives}
    cards = [
        card
        for card in device.local.client.local_devices()
        if getattr(card, "compute_capability", device.capability) in capabilities
    ]

    def use_of(card: Any) -> tuple[bool, bool, int]:
        stats = card.memory_stats() or {}
        is_default = card == jax.default_device.value
        return stats.get("peak_bytes_in_use", 0) > 0, is_default, stats.get("bytes_in_use", 0)

    return max(cards, key=use_of)


def _start(card: Any, task: Callable[[], T]) -> Future[T]:
    """In another thread, which is outside the caller's trace and mesh."""

    def run() -> T:
        with first_use.own_options(card):
            return task()

    return in_thread(run)


def _compile(multiply: Multiply, operands: Any, card: Any) -> Result:
    """Starts compiling. The function that is returned waits for that, and gives the product."""
    compiled = _start(card, lambda: jax.jit(multiply).lower(*operands).compile())

    def run() -> np.ndarray:
        return jax.device_get(compiled.result()(*operands))[0].astype(np.float64)

    return lambda: _start(card, run).result()


def _still_works(reference: Result) -> bool:
    """After a bad address, CUDA refuses all further work in the process."""
    try:
        reference()
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # Some of jaxlib's paths give either.
        return first_use.is_out_of_memory(error)
    return True


def _give_up(device: Device, driver: Driver, reason: str, still_works: bool) -> None:
    disable(device, reason)
    report = (
        f"{reason}. None of your results came from that kernel. Please report this, with the files "
        f"that a run with QJAX_DUMP_DIR=folder writes. ({device.kind}, "
        f"{hardware.architecture(device)}, {driver.version()}, plugin for "
        f"{' '.join(device.local.client.platform_version.split())}, "
        f"jax {jax.__version__}, llvmlite {llvmlite.__version__})"
    )
    start = "QJAX'S GPU KERNEL DOES NOT WORK ON THIS DEVICE"
    if not still_works:
        raise RuntimeError(
            f"{start}, and the driver now refuses all work in this process. Restart it with the "
            f"environment variable QJAX_BACKEND=xla. The cause: {report}"
        )
    warnings.warn(
        f"{start}, so the slower xla backend runs from now on: {report}",
        RuntimeWarning,
        stacklevel=2,
    )


def checking(
    variant: str, problem: Problem, device: Device, driver: Driver, multiply: Multiply
) -> AbstractContextManager[None]:
    """`first_use.checking` against `xla`. Both sides compile while the body runs."""

    def reference(problem: Problem) -> Multiply:
        # One elementwise reduction, which compiles faster than a dot is tuned.
        sizes = Config(
            algorithm="elementwise", block_n=problem.n, block_k=problem.k, subgroup_size=1
        )
        return xla.plan(problem, device, sizes).run

    def give_up(reason: str, expected: Result) -> None:
        _give_up(device, driver, reason, _still_works(expected))

    checker = first_use.Checker(reference, _card_in_use, _compile, give_up)
    return first_use.checking(variant, problem, device, multiply, checker)
