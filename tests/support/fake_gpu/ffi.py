"""XLA's FFI call frame in ctypes, for handlers written in Python."""

import ctypes
import math
import traceback
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p

import jax
import numpy as np

Handler = ctypes.CFUNCTYPE(c_void_p, c_void_p)
INITIALIZE, EXECUTE = 2, 3

# Bytes in an element, by XLA's number for its type: s8, s16, s32, u8, u16, f32 and bf16.
_ITEM_SIZES = {2: 1, 3: 2, 4: 4, 6: 1, 7: 2, 11: 4, 16: 2}
_SCALAR, _INTERNAL_ERROR = 3, 13
_handlers = []  # XLA keeps only their addresses.


def _struct(*fields):
    """A struct with the two members that all of XLA's begin with."""
    fields = [("struct_size", c_size_t), ("extension", c_void_p), *fields]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


class _Text(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))

    def __bytes__(self):
        return ctypes.string_at(self.data, self.size)


class _Scalar(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("value", POINTER(c_int32)))


_Buffer = _struct(
    ("dtype", c_int32), ("data", c_void_p), ("rank", c_int64), ("dims", POINTER(c_int64))
)
_Buffers = _struct(("size", c_int64), ("types", c_void_p), ("items", POINTER(POINTER(_Buffer))))
_Attributes = _struct(
    ("size", c_int64),
    ("types", POINTER(c_int32)),
    ("names", POINTER(POINTER(_Text))),
    ("items", POINTER(c_void_p)),
)
Api = _struct(
    ("version", c_int64 * 3),
    ("internal", c_void_p),
    ("create_error", Handler),
    ("other_calls", c_void_p * 3),
    ("get_stream", Handler),
)
Frame = _struct(
    ("api", POINTER(Api)),
    ("context", c_void_p),
    ("stage", c_int32),
    ("operands", _Buffers),
    ("results", _Buffers),
    ("attributes", _Attributes),
)
StreamRequest = _struct(("context", c_void_p), ("stream", c_void_p))
_ErrorRequest = _struct(("message", c_char_p), ("code", c_int32))
_Version = _struct(("major", c_int32), ("minor", c_int32))


def buffers(frame):
    """The bytes of each operand, which are read-only, and of each result."""
    inputs = {frame.operands.items[i].contents.data for i in range(frame.operands.size)}

    def bytes_of(buffer, writeable):
        size = math.prod(buffer.dims[: buffer.rank]) * _ITEM_SIZES[buffer.dtype]
        array = np.frombuffer((ctypes.c_char * size).from_address(buffer.data), np.uint8)
        if writeable and buffer.data not in inputs:
            array[:] = 0xFF  # What a kernel leaves out is NaN.
        array.flags.writeable = writeable
        return array

    return [
        bytes_of(each.items[i].contents, writeable)
        for each, writeable in ((frame.operands, False), (frame.results, True))
        for i in range(each.size)
    ]


def attributes(frame):
    """Strings as bytes, and of a scalar its first int32."""
    given = frame.attributes
    return {
        bytes(given.names[i].contents).decode(): _Scalar.from_address(given.items[i]).value[0]
        if given.types[i] == _SCALAR
        else bytes(_Text.from_address(given.items[i]))
        for i in range(given.size)
    }


def describe(frame):
    """Answers XLA's question for the version of the API."""
    metadata = c_void_p.from_address(frame.extension + 24).value
    version = _Version.from_address(metadata + 8)
    version.struct_size, version.major, version.minor = ctypes.sizeof(_Version), 0, 3


def register(name, handle):
    """Makes `handle(frame)` a target on the CPU. What it raises becomes XLA's error."""

    @Handler
    def handler(address):
        frame = Frame.from_address(address)
        try:
            return handle(frame)
        except Exception:
            message = traceback.format_exc(limit=0).encode()
            request = _ErrorRequest(ctypes.sizeof(_ErrorRequest), None, message, _INTERNAL_ERROR)
            return frame.api.contents.create_error(ctypes.addressof(request))

    _handlers.append(handler)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
