"""The CPU that this process runs on."""

import ctypes
import functools
import os

import llvmlite.binding as llvm

from qjax.lowering.compiler.machine import Machine
from qjax.lowering.cpu import targets

_AT_HWCAP = 16
_ARM_HWCAP_BITS = {"neon": 1, "dotprod": 20}  # Linux's ASIMD and ASIMDDP, by LLVM's names.


@functools.cache
def host() -> Machine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple = llvm.get_process_triple()
    features = _features(triple)
    target = targets.best_for([name for name, present in features.items() if present])
    return Machine(triple, llvm.get_host_cpu_name(), features.flatten(), target)


def _features(triple: str) -> llvm.FeatureMap:
    """What this CPU has and lacks. On Arm, LLVM does not find out about dot products."""
    on_arm = triple.startswith(("aarch64", "arm64"))
    if on_arm and "apple" in triple:  # All of Apple's chips have both.
        return llvm.FeatureMap(neon=True, dotprod=True)
    features = llvm.get_host_cpu_features()
    if on_arm and "linux" in triple:
        capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
        features |= {name: bool((capabilities >> bit) & 1) for name, bit in _ARM_HWCAP_BITS.items()}
    if triple.startswith("x86"):  # Or LLVM splits a `pair_add` in two, to shorten its latency.
        features["fast-dpwssd"] = True
    return features


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
