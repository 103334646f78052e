"""Compiles LLVM IR that is meant for AMD cards to PTX, for the emulator alone."""

import itertools
import re
from pathlib import Path

import llvmlite.binding as llvm

from tests.support.emulator.errors import EmulationError


def _matrix_stand_in(name, opcode, words, accumulators, modifiers=0):
    """An intrinsic on vectors, as an instruction on the registers that they consist of."""
    pairs, floats = f"<{2 * words} x i16>", f"<{accumulators} x float>"
    fields = "{" + ", ".join(["float"] * accumulators) + "}"
    extra = [f"i32 %modifier{i}" for i in range(modifiers)]
    lines, arguments = [f"%{v}.words = bitcast {pairs} %{v} to <{words} x i32>" for v in "ab"], []
    for v, i in itertools.product("ab", range(words)):
        lines.append(f"%{v}{i} = extractelement <{words} x i32> %{v}.words, i32 {i}")
        arguments.append(f"i32 %{v}{i}")
    for i in range(accumulators):
        lines.append(f"%c{i} = extractelement {floats} %c, i32 {i}")
        arguments.append(f"float %c{i}")
    kinds = ["=f"] * accumulators + ["r"] * 2 * words + ["f"] * accumulators + ["n"] * modifiers
    text = f"amd.{opcode} {', '.join(f'${i}' for i in range(len(kinds)))};"
    lines.append(
        f'%d = call {fields} asm sideeffect "{text}", "{",".join(kinds)}"'
        f"({', '.join(arguments + extra)}) convergent nounwind memory(none)"
    )
    result = "poison"
    for i in range(accumulators):
        lines.append(f"%d{i} = extractvalue {fields} %d, {i}")
        lines.append(f"%e{i} = insertelement {floats} {result}, float %d{i}, i32 {i}")
        result = f"%e{i}"
    parameters = ", ".join([f"{pairs} %a", f"{pairs} %b", f"{floats} %c", *extra])
    head = f"define internal {floats} @emulated.{name}({parameters}) alwaysinline convergent {{"
    return "\n".join([head, *lines, f"ret {floats} {result}", "}\n"])


_STAND_INS = (
    Path(__file__).with_name("amd_intrinsics.ll").read_text()
    + _matrix_stand_in("mfma.f32.16x16x16bf16.1k", "v_mfma_f32_16x16x16_bf16", 2, 4, modifiers=3)
    + _matrix_stand_in(
        "wmma.f32.16x16x16.bf16.v8f32.v16i16", "v_wmma_f32_16x16x16_bf16.gfx11", 8, 8
    )
    + _matrix_stand_in("wmma.f32.16x16x16.bf16.v8f32.v8i16", "v_wmma_f32_16x16x16_bf16.gfx12", 4, 8)
)
_INTRINSIC = re.compile(r"@llvm\.amdgcn\.([\w.]+)")
_DECLARATION = re.compile(r"^declare .*@llvm\.amdgcn\..*", re.MULTILINE)
_FENCE = re.compile(r"^\s*fence .*", re.MULTILINE)  # NVIDIA's barrier is a fence too.
_FIXED_BLOCK_SIZE = re.compile(r'"amdgpu-flat-work-group-size"="(\d+),\1"')


def amd_as_ptx(ir):
    """PTX that does what the amdgcn kernel in `ir` does. Run it with the card's `subgroup_size`.

    Both targets number their address spaces alike, so only the intrinsics need replacing.
    """
    ir = _INTRINSIC.sub(_stand_in, _DECLARATION.sub("", _FENCE.sub("", ir)))
    ir = _FIXED_BLOCK_SIZE.sub(r'"nvvm.reqntid"="\1"', ir.replace("amdgpu_kernel", "ptx_kernel"))
    return compile_ir(f"{ir}\n{_STAND_INS}", "nvptx64-nvidia-cuda", "sm_80")


def _stand_in(intrinsic):
    name = f"@emulated.{intrinsic[1]}"
    if f"{name}(" not in _STAND_INS:
        raise EmulationError(f"unknown intrinsic {intrinsic[0]}")
    return name


def compile_ir(ir, triple, processor):
    """The optimised assembly of a module that names no target."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=2)
    header = f'target triple = "{triple}"\ntarget datalayout = "{machine.target_data}"\n'
    module = llvm.parse_assembly(header + ir, llvm.create_context())
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)
