"""Kernels kept beside JAX's persistent compilation cache, which cannot hold them itself."""

import functools
import hashlib
import os
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import jax
import llvmlite

from qjax._files.replace import replacing
from qjax.lowering.compiler.machine import Machine

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def object_code(machine: Machine, ir: str) -> bytes:
    return kept(lambda: f"{llvmlite.__version__} {machine} {ir}", lambda: machine.object_code(ir))


@functools.cache
def sources() -> str:
    """Stands for all the code that has a say in a kernel's IR."""
    digest = hashlib.sha256(f"{jax.__version__} {metadata.version('gguf')}".encode())
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def kept(describe: Callable[[], str], make: Callable[[], bytes]) -> bytes:
    """`make()`, kept on disk under a description if JAX's cache is on, and in a local folder."""
    settings = jax.config.values
    folder = settings["jax_compilation_cache_dir"]
    if not (folder and settings["jax_enable_compilation_cache"]) or "://" in str(folder):
        return make()
    key = hashlib.sha256(describe().encode()).hexdigest()
    path = Path(folder, "qjax", key)
    if os.access(path, os.R_OK):
        stored = path.read_bytes()
        code = stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == stored[:_CHECKSUM_BYTES]:  # Damaged code would crash.
            return code
    code = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    except OSError as error:
        warnings.warn(f"qjax cannot keep kernels in {path.parent}: {error.strerror}", stacklevel=1)
    return code
