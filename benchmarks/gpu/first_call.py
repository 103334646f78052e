"""The time of a process's first `qmatmul` on a GPU, with the check on first use.

    python -m benchmarks.gpu first_call [FORMAT...]

Without a GPU, it takes JAX_PLATFORMS=cpu, jax 0.12.1's CUDA plugin and nvidia-cuda-nvcc. It then
compiles what a first call would for a described H100, with `ptxas` as the driver, and runs nothing.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

import qjax
from benchmarks.support.tables import table

_FORMATS = ("q4_0", "q4_k", "q6_k", "iq4_xs", "iq2_s")
_M = flags.DEFINE_list("m", ["1", "16", "2048"], "Rows of x.")
_N = flags.DEFINE_integer("n", 4096, "Rows of w.")
_K = flags.DEFINE_integer("k", 4096, "Columns of w.")


@contextlib.contextmanager
def _described_h100() -> Iterator[Callable[..., Any]]:
    """Gives a way to compile a function, which the check on first use takes too."""
    from benchmarks.support.cuda_plugin import compile_for
    from benchmarks.support.sass import output_of
    from qjax.lowering.backend import Device
    from qjax.lowering.gpu import cuda, first_use
    from qjax.lowering.threads import in_thread

    h100 = Device("cuda", "NVIDIA H100 80GB HBM3")

    def compile_only(function: Callable[..., Any], operands: Any, _: Any) -> Callable[[], Any]:
        compiled = in_thread(lambda: compile_for(h100, function, *operands))
        return lambda: np.zeros(compiled.result().out_info.shape[1:])

    def with_ptxas(kernel: Any, ptx_of: Any = cuda._ptx) -> str:
        with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
            print(ptx_of(kernel), file=file, flush=True)
            output_of("ptxas", "-arch", "sm_90", file.name, "-o", "/dev/null")
        return ptx_of(kernel)

    device = dataclasses.replace(h100, local=jax.devices()[0])
    with (
        mock.patch("qjax._ops.primitive.device_for", return_value=device),
        mock.patch.object(cuda, "_ptx", with_ptxas),
        mock.patch.object(first_use, "_compile", compile_only),
    ):
        yield functools.partial(compile_for, h100)


def first_call(format: str, m: int, n: int, k: int) -> float:
    x, w = jnp.ones((m, k), jnp.bfloat16), qjax.testing.random_qarray(format, (n, k))
    on_gpu = contextlib.nullcontext(lambda function, *operands: jax.jit(function)(*operands))
    with on_gpu if jax.default_backend() == "gpu" else _described_h100() as call:
        call(jnp.negative, x)  # XLA's own start is no part of it.
        start = time.perf_counter()
        jax.block_until_ready(call(qjax.qmatmul, x, w))
        return time.perf_counter() - start


def main(*formats: str) -> None:
    add_row = table("format", *(f"M={m}" for m in _M.value))
    shapes = [(int(m), _N.value, _K.value) for m in _M.value]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for format in formats or _FORMATS:
            add_row(format, *(f"{fresh.apply(first_call, (format, *s)):.1f} s" for s in shapes))
