"""SASS instructions for each weight in the `gpu` backend's main loop. It needs no GPU.

    pip install nvidia-cuda-nvcc nvidia-cuda-nvdisasm
    python -m benchmarks.gpu sass [FORMAT...]

The PTX is that of `qmatmul` on an H100. Every instruction of the loop is counted: loads,
prefetches, addresses and the branch too.
"""

import qjax
from benchmarks.support import gpu_counts, sass
from benchmarks.support.tables import table

_N, _K = 28672, 8192


def instructions_per_weight(format: str, activations: str | None, m: int = 1) -> float:
    x, w = gpu_counts.rows(m, _K), gpu_counts.weights_like(format, _N, _K)
    kernel = gpu_counts.fused(gpu_counts.H100, x, w, activations=activations)
    code, loop = kernel.code, kernel.code.loop
    outside = code.instructions[loop.stop :]
    assert all(each.reads is None for each in outside), "Some weights come after the loop."
    return len(loop) * kernel.iterations * kernel.programs * kernel.threads / (_N * _K)


def main(*formats: str) -> None:
    print(sass.output_of("ptxas", "--version").splitlines()[-2])
    add_row = table("format", "M=1", "M=1, int8", "M=16")
    for name in formats or qjax.formats.names():
        counts = [instructions_per_weight(name, *call) for call in [[None], ["int8"], [None, 16]]]
        add_row(name, *(f"{count:.2f}" for count in counts))
