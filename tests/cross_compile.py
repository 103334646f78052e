"""Compiles for GPUs that are not there: NVIDIA's with JAX's CUDA plugin, AMD's with Triton."""

import functools
import importlib.metadata
import importlib.util
import mmap
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

from tests.backends import described


def _file_of(distribution, name):
    """The path of a file that an installed wheel holds, or None."""
    try:
        files = importlib.metadata.files(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
    return next(Path(file.locate()) for file in files if file.name == name)


_PLUGIN = _file_of("jax-cuda13-pjrt", "xla_cuda_plugin.so")
_PTXAS = _file_of("nvidia-cuda-nvcc", "ptxas")

needs_cuda_plugin = pytest.mark.skipif(
    not (_PLUGIN and _PTXAS and jax.__version_info__ >= (0, 12, 1)),
    reason="needs jax >= 0.12.1, jax-cuda13-plugin and nvidia-cuda-nvcc",
)
needs_triton_wheel = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None, reason="needs the triton package"
)


class Code(NamedTuple):
    """What a compiler made of a function."""

    assembly: str
    spilled: int
    temporaries: int = 0
    shared_memory: int = 0


@functools.cache
def _mesh(kind):
    """One device of a kind that the plugin has a description of, among its strings."""
    with _PLUGIN.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        middle = data.find(f'device_description_str: "{kind}"'.encode())
        text = data[data.rfind(b"gpu_device_info {", 0, middle) : data.find(b"\0", middle)]
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=text.decode(), topology="1x1x1"
    )
    return jax.sharding.Mesh(topology.devices, ("devices",))


def compile_for(device, function, *arguments, **options):
    """The executable for an NVIDIA card. `options` are XLA's."""
    mesh = _mesh(device.kind)
    sharding = jax.NamedSharding(mesh, jax.P())
    arguments = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments
    )
    options["xla_gpu_cuda_data_dir"] = str(_PTXAS.parents[1])
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function).lower(*arguments).compile(compiler_options=options)


def for_nvidia(device, function, *arguments):
    """The PTX of XLA's kernels, the bytes that ptxas spills, and the bytes of temporaries."""
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict("os.environ", MOSAIC_GPU_DUMP_PTX="1", MOSAIC_GPU_DUMP_TO=folder):
            dump = {"xla_dump_to": folder, "xla_dump_emitter_re": "^ptx$"}
            compiled = compile_for(device, function, *arguments, **dump)
        files = sorted(Path(folder).glob("*.ptx"))
        return Code(
            assembly="".join(file.read_text() for file in files),
            spilled=sum(map(_spilled_bytes, files)),
            temporaries=compiled.memory_analysis().temp_size_in_bytes,
        )


def _spilled_bytes(ptx):
    target = re.search(r"\.target (\w+)", ptx.read_text())[1]
    command = [_PTXAS, "-v", "-arch", target, ptx, "-o", ptx.with_suffix(".cubin")]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", report)))


def _custom_calls(operation):
    if operation.name == "stablehlo.custom_call":
        yield operation
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _custom_calls(inner.operation)


def for_amd(device, wave_size, function, *arguments):
    """The code of the one Triton kernel in `function`, and the registers that it spills."""
    import triton
    from triton.backends.compiler import GPUTarget

    with described(device):
        lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("rocm",))
    module = lowered.compiler_ir()
    (call,) = _custom_calls(module.operation)
    config = call.attributes["mhlo.backend_config"]
    options = {name: config[name].value for name in ("num_warps", "num_stages")}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", TRITON_CACHE_DIR=folder, TRITON_DEFAULT_FP_FUSION="1"),
    ):
        source = Path(folder, "kernel.ttir")
        source.write_text(_triton_text(config["ir"].value_bytes))
        kernel = triton.compile(str(source), GPUTarget("hip", device.kind, wave_size), options)
    assembly = kernel.asm["amdgcn"]
    spilled = int(re.search(r"\.vgpr_spill_count: +(\d+)", assembly)[1])
    return Code(assembly, spilled, shared_memory=kernel.metadata.shared)


def _triton_text(bytecode):
    """A kernel as text, which unlike bytecode carries over to another build of Triton."""
    from jax._src.lib.triton import dialect
    from jax.interpreters import mlir

    with mlir.make_ir_context() as context:
        dialect.register_dialect(context)
        context.load_all_available_dialects()
        return mlir.ir.Module.parse(bytecode).operation.get_asm(enable_debug_info=False)
