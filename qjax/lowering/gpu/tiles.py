"""The microkernel of the `fused` algorithm on a card, and the sizes with which threads run it.

A program is sized to fill a multiprocessor. So how many run at once does not depend on the
registers that the assembler will give it, and the grid can be fitted to the card.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jax.experimental import pallas as pl

from qjax.lowering.compiler.target import TensorCore
from qjax.lowering.gpu.targets import Card
from qjax.lowering.sizes import even_share, with_defaults
from qjax.pallas.gemm_simt import LaneGroup, Tiling
from qjax.pallas.microkernels import Features, Microkernel
from qjax.pallas.microkernels.int8 import Int8Microkernel
from qjax.pallas.microkernels.tensor_core import FEW_ROWS, MOST_ROWS, TensorCoreMicrokernel, suits
from qjax.pallas.problem import Config, Problem, given
from qjax.pallas.select import microkernel_for

_TILE_WIDTHS = (1, 2, 4)  # Adjacent rows of w that a thread may take. Four words are one load.
_MOST_KEPT = 8  # Rows of x for which a thread has accumulators.
_PLAIN_GROUP = 4  # Lanes that take turns along K, where no tensor core says how many.
# Weights that a thread decodes in an iteration of its loop, whose code is straight-line.
_ITERATION, _LONGEST_ITERATION = 512, 1024
_X_IN_ITERATION = 4096  # Values that a lane group loads, all of which may be in registers at once.
_SPLITS = (1, 2, 4, 8, 16, 32, 64)

# Rough times, in a multiprocessor's clocks, by which tilings are compared.
_LAUNCH, _START = 3500, 1500  # Another kernel; a program's first loads and its last sums.
_SCHEDULERS, _BYTES_PER_CLOCK = 4, 48  # Of a multiprocessor; into it, from the second cache.


class Tile(NamedTuple):
    """A microkernel, and how threads take it.

    Attributes:
      rows: of x.
      stages, warps: `num_stages`, and the subgroups that a multiprocessor then has registers for.
      cost: what a weight takes in code, relative to the cheapest microkernels.
    """

    microkernel: Microkernel
    rows: int
    lane_group: LaneGroup
    subgroup_size: int
    stages: int
    warps: int
    cost: int

    @property
    def weights(self) -> int:
        """Those of one block of one row that a thread decodes."""
        size, _, shares_blocks = self.lane_group
        return self.microkernel.format.block_size // (size if shares_blocks else 1)


def _tensor_core(problem: Problem, card: Card) -> TensorCore | None:
    return card.target.tensor_core if suits(problem) else None


def most_rows(problem: Problem, card: Card) -> int:
    """Of x, in a tile."""
    unit = _tensor_core(problem, card)
    if unit:
        return _MOST_KEPT * unit.group_lanes
    most = FEW_ROWS if problem.int8 else card.float_tile // problem.format.block_size
    return max(1, min(most, FEW_ROWS))


def _distance(size: int, hint: float | None) -> float:
    return abs(math.log(size / hint)) if hint else 0


def _nearest(choices: Iterable[int], hint: float) -> int:
    return min(choices, key=lambda choice: _distance(choice, hint))


def subgroup_size_for(card: Card, config: Config) -> int:
    return _nearest(card.subgroup_sizes, config.subgroup_size or card.subgroup_sizes[0])


def tile_for(problem: Problem, card: Card, config: Config) -> Tile:
    size, permute = subgroup_size_for(card, config), card.target.permute
    unit, most = _tensor_core(problem, card), most_rows(problem, card)
    rows = even_share(problem.m, min(config.block_m or most, most))
    features = Features(
        in_words=True,
        simt=True,
        group_lanes=unit.group_lanes if unit else 0,
        lane_rows=unit.x_rows if unit and unit.x_rows <= FEW_ROWS else 0,
        by_nibbles=permute is not None and permute.selector_bits == 4,
    )
    microkernel = microkernel_for(problem, features, rows)
    if not (unit and isinstance(microkernel, TensorCoreMicrokernel)):
        group = LaneGroup(_PLAIN_GROUP, size // _PLAIN_GROUP)
        cost = pl.cdiv(rows, 2) if isinstance(microkernel, Int8Microkernel) else 4
    elif microkernel.group_lanes == 1:
        group, cost = LaneGroup(unit.group_lanes, unit.spacing), pl.cdiv(rows, 2)
    else:
        group = LaneGroup(unit.group_lanes, unit.spacing, shares_blocks=True)
        whole = unit.group_lanes * unit.x_rows
        rows = pl.cdiv(rows, whole) * whole
        cost = 4 if unit.replicated else 2
    fits_half = not group.shares_blocks  # Of the registers.
    stages = min(config.num_stages or 2, 2) if fits_half else 2
    return Tile(microkernel, rows, group, size, stages, card.warps_with(stages), cost)


def _tilings(problem: Problem, tile: Tile, splits: int) -> dict[tuple[int, int], Tiling]:
    """All that there are, by their `block_n` and `num_warps`."""
    widest = _nearest(_TILE_WIDTHS, _ITERATION / (tile.weights * tile.cost))
    in_subgroup, found = tile.subgroup_size // tile.lane_group.size, {}
    for tile_n, along_n in itertools.product(_TILE_WIDTHS, range(1, tile.warps + 1)):
        one = Tiling(tile.rows, tile_n, tile.lane_group, along_n * in_subgroup, 1, splits)
        if tile_n <= widest and (along_n - 1) * in_subgroup * tile_n < problem.n:
            for along_k in range(1, min(tile.warps // along_n, one.blocks_of(problem)) + 1):
                # Of two with the same sizes, the one with wider tiles comes later.
                found[one.block_n, along_n * along_k] = dataclasses.replace(one, groups_k=along_k)
    return found


def _splits(problem: Problem, tile: Tile, cores: int, hint: int | None) -> list[int]:
    """Those to choose among. Adding up their results takes a launch, so most shapes get none."""
    if hint:
        return [min(hint, problem.blocks)]
    narrowest = tile.subgroup_size // tile.lane_group.size
    programs = problem.groups * pl.cdiv(problem.m, tile.rows) * pl.cdiv(problem.n, narrowest)
    return [count for count in _SPLITS if count <= problem.blocks] if programs < cores else [1]


def _clocks(problem: Problem, tile: Tile, cores: int, t: Tiling) -> float:
    """An estimate, which only has to rank the tilings of one problem."""
    warps, programs = t.threads // tile.subgroup_size, math.prod(t.programs(problem))
    together = min(tile.warps // warps, pl.cdiv(programs, cores))
    # Loading x costs a thread about as much as one more row of w.
    instructions = t.blocks_of(problem) * tile.weights * (t.tile_n + 1) * (1.5 + t.tile_m / 24)
    # With fewer subgroups than fit, more of their waits go unhidden.
    issuing = instructions * (together * warps + tile.warps / 2) / _SCHEDULERS
    reading_x = together * t.tile_m * problem.k / t.splits * 2 / _BYTES_PER_CLOCK
    waves = pl.cdiv(programs, cores * together)
    return waves * (_START + math.hypot(issuing, reading_x)) + _LAUNCH * (t.splits > 1)


def _depth(problem: Problem, tile: Tile, t: Tiling) -> int:
    """The blocks in an iteration, by default."""
    size, groups = problem.format.block_size, problem.format.block_size // problem.format.group_size
    # A short group's dots take as many registers as one of 32 weights does.
    x_values = tile.rows * max(size, 32 * groups)
    by_code = _ITERATION // (t.tile_n * tile.weights * tile.cost)
    return max(1, min(by_code, _X_IN_ITERATION // x_values))


def configure(problem: Problem, card: Card, cores: int, config: Config) -> Config:
    """The quickest tiling among those that come nearest to `config`."""
    if (config.block_m or 0) > MOST_ROWS:
        raise ValueError(
            f"The gpu backend's block_m is at most {MOST_ROWS}, not {config.block_m}. To decode "
            "weights for a dense product, use Config(algorithm='dequantize')."
        )
    tile = tile_for(problem, card, config)
    splits = _splits(problem, tile, cores, config.split_k)

    def rank(option: tuple[tuple[int, int], Tiling]) -> tuple[float, ...]:
        (block_n, warps), tiling = option
        hints = _distance(block_n, config.block_n), _distance(warps, config.num_warps)
        return *hints, _clocks(problem, tile, cores, tiling)

    options = (each for count in splits for each in _tilings(problem, tile, count).items())
    (block_n, warps), tiling = min(options, key=rank)
    fitted: dict[str, Any] = {
        "block_n": block_n,
        "subgroup_size": tile.subgroup_size,
        "split_k": tiling.splits,
        "num_warps": warps,
        "num_stages": tile.stages,
    }
    return with_defaults(
        "gpu",
        dataclasses.replace(config, **fitted),
        algorithm="fused",
        block_m=most_rows(problem, card),
        block_k=_depth(problem, tile, tiling) * problem.format.block_size,
        **fitted,
    )


def tiling_for(problem: Problem, tile: Tile, config: Config) -> Tiling:
    sizes = given(config)
    tiling = _tilings(problem, tile, sizes["split_k"])[sizes["block_n"], sizes["num_warps"]]
    depth = min(
        sizes["block_k"] // problem.format.block_size,
        _LONGEST_ITERATION // (tiling.tile_n * tile.weights * tile.cost),
        tiling.blocks_of(problem),
    )
    return dataclasses.replace(tiling, depth=max(1, depth))


def candidates(problem: Problem, card: Card, cores: int) -> Iterator[Config]:
    """The best configs that differ from the default in one size, each with a kernel of its own."""
    sizes = given(configure(problem, card, cores, Config()))
    changes = [
        {},
        {"split_k": sizes["split_k"] * 4},
        {"block_n": sizes["block_n"] // 2},
        {"block_n": sizes["block_n"] * 2},
        {"block_k": sizes["block_k"] * 2},
        {"block_k": sizes["block_k"] // 2},
        {"num_stages": 3 - sizes["num_stages"]},
        {"block_m": pl.cdiv(min(problem.m, sizes["block_m"]), 2)},
        {"num_warps": pl.cdiv(sizes["num_warps"], 2)},
        {"num_warps": pl.cdiv(sizes["num_warps"], 4)},
        *({"subgroup_size": size} for size in card.subgroup_sizes[1:]),
        {"split_k": 2 if sizes["split_k"] == 1 else 1},
    ]
    seen = set()
    for change in changes:
        config = configure(problem, card, cores, Config(**change))
        tiling = tiling_for(problem, tile_for(problem, card, config), config)
        if (kernel := (tiling, config.subgroup_size, config.num_stages)) not in seen:
            seen.add(kernel)
            yield config
