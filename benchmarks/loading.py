"""How fast GGUF tensors load, and how much memory that takes beyond the result.

    python benchmarks/loading.py [--formats=q4_0,q4_k] [--file=model.gguf]

Each format gets a file of four tensors of random bytes, which the page cache holds. Speed is the
file's bytes over the time to open it and load every tensor. The copy is one thread's read of the
file into new memory. Memory is the process's peak resident size, less its size before and the
result; that needs Linux and glibc.
"""

import ctypes
import gc
import re
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from absl import app, flags

import qjax
from qjax._files.gguf import save
from qjax.formats import registry

_FORMATS = flags.DEFINE_list("formats", None, "Formats to load; by default, all of ggml's.")
_FILES = flags.DEFINE_multi_string("file", [], "A GGUF file to load as well.")
_MEGABYTES = flags.DEFINE_integer("megabytes", 16, "The size of each tensor.", lower_bound=1)
_REPEATS = flags.DEFINE_integer("repeats", 3, "Loads of each file.", lower_bound=1)
_K = 4096


def write_random_file(path, format, tensor_bytes):
    format = registry.find(format)
    rows = tensor_bytes // format.row_bytes(_K)
    raw = np.random.default_rng(0).bytes(rows * format.row_bytes(_K))
    tensor = (rows, _K), format.ggml_type, lambda file: file.write(raw)
    save.write_file(path, [save.Planned(f"w{index}", *tensor) for index in range(4)], {})


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def load_once(load, path):
    """Seconds, CPU seconds and the bytes held at the peak beyond the result."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or what the last load freed would hide this one's memory.
    before = memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    start, cpu_start = time.perf_counter(), time.process_time()
    tensors = jax.block_until_ready(dict(load(path)))
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    result = sum(tensor.nbytes for tensor in tensors.values())
    return seconds, cpu_seconds, memory("VmHWM") - before - result


def copy(path):
    return {"bytes": np.fromfile(path, np.uint8)}


def report(label, path):
    sizes = [entry.nbytes for entry in qjax.load_gguf(path)._entries.values()]
    turns = [[load_once(f, path) for f in (qjax.load_gguf, copy)] for _ in range(_REPEATS.value)]
    runs, copies = np.swapaxes(turns, 0, 1)
    speed, cpu_speed = sum(sizes) / np.median(runs[:, :2], axis=0) / 1e6
    ratio, extra = np.median(runs[:, 0] / copies[:, 0]), runs[:, 2].max() / max(sizes)
    print(f"| {label} | {speed:.0f} | {cpu_speed:.0f} | {ratio:.1f} | {extra:.2f} |")


def main(_):
    print("| format | MB/s | MB a CPU second | time / a copy | extra memory / largest tensor |")
    print("| --- | ---: | ---: | ---: | ---: |")
    qjax.from_bytes(bytes(18), "q4_0", shape=(1, 32))  # Starts JAX and LLVM, which take 70 MB once.
    formats = map(registry.find, qjax.formats.names() if _FORMATS.value is None else _FORMATS.value)
    with tempfile.TemporaryDirectory() as folder:
        for format in formats:
            if format.ggml_type is not None:
                write_random_file(
                    path := Path(folder, "random.gguf"), format, _MEGABYTES.value << 20
                )
                report(format.name, path)
    for path in _FILES.value:
        report(Path(path).name, path)


if __name__ == "__main__":
    app.run(main)
