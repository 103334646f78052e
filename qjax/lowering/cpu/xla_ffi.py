"""The parts of XLA's FFI structs that the runtime touches, as in jaxlib's c_api.h."""

API_VERSION = {"major": 0, "minor": 3}
METADATA_EXTENSION = 1

# Byte offsets on a 64-bit machine, by the struct's name without XLA_FFI_, and the member's.
OFFSETS = {
    "CallFrame": {
        "extension_start": 8,
        "api": 16,
        "ctx": 24,
        "args.size": 56,
        "args.args": 72,
        "rets.size": 96,
        "rets.rets": 112,
    },
    "Buffer": {"data": 24},
    "Metadata_Extension": {"extension_base.type": 8, "metadata": 24},
    "Metadata": {
        "api_version.struct_size": 8,
        "api_version.major_version": 24,
        "api_version.minor_version": 28,
    },
    "Api_Version": {"minor_version": 20},
    "Api": {"XLA_FFI_Error_Destroy": 64, "XLA_FFI_ThreadPool_Schedule": 136},
    "ThreadPool_Schedule_Args": {"extension_start": 8, "ctx": 16, "task": 24, "data": 32},
    "Error_Destroy_Args": {"extension_start": 8, "error": 16},
}
