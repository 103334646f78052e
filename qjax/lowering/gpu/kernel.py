"""A `pallas_call` as a GPU kernel, whose grid ends in a program's phases and its threads.

Its scratch memory is shared memory.
"""

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from qjax._compat.jaxprs import in_plain_primitives
from qjax._compat.kernels import PallasCall, read_pallas_call
from qjax.lowering.compiler import index as indices
from qjax.lowering.compiler.arrays import Buffer, Context, Position, row_major_strides
from qjax.lowering.compiler.blocks import block_of
from qjax.lowering.compiler.ir import Builder, Module
from qjax.lowering.compiler.machine import Machine
from qjax.lowering.compiler.rules import evaluate
from qjax.lowering.gpu.targets import Card
from qjax.pallas.gemm_simt import PROGRAM_AXES
from qjax.pallas.problem import Config, given

_MOST_THREADS = 2**32 - 1  # In one launch.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """LLVM IR with one function, `name`, which takes a pointer to each operand and the result."""

    name: str
    ir: str
    machine: Machine
    programs: int
    threads: int
    result: jax.ShapeDtypeStruct
    aliases: tuple[tuple[int, int], ...]

    def with_code(self, code: Any) -> "Compiled":
        return Compiled(self.name, code, self.programs, self.threads, self.result, self.aliases)


@dataclasses.dataclass(frozen=True)
class Compiled:
    """What a launch takes.

    Attributes:
      code: what the vendor's driver loads.
      aliases: the numbers of an operand and of a result that share a buffer.
    """

    name: str
    code: Any
    programs: int
    threads: int
    result: jax.ShapeDtypeStruct
    aliases: tuple[tuple[int, int], ...] = ()


def _place(b: Builder, call: str, sizes: Sequence[int]) -> Position:
    """The position in `sizes` of the number that `call` gives."""
    number = b.pure(f"zext i32 {b.instruction(call)} to i64")
    return indices.unravel(b, indices.unknown(number, 0, math.prod(sizes) - 1), sizes)


def _shared(ctx: Context, name: str, type: Any) -> Buffer:
    space, size = ctx.target.spaces.shared, math.prod(type.shape) * type.dtype.itemsize
    contents = f"[{size} x i8] undef, align {ctx.target.alignment}"
    ctx.builder.module.add(f"{name} = internal addrspace({space}) global {contents}")
    pointer = ctx.builder.placed(name, space)
    return Buffer(ctx, pointer, type.shape, type.dtype, row_major_strides(type.shape))


def _attributes(card: Card, config: Config, threads: int) -> str:
    attributes = card.vendor.attributes.format(threads=threads)
    if not (config.num_warps and config.num_stages):
        return attributes
    warps = card.warps_with(config.num_stages)
    sizes = {"threads": threads, "programs": warps // config.num_warps, "warps": warps // 4}
    return f"{attributes} {card.vendor.occupancy.format(**sizes)}"


def _emit(label: str, call: PallasCall, card: Card, config: Config, streams: int) -> Kernel:
    subgroup_size = given(config)["subgroup_size"]
    vendor, module = card.vendor, Module(card.target)
    programs, (phases, threads) = call.grid[:-PROGRAM_AXES], call.grid[-PROGRAM_AXES:]
    if (total := math.prod(programs) * threads) > _MOST_THREADS:
        raise ValueError(
            f"This product takes {total} threads, more than a GPU can start at once. Multiply x "
            "in parts."
        )
    b = Builder(module)
    # The first axis counts fastest, so that programs that read the same weights run together.
    program = _place(b, vendor.program_id, programs[::-1])[::-1]
    (thread,) = _place(b, vendor.thread_id, [threads])
    lane = indices.divide(b, thread, subgroup_size)[1]
    ctx = Context(b, unroll=2**31, program_ids=(*program, 0, thread), lane=lane)

    space, parameters, refs = card.target.spaces.operands, [], []
    for place, operand in enumerate((*call.inputs, *call.outputs)):
        access = "readonly" if place < len(call.inputs) else "writeonly"
        alignment = card.target.alignment
        parameters.append(f"ptr addrspace({space}) noalias {access} align {alignment} %p{place}")
        block = block_of(ctx, operand, b.placed(f"%p{place}", space))
        if access == "readonly":
            size = operand.type.size * operand.type.dtype.itemsize
            piece = math.gcd(alignment, size)
            block = dataclasses.replace(block, piece=piece, looks_ahead=place < streams)
        refs.append(block)
    refs += [_shared(ctx, f"@shared{number}", type) for number, type in enumerate(call.scratch)]
    for phase in range(phases):
        if phase:
            b.statement(vendor.barrier)
        evaluate(dataclasses.replace(ctx, program_ids=(*program, phase, thread)), call.body, refs)

    # Whoever caches kernels by their names must not take one for another.
    digest = hashlib.sha256(f"{card} {config} {call.grid} {module} {b}".encode()).hexdigest()
    name = f"{re.sub(r'[^0-9a-z]', '_', label)}_{digest[:16]}"
    attributes = _attributes(card, config, threads)
    b.finish(f"define {vendor.convention} void @{name}({', '.join(parameters)}) {attributes}")
    (output,) = call.outputs
    ir, machine = f"{module}\n{vendor.preamble}\n", card.machine(subgroup_size)
    return Kernel(name, ir, machine, math.prod(programs), threads, output.type, call.aliases)


def kernel_of(
    label: str,
    card: Card,
    config: Config,
    function: Callable[..., jax.Array],
    static: tuple[Any, ...],
    operands: tuple[Any, ...],
) -> Kernel:
    """The kernel of `function(*static, launch, *operands)`, which launches one on their leaves.

    The first operand is read once, from memory and not a cache, so loops prefetch it.
    """
    with jax.enable_x64(False):
        traced = jax.make_jaxpr(functools.partial(function, *static, pl.pallas_call))(*operands)
        traced = in_plain_primitives(traced)
    (equation,) = traced.eqns
    assert equation.invars == traced.jaxpr.invars
    return _emit(label, read_pallas_call(equation), card, config, len(jax.tree.leaves(operands[0])))
