"""Compiles LLVM IR that is meant for AMD cards to PTX, for the emulator alone."""

import re
from pathlib import Path

import llvmlite.binding as llvm

from tests.support.emulator.errors import EmulationError

_STAND_INS = Path(__file__).with_name("amd_intrinsics.ll").read_text()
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
