"""Runs a program on a grid.

Threads at the same instruction execute it at once. They part at a branch on which they disagree,
and those that are furthest behind run first, so that they meet the others again.
"""

import math

import numpy as np

from tests.support.emulator import program
from tests.support.emulator.errors import EmulationError
from tests.support.emulator.memory import Memory
from tests.support.emulator.threads import Launch, Threads

# LLVM reads undefined registers where their values do not matter, so doing so cannot be an error.
# These bits show if they do matter: they are a NaN in every float type, and no valid address.
_UNDEFINED = np.uint64(0x7FFD_7FFD_7FFD_7FFD)


def run(ptx, blocks, threads, buffers, *, subgroup_size=32, shared_bytes=0, strict=True):
    """Runs the module's one kernel on `blocks` blocks of `threads` threads: numbers, or (x, y, z).

    Each parameter points to one of `buffers`, which are written in place. `EmulationError` is
    raised for a bad access, a collective instruction that lacks some of its threads, and anything
    unknown. If `strict`, it is raised too for a race, and for a load of unwritten shared memory.
    """
    kernel, basic_blocks = program.load(ptx)
    axes = [(size, 1, 1) if np.isscalar(size) else tuple(size) for size in (blocks, threads)]
    blocks, threads = map(math.prod, axes)
    _check_launch(kernel, blocks, threads, buffers)
    memory = Memory(kernel, buffers, blocks, threads, subgroup_size, shared_bytes, strict)
    grid = Threads(Launch(*axes, subgroup_size, memory), np.arange(blocks * threads))
    for name in basic_blocks[0].live:
        grid[name] = np.broadcast_to(_UNDEFINED.astype(kernel.registers[name]), grid.ids.shape)
    with np.errstate(all="ignore"):  # A GPU overflows in silence.
        _schedule(basic_blocks, grid)


def _check_launch(kernel, blocks, threads, buffers):
    if blocks < 1 or threads not in kernel.block_sizes:
        raise EmulationError(f"the kernel cannot run as {blocks} blocks of {threads} threads")
    if len(buffers) != len(kernel.parameters):
        raise EmulationError(f"got {len(buffers)} buffers for {len(kernel.parameters)} parameters")
    for index, buffer in enumerate(buffers):
        if not buffer.flags.c_contiguous:
            raise EmulationError(f"buffer {index} is not C-contiguous")


def _schedule(basic_blocks, grid):
    waiting = {0: grid}
    while waiting:
        ready = [start for start in waiting if _can_enter(basic_blocks[start], waiting[start])]
        start = min(ready or waiting)  # If none is ready, the attempt raises.
        threads = waiting.pop(start)
        _execute(basic_blocks[start].steps, threads)
        for successor, arrivals in _branch(basic_blocks, basic_blocks[start], threads):
            if successor in waiting:
                arrivals = arrivals.merged_with(waiting[successor], basic_blocks[successor].live)
            waiting[successor] = arrivals


def _can_enter(basic_block, threads):
    unit = basic_block.steps and basic_block.steps[0].together
    return not unit or program.are_together(unit, threads)


def _execute(steps, threads):
    for step in steps:
        try:
            step.execute(threads)
        except EmulationError as error:
            raise error.at(step.text) from None
        for name in step.last_uses:
            del threads[name]


def _branch(basic_blocks, basic_block, threads):
    """Where the threads go from `basic_block`, but for those that exit."""
    jumps = basic_block.condition(threads) if basic_block.condition else np.False_
    for successor, chosen in ((basic_block.target, jumps), (basic_block.next, ~jumps)):
        if successor is not None and chosen.any():
            live = basic_blocks[successor].live
            yield successor, threads if chosen.all() else threads.where(chosen, live)
