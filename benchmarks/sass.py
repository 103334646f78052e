"""SASS instructions for each weight in the `gpu` backend's main loop. It needs no GPU.

    pip install nvidia-cuda-nvcc nvidia-cuda-nvdisasm
    python benchmarks/sass.py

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
from absl import app

import qjax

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
    # A trip's weights follow from the launch, if ptxas has kept the trips that the IR has.
    for in_ir, in_sass in ("call {float", "HMMA"), ("call i32 @llvm.nvvm.idp4a", "IDP"):
        assert ir.count(in_ir) == loop.count(in_sass)
    (trips,) = re.findall(r"icmp eq i64 %\S+\.next, (\d+)", ir)
    programs, threads = (re.search(rf"{name} = (\d+)", call)[1] for name in ("grid_x", "block_x"))
    weights = _N * _K / (int(programs) * int(threads) * int(trips))
    return len(re.findall(r"/\*[0-9a-f]{4,}\*/", loop)) / weights


def main(argv: list[str]) -> None:
    print(output_of("ptxas", "--version").splitlines()[-2])
    print("\n| format | bits | M = 1 | M = 1, int8 | M = 16 |\n| --- | --- | --- | --- | --- |")
    for name in argv[1:] or qjax.formats.names():
        bits = qjax.testing.random_qarray(name, (16, _K)).nbytes * 8 / (16 * _K)
        counts = [instructions_per_weight(name, *call) for call in [[None], ["int8"], [None, 16]]]
        print(f"| {name} | {bits:.1f} |", " | ".join(f"{count:.2f}" for count in counts), "|")


if __name__ == "__main__":
    app.run(main)
