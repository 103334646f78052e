"""The backend for NVIDIA and AMD GPUs, through Triton: where, and in what sizes."""

import dataclasses
import importlib.util
import re
from collections.abc import Iterable

import jax

from qjax.formats.qarray.layout import Words
from qjax.lowering import hardware, tiling
from qjax.lowering.backend import Device, Plan, with_defaults
from qjax.pallas.problem import Config, Problem, given


def _tiles(block_m: int, block_k: int, num_warps: int, num_stages: int) -> Config:
    return Config(block_m=block_m, block_k=block_k, num_warps=num_warps, num_stages=num_stages)


# For each family of devices, by the most rows of x that the entry is for. The families differ in
# shared memory: 164 kB or more for a program on a server, 99 kB on other NVIDIA cards, 64 on AMD's.
_SERVER = {16: _tiles(16, 256, 4, 3), 32: _tiles(32, 256, 4, 3), 64: _tiles(64, 128, 4, 3)}
_TILES = {
    "hopper": _SERVER | {128: _tiles(128, 128, 8, 3)},
    "nvidia_server": _SERVER | {128: _tiles(128, 128, 8, 2)},
    "nvidia": {16: _tiles(16, 256, 4, 2), 32: _tiles(32, 128, 4, 2), 64: _tiles(64, 128, 4, 2)},
    "cdna": {16: _tiles(16, 128, 4, 1), 32: _tiles(32, 128, 4, 1), 64: _tiles(64, 128, 4, 1)},
    "rdna": {16: _tiles(16, 64, 4, 1), 32: _tiles(32, 64, 4, 1)},
}
# Float32 products are made without the matrix unit, and take many more registers.
_PRECISE_TILES = {16: _tiles(16, 64, 4, 2)}

_LIMITS = {
    "subgroup_size": (8, 64),
    "num_warps": (1, 16),
    "block_m": (16, 256),
    "block_n": (16, 512),
    "block_k": (64, 512),
}


def refusal(problem: Problem, device: Device) -> str | None:
    if device.platform not in ("cuda", "rocm"):
        return f"it needs a CUDA or ROCm GPU, not {device.platform}"
    if device.exporting:
        return "jax.export does not accept Triton kernels"
    if hardware.identify(device).name not in _TILES:
        return f"it needs Ampere or later, not a {device.kind}"
    if importlib.util.find_spec("jax.experimental.pallas.triton") is None:
        return f"jax {jax.__version__} has no Triton backend (0.12.1 is the last that does)"
    if device.platform == "cuda" and not _is_known_to_jax(device.kind):
        return f"jax {jax.__version__}'s Triton backend knows no {device.kind!r} (0.11.2's does)"
    return None


def _is_known_to_jax(kind: str) -> bool:
    """Two releases of jax take only the cards that they list by name."""
    if not (0, 11, 0) <= jax.__version_info__ < (0, 11, 2):
        return True
    names = importlib.import_module("jax.experimental.pallas.triton").GpuVersion
    return any(re.match(rf"{name}\b", kind) for name in names)


def plan(problem: Problem, device: Device, config: Config) -> Plan:
    config = _configure(problem, device, config)

    def run(x: jax.Array, ids: jax.Array, words: Words) -> jax.Array:
        from qjax.lowering import triton_shell  # Imports what some versions of jax lack.

        return triton_shell.multiply(problem, config, x, ids, words)

    return Plan("triton", config, run)


def _configure(problem: Problem, device: Device, config: Config) -> Config:
    gpu = hardware.identify(device)
    table = _PRECISE_TILES if problem.precise else _TILES[gpu.name]
    sizes = tiling.tiles_for_rows(table, problem.m)
    sizes |= {"subgroup_size": gpu.subgroup_size} | given(config)
    # Two lanes to a row of the tile: the share that a matrix instruction gives a warp.
    sizes.setdefault("block_n", max(16, sizes["num_warps"] * sizes["subgroup_size"] // 2))
    sizes.setdefault("split_k", tiling.default_split(problem, sizes, gpu.cores))
    defaults = {name: sizes[name] for name in (*_LIMITS, "split_k", "num_stages")}
    config = with_defaults("triton", config, **defaults)
    tiling.check_powers_of_two("triton", config, **_LIMITS)
    return config


def candidates(problem: Problem, device: Device) -> Iterable[Config]:
    default = _configure(problem, device, Config())
    sizes = given(default)
    changes = [
        {"split_k": sizes["split_k"] * 2},
        {"split_k": max(1, sizes["split_k"] // 2)},
        {"block_k": sizes["block_k"] * 2},
        {"block_k": max(64, sizes["block_k"] // 2)},
        {"block_n": sizes["block_n"] * 2},
        {"block_n": sizes["block_n"] * 2, "num_warps": sizes["num_warps"] * 2},
        {"block_n": sizes["block_n"] // 2, "num_warps": sizes["num_warps"] // 2},
        {"num_stages": sizes["num_stages"] + 1},
        {"num_stages": max(1, sizes["num_stages"] - 1)},
    ]
    if problem.m > sizes["block_m"]:
        changes += [{"block_m": sizes["block_m"] * 2, "block_k": k} for k in (64, 128)]
    return list(dict.fromkeys([default, *(dataclasses.replace(default, **c) for c in changes)]))
