"""A mock of AMD's driver, and what XLA's ROCm plugin would do around a handler."""

import contextlib
import ctypes
import functools
import os
import re
import struct
import tempfile
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from pathlib import Path
from unittest import mock

from qjax.lowering.gpu.driver import Driver
from tests.support import emulator
from tests.support.fake_gpu import ffi

STREAM = 0x5712EA
_SHARED_OBJECT, _AMD_GPU = 3, 224  # In an ELF header.
_INVALID_IMAGE, _INVALID_HANDLE, _NOT_FOUND = 200, 400, 500

_as_ptx = functools.cache(emulator.amd_as_ptx)
_address_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@ffi.Handler
def _get_stream(request):
    ffi.StreamRequest.from_address(request).stream = STREAM


class Hip:
    """The driver. It runs a kernel's IR, which it reads from QJAX_DUMP_DIR.

    Attributes:
      device: the current one.
      failing: the status that a call returns instead of doing its work, by its name.
      log: (call, device, stage of XLA's) for each module that is loaded and kernel launched.
    """

    def __init__(self):
        self._modules, self._functions, self._call = [], [], threading.local()
        self._folder = tempfile.TemporaryDirectory(prefix="qjax-hip-")
        self._reason = ctypes.create_string_buffer(64)
        handle, launch = POINTER(c_void_p), (c_void_p, *[c_uint] * 7, c_void_p)
        self.library = {
            "hipGetDevice": CFUNCTYPE(c_int, POINTER(c_int))(self._get_device),
            "hipDriverGetVersion": CFUNCTYPE(c_int, POINTER(c_int))(self._get_version),
            "hipDrvGetErrorName": CFUNCTYPE(c_int, c_int, handle)(self._get_error_name),
            "hipModuleLoadData": CFUNCTYPE(c_int, handle, c_void_p)(self._load),
            "hipModuleGetFunction": CFUNCTYPE(c_int, handle, c_void_p, c_char_p)(self._find),
            "hipModuleLaunchKernel": CFUNCTYPE(c_int, *launch, handle, c_void_p)(self._launch),
        }

    @contextlib.contextmanager
    def installed(self):
        self.device, self.failing, self.log = 0, {}, []
        with (
            mock.patch.object(Driver, "library", lambda _: self.library),
            mock.patch("jax.ffi.register_ffi_target", self._register),
            mock.patch.dict(os.environ, QJAX_DUMP_DIR=self._folder.name),
        ):
            yield self

    def _register(self, name, stages, platform):
        assert platform == "ROCM"
        self._stages = {
            stage: ffi.Handler(_address_in(stages[key], None))
            for stage, key in ((ffi.INITIALIZE, "initialize"), (ffi.EXECUTE, "execute"))
        }

    def call_handler(self, frame):
        """Calls qjax's handler with a frame of XLA's CPU runtime, which has no stream."""
        api, own = ffi.Api.from_buffer_copy(frame.api.contents), ffi.Frame.from_buffer_copy(frame)
        api.get_stream, own.api = _get_stream, ctypes.pointer(api)
        self._call.buffers, self._call.fault = ffi.buffers(frame), None
        for own.stage, handler in self._stages.items():
            self._call.stage = own.stage
            if error := handler(ctypes.addressof(own)):
                return error
        if self._call.fault:
            raise self._call.fault

    def _get_device(self, device):
        device[0] = self.device
        return self.failing.get("hipGetDevice", 0)

    def _get_version(self, version):
        version[0] = 60443482
        return 0

    def _get_error_name(self, status, name):
        self._reason.value = f"status {status}".encode()
        name[0] = ctypes.addressof(self._reason)
        return 0

    def _load(self, module, image):
        header = ctypes.string_at(image, 64)
        kind, machine, sections = struct.unpack_from("<HH20xQ", header, 16)
        if (header[:4], kind, machine) != (b"\x7fELF", _SHARED_OBJECT, _AMD_GPU):
            return _INVALID_IMAGE
        self.log.append(("load", self.device, self._call.stage))
        self._modules.append((self.device, ctypes.string_at(image, sections)))
        module[0] = len(self._modules)
        return self.failing.get("hipModuleLoadData", 0)

    def _find(self, function, module, name):
        device, image = self._modules[module - 1]
        self._functions.append((device, name.decode()))
        function[0] = len(self._functions)
        return self.failing.get("hipModuleGetFunction", 0 if name + b".kd" in image else _NOT_FOUND)

    def _launch(self, function, programs, y, z, threads, *rest):
        *others, stream, parameters, extra = rest
        device, name = self._functions[function - 1]
        if (device, stream, y, z, others, extra) != (self.device, STREAM, 1, 1, [1, 1, 0], None):
            return _INVALID_HANDLE
        if status := self.failing.get("hipModuleLaunchKernel"):
            return status
        self.log.append(("launch", self.device, self._call.stage))
        try:
            by_address = {buffer.ctypes.data: buffer for buffer in self._call.buffers}
            count = len(self._call.buffers)
            buffers = [by_address[c_void_p.from_address(p).value] for p in parameters[:count]]
            ir, assembly = (Path(self._folder.name, name + s).read_text() for s in (".ll", ".s"))
            size = int(re.search(r"\.wavefront_size: +(\d+)", assembly)[1])
            emulator.run(_as_ptx(ir), programs, threads, buffers, subgroup_size=size)
        except Exception as error:  # It cannot pass through the handler's machine code.
            self._call.fault = error
        return 0
