"""Runs a model on batches, to find the mean square of the activations that meet each weight."""

import abc
import dataclasses
import functools
import hashlib
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from qjax._ops.lift.followed import owners_of_rows
from qjax._ops.lift.model import Model, Substitute
from qjax._ops.lift.probe import Probe, Source
from qjax._ops.quantize import Axes
from qjax._ops.trees import Tensor
from qjax.formats.qarray import is_qarray
from qjax.formats.qarray.axes import inverse

Tied = tuple[int, ...]  # The leaves that are one array.

_QUIET_SECONDS = 2  # A shorter job shows no progress bar.


def progress_bar(items: Iterable[Any], what: str, unit: str, shown: bool) -> Iterable[Any]:
    return tqdm(items, what, unit=unit, leave=False, delay=_QUIET_SECONDS, disable=not shown)


def rereadable(batches: Iterable[Any]) -> Sequence[Any]:
    """The same batches at each pass. A loader may reuse its buffers, so those are copied."""

    def copied(leaf: Any) -> Any:
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return (
        batches if isinstance(batches, list | tuple) else [jax.tree.map(copied, b) for b in batches]
    )


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A model, the axes that its weights will have, and the batches to run it on."""

    model: Model
    layouts: Mapping[Tied, Axes]
    batches: Iterable[tuple[Any, ...]]
    progress: bool

    def __post_init__(self) -> None:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self.model.leaves)):
            raise TypeError(
                "Calibration runs the model. Call quantize_params outside jit for that."
            )

    def on_each_batch(
        self, function: Callable[..., Any], what: str
    ) -> Iterator[Callable[..., Any]]:
        """`function`, jitted, with its first argument bound: the model as one of a `Substitute`."""
        compiled: dict[Any, Callable[..., Any]] = {}

        def run(args: tuple[Any, ...], arrays: list[Any], *operands: Any) -> Any:
            def forward(substitute: Substitute) -> list[jax.Array]:
                return self.model.as_function(substitute, args)[0](arrays)

            return function(forward, *operands)

        for args in progress_bar(self.batches, what, "batch", self.progress):
            if not isinstance(args, tuple):
                raise TypeError(
                    f"Each item of calibration is a tuple of fn's other arguments, not a "
                    f"{type(args).__name__}. For one argument, write (batch,)."
                )
            _, arrays = self.model.as_function(lambda _, leaf: leaf, args)
            others, structure = jax.tree.flatten(args, is_leaf=is_qarray)
            key = structure, *map(_key_of, others)
            jitted = compiled.setdefault(key, jax.jit(functools.partial(run, args)))
            yield functools.partial(jitted, arrays)
        if not compiled:
            raise ValueError(
                "calibration is empty. If it is an iterator, it may have been used up."
            )

    @functools.cached_property
    def slots(self) -> dict[Tied, np.ndarray]:
        """A number for each column of each matrix: `[*stack, *columns]` for each array."""
        slots, total = {}, 0
        for tied, axes in self.layouts.items():
            sizes = [self.model.leaves[tied[0]].shape[a] for a in (*axes.stack, *axes.columns)]
            slots[tied] = np.arange(total, total := total + math.prod(sizes)).reshape(sizes)
        return slots

    def slots_by_matrix(self, tied: Tied) -> np.ndarray:
        """`[matrices, K]`."""
        stack = self.slots[tied].shape[: len(self.layouts[tied].stack)]
        return self.slots[tied].reshape(math.prod(stack), -1)


class Recorder(abc.ABC):
    """Is shown the activations that meet some of the weights, from any of XLA's threads."""

    def __init__(self, calibration: Calibration, arrays: Iterable[Tied]) -> None:
        self._calibration, self._lock = calibration, threading.Lock()
        self._arrays = {number: tied for tied in arrays for number in tied}

    @abc.abstractmethod
    def record(self, slots: jax.Array, x: jax.Array) -> None:
        """Each of x `[G, tokens, K]` meets the columns in its rows of `slots` `[G, rows, K]`."""

    @abc.abstractmethod
    def record_routed(self, slots: jax.Array, x: jax.Array, sizes: jax.Array) -> None:
        """The same for x `[tokens, K]`, which is in G runs of these `sizes`."""

    def are_columns(self, sources: frozenset[Source]) -> bool:
        """Whether these are just the axes that their leaves will be quantized along."""
        axes = {n: self._calibration.layouts[self._arrays[n]].columns for n, _ in sources}
        return sources == {(number, axis) for number in axes for axis in axes[number]}

    def _run(self, what: str) -> Iterator[None]:
        """Runs the model, and yields after each batch."""
        # Only the callbacks matter, so XLA drops all that comes after the last of them.
        for run in self._calibration.on_each_batch(lambda model: model(self._probe)[:0], what):
            run()
            jax.effects_barrier()
            yield

    def _probe(self, number: int, array: Any) -> Any:
        if (tied := self._arrays.get(number)) is None:
            return array
        axes = self._calibration.layouts[tied]
        rows = tuple(range(len(axes.stack), len(axes.stack) + len(axes.rows)))
        slots = np.expand_dims(self._calibration.slots[tied], rows).transpose(inverse(axes.stored))
        probe = Probe.of(array, tied[0], None)
        return dataclasses.replace(probe, slots=jnp.asarray(slots, jnp.int32), recorder=self)


