"""Instructions by which threads wait for each other and exchange values."""

import numpy as np

from tests.support.emulator.dtypes import join
from tests.support.emulator.errors import EmulationError
from tests.support.emulator.instructions.table import Operation, defines

WARP_SIZE = 32
_ALL_LANES = 0xFFFF_FFFF


def across_lanes(function, results, sources, lanes=WARP_SIZE):
    """An operation of whole subgroups, which must have that many lanes."""

    def apply(threads, *values):
        if threads.launch.subgroup_size != lanes:
            raise EmulationError(f"needs subgroups of {lanes} threads")
        return function(threads, *values)

    return Operation(apply, results, sources, takes_threads=True, together="warp")


def _check_members(members):
    if np.any(members != _ALL_LANES):
        raise EmulationError("the mask names only part of a warp")


@defines(r"(?:bar|barrier)\.sync")
def _block_barrier():
    def wait(threads, number):
        block_size = threads.launch.block_size
        threads.launch.memory.synchronize(threads.ids[::block_size] // block_size)
        return ()

    return Operation(wait, [], ["u32"], takes_threads=True, together="block")


@defines(r"bar\.warp\.sync")
def _warp_barrier():
    def wait(threads, members):
        _check_members(members)
        return ()

    return across_lanes(wait, [], ["b32"])


@defines(r"shfl\.sync\.(up|down|bfly|idx)\.b32(\|p)?")
def _shuffle(mode, reports_validity):
    def shuffle(threads, values, operand, bounds, members):
        _check_members(members)
        lane, operand = threads["%laneid"].view(np.int32), operand & 31
        segment_mask = (bounds >> 8) & 31
        first = lane & segment_mask
        limit = first | (bounds & 31 & ~segment_mask)
        source = {
            "up": lane - operand,
            "down": lane + operand,
            "bfly": lane ^ operand,
            "idx": first | (operand & ~segment_mask),
        }[mode]
        is_valid = source >= limit if mode == "up" else source <= limit
        result = values[np.arange(len(lane)) + np.where(is_valid, source - lane, 0)]
        return (result, is_valid) if reports_validity else result

    results = ["b32", "pred"] if reports_validity else ["b32"]
    return across_lanes(shuffle, results, ["b32", "s32", "s32", "b32"])


@defines(r"ldmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16")
def _load_matrices(count, transposes):
    """Each eight lanes point to the rows of one matrix, of which every lane gets two elements."""
    count = int(count)

    def load(threads, addresses):
        points = threads["%laneid"] < 8 * count
        rows = threads.launch.memory.load("shared", threads.ids[points], addresses[points], 16)
        matrices = rows.view(np.uint16).reshape(-1, count, 8, 8).swapaxes(0, 1)
        if transposes:
            matrices = matrices.swapaxes(2, 3)
        return [join(matrix.reshape(-1, 2).T) for matrix in matrices]

    return across_lanes(load, ["b32"] * count, ["address"])


@defines(r"stmatrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?\.shared\.b16")
def _store_matrices(count, transposes):
    """The inverse of `ldmatrix`."""
    count = int(count)

    def store(threads, addresses, *words):
        matrices = np.stack(words, axis=1).reshape(-1, WARP_SIZE, count).swapaxes(1, 2)
        matrices = np.ascontiguousarray(matrices).view(np.uint16).reshape(-1, 8, 8)
        if transposes:
            matrices = matrices.swapaxes(1, 2).copy()
        points, rows = threads["%laneid"] < 8 * count, matrices.reshape(-1, 8).view(np.uint8)
        threads.launch.memory.store("shared", threads.ids[points], addresses[points], rows)
        return ()

    return across_lanes(store, [], ["address"] + ["b32"] * count)


@defines(r"griddepcontrol\.(?:wait|launch_dependents)")
def _order_launches():
    """Launches never overlap here."""
    return Operation(lambda threads: (), [], [], takes_threads=True)
