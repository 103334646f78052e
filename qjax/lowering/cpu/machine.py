"""The CPU that code is made for, and LLVM's way from IR to its machine code."""

import dataclasses
import functools
import os
from typing import Any

import llvmlite.binding as llvm

from qjax.lowering.cpu import targets


@dataclasses.dataclass(frozen=True)
class Machine:
    """A CPU, in LLVM's terms."""

    triple: str
    cpu: str
    features: str
    target: targets.Target

    def _lower(self, ir: str) -> tuple[Any, Any]:
        generator = llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=2, reloc="pic", codemodel="small", jit=True
        )
        # A context of its own frees the module's types and constants along with it.
        module = llvm.parse_assembly(ir, llvm.create_context())
        module.triple, module.data_layout = self.triple, str(generator.target_data)
        module.verify()
        # The code is already vectorized and unrolled, so it only needs tidying.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(generator, llvm.PipelineTuningOptions()))
        return generator, module

    def object_code(self, ir: str) -> bytes:
        generator, module = self._lower(ir)
        return generator.emit_object(module)

    def assembly(self, ir: str) -> str:
        generator, module = self._lower(ir)
        return generator.emit_assembly(module)


@functools.cache
def host() -> Machine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple = llvm.get_process_triple()
    if triple.startswith("arm64-apple"):  # All of Apple's chips have these; LLVM may not say so.
        return Machine(triple, llvm.get_host_cpu_name(), "+neon,+dotprod", targets.NEON)
    features = llvm.get_host_cpu_features()
    present = [name for name, has in features.items() if has]
    return Machine(triple, llvm.get_host_cpu_name(), features.flatten(), targets.best_for(present))


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
