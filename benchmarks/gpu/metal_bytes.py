"""Memory and traffic of one row by 4096 x 4096 on the MLX plugins, decoded and then fused.

    .ci/metal FOLDER -m benchmarks.gpu metal_bytes [FORMAT...]

Figures are in MB. `held` is MLX's count between calls, with the QArray itself, and `peak` its count
during a repeated call. `moved` sums the operands and results of the operations that such a call
runs. The program for jax-mps runs on metaljax, which hands its custom call to MLX.
"""

import contextlib
import functools
import gc
from typing import NamedTuple

import jax
import mlx.core as mx
import numpy as np

import qjax
from benchmarks.support.mlx_plugins import as_jax_mps, bytes_moved
from benchmarks.support.tables import table

_N = _K = 4096
_FORMATS = (
    *("q4_0", "q4_1", "q4_k", "iq4_xs", "mxfp4", "affine4_g128_zero_f16"),
    *("q5_0", "q5_1", "q5_k", "q8_0"),
)
PLUGINS = {"metaljax": contextlib.nullcontext, "jax-mps": as_jax_mps}


class Bytes(NamedTuple):
    held: int
    peak: int
    moved: int


def measure(format: str, config: qjax.Config | None) -> Bytes:
    x = jax.device_put(np.ones((1, _K), np.float32))
    part = qjax.to_bytes(qjax.testing.random_qarray(format, (16, _K)))
    jax.clear_caches()
    gc.collect()
    mx.synchronize()
    others = mx.get_active_memory()
    w = qjax.from_bytes(np.tile(part, (_N // 16, 1)), format, shape=(_N, _K))
    multiply = jax.jit(functools.partial(qjax.qmatmul, config=config))
    np.asarray(multiply(x, w))
    mx.synchronize()
    held = mx.get_active_memory() - others
    mx.reset_peak_memory()
    np.asarray(multiply(x, w))
    return Bytes(held, mx.get_peak_memory() - others, bytes_moved(multiply, x, w))


def main(*formats: str) -> None:
    add_row = table("format", *(f"{p}: {name}" for p in PLUGINS for name in Bytes._fields))
    for format in formats or _FORMATS:
        cells = []
        for running in PLUGINS.values():
            with running():
                before, after = measure(format, qjax.Config(algorithm="dot")), measure(format, None)
            cells += [f"{a / 1e6:.0f} to {b / 1e6:.0f}" for a, b in zip(before, after, strict=True)]
        add_row(format, *cells)
