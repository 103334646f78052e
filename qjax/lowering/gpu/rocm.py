"""What is particular to AMD's runtime, which takes a kernel as a linked code object."""

import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from qjax.lowering.backend import Device
from qjax.lowering.compiler.machine import Machine
from qjax.lowering.gpu.driver import Driver
from qjax.lowering.gpu.kernel import Compiled, Kernel
from qjax.lowering.gpu.targets import Card

DRIVER = Driver(
    platform="ROCM",
    files=[f"libamdhip64.so.{version}" for version in range(6, 16)],
    calls={
        "get_device": "hipGetDevice",
        "load_module": "hipModuleLoadData",
        "get_function": "hipModuleGetFunction",
        "launch_kernel": "hipModuleLaunchKernel",
        "get_error_name": "hipDrvGetErrorName",
        "get_version": "hipDriverGetVersion",
    },
    describe=lambda number: f"HIP {number // 10**7}.{number // 10**5 % 100}",
)


class LinkError(RuntimeError):
    """No code object can be made here."""


def _linker() -> str:
    roots = filter(None, (os.environ.get("ROCM_PATH"), "/opt/rocm"))
    folders = [f"{root}/{folder}" for root in roots for folder in ("llvm/bin", "lib/llvm/bin")]
    if linker := shutil.which("ld.lld", path=os.pathsep.join([*folders, *os.get_exec_path()])):
        return linker
    raise LinkError(
        "it needs ld.lld, which is neither in ROCm's folder nor on PATH; set ROCM_PATH, or "
        "install LLVM's lld"
    )


def _linked(linker: str, gpu: Machine, ir: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, linked = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        source.write_bytes(gpu.object_code(ir))
        command = [linker, "-shared", str(source), "-o", str(linked)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise LinkError(
                f"{linker} cannot link code for {gpu.cpu} ({result.stderr.strip()}); set "
                "ROCM_PATH, or put a later ld.lld on PATH"
            )
        return linked.read_bytes()


@functools.cache
def _check_linker(linker: str, card: Card) -> None:
    _linked(linker, card.machine(card.subgroup_sizes[0]), card.vendor.preamble)


def code_object(kernel: Kernel) -> bytes:
    return _linked(_linker(), kernel.machine, kernel.ir)


def compiled(kernel: Kernel) -> Compiled:
    return kernel.with_code(code_object(kernel))


def unsupported_reason(card: Card, device: Device) -> str | None:
    """Why no kernel can be launched, if so."""
    if device.local and not DRIVER.library():
        return "it needs HIP 6 or later, and this process has loaded no such libamdhip64"
    try:
        _check_linker(_linker(), card)
    except LinkError as error:
        return str(error)
    return None
