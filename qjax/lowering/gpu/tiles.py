"""The step and the sizes with which a GPU's threads multiply packed weights."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.experimental import pallas as pl

from qjax.formats.field import QUAD
from qjax.lowering.backend import with_defaults
from qjax.lowering.compiler.target import MatrixUnit
from qjax.lowering.gpu.targets import Card
from qjax.lowering.row_lanes import even_share, nearest_divisor
from qjax.pallas.matmul import Threads, Tiling
from qjax.pallas.matrix_step import TEAM, MatrixStep, has_finite_levels, keeps_accuracy
from qjax.pallas.problem import Config, Problem, given
from qjax.pallas.steps import ByteStep, Step, step_for

MOST_ROWS = 32  # Of x, in a tile that a team shares.
_FEW_ROWS = 4  # The most in a tile that one thread has to itself.
# The most that leave registers for a trip's loads to start at once, on a card with a matrix unit.
_EARLY_ROWS = 2
_LONG_GROUP = 64  # With more weights and a minimum, a tile of more rows than that would spill.
_LANES = (1, 2, 4)  # Adjacent rows of w that a thread may take. Four words are the widest load.
_THREADS, _MOST_THREADS = 128, 256  # In a program. With more, each would have too few registers.
_THREADS_PER_CORE = 512  # Enough to hide the latency of memory.
# Weights that a thread decodes in a trip of its loop, whose code is straight-line.
_TRIP, _LONGEST_TRIP = 512, 1024
# Of each sum in one program, and more for each row of x: the parts pass through memory.
_FEWEST_TERMS, _TERMS_PER_ROW = 256, 32


class Tile(NamedTuple):
    """A step, and how it takes x.

    Attributes:
      rows: of x.
      cost: what a weight takes in code, relative to the cheapest steps.
    """

    step: Step
    rows: int
    threads: Threads = Threads()
    cost: int = 1


def matrix_unit(problem: Problem, card: Card) -> MatrixUnit | None:
    """The card's, if the product can use it."""
    format = problem.format
    suits = not problem.precise and format.group_size >= TEAM * QUAD and keeps_accuracy(format)
    return card.target.matrix_unit if suits else None


def most_rows(problem: Problem, card: Card) -> int:
    """Of x, in a tile."""
    return MOST_ROWS if matrix_unit(problem, card) else _FEW_ROWS


def tile_for(problem: Problem, card: Card, block_m: int) -> Tile:
    format, unit, permute = problem.format, matrix_unit(problem, card), card.target.permute
    rows = even_share(problem.m, min(block_m, most_rows(problem, card)))
    by_nibbles = permute is not None and permute.selector_bits == 4
    step = step_for(format, int8=problem.int8, single_tile=True)
    if isinstance(step, ByteStep) and rows <= _FEW_ROWS:
        by_nibbles = by_nibbles and bool(step.levels.table) and format.group_size > QUAD
        return Tile(
            dataclasses.replace(step, by_nibbles=by_nibbles, in_words=True),
            rows,
            cost=pl.cdiv(rows, 2),
        )
    if not unit:
        return Tile(step, rows, cost=4)
    # With few rows the matrix unit has room to spare, which saves a team from repeating its scales.
    if rows <= _FEW_ROWS and has_finite_levels(format):
        crowded = rows > _EARLY_ROWS and format.has_minimum and format.group_size > _LONG_GROUP
        return Tile(MatrixStep(format, 1, problem.int8, by_nibbles), rows, cost=1 + crowded)
    whole = TEAM * unit.x_rows
    step = MatrixStep(format, TEAM, problem.int8, by_nibbles)
    return Tile(step, pl.cdiv(rows, whole) * whole, Threads(TEAM, unit.spacing), cost=2)


def _nearest(choices: tuple[int, ...], wish: float) -> int:
    return min(choices, key=lambda choice: abs(math.log(choice / wish)))


def subgroup_size_for(card: Card, config: Config) -> int:
    return _nearest(card.subgroup_sizes, config.subgroup_size or card.subgroup_sizes[0])


def _work(problem: Problem, tile: Tile) -> int:
    """What one block of one row adds to a trip."""
    return problem.format.block_size * tile.cost // tile.threads.sharers


