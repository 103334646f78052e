"""SASS instructions for each weight in the `gpu` backend's main loop. It needs no GPU.

    pip install nvidia-cuda-nvcc nvidia-cuda-nvdisasm
    python benchmarks/sass.py

The PTX is what a default `qmatmul` gets on an H100. Every instruction of the loop is counted:
loads, addresses and the branch too.
"""

import collections
import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from absl import app, flags

import qjax

CARD = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu")
N, K = 28672, 8192


class Loop(NamedTuple):
    """A kernel's main loop."""

    instructions: collections.Counter[str]
    weights: int  # That one thread multiplies in a trip.
    registers: int

    @property
    def per_weight(self) -> float:
        return self.instructions.total() / self.weights


@functools.cache
def tool(name: str) -> str | None:
    """One of NVIDIA's programs, from its wheel or else from PATH."""
    for wheel in "nvidia-cuda-nvcc", "nvidia-cuda-nvdisasm":
        for distribution in importlib.metadata.distributions(name=wheel):
            for file in distribution.files or ():
                if file.name == name:
                    return str(file.locate())
    return shutil.which(name)


def _output_of(name: str, *arguments: object) -> str:
    if not (program := tool(name)):
        raise SystemExit(f"There is no {name}: pip install nvidia-cuda-nvcc nvidia-cuda-nvdisasm")
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


def main_loop(format: str, activations: str | None, m: int = 1) -> Loop:
    """Of the product by an N x K matrix, for at most 32 rows of x."""
    x = jax.ShapeDtypeStruct((m, K), jnp.bfloat16)
    w = jax.tree.map(lambda a: a, jax.eval_shape(
        functools.partial(qjax.quantize, format=format), jax.ShapeDtypeStruct((N, K), jnp.float32)
    ))
    # With the whole sum in one program, its loop is long enough to be kept as one.
    product = functools.partial(qjax.qmatmul, activations=activations, config=qjax.Config(split_k=1))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, QJAX_DUMP_DIR=folder),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=CARD)),
    ):
        text = jax.jit(product).trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
        (ptx,), (ir,) = (Path(folder).glob(pattern) for pattern in ("*.ptx", "*.ll"))
        cubin = ptx.with_suffix(".cubin")
        report = _output_of("ptxas", "-v", "-arch", "sm_90", ptx, "-o", cubin)
        sass = _output_of("nvdisasm", "-c", cubin)
        (trips,) = map(int, re.findall(r"icmp eq i64 %\S+\.next, (\d+)", ir.read_text()))
        open("/tmp/w/last.sass","w").write(sass); open("/tmp/w/last.ptx","w").write(ptx.read_text())

    programs, threads = (int(re.search(rf"{name} = (\d+)", text)[1]) for name in ("grid_x", "block_x"))
    jumps = re.finditer(r"BRA.*`\((\S+)\)", sass)
    body = max((sass[sass.index(jump[1] + ":") : jump.end()] for jump in jumps), key=len)
    names = re.findall(r"\*/\s+(?:@!?U?P\d+ +)?([A-Z]\w*)", body)
    registers = int(re.search(r"(\d+) registers", report)[1])
    return Loop(collections.Counter(names), N * K // (programs * threads * trips), registers)


def main(argv: list[str]) -> None:
    import time
    for format in argv[2:] or qjax.formats.names():
        for a in None, "int8":
            t=time.time(); loop = main_loop(format, a, int(argv[1]))
            print(format, a, f"{loop.per_weight:.2f}", loop.weights, loop.registers, f"{time.time()-t:.1f}s", dict(loop.instructions.most_common(11)))


if __name__ == "__main__":
    app.run(main)
