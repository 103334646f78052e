"""Machine code kept beside JAX's persistent compilation cache, which cannot hold it itself."""

import hashlib
import os
import warnings
from pathlib import Path

import jax
import llvmlite

from qjax._files.replace import replacing
from qjax.lowering.compiler.machine import Machine

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def object_code(machine: Machine, ir: str) -> bytes:
    """`machine.object_code(ir)`, kept on disk if JAX's cache is on, and in a local folder."""
    settings = jax.config.values
    folder = settings["jax_compilation_cache_dir"]
    if not (folder and settings["jax_enable_compilation_cache"]) or "://" in str(folder):
        return machine.object_code(ir)
    key = hashlib.sha256(f"{llvmlite.__version__} {machine} {ir}".encode()).hexdigest()
    path = Path(folder, "qjax", key)
    if os.access(path, os.R_OK):
        kept = path.read_bytes()
        code = kept[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == kept[:_CHECKSUM_BYTES]:  # Damaged code would crash.
            return code
    code = machine.object_code(ir)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    except OSError as error:
        warnings.warn(f"qjax cannot keep kernels in {path.parent}: {error.strerror}", stacklevel=1)
    return code
