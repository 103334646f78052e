"""Memory that checks every access.

Regions lie so far apart that a stray address cannot land in the wrong one. All state spaces share
one range of addresses, so that converting an address between them changes nothing.
"""

import bisect
import itertools

import numpy as np

from tests.support.emulator.errors import EmulationError

_SPACING = 1 << 40
_SHARED_SPACING = 1 << 24  # Shared addresses must fit 32 bits.
_BUFFER_ALIGNMENT = 256  # What the drivers' allocators promise.
_UNWRITTEN = 0xFF  # A NaN in every float type.
_NOBODY, _SEVERAL = -1, -2


def addresses_of(kernel):
    """The address of each variable and parameter. Dynamic shared memory is at 0."""
    shared = [variable for variable in kernel.variables if variable.space == "shared"]
    others = [variable.name for variable in kernel.variables if variable.space != "shared"]
    return {
        **{name: place * _SPACING for place, name in enumerate(others + kernel.parameters, 1)},
        **{
            variable.name: place * _SHARED_SPACING if variable.contents.size else 0
            for place, variable in enumerate(shared, 1)
        },
    }


class _Region:
    """Bytes that all threads see."""

    def __init__(self, name, space, contents, alignment):
        self.name, self.space, self.alignment = name, space, alignment
        self.contents, self.size = contents, len(contents)

    def load(self, ids, offsets, size):
        numbers = self._row_numbers(ids, offsets, size)
        self._note_load(ids, numbers, size)
        return _rows(self.contents, size).take(numbers, axis=0)

    def store(self, ids, offsets, rows):
        if not self.contents.flags.writeable:
            raise EmulationError(f"{self.name} is read-only")
        size = rows.shape[1]
        numbers = self._row_numbers(ids, offsets, size)
        self._note_store(ids, numbers, rows)
        _rows(self.contents, size)[numbers] = rows

    def _row_numbers(self, ids, offsets, size):
        if size > self.alignment:
            raise EmulationError(f"misaligned: {self.name} is aligned to {self.alignment} bytes")
        if int(offsets.max()) + size > self.size:
            self._refuse("out of bounds", ids, offsets, offsets.argmax())
        if np.bitwise_or.reduce(offsets) % size:
            self._refuse("misaligned", ids, offsets, (offsets % size).argmax())
        return offsets.view(np.int64) >> (size.bit_length() - 1)

    def _refuse(self, reason, ids, offsets, culprit):
        raise EmulationError(
            f"{reason}: thread {ids[culprit]} is at byte {offsets.view(np.int64)[culprit]}"
            f" of {self.name}, which has {self.size}"
        )

    def _note_load(self, ids, numbers, size):
        """Raises if the load is in a race."""

    def _note_store(self, ids, numbers, rows):
        """Raises if the store is in a race."""


