"""The product as plain StableHLO, for any device, in the shape that suits its platform.

`products` multiply x by a chunk of the weight, and `loops` go over all chunks. They keep to
the operations and types that the Metal plugins have. On those that run on MLX, `fused` multiplies
a chunk without decoding it.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax.experimental import pallas as pl

from qjax.formats.qarray.layout import TILE, Words
from qjax.lowering import algorithms, hardware
from qjax.lowering.backend import Device, Plan
from qjax.lowering.operands import operand_dtype, prepare
from qjax.lowering.sizes import check_multiple, check_powers_of_two, with_defaults
from qjax.lowering.xla import affine, first_use, fused, loops, products
from qjax.lowering.xla.platforms import platform_of
from qjax.pallas.problem import Config, Problem, given

_FEW_ROWS = 4  # Of x. Up to here, decoding again for each row can beat a dot.

# The weight is cut into at least this many chunks. With few rows of x, a chunk is all the memory
# that a call takes. With many, an accelerator needs large dots, a CPU chunks that stay cached.
_CHUNKS_FOR_FEW_ROWS, _CHUNKS_ON_CPU, _CHUNKS = 128, 32, 8
_SMALLEST_CHUNK, _LARGEST_CPU_CHUNK = TILE * 256, 1 << 18
# Where an iteration costs a wait for the host, only memory limits a chunk: 2^26, and padding.
_MOST_AT_ONCE = (1 << 26) + (1 << 22)


def unsupported_reason(problem: Problem, device: Device) -> str | None:
    return None


def plan(problem: Problem, device: Device, config: Config) -> Plan:
    config = _configure(problem, device, config)

    def unchecked(problem: Problem, config: Config) -> Callable[..., jax.Array]:
        return functools.partial(_run, problem, device, _configure(problem, device, config))

    def run(x: jax.Array, ids: jax.Array, words: Words) -> jax.Array:
        if config.algorithm == "fused" and device.local is not None:
            first_use.check(unchecked, problem, device, config)
        return _run(problem, device, config, x, ids, words)

    return Plan("xla", config, run, reason=fused.describe(problem, device, config))


def _run(
    problem: Problem, device: Device, config: Config, x: jax.Array, ids: jax.Array, words: Words
) -> jax.Array:
    platform, sizes = platform_of(device), given(config)
    narrow = platform.narrow_dots and not config.subgroup_size
    x = prepare(problem, x, operand_dtype(problem) if narrow else np.dtype(np.float32))
    if config.algorithm == "fused" and platform.repacks:
        return fused.by_pattern(problem, config, x, ids, words)
    multiply = _chunk_product(problem, device, config)
    chunk = min(sizes["block_n"], problem.n), min(sizes.get("block_k", problem.k), problem.k)
    if platform.by_operation and chunk == (problem.n, problem.k):
        together = max(1, _MOST_AT_ONCE // (problem.n * problem.k))
        return loops.over_matrices(problem, multiply, together, x, ids, words)
    return loops.over_chunks(problem, multiply, chunk, x, ids, words)


def _configure(problem: Problem, device: Device, config: Config) -> Config:
    name = algorithms.choose(ALGORITHMS, problem, device, config).name
    is_one_pass = name == "elementwise" and _fuses(problem, device)
    weights = problem.n * problem.k if is_one_pass else _chunk_size(problem, device)
    weights, block_size = max(weights, _SMALLEST_CHUNK), problem.format.block_size
    defaults = {
        "algorithm": name,
        "block_n": _even_part(problem.n, weights // problem.k, TILE),
        "block_k": _even_part(problem.k, weights // TILE, block_size),
    }
    if name == "elementwise" or (name == "dot" and config.subgroup_size):
        defaults["subgroup_size"] = hardware.identify(device).subgroup_size
    if name == "fused":
        del defaults["block_k"]
        defaults["group_size"] = fused.group_size_for(problem, config)
    config = with_defaults("xla", config, **defaults)
    check_multiple("xla", config, "block_n", TILE, "rows are stored in tiles")
    if config.block_k:
        check_multiple("xla", config, "block_k", block_size, "a block of this format")
    if config.subgroup_size:
        check_powers_of_two("xla", config, subgroup_size=(1, 128))
    return config


def _fuses(problem: Problem, device: Device) -> bool:
    return platform_of(device).fuses and _has_few_rows(problem)


def _lacks_fusion(problem: Problem, device: Device) -> str | None:
    by_operation = platform_of(device).by_operation
    return "each of its operations would be a pass over memory" if by_operation else None


ALGORITHMS = (
    algorithms.Simple("fused", fused.unsupported_reason, lacks=("block_k", "subgroup_size")),
    algorithms.Simple("elementwise", _lacks_fusion, _fuses, lacks=("group_size",)),
    algorithms.Simple("dot", lacks=("group_size",)),
)


def _has_few_rows(problem: Problem) -> bool:
    known = not jax.export.is_symbolic_dim(problem.m)
    return known and problem.m <= _FEW_ROWS and not problem.transposed


def _chunk_size(problem: Problem, device: Device) -> int:
    """The most weights in a chunk, by default."""
    weights, on_cpu = problem.n * problem.k, device.platform == "cpu"
    if platform_of(device).by_operation:
        return _MOST_AT_ONCE
    if _has_few_rows(problem):
        weights //= _CHUNKS_FOR_FEW_ROWS
    else:
        weights //= _CHUNKS_ON_CPU if on_cpu else _CHUNKS
    return min(weights, _LARGEST_CPU_CHUNK) if on_cpu else weights


def _even_part(size: int, most: int, unit: int) -> int:
    """A multiple of `unit`, within `most` if it can be, that covers `size` with little overlap."""
    parts = pl.cdiv(size // unit, max(1, most // unit))
    return pl.cdiv(size // unit, parts) * unit


def candidates(problem: Problem, device: Device) -> Iterable[Config]:
    default = _configure(problem, device, Config())
    if default.algorithm != "fused":
        return _decoding_candidates(problem, device, default)
    sizes = affine.group_sizes(problem.format, problem.k)
    decoding = _configure(problem, device, Config(algorithm="dot"))
    return [
        *(dataclasses.replace(default, group_size=size) for size in sizes),
        *_decoding_candidates(problem, device, decoding),
    ]


def _decoding_candidates(problem: Problem, device: Device, default: Config) -> list[Config]:
    rows, columns = (given(default)[name] for name in ("block_n", "block_k"))
    configs = [
        dataclasses.replace(default, block_n=_even_part(problem.n, most, TILE))
        for most in (rows, rows * 2, rows // 2, rows * 4, rows // 4)
        if most <= rows or not platform_of(device).by_operation  # There, memory is the limit.
    ]
    if problem.m <= _FEW_ROWS:
        width = hardware.identify(device).subgroup_size
        widths = (width, min(2 * width, 128), width // 2)
        name = "dot" if _lacks_fusion(problem, device) else "elementwise"
        configs += [dataclasses.replace(default, algorithm=name, subgroup_size=w) for w in widths]
        configs.append(_configure(problem, device, Config(algorithm="dot")))
    half = _even_part(problem.k, columns // 2, problem.format.block_size)
    return list(dict.fromkeys([*configs, dataclasses.replace(default, block_k=half)]))


def _chunk_product(problem: Problem, device: Device, config: Config) -> loops.ChunkProduct:
    if config.algorithm == "fused":
        return functools.partial(fused.by_call, group_size=given(config)["group_size"])
    width = config.subgroup_size or 1
    if config.algorithm == "elementwise":
        fuses = _fuses(problem, device)
        multiply = products.fused_multiply_add if fuses else products.multiply_add
        return functools.partial(multiply, width=width)
    if platform_of(device).by_operation or config.subgroup_size:
        return functools.partial(products.dot_in_few_operations, width=width, device=device)
    return products.dot