class MeanSquares(Recorder):
    """For each slot, the diagonal of `x.T @ x`, and that matrix times a fixed random vector."""

    def __init__(self, calibration: Calibration) -> None:
        super().__init__(calibration, calibration.layouts)
        total = sum(slots.size for slots in calibration.slots.values())
        self._squares, self._products, self._counts = np.zeros((3, total))
        for position, _ in enumerate(self._run("calibrating")):
            if not np.isfinite(self._squares).all():
                raise ValueError(
                    f"Item {position} of calibration gives activations that are not finite."
                )

    def record(self, slots: jax.Array, x: jax.Array) -> None:
        sums = (terms.sum(axis=1) for terms in _terms(x))
        jax.debug.callback(self._add, slots, *sums, np.full(len(x), x.shape[1], np.int32))

    def record_routed(self, slots: jax.Array, x: jax.Array, sizes: jax.Array) -> None:
        owners = owners_of_rows(sizes, len(x))
        sums = (jax.ops.segment_sum(terms, owners, len(sizes)) for terms in _terms(x))
        jax.debug.callback(self._add, slots, *sums, sizes)

    def _add(self, slots: Any, *found: Any) -> None:
        slots, squares, products, counts = map(np.asarray, (slots, *found))
        with self._lock:
            for group, columns in distinct_rows(slots):
                self._squares[columns] += squares[group]
                self._products[columns] += products[group]
                self._counts[columns] += counts[group]

    def importance(self, tied: Tied) -> np.ndarray | None:
        """An array's, if any activation has met it."""
        slots = self._calibration.slots[tied]
        counts = self._counts[slots]
        return self._squares[slots] / np.maximum(counts, 1) if counts.any() else None

    def tokens(self, slots: np.ndarray) -> int:
        """How many have met a matrix."""
        return int(self._counts[slots].max())

    def fingerprint(self, slots: np.ndarray) -> bytes | None:
        """Equal for matrices with the same Hessian, as in Freivalds' test. None if it is zero."""
        sums = np.stack([self._squares[slots], self._products[slots]])
        return hashlib.sha256(sums.tobytes()).digest() if sums.any() else None


def distinct_rows(slots: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """From `[G, rows, K]`: the slots of each matrix that a group's rows belong to."""
    for group, rows in enumerate(slots):
        for row in np.unique(rows[:, 0], return_index=True)[1]:
            yield group, rows[row]


def _terms(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32)
    direction = np.random.default_rng(0).standard_normal(x.shape[-1], np.float32)
    return jnp.square(x), x * (x @ direction)[..., np.newaxis]


def _key_of(leaf: Any) -> Hashable:
    """What tells an argument apart from others that need another trace, beyond an array's type."""
    if isinstance(leaf, Tensor):
        return None
    return (type(leaf), leaf) if isinstance(leaf, Hashable) else id(leaf)
