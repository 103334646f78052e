"""A mock of NVIDIA's driver, under which JAX's real CUDA plugin runs without a card.

    python -m tests.support.mock_cuda [--card=h100] [--count=2] -- script.py

The C files are loaded in place of the driver and of the libraries that XLA needs. They pass the
work to another process, `server`, which shares the cards' memory. There every kernel, qjax's and
XLA's, runs in the emulator.

It lacks time, concurrent streams, NCCL, the kernels that nvcc has compiled into the plugin, and
`wgmma`. It knows the bounds of XLA's pool, and not those of the buffers within it.
"""

import ctypes
import functools
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.mock_cuda.models import MODELS, toolkit

_HERE = Path(__file__).parent
_SETTINGS = "MOCK_CUDA_SETTINGS"
_DRIVER = "libcuda.so.1"
_LIBRARIES = "cudart.so.13", "cublas.so.13", "cublasLt.so.13", "cudnn.so.9", "nvidia-ml.so.1"
# With line numbers, a cubin holds the PTX that it came from. Tuning would time the emulator.
_XLA_FLAGS = "--xla_gpu_ptx_compiler_extra_flags=-lineinfo --xla_gpu_autotune_level=0"


@functools.cache
def _build():
    """A folder with the driver, and with libraries that hold nothing but lead to it."""
    folder = tempfile.TemporaryDirectory(prefix="qjax-mock-cuda-")

    def link(name, *inputs):
        options = "-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,--no-as-needed,-soname,{name}"
        command = [shutil.which("cc"), *options, f"-I{toolkit()}/include", "-o", name, *inputs]
        subprocess.run(command, cwd=folder.name, check=True)

    link(_DRIVER, *_HERE.glob("*.c"))
    for library in _LIBRARIES:
        link(f"lib{library}", _DRIVER)
    return folder


def environment(python, log, card="a100", count=1, memory=1 << 30):
    """The variables with which a process finds `count` cards, each with `memory` bytes.

    Args:
      python: an interpreter for the server.
      log: a file to which each event is added, as a line of JSON.
      card: a key of `MODELS`.
    """
    folder = Path(_build().name)
    settings = {"model": MODELS[card], "count": count, "memory": memory, "log": str(log)}
    paths = _HERE / "startup", _HERE.parents[2], os.environ.get("PYTHONPATH")
    return {
        _SETTINGS: json.dumps(settings),
        "MOCK_CUDA_PYTHON": python,
        # Otherwise JAX would load the real libraries, from their wheels.
        "LD_PRELOAD": " ".join(map(str, sorted(folder.iterdir()))),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "XLA_FLAGS": f"{_XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}",
        "JAX_PLATFORMS": "cuda,cpu",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    }


def settings():
    """Those of the mock that this process runs on."""
    return json.loads(os.environ[_SETTINGS])


def events(log=None):
    """What the cards have done so far, as dicts with a "kind" and a "card".

    | kind | other keys |
    | --- | --- |
    | allocate | bytes |
    | load | names, ours: whether the module came as PTX, as qjax's do and XLA's do not |
    | launch | name, ours, grid, block |
    | matmul | shapes: of cuBLAS's two operands and its result |
    | graph | none; the launches of its nodes follow |
    """
    lines = Path(log or settings()["log"]).read_text().splitlines()
    return [json.loads(line) for line in lines]


def inject(fault):
    """Has the cards show one of `cards.FAULTS` from now on, or with None no longer."""
    status = ctypes.CDLL(_DRIVER).request(None, b"inject %s", str(fault).encode())
    assert status == 0
