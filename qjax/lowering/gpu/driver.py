"""Launches a kernel through CUDA's driver or HIP, by one FFI handler of our own.

XLA has a call for PTX, but it is private and loads a copy of the kernel at each call site.
"""

import ctypes
import dataclasses
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from qjax import _llvm
from qjax._compat.rules import register_ffi_target
from qjax.lowering.cpu import xla_ffi
from qjax.lowering.gpu.kernel import Compiled

TARGET = "qjax_launch"

# The calls of launch.ll. The two vendors' take the same arguments.
_CALLS = "get_device", "load_module", "get_function", "launch_kernel", "get_error_name"
_OUT_OF_MEMORY = 2  # Both vendors' status.
_BUCKETS = 1024

_lock = threading.Lock()


@dataclasses.dataclass(frozen=True, eq=False)
class Driver:
    """A vendor's library.

    Attributes:
      platform: as `jax.ffi` names it.
      files: the names under which it may have been loaded.
      calls: its name for each of `_CALLS`, and for "get_version".
      describe: puts what that call gives in words.
    """

    platform: str
    files: Sequence[str]
    calls: Mapping[str, str]
    describe: Callable[[int], str]

    def library(self) -> ctypes.CDLL | None:
        """The one that JAX's plugin has loaded. Any other would not know XLA's streams."""
        for file in self.files:
            try:
                return ctypes.CDLL(file, os.RTLD_NOLOAD)
            except OSError:
                continue
        return None

    def version(self) -> str:
        number, library = ctypes.c_int(), self.library()
        if library is None or library[self.calls["get_version"]](ctypes.byref(number)):
            return "an unknown driver"
        return self.describe(number.value)


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _register(platform: str, addresses: tuple[int, ...]) -> Any:
    """Returns what owns the handler's code, for the cache to keep."""
    libc = ctypes.CDLL(None)
    calls = dict(zip(_CALLS, addresses, strict=True))
    calls |= {name: _address_of(libc[name]) for name in ("calloc", "free", "memcpy", "snprintf")}
    ir = xla_ffi.handler_ir(
        Path(__file__).with_name("launch.ll"),
        target=TARGET,
        buckets=_BUCKETS,
        OUT_OF_MEMORY=_OUT_OF_MEMORY,
        **{name: f"inttoptr (i64 {address} to ptr)" for name, address in calls.items()},
    )
    generator, module = _llvm.optimize(ir, ["always_inliner"], *_llvm.host())
    engine = _llvm.link(generator.emit_object(module))
    function = ctypes.CFUNCTYPE(ctypes.c_void_p)(engine.get_function_address(TARGET))
    stages = dict.fromkeys(("initialize", "execute"), jax.ffi.pycapsule(function))
    register_ffi_target(TARGET, stages, platform)
    return engine


def launch(driver: Driver, kernel: Compiled, *operands: jax.Array) -> Any:
    """Runs a kernel that takes a pointer to each operand, and then to each result."""
    # To compile for a card that is only described, XLA wants a handler too. That one never runs.
    library = driver.library()
    addresses = tuple(_address_of(library and library[driver.calls[name]]) for name in _CALLS)
    with _lock:
        _register(driver.platform, addresses)
    # With the code among its attributes, a call means the same in any process.
    code = kernel.code.encode() if isinstance(kernel.code, str) else kernel.code
    return jax.ffi.ffi_call(TARGET, kernel.result, input_output_aliases=dict(kernel.aliases))(
        *operands,
        code=code,
        key=np.frombuffer(hashlib.sha256(code).digest(), np.int64)[0],
        name=kernel.name,
        programs=np.int32(kernel.programs),
        threads=np.int32(kernel.threads),
    )