def configure(problem: Problem, card: Card, cores: int, config: Config) -> Config:
    block_m = config.block_m or most_rows(problem, card)
    tile, subgroup_size = tile_for(problem, card, block_m), subgroup_size_for(card, config)
    lanes = _nearest(_LANES, _TRIP / _work(problem, tile))
    teams = subgroup_size // tile.threads.sharers
    warps = pl.cdiv(config.block_n, teams * lanes) if config.block_n else _THREADS // subgroup_size
    warps = min(config.num_warps or warps, _MOST_THREADS // subgroup_size)
    if config.block_n:
        lanes = _nearest(_LANES, config.block_n / (warps * teams))

    tiles = problem.groups * pl.cdiv(problem.m, tile.rows) * problem.n // lanes
    wanted = cores * _THREADS_PER_CORE // (tiles * tile.threads.sharers)
    most = problem.k // max(_FEWEST_TERMS, _TERMS_PER_ROW * min(problem.m, tile.rows))
    early = min(problem.m, tile.rows) <= _EARLY_ROWS and matrix_unit(problem, card)
    config = with_defaults(
        "gpu",
        config,
        block_m=block_m,
        block_n=warps * teams * lanes,
        block_k=max(1, _TRIP // (lanes * _work(problem, tile))) * problem.format.block_size,
        subgroup_size=subgroup_size,
        split_k=max(1, min(wanted, most)),
        num_warps=warps,
        num_stages=2 if early else 1,
    )
    return dataclasses.replace(
        config, block_n=warps * teams * lanes, subgroup_size=subgroup_size, num_warps=warps
    )


def _splits(blocks: int, wish: int) -> int:
    """Equal parts if there nearly are that many. Otherwise the last reaches past the end."""
    equal = nearest_divisor(blocks, wish)
    return equal if 2 / 3 <= equal / wish <= 3 / 2 else pl.cdiv(blocks, pl.cdiv(blocks, wish))


def tiling_for(problem: Problem, tile: Tile, config: Config) -> Tiling:
    sizes = given(config)
    subgroups = sizes["num_warps"] * sizes["subgroup_size"] // tile.threads.sharers
    lanes, splits = sizes["block_n"] // subgroups, _splits(problem.blocks, sizes["split_k"])
    depth = min(
        sizes["block_k"] // problem.format.block_size,
        _LONGEST_TRIP // (lanes * _work(problem, tile)),
        pl.cdiv(problem.blocks, splits),
    )
    programs_m = pl.cdiv(problem.m, tile.rows)
    return Tiling(tile.rows, lanes, 1, subgroups, programs_m, max(1, depth), splits, tile.threads)


def candidates(problem: Problem, card: Card, cores: int) -> Iterator[Config]:
    """Configs that differ from the default in one way, each with a kernel of its own."""
    default = configure(problem, card, cores, Config())
    sizes = given(default)
    changes = [
        {},
        {"split_k": sizes["split_k"] * 2},
        {"split_k": max(1, sizes["split_k"] // 2)},
        {"block_n": sizes["block_n"] // 2, "num_warps": sizes["num_warps"]},
        {"block_n": sizes["block_n"] * 2, "num_warps": sizes["num_warps"]},
        {"block_k": sizes["block_k"] * 2},
        {"block_k": sizes["block_k"] // 2},
        {"num_stages": 1 if sizes["num_stages"] > 1 or problem.m > MOST_ROWS // 2 else 2},
        {"block_m": pl.cdiv(min(problem.m, sizes["block_m"]), 2)},
        {"num_warps": sizes["num_warps"] * 2},
        {"num_warps": sizes["num_warps"] // 2},
        *({"subgroup_size": size} for size in card.subgroup_sizes[1:]),
        {"split_k": max(1, sizes["split_k"] // 4)},
    ]
    seen = set()
    for change in changes:
        config = configure(problem, card, cores, Config(**change))
        tile = tile_for(problem, card, given(config)["block_m"])
        kernel = tiling_for(problem, tile, config), config.subgroup_size, config.num_stages
        if kernel not in seen:
            seen.add(kernel)
            yield config
