"""Turns a kernel into basic blocks of closures, once for each text."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

from tests.support.emulator import instructions, memory, syntax
from tests.support.emulator.errors import EmulationError
from tests.support.emulator.operands import Operands

_JUMPS = ("bra", "bra.uni")
_EXITS = ("ret", "exit")


@dataclasses.dataclass(slots=True)
class Step:
    text: str
    execute: Callable
    read: list[str]
    written: list[str]
    together: str | None = None  # As in `Operation`, for a step that no guard can skip.
    last_uses: Collection[str] = ()  # Dropping these keeps the rest in the CPU's cache.


@dataclasses.dataclass(slots=True)
class BasicBlock:
    """Steps, then a jump to `target` where `condition` holds, and to `next` elsewhere.

    Both are keys of `Program.basic_blocks`, or None for the kernel's end.
    """

    steps: list[Step] = dataclasses.field(default_factory=list)
    next: int | None = None
    target: int | None = None
    condition: Callable | None = None
    read_by_condition: Collection[str] = ()
    live: frozenset[str] = frozenset()  # The registers that matter on entry.


class Program(NamedTuple):
    kernel: syntax.Kernel
    basic_blocks: dict[int, BasicBlock]  # By the index of the first instruction.


@functools.lru_cache(maxsize=64)  # Programs take megabytes, and tests reuse only recent ones.
def load(ptx):
    kernel = syntax.parse(ptx)
    basic_blocks = _basic_blocks(kernel)
    _find_live_registers(basic_blocks)
    return Program(kernel, basic_blocks)


def _basic_blocks(kernel):
    addresses, targets = memory.addresses_of(kernel), set(kernel.labels.values())
    basic_blocks = {0: BasicBlock()}
    current = basic_blocks[0]

    def continue_at(index):
        if basic_blocks.setdefault(index, BasicBlock()) is not current:
            current.next = index
        return basic_blocks[index]

    for index, instruction in enumerate(kernel.instructions):
        if index in targets:
            current = continue_at(index)
        try:
            if instruction.opcode in _JUMPS + _EXITS:
                _end_with_jump(current, instruction, kernel.labels)
                current = continue_at(index + 1)
            else:
                step = _step(instruction, addresses)
                if step.together:  # Threads can wait for each other only between basic blocks.
                    current = continue_at(index)
                current.steps.append(step)
        except EmulationError as error:
            raise error.at(instruction.text) from None
    continue_at(len(kernel.instructions))
    return basic_blocks


def _end_with_jump(basic_block, instruction, labels):
    if instruction.opcode in _JUMPS:
        (label,) = instruction.operands
        if label not in labels:
            raise EmulationError("unknown label")
        basic_block.target = labels[label]
    operands = Operands(instruction.registers, {}, allows_wider_registers=False)
    basic_block.condition = operands.reader(instruction.guard or "1", "pred")
    basic_block.read_by_condition = operands.read


def _step(instruction, addresses):
    operation = instructions.operation_for(instruction.opcode)
    results, sources = operation.results, operation.sources
    if len(instruction.operands) != len(results) + len(sources):
        raise EmulationError(f"expected {len(results) + len(sources)} operands")
    operands = Operands(instruction.registers, addresses, operation.allows_wider_registers)
    writers = list(map(operands.writer, instruction.operands, results))
    readers = list(map(operands.reader, instruction.operands[len(results) :], sources))
    execute = _executor(operation, readers, writers)
    if not instruction.guard:
        return Step(instruction.text, execute, operands.read, operands.written, operation.together)
    guard = operands.reader(instruction.guard, "pred")
    execute = _guarded(execute, guard, operands.read, operands.written)
    # Threads that skip the step keep their old values, which therefore count as read.
    return Step(instruction.text, execute, operands.read + operands.written, operands.written)


def _executor(operation, readers, writers):
    function = operation.function

    def compute_one(threads):
        writers[0](threads, function(*[read(threads) for read in readers]))

    def compute_any(threads):
        if operation.together:
            check_together(operation.together, threads)
        values = [read(threads) for read in readers]
        results = function(threads, *values) if operation.takes_threads else function(*values)
        for write, result in zip(writers, [results] if len(writers) == 1 else results, strict=True):
            write(threads, result)

    return compute_one if len(writers) == 1 and not operation.takes_threads else compute_any


def are_together(unit, threads):
    return threads.are_whole_blocks if unit == "block" else threads.are_whole_subgroups


def check_together(unit, threads):
    if not are_together(unit, threads):
        raise EmulationError(f"executed by only part of a {unit}")


def _guarded(execute, guard, read, written):
    def execute_where_guard_holds(threads):
        holds = guard(threads)
        if holds.all():
            execute(threads)
        elif holds.any():
            chosen = threads.where(holds, read)
            execute(chosen)
            for name in written:
                threads[name] = threads[name].copy()
                threads[name][holds] = chosen[name]

    return execute_where_guard_holds


def _find_live_registers(basic_blocks):
    """Fills in `BasicBlock.live` and `Step.last_uses`, by working backwards until none changes."""
    changed = True
    while changed:
        changed = False
        for basic_block in reversed(basic_blocks.values()):
            live = set(basic_block.read_by_condition)
            for successor in {basic_block.next, basic_block.target} - {None}:
                live |= basic_blocks[successor].live
            for step in reversed(basic_block.steps):
                step.last_uses = {*step.read, *step.written} - live
                live.difference_update(step.written)
                live.update(step.read)
            changed |= live != basic_block.live
            basic_block.live = frozenset(live)
