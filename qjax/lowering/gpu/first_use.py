"""A small product on the device itself, against `xla`, before a format's step is trusted there.

The kernels have been checked in an emulator, and by no vendor's hardware.
"""

import concurrent.futures
import dataclasses
import threading
import warnings
from collections.abc import Callable, Hashable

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


def _compare(problem: Problem, device: Device, product: Product) -> str | None:
    """What is wrong with `product`, if anything."""
    plain = dataclasses.replace(problem, m=ROWS, int8=False, precise=True)
    # One elementwise reduction, which compiles faster than a dot is tuned.
    config = Config(block_n=problem.n, block_k=problem.k, subgroup_size=1)

    def both(x: jax.Array, *weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        return product(x[:, : problem.m], *weights), xla.run(plain, device, config, x, *weights)  # type: ignore[arg-type]

    operands = jax.device_put(_operands(problem), device.local)
    lowered = jax.jit(both).lower(*operands)
    try:
        results = jax.device_get(lowered.compile()(*operands))
    except jax.errors.JaxRuntimeError as error:
        return f"failed to run ({str(error).splitlines()[0]})"
    actual, expected = (y[0].astype(np.float64) for y in results)
    with np.errstate(invalid="ignore"):
        typical = np.sqrt(np.mean(expected**2, axis=0))
        close = np.abs(actual - expected[: problem.m]) <= _TOLERANCE * typical + _TINY
    if wrong := np.count_nonzero(~close & (typical < _HUGE)):
        return f"got {wrong} of {close.size} values wrong"
    return None


def check(way: str, problem: Problem, device: Device, product: Product) -> None:
    """Compares `product` with `xla`, once for each `way`. `failure` then tells of a mismatch.

    `problem` has one group, at most `ROWS` rows of x, and `N` x `K` weights.
    """
    key = device.platform, device.kind, problem.format, way
    with _lock:
        if key in _passed or failure(device):
            return
        # A thread of its own is outside the caller's trace, mesh and options.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            fault = pool.submit(_compare, problem, device, product).result()
        if fault is None:
            _passed.add(key)
            return
        fault = f"its first use, {problem.format.name} by {way}, {fault}"
        _failures[device.platform, device.kind] = fault
    warnings.warn(
        f"qjax's GPU KERNEL IS BROKEN ON THIS DEVICE, and the slower xla backend runs from now on: "
        f"{fault}. No result came from that kernel. Please report this warning, the output of "
        "`qjax check`, and the files that QJAX_DUMP_DIR=folder gives. "
        f"({device.kind}, {hardware.architecture(device)}, "
        f"{' '.join(device.local.client.platform_version.split())}, jax {jax.__version__}, "
        f"llvmlite {llvmlite.__version__})",
        RuntimeWarning,
        stacklevel=2,
    )
