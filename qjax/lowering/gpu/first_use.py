"""A small product on the device itself, against `xla`, before a kernel is trusted there.

The kernels have been checked in an emulator, and by no vendor's hardware.
"""

import contextlib
import dataclasses
import re
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import jax
import llvmlite
import numpy as np

from qjax.formats.qarray.layout import TILE, word_types
from qjax.lowering import hardware, xla
from qjax.lowering.backend import Device, disable, disabled_reason
from qjax.lowering.gpu.driver import Driver
from qjax.lowering.gpu.threads import in_thread
from qjax.pallas.problem import Activations, Config, Precision, Problem

N, K = 17 * TILE, 1024  # Ragged, and enough for loops and for chunks.
_ROWS = 8  # The fewest of x in the reference, to tell what a typical output is.
_TOLERANCE = 0.02  # Of a typical output. Rounding the weights to bfloat16 costs a tenth of that.
# Beyond these, two right answers may differ in what flushes or overflows.
_TINY, _HUGE = 1e-20, 1e30
# For the bytes of each tile of rows. Without the top bit of its exponent, a float is finite, in
# whichever bytes it lies. The last tiles are for a decode that overflows on most numbers.
_MASKS = np.array([0xBF] * 13 + [0x3F, 0x1F, 0x07, 0x01], np.uint8)
_NO_MEMORY = re.compile("RESOURCE_EXHAUSTED|out.?of.?memory", re.IGNORECASE)

T = TypeVar("T")
Multiply = Callable[..., jax.Array]  # (x, ids, words) -> y

_lock = threading.Lock()
_passed: set[Hashable] = set()


def _operands(problem: Problem) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    # Whole numbers with a 127 in every block pass through each rounding unchanged.
    terms = problem.n if problem.transposed else problem.k
    x = rng.integers(-127, 128, (1, max(problem.m, _ROWS), terms))
    x[..., ::32] = 127
    words = {}
    for name, type in word_types(problem.format, (problem.matrices, problem.n, problem.k)).items():
        raw = rng.integers(256, size=(*type.shape[:-1], TILE * type.dtype.itemsize), dtype=np.uint8)
        words[name] = (raw & _MASKS.reshape(-1, 1, 1)).view(type.dtype)
    return x.astype(problem.dtype), np.full(1, problem.matrices - 1, np.int32), words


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
    """In another thread, outside the caller's trace and mesh, and without the global options that
    are meant for the caller's code."""

    def run() -> T:
        with (
            jax.default_device(card),
            jax.transfer_guard("allow"),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            return task()

    return in_thread(run)


def _compile(multiply: Multiply, operands: Any, card: Any) -> Callable[[], np.ndarray]:
    """Starts compiling. The function that is returned waits for that, and gives the product."""
    compiled = _start(card, lambda: jax.jit(multiply).lower(*operands).compile())

    def run() -> np.ndarray:
        return jax.device_get(compiled.result()(*operands))[0].astype(np.float64)

    return lambda: _start(card, run).result()


def _fault(kernel: Callable[[], np.ndarray], reference: Callable[[], np.ndarray]) -> str | None:
    """What is wrong with the kernel. An error that is not its doing is raised."""
    expected = reference()  # This comes first, to show that the card still works.
    try:
        y = kernel()
    except jax.errors.JaxRuntimeError as error:
        if _NO_MEMORY.search(str(error)):
            raise
        return f"failed to run ({str(error).splitlines()[0]})"
    with np.errstate(invalid="ignore"):
        typical = np.sqrt(np.mean(expected**2, axis=0))
        close = np.abs(y - expected[: len(y)]) <= _TOLERANCE * typical + _TINY
    if wrong := np.count_nonzero(~close & (typical < _HUGE)):
        return f"got {wrong} of {close.size} values wrong"
    return None


def _still_works(reference: Callable[[], np.ndarray]) -> bool:
    """After a bad address, CUDA refuses all further work in the process."""
    try:
        reference()
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # Some of jaxlib's paths give either.
        return bool(_NO_MEMORY.search(str(error)))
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


@contextlib.contextmanager
def checking(
    variant: str, problem: Problem, device: Device, driver: Driver, multiply: Multiply
) -> Iterator[None]:
    """Compares `multiply` with `xla` while the body runs, unless this `variant` has passed before.

    Afterwards, `disabled_reason` tells of a mismatch. If the check cannot run, it raises, and the
    next use tries again. `problem` has one group, few rows of x, and `N` x `K` weights.
    """
    key = device.platform, device.kind, problem.format, variant
    with contextlib.nullcontext() if key in _passed else _lock:
        if key in _passed or disabled_reason(device):
            yield
            return
        x, *weights = _operands(problem)
        # One elementwise reduction, which compiles faster than a dot is tuned.
        reference = xla.plan(
            dataclasses.replace(
                problem, m=x.shape[1], activations=Activations.FLOAT, precision=Precision.HIGHEST
            ),
            device,
            Config(algorithm="elementwise", block_n=problem.n, block_k=problem.k, subgroup_size=1),
        ).run
        card = _card_in_use(device)
        expected = _compile(reference, (x, *weights), card)
        actual = _compile(multiply, (x[:, : problem.m], *weights), card)
        yield
        try:
            fault = _fault(actual, expected)
        except jax.errors.JaxRuntimeError as error:
            error.add_note(f"qjax was checking a kernel on {card}, which takes a few megabytes.")
            raise
        if fault:
            reason = f"on its first use, {problem.format.name} by {variant} {fault}"
            _give_up(device, driver, reason, _still_works(expected))
        else:
            _passed.add(key)
