"""Loads and stores."""

import numpy as np

from tests.support.emulator.dtypes import DTYPES
from tests.support.emulator.instructions.table import Operation, defines, uniform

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