class _Buffer(_Region):
    """Global memory, in which one thread at most may store to each byte."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._writers = np.empty(0, np.int32)

    def _note_store(self, ids, numbers, rows):
        size = rows.shape[1]
        # A kernel may use little of a buffer that reaches to the end of XLA's pool.
        if (missing := (int(numbers.max()) + 1) * size - len(self._writers)) > 0:
            more = max(missing, len(self._writers))
            self._writers = np.pad(self._writers, (0, more), constant_values=_NOBODY)
        writers, ids = _rows(self._writers, size), ids[:, None]
        earlier = writers[numbers]
        writers[numbers] = ids
        others = np.where(earlier == _NOBODY, writers[numbers], earlier)
        if np.any(others != ids):
            row, byte = np.argwhere(others != ids)[0]
            raise EmulationError(
                f"race: threads {ids[row, 0]} and {others[row, byte]} both store to"
                f" byte {numbers[row] * size + byte} of {self.name}"
            )


class _Scratch(_Region):
    """Bytes of which every `group_lanes` threads have their own copy."""

    def __init__(self, name, space, size, alignment, threads, group_lanes):
        self._stride, self._group_lanes = size + (-size % alignment), group_lanes
        contents = np.full(threads // group_lanes * self._stride, _UNWRITTEN, np.uint8)
        super().__init__(name, space, contents, alignment)
        self.size = size

    def _row_numbers(self, ids, offsets, size):
        starts = ids // self._group_lanes * (self._stride // size)
        return starts + super()._row_numbers(ids, offsets, size)


class _Shared(_Scratch):
    """A block's memory, through which its warps may talk only across a barrier."""

    def __init__(self, name, size, alignment, blocks, block_size, subgroup_size):
        super().__init__(name, "shared", size, alignment, blocks * block_size, block_size)
        self._subgroup_size = subgroup_size
        self._is_written = np.zeros(self.contents.shape, bool)
        # For each byte, the warp that did so since the last barrier.
        self._readers, self._writers = np.full((2, len(self.contents)), _NOBODY, np.int8)

    def synchronize(self, blocks):
        if self.size:
            self._readers.reshape(-1, self._stride)[blocks] = _NOBODY
            self._writers.reshape(-1, self._stride)[blocks] = _NOBODY

    def _note_load(self, ids, numbers, size):
        warps, readers = self._warps(ids), _rows(self._readers, size)
        self._forbid(~_rows(self._is_written, size)[numbers], "unwritten", "loads", ids, numbers)
        is_race = _are_others(_rows(self._writers, size)[numbers], warps)
        self._forbid(is_race, "race with another warp's store", "loads", ids, numbers)
        earlier = readers[numbers]
        readers[numbers] = warps
        rows, columns = np.nonzero(_are_others(earlier, warps) | (readers[numbers] != warps))
        readers[numbers[rows], columns] = _SEVERAL

    def _note_store(self, ids, numbers, rows):
        """Several threads may store the same value, as Triton's do."""
        size, warps = rows.shape[1], self._warps(ids)
        contents, writers = _rows(self.contents, size), _rows(self._writers, size)
        is_race = _are_others(_rows(self._readers, size)[numbers], warps)
        self._forbid(is_race, "race with another warp's load", "stores to", ids, numbers)
        is_race = _are_others(writers[numbers], warps) & (contents[numbers] != rows)
        contents[numbers] = rows
        is_race |= contents[numbers] != rows
        self._forbid(is_race, "race with another thread's store", "stores to", ids, numbers)
        writers[numbers] = warps
        _rows(self._is_written, size)[numbers] = True

    def _warps(self, ids):
        return (ids % self._group_lanes // self._subgroup_size).astype(np.int8)[:, None]

    def _forbid(self, is_wrong, reason, verb, ids, numbers):
        if is_wrong.any():
            row, byte = np.argwhere(is_wrong)[0]
            offset = (numbers[row] * is_wrong.shape[1] + byte) % self._stride
            raise EmulationError(f"{reason}: thread {ids[row]} {verb} byte {offset} of {self.name}")


def _are_others(recorded, warps):
    return (recorded != _NOBODY) & (recorded != warps)


def _rows(items, size):
    return items[: len(items) - len(items) % size].reshape(-1, size)


class Memory:
    def __init__(self, kernel, buffers, blocks, block_size, subgroup_size, shared_bytes, strict):
        def shared(name, size, alignment):
            if strict:
                return _Shared(name, size, alignment, blocks, block_size, subgroup_size)
            return _Scratch(name, "shared", size, alignment, blocks * block_size, block_size)

        addresses, regions = addresses_of(kernel), {0: shared("shared memory", shared_bytes, 16)}
        for name, space, alignment, contents in kernel.variables:
            size = len(contents)
            if space == "local":
                regions[addresses[name]] = _Scratch(
                    name, space, size, alignment, blocks * block_size, group_lanes=1
                )
            elif space != "shared":
                contents.flags.writeable = False  # Every run of the kernel sees this one array.
                regions[addresses[name]] = _Region(name, space, contents, alignment)
            elif size:
                regions[addresses[name]] = shared(name, size, alignment)
        for index, (name, buffer) in enumerate(zip(kernel.parameters, buffers, strict=True)):
            address = addresses[name] + len(buffers) * _SPACING
            pointer = np.frombuffer(address.to_bytes(8, "little"), np.uint8)
            regions[addresses[name]] = _Region(name, "param", pointer, 8)
            regions[address] = (_Buffer if strict else _Region)(
                f"buffer {index}", "global", buffer.reshape(-1).view(np.uint8), _BUFFER_ALIGNMENT
            )
        self._starts, self._regions = zip(*sorted(regions.items()), strict=True)
        # An address belongs to the nearest region, which just before a buffer is that buffer.
        self._limits = [
            (start + regions[start].size + following) // 2
            for start, following in itertools.pairwise([*self._starts, max(regions) + _SPACING])
        ]

    def synchronize(self, blocks):
        """Notes that these blocks are at a barrier."""
        for region in self._regions:
            if isinstance(region, _Shared):
                region.synchronize(blocks)

    def load(self, space, ids, addresses, size):
        """[threads, size] bytes. A `space` of None is the generic one."""
        parts = list(self._resolve(space, addresses))
        if len(parts) == 1:
            ((region, _, offsets),) = parts
            return region.load(ids, offsets, size)
        rows = np.empty((len(ids), size), np.uint8)
        for region, chosen, offsets in parts:
            rows[chosen] = region.load(ids[chosen], offsets, size)
        return rows

    def store(self, space, ids, addresses, rows):
        for region, chosen, offsets in self._resolve(space, addresses):
            region.store(ids[chosen], offsets, rows[chosen])

    def _resolve(self, space, addresses):
        """Each region that is accessed, with the threads that do so and their offsets."""
        lowest = bisect.bisect(self._limits, int(addresses.min()))
        highest = bisect.bisect(self._limits, int(addresses.max()))
        if highest == len(self._regions):
            raise EmulationError(f"out of bounds: nothing is at address {addresses.max():#x}")
        if lowest == highest:
            parts = [(lowest, slice(None))]
        else:
            places = np.searchsorted(np.uint64(self._limits), addresses, side="right")
            parts = [(place, places == place) for place in np.unique(places)]
        for place, chosen in parts:
            region = self._regions[place]
            if space not in (None, region.space):
                raise EmulationError(f"out of bounds: {region.name} is not in .{space}")
            yield region, chosen, addresses[chosen] - self._starts[place]
