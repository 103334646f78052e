"""SASS instructions for each weight in the `gpu` backend's main loop. It needs no GPU.

    pip install nvidia-cuda-nvcc nvidia-cuda-nvdisasm
    python -m benchmarks.gpu sass [FORMAT...]

The PTX is that of `qmatmul` on an H100. Every instruction of the loop is counted: loads, addresses
and the branch too.
"""

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp

import qjax
from benchmarks.support.tables import table

_CARD = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu")
_N, _K = 28672, 8192


@functools.cache
def tool(name: str) -> str | None:
    """One of NVIDIA's programs, from its wheel or else from PATH."""
    for wheel in "nvidia-cuda-nvcc", "nvidia-cuda-nvdisasm":
        for distribution in importlib.metadata.distributions(name=wheel):
            for file in distribution.files or ():
                if file.name == name:
                    return str(file.locate())
    return shutil.which(name)


def output_of(name: str, *arguments: object) -> str:
    if not (program := tool(name)):
        raise SystemExit(f"There is no {name}: pip install nvidia-cuda-nvcc nvidia-cuda-nvdisasm")
    command = [program, *map(str, arguments)]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def instructions_per_weight(format: str, activations: str | None, m: int = 1) -> float:
    """For at most 32 rows of x, which take one pass over the weights."""
    x, dense = (jax.ShapeDtypeStruct((rows, _K), jnp.bfloat16) for rows in (m, _N))
    w = jax.eval_shape(functools.partial(qjax.quantize, format=format), dense)
    product = functools.partial(qjax.qmatmul, activations=activations)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, QJAX_DUMP_DIR=folder),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=_CARD)),
        qjax.options(tuning=False),
    ):
        call = jax.jit(product).trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
        (ptx,) = Path(folder).glob("*.ptx")
        output_of("ptxas", "-arch", "sm_90", ptx, "-o", ptx.with_suffix(".cubin"))
        sass = output_of("nvdisasm", "-c", ptx.with_suffix(".cubin"))
        ir = ptx.with_suffix(".ll").read_text()

    jumps = re.finditer(r"BRA.*`\((\S+)\)", sass)
    loop = max((sass[sass.index(jump[1] + ":") : jump.end()] for jump in jumps), key=len)
    # An iteration's weights follow from the launch, if ptxas has not unrolled the IR's loop.
    for in_ir, in_sass in ("call {float", "HMMA"), ("call i32 @llvm.nvvm.idp4a", "IDP"):
        assert ir.count(in_ir) == loop.count(in_sass)
    (iterations,) = re.findall(r"icmp eq i64 %\S+\.next, (\d+)", ir)
    programs, threads = (re.search(rf"{name} = (\d+)", call)[1] for name in ("programs", "threads"))
    weights = _N * _K / (int(programs) * int(threads) * int(iterations))
    return len(re.findall(r"/\*[0-9a-f]{4,}\*/", loop)) / weights


def main(*formats: str) -> None:
    print(output_of("ptxas", "--version").splitlines()[-2])
    add_row = table("format", "M=1", "M=1, int8", "M=16")
    for name in formats or qjax.formats.names():
        counts = [instructions_per_weight(name, *call) for call in [[None], ["int8"], [None, 16]]]
        add_row(name, *(f"{count:.2f}" for count in counts))
