"""Compiles for NVIDIA GPUs that are not there, with JAX's CUDA plugin."""

import functools
import importlib.metadata
import mmap
import re
from pathlib import Path

import jax
from jax.experimental import topologies


def file_of(distribution, name):
    """The path of a file that an installed wheel holds, or None."""
    try:
        files = importlib.metadata.files(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
    return next(Path(file.locate()) for file in files if file.name == name)


PLUGIN = file_of("jax-cuda13-pjrt", "xla_cuda_plugin.so")
PTXAS = file_of("nvidia-cuda-nvcc", "ptxas")

# Cards that the plugin does not describe: one that it does, and the fields that differ.
_DERIVED = {"NVIDIA GeForce RTX 4090": ("NVIDIA RTX A6000", {"minor": 9, "core_count": 128})}


@functools.cache
def _mesh(kind):
    """One device of a kind that the plugin has a description of, among its strings."""
    known, changes = _DERIVED.get(kind, (kind, {}))
    with PLUGIN.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        middle = data.find(f'device_description_str: "{known}"'.encode())
        text = data[data.rfind(b"gpu_device_info {", 0, middle) : data.find(b"\0", middle)]
    text = text.decode().replace(known, kind)
    for field, value in changes.items():
        text = re.sub(rf"\b{field}: \S+", f"{field}: {value}", text)
    topology = topologies.get_topology_desc(platform="cuda", target_config=text, topology="1x1x1")
    return jax.sharding.Mesh(topology.devices, ("devices",))


def compile_for(device, function, *arguments, **options):
    """The executable for an NVIDIA card. `options` are XLA's."""
    if not (PLUGIN and PTXAS):
        raise RuntimeError("Without a GPU, this needs jax-cuda13-plugin and nvidia-cuda-nvcc.")
    mesh = _mesh(device.kind)
    sharding = jax.NamedSharding(mesh, jax.P())
    arguments = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments
    )
    options["xla_gpu_cuda_data_dir"] = str(PTXAS.parents[1])
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function).lower(*arguments).compile(compiler_options=options)
