"""A small product on the device itself, against `xla`, before a format's step is trusted there.

The kernels have been checked in an emulator, and by no vendor's hardware.
"""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import llvmlite
import numpy as np

from qjax.formats.layout import TILE
from qjax.lowering import hardware, xla
from qjax.lowering.backend import Device
from qjax.pallas.problem import Config, Problem

ROWS, N, K = 40, 17 * TILE, 1024  # Ragged, and enough for loops and for chunks.
_TOLERANCE = 0.02  # Of a typical output. Rounding the weights to bfloat16 costs a tenth of that.
_TINY, _HUGE = (
    1e-20,
    1e30,
)  # Beyond these, two right answers may differ in what flushes or overflows.

Product = Callable[..., jax.Array]  # (x, ids, words) -> y

_lock = threading.Lock()
_passed: set[Hashable] = set()
_failures: dict[tuple[str, str], str] = {}


def failure(device: Device) -> str | None:
    """What has gone wrong on such a device, if anything."""
    return _failures.get((device.platform, device.kind))


def _operands(problem: Problem) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    # Whole numbers with a 127 in every block pass through each rounding unchanged.
    x = rng.integers(-127, 128, (1, ROWS, problem.n if problem.transposed else problem.k))
    x[..., ::32] = 127
    words = {}
    for field in problem.format.fields:
        count = field.words * (1 if field.per_row else problem.blocks)
        shape = problem.matrices, problem.n // TILE, count, TILE * field.dtype.itemsize
        # Without the top bit of its exponent, a float is finite, in whichever bytes it lies.
        words[field.name] = (rng.integers(256, size=shape, dtype=np.uint8) & 0xBF).view(field.dtype)
    return x.astype(problem.dtype), np.full(1, problem.matrices - 1, np.int32), words


def _result_of(product: Product, operands: Any, device: Device) -> np.ndarray:
    operands = jax.device_put(operands, device.local)
    y = jax.jit(product).lower(*operands).compile()(*operands)
    return jax.device_get(y)[0].astype(np.float64)


def _fault(actual: Future[np.ndarray], expected: Future[np.ndarray]) -> str | None:
    try:
        y = actual.result()
    except jax.errors.JaxRuntimeError as error:
        return f"failed to run ({str(error).splitlines()[0]})"
    with np.errstate(invalid="ignore"):
        typical = np.sqrt(np.mean(expected.result() ** 2, axis=0))
        close = np.abs(y - expected.result()[: len(y)]) <= _TOLERANCE * typical + _TINY
    if wrong := np.count_nonzero(~close & (typical < _HUGE)):
        return f"got {wrong} of {close.size} values wrong"
    return None


def _give_up(device: Device, reason: str) -> None:
    _failures[device.platform, device.kind] = reason
    versions = (
        f"{device.kind}, {hardware.architecture(device)}, "
        f"{' '.join(device.local.client.platform_version.split())}, "
        f"jax {jax.__version__}, llvmlite {llvmlite.__version__}"
    )
    warnings.warn(
        "QJAX'S GPU KERNEL DOES NOT WORK ON THIS DEVICE, so the slower xla backend runs from now "
        f"on: {reason}. None of your results came from that kernel. Please report this warning, "
        f"with the files that a run with QJAX_DUMP_DIR=folder writes. ({versions})",
        RuntimeWarning,
        stacklevel=2,
    )


@contextlib.contextmanager
def checking(way: str, problem: Problem, device: Device, product: Product) -> Iterator[None]:
    """Compares `product` with `xla` while the body runs, unless this `way` has passed before.

    Afterwards, `failure` tells of a mismatch. `problem` has one group, at most `ROWS` rows of x,
    and `N` x `K` weights.
    """
    key = device.platform, device.kind, problem.format, way
    with _lock:
        if key in _passed or failure(device):
            yield
            return
        x, *weights = _operands(problem)
        # One elementwise reduction, which compiles faster than a dot is tuned.
        reference = functools.partial(
            xla.run,
            dataclasses.replace(problem, m=ROWS, int8=False, precise=True),
            device,
            Config(block_n=problem.n, block_k=problem.k, subgroup_size=1),
        )
        # Other threads are also outside the caller's trace, mesh and options.
        with ThreadPoolExecutor(2) as pool:
            expected = pool.submit(_result_of, reference, (x, *weights), device)
            actual = pool.submit(_result_of, product, (x[:, : problem.m], *weights), device)
            yield
        if fault := _fault(actual, expected):
            _give_up(device, f"on its first use, {problem.format.name} by {way} {fault}")
        else:
            _passed.add(key)
