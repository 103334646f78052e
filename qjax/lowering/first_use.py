"""A small product on the device itself, against a plain one, before a kernel is trusted there."""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax.formats.qarray.layout import TILE, word_types
from qjax.lowering.backend import Device, disabled_reason
from qjax.pallas.problem import Activations, Precision, Problem

N, K = 17 * TILE, 1024  # Ragged, and enough for loops and for chunks.
_ROWS = 8  # The fewest of x in the reference, to tell what a typical output is.
_TOLERANCE = 0.02  # Of a typical output. Rounding the weights to bfloat16 costs a tenth of that.
# Beyond these, two right answers may differ in what flushes or overflows.
_TINY, _HUGE = 1e-20, 1e30
# For the bytes of each tile of rows. Without the top bit of its exponent, a float is finite, in
# whichever bytes it lies. The last tiles are for a decode that overflows on most numbers.
_MASKS = np.array([0xBF] * 13 + [0x3F, 0x1F, 0x07, 0x01], np.uint8)
_NO_MEMORY = re.compile("RESOURCE_EXHAUSTED|out.?of.?memory", re.IGNORECASE)

Multiply = Callable[..., jax.Array]  # (x, ids, words) -> y
Result = Callable[[], np.ndarray]  # Runs a product, and gives the first group's y.

_lock = threading.Lock()
_passed: set[Hashable] = set()


class Checker(NamedTuple):
    """What a check does differently on each family of devices.

    Attributes:
      reference: the plain product for a problem.
      place: the `jax.Device` on which to check.
      compile: prepares a product, for its operands and that device.
      give_up: disables the device, and says so. It is given the fault and the reference.
    """

    reference: Callable[[Problem], Multiply]
    place: Callable[[Device], Any]
    compile: Callable[[Multiply, Any, Any], Result]
    give_up: Callable[[str, Result], None]


@contextlib.contextmanager
def own_options(place: Any) -> Iterator[None]:
    """Undoes the options that are meant for the caller's code."""
    with (
        jax.default_device(place),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def is_out_of_memory(error: Exception) -> bool:
    return bool(_NO_MEMORY.search(str(error)))


def _operands(problem: Problem) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    # Whole numbers with a 127 in every block pass through each rounding unchanged.
    columns = problem.n if problem.transposed else problem.k
    x = rng.integers(-127, 128, (problem.groups, problem.m, columns))
    x[..., ::32] = 127
    words = {}
    for name, type in word_types(problem.format, (problem.matrices, problem.n, problem.k)).items():
        raw = rng.integers(256, size=(*type.shape[:-1], TILE * type.dtype.itemsize), dtype=np.uint8)
        words[name] = (raw & _MASKS.reshape(-1, 1, 1)).view(type.dtype)
    ids = problem.matrices - 1 - np.arange(problem.groups, dtype=np.int32)
    return x.astype(problem.dtype), ids, words


def _fault(kernel: Result, reference: Result) -> str | None:
    """What is wrong with the kernel. An error that is not its doing is raised."""
    expected = reference()  # This comes first, to show that the device still works.
    try:
        y = kernel()
    except jax.errors.JaxRuntimeError as error:
        if is_out_of_memory(error):
            raise
        return f"failed to run ({str(error).splitlines()[0]})"
    with np.errstate(invalid="ignore"):
        typical = np.sqrt(np.mean(expected**2, axis=0))
        close = np.abs(y - expected[: len(y)]) <= _TOLERANCE * typical + _TINY
    if wrong := np.count_nonzero(~close & (typical < _HUGE)):
        return f"got {wrong} of {close.size} values wrong"
    return None


@contextlib.contextmanager
def checking(
    variant: str, problem: Problem, device: Device, multiply: Multiply, checker: Checker
) -> Iterator[None]:
    """Compares `multiply` with the reference around the body, unless this `variant` has passed.

    Afterwards, `disabled_reason` tells of a mismatch. If the check cannot run, it raises, and the
    next use tries again. `problem` has `N` x `K` weights, and no more groups than matrices.
    """
    key = device.platform, device.kind, problem.format, variant
    with contextlib.nullcontext() if key in _passed else _lock:
        if key in _passed or disabled_reason(device):
            yield
            return
        exact = dataclasses.replace(
            problem,
            m=max(problem.m, _ROWS),
            activations=Activations.FLOAT,
            precision=Precision.HIGHEST,
        )
        (x, *weights), place = _operands(exact), checker.place(device)
        expected = checker.compile(checker.reference(exact), (x, *weights), place)
        actual = checker.compile(multiply, (x[:, : problem.m], *weights), place)
        yield
        try:
            fault = _fault(actual, expected)
        except jax.errors.JaxRuntimeError as error:
            error.add_note(f"qjax was checking a kernel on {place}, which takes a few megabytes.")
            raise
        if fault:
            reason = f"on its first use, {problem.format.name} by {variant} {fault}"
            checker.give_up(reason, expected)
        else:
            _passed.add(key)
