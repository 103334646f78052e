"""Integer indices, as `w[key]`, `take` and `gather_qmatmul` read them."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

Indices = jax.Array | np.ndarray  # int32


def as_indices(indices: Any) -> Indices:
    """`indices` as an integer array that `jax.jit` takes without a change of value."""
    if not isinstance(indices, jax.Array):
        traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(indices))
        indices = jnp.asarray(indices) if traced else np.asarray(indices)
    if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"Indices must be integers, not {indices.dtype}.")
    if indices.dtype == np.int32:
        return indices
    if indices.dtype.itemsize >= 4 and indices.size:  # A cast would wrap some into range.
        limits = np.iinfo(np.int32)
        indices = indices.clip(max(limits.min, np.iinfo(indices.dtype).min), limits.max)
    return indices.astype(np.int32)


def positions(indices: jax.Array, size: int) -> jax.Array:
    """`indices` counted from the start of an axis of `size`; negative where out of range."""
    return jnp.where(indices < 0, indices + size, jnp.where(indices < size, indices, -1))


def entries_of(key: Any) -> tuple[Any, ...]:
    """A key as a tuple of None, Ellipsis, slices, `jax.ds` windows, ints and int32 arrays."""

    def read(entry: Any) -> Any:
        if entry is None or entry is ... or isinstance(entry, slice | pl.Slice):
            return entry
        is_int = isinstance(entry, int | np.integer) and not isinstance(entry, bool)
        return int(entry) if is_int else as_indices(entry)

    return tuple(map(read, (key or (slice(None),)) if isinstance(key, tuple) else (key,)))


def is_scalar(entry: Any) -> bool:
    return isinstance(entry, int | Indices) and np.ndim(entry) == 0


def is_everything(entry: Any) -> bool:
    return entry is ... or (isinstance(entry, slice) and entry == slice(None))


class Selection(NamedTuple):
    """What a key picks, by NumPy's rules.

    Attributes:
      shape: of the result.
      sources: for each axis of the result, the indexed axes along which it runs.
      positions: for each indexed axis, in range, and with the result's rank.
      in_range: whether the indices were so before they were clamped, with the result's rank.
      whole: for each indexed axis, whether it is left as it is.
      by_array: for each indexed axis, whether an array with axes indexes it.
    """

    shape: tuple[int, ...]
    sources: list[tuple[int, ...]]
    positions: list[Indices]
    in_range: Any
    whole: list[bool]
    by_array: list[bool]


def select(entries: tuple[Any, ...], indexed: Any) -> Selection:
    """What `entries_of(key)` pick from `indexed`, which is anything with a shape."""
    shape, given = indexed.shape, sum(e is not None and e is not ... for e in entries)
    if given > len(shape) or sum(entry is ... for entry in entries) > 1:
        raise IndexError(f"{indexed!r} takes up to {len(shape)} indices, and one ellipsis.")
    entries += () if any(entry is ... for entry in entries) else (...,)
    rest = [slice(None)] * (len(shape) - given)
    spelled = [each for entry in entries for each in (rest if entry is ... else [entry])]
    by_axis = [entry for entry in spelled if entry is not None]
    read = [read_entry(entry, size, indexed) for entry, size in zip(by_axis, shape, strict=True)]

    # Scalars and arrays broadcast together. Their axes come first, unless they are neighbours.
    pointed = [axis for axis, entry in enumerate(by_axis) if isinstance(entry, int | Indices)]
    together = np.broadcast_shapes(*(read[axis][0].shape for axis in pointed))
    runs = [key for key, _ in itertools.groupby(isinstance(e, int | Indices) for e in entries)]
    axes = iter(range(len(shape)))
    kept = [None if entry is None else next(axes) for entry in spelled]
    # The result has the sliced and the new axes in their order, and those others from `start`.
    start = kept.index(pointed[0]) if sum(runs) == 1 else 0
    sources: list[Any] = [() if axis is None else (axis,) for axis in kept if axis not in pointed]
    sizes = [len(read[axes[0]][0]) if axes else 1 for axes in sources]
    by_array = [axis in pointed and read[axis][0].ndim > 0 for axis in range(len(shape))]
    sources[start:start] = [tuple(np.flatnonzero(by_array).tolist())] * len(together)
    sizes[start:start] = together

    def spread(axis: int, values: Any) -> Any:
        end = start + len(together) if axis in pointed else sources.index((axis,)) + 1
        return values.reshape((1,) * (end - values.ndim) + values.shape + (1,) * (len(sizes) - end))

    in_range: Any = np.ones((1,) * len(sizes), bool)
    for axis, (_, fits) in enumerate(read):
        in_range = in_range if fits is None else in_range & spread(axis, fits)
    whole = [
        isinstance(entry, slice) and range(size)[entry] == range(size)
        for entry, size in zip(by_axis, shape, strict=True)
    ]
    found = [spread(axis, at) for axis, (at, _) in enumerate(read)]
    return Selection(tuple(sizes), sources, found, in_range, whole, by_array)


def read_entry(entry: Any, size: int, indexed: Any) -> tuple[Any, Any]:
    """One axis's positions, clamped, and unless they must be, whether they were in range."""
    if isinstance(entry, slice):
        if any(isinstance(end, jax.core.Tracer) for end in (entry.start, entry.stop, entry.step)):
            raise IndexError("A slice's ends cannot be traced. Use jax.ds(start, size).")
        return np.arange(*entry.indices(size), dtype=np.int32), None
    if isinstance(entry, int):
        if not -size <= entry < size:
            raise IndexError(f"Index {entry} is out of range for {indexed!r}.")
        return np.asarray(entry % size, np.int32), None
    is_window = isinstance(entry, pl.Slice)
    first: Any = as_indices(entry.start if is_window else entry)
    offsets = np.arange(entry.size, dtype=np.int32) * entry.stride if is_window else np.int32(0)
    if (last := size - 1 - int(np.max(offsets, initial=0))) < 0 and first.size * offsets.size:
        raise IndexError(f"An axis of {indexed!r} is too short for the index {entry}.")
    arrays: Any = jnp if isinstance(first, jax.Array) else np
    first = arrays.where(first < 0, first + size, first)
    return arrays.clip(first, 0, last) + offsets, (first >= 0) & (first <= last)
