"""Which formats give the smallest loss within a number of bits: a multiple-choice knapsack."""

import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qjax._ops.lift.calibration import Tied, progress_bar
from qjax._ops.lift.model import Model
from qjax._ops.lift.plans import Plan
from qjax._ops.lift.roles import Flows
from qjax.formats.format import Format

Measure = Callable[[Tied, Sequence[Format]], np.ndarray]  # What each format costs an array.

_STATES = 1 << 14  # Partial choices that are kept: the best of each so many ranges of sizes.


class _Item(NamedTuple):
    """Arrays that must have one format, those that they can have, and each one's bytes and loss."""

    arrays: tuple[Tied, ...]
    weights: int
    formats: list[Format]
    sizes: np.ndarray
    losses: np.ndarray

    def only(self, kept: np.ndarray) -> "_Item":
        formats = list(itertools.compress(self.formats, kept))
        return self._replace(formats=formats, sizes=self.sizes[kept], losses=self.losses[kept])


class Budget:
    """`bits` for each weight of the arrays that have `options`, as a file counts them."""

    def __init__(
        self, model: Model, flows: Flows, options: Mapping[Tied, Sequence[Plan]], bits: float
    ) -> None:
        self._model, self._options, self._bits = model, options, bits
        self._items = list(map(self._item, _joined(options, flows)))
        self._weights = sum(item.weights for item in self._items)
        self._room(self._items)  # Raises before anything has been measured.

    def _item(self, arrays: tuple[Tied, ...]) -> _Item:
        sizes: dict[Format, list[int]] = {}
        for tied in arrays:
            for plan in self._options[tied]:
                sizes.setdefault(plan.format, []).append(
                    plan.file_bytes(self._model.leaves[tied[0]])
                )
        common = {format: sum(each) for format, each in sizes.items() if len(each) == len(arrays)}
        weights = sum(self._model.leaves[tied[0]].size for tied in arrays)
        return _Item(
            arrays, weights, list(common), np.array([*common.values()]), np.zeros(len(common))
        )

    def _room(self, items: Sequence[_Item]) -> int:
        """The bytes that are left when each item takes the least that it can."""
        least = sum(int(item.sizes.min()) for item in items)
        if (room := math.floor(self._bits * self._weights / 8) - least) < 0:
            raise ValueError(
                f"bits={self._bits} is too few. The smallest formats that fit these weights take "
                f"{math.ceil(8000 * least / self._weights) / 1000}. Give more, or other formats."
            )
        return min(room, sum(int(item.sizes.max()) for item in items))

    def spend(self, measure: Measure, reached: Container[Tied], progress: bool) -> dict[Tied, Plan]:
        """The best plans. `measure` knows the costs only where a gradient has `reached`."""
        if self._options and not any(tied in reached for tied in self._options):
            raise ValueError(
                "No gradient of fn's results reaches the weights, so bits cannot tell what their "
                "errors cost. Have fn return floats, such as logits, without stop_gradient."
            )
        owners = {tied: item for item in self._items for tied in item.arrays}
        arrays = progress_bar(self._options, "trying formats", "array", progress)
        found = {tied: measure(tied, owners[tied].formats) for tied in arrays}
        items = [
            self._usable(item, np.sum([found[tied] for tied in item.arrays], axis=0))
            for item in self._items
        ]
        for number, item in enumerate(items):
            if not any(tied in reached for tied in item.arrays):  # Other inputs may use it.
                items[number] = self._average(item, self._room(items))
        sizes = [item.sizes - item.sizes.min() for item in items]
        best = _cheapest(sizes, [item.losses for item in items], self._room(items))
        formats = {
            tied: item.formats[place]
            for item, place in zip(items, best, strict=True)
            for tied in item.arrays
        }
        return {t: plans[0]._replace(format=formats[t]) for t, plans in self._options.items()}

    def _usable(self, item: _Item, losses: np.ndarray) -> _Item:
        if not np.isfinite(losses).any():
            raise ValueError(
                f"The values of {self._model.name(item.arrays[0][0])} are outside the range of "
                "every format that fits them. Add one with wider scales, such as 'bf16'."
            )
        return item._replace(losses=losses).only(np.isfinite(losses))

    def _average(self, item: _Item, room: int) -> _Item:
        """`item`, with just its largest formats within the average and the room that is left."""
        least = item.sizes.min()
        most = np.clip(self._bits * item.weights / 8, least, least + room)
        return item.only(item.sizes == item.sizes[item.sizes <= most].max())


def _joined(arrays: Iterable[Tied], flows: Flows) -> list[tuple[Tied, ...]]:
    """The arrays, in groups of those that the model concatenates or stacks."""
    groups: dict[int, tuple[Tied, ...]] = {number: (tied,) for tied in arrays for number in tied}
    for access in flows.accesses:
        merged = tuple(sorted({tied for n in access.leaves for tied in groups.get(n, ())}))
        groups |= {number: merged for tied in merged for number in tied}
    return list(dict.fromkeys(groups.values()))


def _cheapest(sizes: Sequence[np.ndarray], losses: Sequence[np.ndarray], room: int) -> list[int]:
    """One choice for each item, with sizes that add up to no more than `room`. Each has a 0."""
    size, loss, steps = np.zeros(1, np.int64), np.zeros(1), []
    for own_sizes, own_losses in zip(sizes, losses, strict=True):
        size, loss = np.add.outer(size, own_sizes).ravel(), np.add.outer(loss, own_losses).ravel()
        ranges = size // (room // _STATES + 1)
        order = np.lexsort((loss, ranges))
        order = order[size[order] <= room]
        # A larger choice stays only if it is better than every smaller one.
        kept = order[np.unique(np.minimum.accumulate(loss[order]), return_index=True)[1]]
        size, loss = size[kept], loss[kept]
        steps.append((kept, len(own_sizes)))
    state, choices = 0, []
    for kept, count in reversed(steps):
        state, choice = divmod(int(kept[state]), count)
        choices.append(choice)
    return choices[::-1]
