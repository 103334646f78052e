"""What a product launches on three NVIDIA cards, and the speed that would follow. It needs no GPU.

    pip install jax-cuda13-plugin nvidia-cuda-nvcc nvidia-cuda-nvdisasm
    python -m benchmarks.gpu counts [FORMAT...]

Launches are counted in XLA's optimized HLO, and the rest in the SASS. The speed is AN ESTIMATE, of
both qjax and dense bfloat16: a roofline by the card's specifications, plus 2 us for each launch.
"""

import functools
import math

import qjax
from benchmarks.support import gpu_counts, sass
from benchmarks.support.gpu_counts import CARDS, LATENCY, bytes_of, launches, rows
from benchmarks.support.tables import table

_K, _LAUNCH = 4096, 2e-6
_MMA_FLOPS = 2 * 16 * 8 * 16


def gemm_seconds(card, m, weights):
    return max(2 * weights / card.bandwidth, 2 * m * weights / card.flops)


def decode_seconds(card, w):
    return (bytes_of(w) + 2 * w.size) / card.bandwidth


def fused_seconds(kernel):
    """The longest that memory, the schedulers or the tensor cores take."""
    card, executed = kernel.card, kernel.executed
    busiest = math.ceil(kernel.programs / card.cores) * kernel.threads // 32  # Its warps.
    mmas = busiest * sum(each.text.startswith("HMMA") for each in executed)
    return max(
        bytes_of(kernel.weights) / min(card.bandwidth, kernel.in_flight() / LATENCY),
        math.ceil(busiest / 4) * len(executed) / card.clock,
        mmas * _MMA_FLOPS * card.cores / (card.flops * card.mma_share),
    )


def add_products(add_row, card, format, n):
    w = gpu_counts.weights_like(format, n, _K)

    def add(m, label, count, seconds, *cells):
        speed = (_LAUNCH + gemm_seconds(card, m, w.size)) / (count * _LAUNCH + seconds)
        add_row(card.name, format, str(n), label, str(count), f"{speed:.2f}x", *cells)

    for m in 1, 16, 32, 64, 128:
        x = rows(m, _K)
        int8 = launches(card, functools.partial(qjax.qmatmul, activations="int8"), x, w)
        kernel = gpu_counts.fused(card, x, w)
        cells = (
            str(len(int8)),
            f"{kernel.in_flight() / 1e6:.2f} ({kernel.in_flight(prefetch=False) / 1e6:.2f})",
            f"{kernel.waves:.2f}",
            f"{kernel.code.registers} ({kernel.code.local_bytes})",
        )
        add(m, str(m), len(launches(card, qjax.qmatmul, x, w)), fused_seconds(kernel), *cells)
    for m, label, function, columns in (
        (512, "512", qjax.qmatmul, _K),
        (2048, "2048", qjax.qmatmul, _K),
        (2048, "2048, gradient", gpu_counts.gradient, n),
    ):
        seconds = decode_seconds(card, w) + gemm_seconds(card, m, w.size)
        add(m, label, len(launches(card, function, rows(m, columns), w)), seconds, *[""] * 4)


def add_experts(add_row, card, format, tokens=2048):
    """Beside a grouped GEMM of one launch, with no padding. Copies of x and y are left out."""
    launched, (count, n, k) = gpu_counts.experts(card, format, tokens)
    groups, w = len(gpu_counts.decoded(launched)), gpu_counts.weights_like(format, count, n, k)
    size = gpu_counts.group_size(launched, n)
    seconds = decode_seconds(card, w) + groups * gemm_seconds(card, size, n * k)
    dense = _LAUNCH + count * gemm_seconds(card, 2 * tokens / count, n * k)
    speed = dense / (len(launched) * _LAUNCH + seconds)
    add_row(card.name, format, f"{groups} x {size}", f"1 + {groups / count:.1f}", f"{speed:.2f}x")


def main(*formats):
    formats = formats or ("q4_0", "q4_k", qjax.formats.affine(4, 128).name)
    print(sass.output_of("ptxas", "--version").splitlines()[-2])
    print("Nothing here was timed: each speed is an estimate.")
    counts = "int8's launches", "MB in flight (by loads alone)", "waves", "registers (spills)"
    add_row = table("card", "format", "N", "M", "launches", "estimated speed", *counts)
    for card in CARDS:
        for format in formats:
            for n in 4096, 14336:
                add_products(add_row, card, format, n)
    passes = "passes over an expert, packed + decoded"
    add_row = table("card", "Mixtral, 2,048 tokens", "groups", passes, "estimated speed")
    for card in CARDS:
        for format in formats:
            add_experts(add_row, card, format)
