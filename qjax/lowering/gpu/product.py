"""A product on a card: its algorithm, its sizes, and the calls of its kernels."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from qjax.formats.qarray.layout import Words
from qjax.lowering import algorithms
from qjax.lowering.gpu import chunks, tiles
from qjax.lowering.gpu.targets import Card
from qjax.lowering.operands import operand_dtype
from qjax.lowering.profiling import product_name
from qjax.pallas import dequantize, gemm_simt
from qjax.pallas.microkernels.tensor_core import FEW_ROWS, MOST_ROWS
from qjax.pallas.problem import Activations, Config, Problem
from qjax.pallas.routing import Routing, in_padded_groups

# Rows of x that tensor cores multiply in about the time of writing and reading a chunk.
_FUSED_ROWS = 128
_ROWS_IN_MMA = 16  # Of x: the most in one instruction of any tensor core.

# (label, function, static, operands) -> `function(*static, launch, *operands)`, with some launch.
Call = Callable[[str, Callable[..., jax.Array], tuple[Any, ...], tuple[Any, ...]], jax.Array]


def _has_many_rows(problem: Problem, card: Card) -> bool:
    most = _FUSED_ROWS if tiles.most_rows(problem, card) > FEW_ROWS else _FUSED_ROWS // 4
    # An expert's rows are padded to whole groups, which wastes up to half of the dense GEMM.
    return (problem.load // 2 if problem.load else problem.m) > most


ALGORITHMS = (
    algorithms.Simple(
        "dequantize",
        is_default=_has_many_rows,
        lacks=("block_m", "block_k", "split_k", "num_warps", "num_stages"),
    ),
    algorithms.Simple(
        "fused", lambda problem, _: "it does not sum over rows" if problem.transposed else None
    ),
)


def configure(problem: Problem, card: Card, cores: int, config: Config) -> Config:
    if algorithms.choose(ALGORITHMS, problem, card, config).name == "dequantize":
        return chunks.configure(problem, tiles.subgroup_size_for(card, config), config)
    return tiles.configure(problem, card, cores, config)


def candidates(problem: Problem, card: Card, cores: int) -> Iterator[Config]:
    """The default, each other algorithm as it comes, and then the default with other sizes."""
    default = configure(problem, card, cores, Config())
    if default.algorithm == "dequantize":
        resized = chunks.candidates(problem, default)
    else:
        resized = tiles.candidates(problem, card, cores)
    able = algorithms.supported(ALGORITHMS, problem, card)
    is_worth_trying = (problem.load or problem.m) > tiles.most_rows(problem, card)
    others = [Config(algorithm=each.name) for each in able if is_worth_trying]
    yield from dict.fromkeys(
        configure(problem, card, cores, c) for c in (default, *others, *resized)
    )


def variant_of(problem: Problem, card: Card, config: Config) -> tuple[str, Problem]:
    """The kernel that runs, in words, and a product with few rows of x that would run it too."""
    subgroups = f"in subgroups of {config.subgroup_size}"
    if config.algorithm == "dequantize":
        # With one row, XLA has no dense product to tune.
        backward = dataclasses.replace(problem, m=1, activations=Activations.FLOAT, transposed=True)
        return f"chunks of {operand_dtype(problem)} {subgroups}", backward
    tile = tiles.tile_for(problem, card, config)
    variant = type(tile.microkernel).__name__ + " with lane groups" * tile.lane_group.shares_blocks
    if getattr(tile.microkernel, "sums_first", False):
        return f"{variant} and sums {subgroups}", dataclasses.replace(problem, m=MOST_ROWS + 1)
    return f"{variant} {subgroups}", dataclasses.replace(problem, m=min(tile.rows, _ROWS_IN_MMA))


def routed(
    problem: Problem, config: Config, multiply: Callable[..., jax.Array]
) -> Callable[..., jax.Array] | None:
    """A plan's `run_routed`, where groups are to be larger than `Routing` would make them."""
    if not (problem.load and config.algorithm == "dequantize"):
        return None
    size = chunks.group_size(problem.load)

    def run_routed(routing: Routing, x: jax.Array, ids: jax.Array, words: Words) -> jax.Array:
        def groups(x: jax.Array, ids: jax.Array) -> jax.Array:
            return multiply(x, ids, words)

        return in_padded_groups(groups, routing, x, ids, problem.transposed, size)

    return run_routed


def run(
    problem: Problem,
    card: Card,
    config: Config,
    call: Call,
    x: jax.Array,
    ids: jax.Array,
    words: Words,
) -> jax.Array:
    if config.algorithm == "dequantize":
        format, dtype, subgroup_size = problem.format, operand_dtype(problem), config.subgroup_size

        def decode(chunk: dequantize.Chunk, *operands: Any) -> jax.Array:
            static = format, chunk, problem.transposed, dtype, subgroup_size
            label = f"dequantize_{format.name}_n{problem.n}_k{problem.k}"
            return call(label, dequantize.dequantize, static, operands)

        return chunks.multiply(problem, config, decode, x, ids, dict(words))

    tile = tiles.tile_for(problem, card, config)
    tiling = tiles.tiling_for(problem, tile, config)
    activations = gemm_simt.prepare(problem, tiling, tile.microkernel, x)
    # Reading an id would hold up the first loads of weights.
    operands = dict(words), activations, ids if problem.matrices * problem.groups > 1 else None
    y = call(
        product_name(problem), gemm_simt.forward, (problem, tiling, tile.microkernel), operands
    )
    return y if tiling.splits == 1 else y.reshape(problem.groups, -1, *y.shape[1:]).sum(1)
