"""Loads and stores."""

import numpy as np

from tests.support.emulator.dtypes import DTYPES
from tests.support.emulator.errors import EmulationError
from tests.support.emulator.instructions.table import Operation, defines, operation_for, uniform

# There are no caches here, so these mean nothing.
_CACHING = r"(?:\.(?:ca|cg|cs|L1::(?:no_allocate|evict_(?:first|last))|L2::(?:64|128|256)B))*"
_SHAPE = r"(?:\.v([24]))?\.([bsu](?:8|16|32|64)|f32|f64)"
_LARGEST_ACCESS = 16


@defines(r"cvta(?:\.to)?\.(?:global|const|local|shared)\.u64")
def _convert_address():
    return uniform(lambda address: address, "u64", 1)


@defines(rf"ld(?:\.volatile)?(?:\.(global|const|local|shared|param))?{_CACHING}{_SHAPE}")
@defines(rf"ld\.(global){_CACHING}\.nc{_CACHING}{_SHAPE}")
def _load(space, count, type):
    count, dtype = int(count or 1), DTYPES[type]
    size = count * dtype.itemsize
    if size > _LARGEST_ACCESS:
        return None

    def load(threads, addresses):
        values = threads.launch.memory.load(space, threads.ids, addresses, size).view(dtype)
        return values[:, 0] if count == 1 else np.ascontiguousarray(values.T)

    return Operation(
        load, [type] * count, ["address"], takes_threads=True, allows_wider_registers=True
    )


@defines(rf"st(?:\.volatile)?(?:\.(global|local|shared))?{_CACHING}{_SHAPE}")
def _store(space, count, type):
    count = int(count or 1)
    if count * DTYPES[type].itemsize > _LARGEST_ACCESS:
        return None

    def store(threads, addresses, *values):
        rows = np.ascontiguousarray(np.stack(values, axis=1)).view(np.uint8)
        threads.launch.memory.store(space, threads.ids, addresses, rows)
        return ()

    return Operation(
        store, [], ["address"] + [type] * count, takes_threads=True, allows_wider_registers=True
    )


@defines(r"prefetch\.global\.L2")
def _prefetch():
    """A card ignores a bad address here, but a kernel that makes one has miscounted."""

    def check(threads, addresses):
        threads.launch.memory.load("global", threads.ids, addresses, 1)
        return ()

    return Operation(check, [], ["address"], takes_threads=True)


@defines(r"cp\.async\.c[ag]\.shared\.global(\|p)?")
def _copy_to_shared(takes_predicate):
    """Copies at once. The last operand counts the bytes to read, or asks for zeros instead."""

    def copy(threads, targets, sources, size, last):
        memory, size = threads.launch.memory, int(size[0])
        count = size * ~last if takes_predicate else last
        reads = count > 0
        if np.any(count % size):
            raise EmulationError("unknown copy of part of the bytes")
        rows = np.zeros((len(targets), size), np.uint8)
        if reads.any():
            rows[reads] = memory.load("global", threads.ids[reads], sources[reads], size)
        memory.store("shared", threads.ids, targets, rows)
        return ()

    sources = ["address", "address", "u32", "pred" if takes_predicate else "u32"]
    return Operation(copy, [], sources, takes_threads=True)


@defines(r"cp\.async\.(?:commit_group|wait_all|(wait_group))")
def _await_copies(takes_count):
    return Operation(lambda *_: (), [], ["u32"] if takes_count else [], takes_threads=True)


@defines(r"atom(?:\.relaxed)?(?:\.gpu|\.sys)?\.(global|shared)\.(add|min|max)\.(INTEGER|f32)")
def _atomic(space, name, type):
    """Threads with the same address take turns. A strict run takes that for a race."""
    combine, dtype = operation_for(f"{name}.{type}").function, DTYPES[type]

    def update(threads, addresses, values):
        memory, earlier = threads.launch.memory, np.empty_like(values)
        waiting = np.arange(len(values))
        while len(waiting):
            _, firsts = np.unique(addresses[waiting], return_index=True)
            turn, waiting = waiting[firsts], np.delete(waiting, firsts)
            place = space, threads.ids[turn], addresses[turn]
            earlier[turn] = memory.load(*place, dtype.itemsize).view(dtype)[:, 0]
            memory.store(*place, combine(earlier[turn], values[turn])[:, None].view(np.uint8))
        return earlier

    return Operation(update, [type], ["address", type], takes_threads=True)
