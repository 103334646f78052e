"""Links a kernel for an AMD GPU, and launches it through an FFI handler of our own."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

import jax

from qjax._compat.rules import register_ffi_target
from qjax.lowering.backend import Device
from qjax.lowering.compiler.machine import Machine
from qjax.lowering.cpu import machine, runtime, xla_ffi
from qjax.lowering.gpu.kernel import Compiled, Kernel
from qjax.lowering.gpu.targets import Card

_HIP_VERSIONS = range(6, 16)
_HIP_CALLS = (
    "hipGetDevice",
    "hipGetErrorString",
    "hipModuleGetFunction",
    "hipModuleLaunchKernel",
    "hipModuleLoadData",
)
_MOST_DEVICES = 256
_INVALID_DEVICE = 101  # HIP's status.

_lock = threading.Lock()
_images: dict[str, Any] = {}  # Of the registered kernels, whose handlers hold their addresses.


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


def _hip() -> ctypes.CDLL | None:
    """The runtime that JAX's plugin has loaded. Any other would not know XLA's streams."""
    for version in _HIP_VERSIONS:
        try:
            return ctypes.CDLL(f"libamdhip64.so.{version}", os.RTLD_NOLOAD)
        except OSError:
            continue
    return None


def unsupported_reason(card: Card, device: Device) -> str | None:
    """Why no kernel can be launched, if so."""
    if device.local and not _hip():
        return "it needs HIP 6 or later, and this process has loaded no such libamdhip64"
    try:
        _check_linker(_linker(), card)
    except LinkError as error:
        return str(error)
    return None


def _pointer(to: Any) -> str:
    return f"inttoptr (i64 {ctypes.cast(to, ctypes.c_void_p).value} to ptr)"


def _register(kernel: Compiled, buffers: int, hip: ctypes.CDLL) -> None:
    image = ctypes.create_string_buffer(kernel.code)
    ir = xla_ffi.handler_ir(
        Path(__file__).with_name("launch.ll"),
        name=kernel.name,
        name_bytes=len(kernel.name) + 1,
        image=_pointer(image),
        buffers=buffers,
        programs=kernel.programs,
        threads=kernel.threads,
        most_devices=_MOST_DEVICES,
        INVALID_DEVICE=_INVALID_DEVICE,
        snprintf=_pointer(ctypes.CDLL(None).snprintf),
        **{name: _pointer(hip[name]) for name in _HIP_CALLS},
    )
    handler = runtime.load(machine.host().object_code(ir), kernel.name)
    stages = dict.fromkeys(("initialize", "execute"), handler)
    register_ffi_target(kernel.name, stages, "ROCM")
    _images[kernel.name] = image


def launch(kernel: Compiled, *operands: jax.Array) -> jax.Array:
    with _lock:
        if kernel.name not in _images and (hip := _hip()):  # Without it, this is only lowered.
            _register(kernel, len(operands) + 1, hip)
    return jax.ffi.ffi_call(kernel.name, kernel.result, input_output_aliases=dict(kernel.aliases))(
        *operands
    )
