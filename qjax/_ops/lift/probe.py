"""Dense weights that report how a model reads them, and which activations they meet."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from qjax._ops.lift.followed import Followed, Use, indexes_rows, may_be_positions
from qjax._ops.lift.roles import Access, marked
from qjax.formats.qarray.axes import matching_runs
from qjax.formats.qarray.layout import gathered

Source = tuple[int, int]  # A leaf's number, and one of its axes.


class Reading(NamedTuple):
    """One product or lookup, in terms of a leaf's own axes.

    Attributes:
      summed: the axes that a product sums over, or that a lookup keeps whole.
      stack: those that were indexed or scanned on the way, and then the batch axes.
    """

    summed: tuple[int, ...]
    stack: tuple[int, ...]
    is_lookup: bool


class Listener(Protocol):
    """What a calibration's `Recorder` is to a probe."""

    def are_columns(self, sources: frozenset[Source]) -> bool: ...

    def record(self, slots: jax.Array, x: jax.Array) -> None: ...

    def record_routed(self, slots: jax.Array, x: jax.Array, sizes: jax.Array) -> None: ...


_MOST_LAYERS = 255  # One vector of no more than so many is a layer's bias, and not a table's row.
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Probe(Followed):
    """Some of the parameters, as the model has rearranged them so far.

    Attributes:
      slots: int32 that broadcasts to `array`: where each weight's activations are added up.
      sources: for each axis, those of the leaves that it runs along.
      report: is told a leaf's number, and a `Reading` or any other `Use`.
      recorder: in a calibration, is shown the activations.
      indexed: the leaves' axes of which an item was picked.
      row_sources: if these may be rows of a table, the axes that a row runs along.
      table: that table's rows and columns.
      sliced: whether such rows come from a window, and not from a gather.
    """

    array: jax.Array
    slots: jax.Array
    sources: tuple[frozenset[Source], ...] = dataclasses.field(metadata=_STATIC)
    report: Callable[[int, Reading | Use], None] | None = dataclasses.field(metadata=_STATIC)
    recorder: Listener | None = dataclasses.field(default=None, metadata=_STATIC)
    indexed: tuple[Source, ...] = dataclasses.field(default=(), metadata=_STATIC)
    row_sources: frozenset[Source] = dataclasses.field(default=frozenset(), metadata=_STATIC)
    table: tuple[int, int] = dataclasses.field(default=(0, 0), metadata=_STATIC)
    sliced: bool = dataclasses.field(default=False, metadata=_STATIC)

    @classmethod
    def of(cls, array: jax.Array, number: int, report: Any) -> Self:
        sources = tuple(frozenset({(number, axis)}) for axis in range(array.ndim))
        return cls(array, jnp.zeros((1,) * array.ndim, jnp.int32), sources, report)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def _along(self, axes: Iterable[int]) -> frozenset[Source]:
        return frozenset().union(*(self.sources[axis] for axis in axes))

    def _sizes(self, rows: Iterable[int], columns: Iterable[int]) -> tuple[int, int]:
        return math.prod(self.shape[a] for a in rows), math.prod(self.shape[a] for a in columns)

    def _slots_along(self, axes: Iterable[int]) -> jax.Array:
        """`slots`, with the full size along `axes`."""
        shape = list(self.slots.shape)
        for axis in axes:
            shape[axis] = self.shape[axis]
        return jnp.broadcast_to(self.slots, shape)

    def transpose(self, axes: Sequence[int]) -> Self:
        return dataclasses.replace(
            self,
            array=self.array.transpose(axes),
            slots=self.slots.transpose(axes),
            sources=tuple(self.sources[axis] for axis in axes),
        )

    def reshape(self, shape: Sequence[int]) -> Self:
        sources, sizes, varying = [frozenset[Source]()] * len(shape), [1] * len(shape), []
        for old, new in matching_runs(self.shape, tuple(shape)):
            varies = any(self.slots.shape[axis] > 1 for axis in old)
            varying += old * varies
            for axis in new:
                sources[axis], sizes[axis] = self._along(old), shape[axis] if varies else 1
        return dataclasses.replace(
            self,
            array=gathered(self.array).reshape(shape),
            slots=self._slots_along(varying).reshape(sizes),
            sources=tuple(sources),
        )

    def astype(self, dtype: DTypeLike) -> Self:
        return dataclasses.replace(self, array=self.array.astype(dtype))

    def window(self, axis: int, index: Any) -> Self | jax.Array:
        key = (*[slice(None)] * axis, index)
        array = gathered(self.array)[key]
        is_item = array.shape[axis] == 1
        is_token = is_item and indexes_rows(self.shape, axis) and self.shape[axis] > _MOST_LAYERS
        is_rows = is_token or (not is_item and may_be_positions(self.shape, axis, index))
        part = dataclasses.replace(
            self,
            array=array,
            slots=self.slots[key] if self.slots.shape[axis] > 1 else self.slots,
            indexed=self._indexing(axis) if is_item else self.indexed,
            row_sources=self._along(range(axis + 1, len(self.shape)) if is_rows else ()),
            table=self._sizes([axis], range(axis + 1, len(self.shape))),
            sliced=True,
        )
        return part._looked_up() if is_token else part

    def _indexing(self, axis: int) -> tuple[Source, ...]:
        return (*self.indexed, *sorted(self.sources[axis]))

    def pick(self, indices: jax.Array) -> Self | jax.Array:
        indices = gathered(indices)
        rows = dataclasses.replace(
            self,
            array=gathered(self.array)[indices],
            slots=self._slots_along([0])[indices],
            sources=(*[frozenset[Source]()] * indices.ndim, *self.sources[1:]),
            indexed=self._indexing(0),
            row_sources=self._along(range(1, len(self.shape))),
            table=self._sizes([0], range(1, len(self.shape))),
            sliced=False,
        )
        return rows._looked_up() if len(self.shape) == 2 else rows

    def join(self, others: Sequence[Self], axis: int) -> Self:
        items = [self, *others]
        axes = [a for a in range(len(self.shape)) if any(item.slots.shape[a] > 1 for item in items)]
        return dataclasses.replace(
            self,
            array=jnp.concatenate([gathered(item.array) for item in items], axis),
            slots=jnp.concatenate([item._slots_along([*axes, axis]) for item in items], axis),
            sources=tuple(
                frozenset().union(*each) for each in zip(*(i.sources for i in items), strict=True)
            ),
            indexed=tuple(source for item in items for source in item.indexed),
            row_sources=frozenset(),
        )

    def multiply(self, x: jax.Array, on_left: bool, **parameters: Any) -> jax.Array:
        (summed, x_summed), (batch, x_batch) = (
            pair if on_left else pair[::-1] for pair in parameters["dimension_numbers"]
        )
        free = [a for a, size in enumerate(self.shape) if a not in (*summed, *batch) and size != 1]
        columns, rows = self._along(summed), self._along(free)
        lhs, rhs = gathered(self.array), gathered(x)
        y = lax.dot_general(*((lhs, rhs) if on_left else (rhs, lhs)), **parameters)
        if not free or not columns.isdisjoint(rows | self._along(batch)):
            return y
        if self.recorder and self.recorder.are_columns(columns):
            slots = _in_three_axes(self._slots_along((*batch, *summed)), batch, summed)
            self.recorder.record(slots, _in_three_axes(rhs, x_batch, x_summed))
        stack = [s for s in (*self.indexed, *sorted(self._along(batch))) if s not in rows]
        return self._reported(columns, stack, self._sizes(free, summed), y, x)

    def route(self, x: jax.Array, sizes: jax.Array, **parameters: Any) -> jax.Array:
        columns, y = self.sources[1], lax.ragged_dot(x, self.array, sizes, **parameters)
        if not columns.isdisjoint(self._along([0, 2])):
            return y
        if self.recorder and self.recorder.are_columns(columns):
            self.recorder.record_routed(self._slots_along([0, 1]).mT, gathered(x), sizes)
        return self._reported(columns, self._indexing(0), self._sizes([2], [1]), y, x)

    def _reported(
        self,
        columns: frozenset[Source],
        stack: Sequence[Source],
        sizes: tuple[int, int],
        result: jax.Array,
        *x: jax.Array,
    ) -> jax.Array:
        """The `result` of a product with x or, with no x, of a lookup."""
        numbers = frozenset(number for number, _ in columns)
        if not self.report or not numbers:
            return result
        for number in numbers:
            summed = tuple(sorted(axis for leaf, axis in columns if leaf == number))
            first = tuple(axis for leaf, axis in stack if leaf == number and axis not in summed)
            self.report(number, Reading(summed, first, is_lookup=not x))
        return marked(Access(numbers, *sizes, is_lookup=not x), result, *x)

    def values(self) -> jax.Array:
        return self.array

    def _looked_up(self) -> jax.Array:
        return self._reported(self.row_sources, self.indexed, self.table, self.array)

    def dense(self, use: Use) -> jax.Array:
        if self.report:
            for number in {number for number, _ in self._along(range(len(self.shape)))}:
                self.report(number, use)
        return self._looked_up() if use.adds or not self.sliced else self.array


def _in_three_axes(operand: jax.Array, batch: Sequence[int], summed: Sequence[int]) -> jax.Array:
    """An operand of `dot_general` as `[batch, all other axes, summed]`."""
    runs = batch, [a for a in range(operand.ndim) if a not in (*batch, *summed)], summed
    sizes = [math.prod(operand.shape[axis] for axis in run) for run in runs]
    return gathered(operand).transpose([axis for run in runs for axis in run]).reshape(sizes)
