"""Threads that are at the same instruction, and their registers."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tests.support.emulator.memory import Memory


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    subgroup_size: int
    memory: Memory

    @property
    def block_size(self):
        return math.prod(self.block)


def _registers_of(axis):
    def place(numbers, sizes):
        return numbers // math.prod(sizes[:axis]) % sizes[axis]

    name = "xyz"[axis]
    return {
        f"%tid.{name}": lambda t: place(t.ids, t.launch.block),
        f"%ctaid.{name}": lambda t: place(t.ids // t.launch.block_size, t.launch.grid),
        f"%ntid.{name}": lambda t: t.launch.block[axis],
        f"%nctaid.{name}": lambda t: t.launch.grid[axis],
    }


SPECIAL_REGISTERS = _registers_of(0) | _registers_of(1) | _registers_of(2)
SPECIAL_REGISTERS["%laneid"] = lambda t: t.ids % t.launch.block_size % t.launch.subgroup_size


class Constant(NamedTuple):
    bits: int
    dtype: np.dtype


class Threads(dict):
    """Maps a register's name, or a `Constant`, to its bits in each thread.

    The arrays are replaced and never written, so registers may share one.
    """

    def __init__(self, launch, ids, registers=()):
        super().__init__(registers)
        self.launch = launch
        self.ids = ids  # Places in the grid, in ascending order.

    def __missing__(self, key):
        if isinstance(key, Constant):
            value = np.array(key.bits, key.dtype)
        else:
            value = np.array(SPECIAL_REGISTERS[key](self), np.uint32)
        self[key] = np.broadcast_to(value, self.ids.shape)
        return self[key]

    def where(self, chosen, names):
        """The chosen threads, with the named registers."""
        return Threads(self.launch, self.ids[chosen], {name: self[name][chosen] for name in names})

    def merged_with(self, other, names):
        """The threads of both, with the named registers."""
        ids = np.concatenate([self.ids, other.ids])
        order = np.argsort(ids)
        registers = {name: np.concatenate([self[name], other[name]])[order] for name in names}
        return Threads(self.launch, ids[order], registers)

    @functools.cached_property
    def are_whole_subgroups(self):
        return self._fill_groups_of(self.launch.subgroup_size)

    @functools.cached_property
    def are_whole_blocks(self):
        return self._fill_groups_of(self.launch.block_size)

    def _fill_groups_of(self, size):
        if len(self.ids) % size:
            return False
        first, last = self.ids[::size], self.ids[size - 1 :: size]
        in_block = first % self.launch.block_size
        starts_a_group = (in_block % size == 0) & (in_block + size <= self.launch.block_size)
        return bool(np.all(starts_a_group & (last - first == size - 1)))
