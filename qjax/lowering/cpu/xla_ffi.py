"""The parts of XLA's FFI structs that our handlers touch, as in jaxlib's c_api.h."""

import string
from pathlib import Path
from typing import Any

API_VERSION = {"major": 0, "minor": 3}
CONSTANTS = {"METADATA_EXTENSION": 1, "EXECUTE_STAGE": 3, "FITS_IN_GRAPHS": 1}
CONSTANTS |= {"RESOURCE_EXHAUSTED": 8, "INTERNAL_ERROR": 13}

# Byte offsets on a 64-bit machine, by the struct's name without XLA_FFI_, and the member's.
OFFSETS = {
    "CallFrame": {
        "extension_start": 8,
        "api": 16,
        "ctx": 24,
        "stage": 32,
        "args.size": 56,
        "args.args": 72,
        "rets.size": 96,
        "rets.rets": 112,
        "attrs.attrs": 160,
    },
    "Buffer": {"data": 24},
    "Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "Metadata": {
        "api_version.struct_size": 8,
        "api_version.major_version": 24,
        "api_version.minor_version": 28,
        "traits": 32,
    },
    "Api_Version": {"minor_version": 20},
    "Api": {
        "XLA_FFI_Error_Create": 48,
        "XLA_FFI_Error_Destroy": 64,
        "XLA_FFI_Stream_Get": 80,
        "XLA_FFI_ThreadPool_Schedule": 136,
    },
    "ThreadPool_Schedule_Args": {"extension_start": 8, "ctx": 16, "task": 24, "data": 32},
    "Stream_Get_Args": {"ctx": 16, "stream": 24},
    "Error_Create_Args": {"message": 16, "errc": 24},
    "Error_Destroy_Args": {"extension_start": 8, "error": 16},
}


def handler_ir(template: Path, **values: Any) -> str:
    """A handler's IR with that of xla_ffi.ll. The names above and in `values` are filled in."""
    offsets = {
        f"{struct}_{member.replace('.', '_')}": offset
        for struct, members in OFFSETS.items()
        for member, offset in members.items()
    }
    text = "".join(
        file.read_text("utf-8") for file in (template, Path(__file__).with_suffix(".ll"))
    )
    return string.Template(text).substitute(offsets | API_VERSION | CONSTANTS, **values)
