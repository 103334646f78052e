"""The CPU that this process runs on."""

import functools
import os

import llvmlite.binding as llvm

from qjax.lowering.compiler.machine import Machine
from qjax.lowering.cpu import targets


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
