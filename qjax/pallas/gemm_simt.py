"""The dequant-GEMM where each lane is a thread, as on a GPU. It has a CPU's microkernels.

A thread keeps one tile of accumulators, and decodes weights straight into it. The threads of a
program take turns along K, and add up their tiles in shared memory.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from qjax.formats.qarray.layout import Words
from qjax.pallas.gemm import Launch, Ref, load_block, scratch
from qjax.pallas.microkernels import Microkernel
from qjax.pallas.microkernels.tensor_core import TensorCoreMicrokernel, Tile
from qjax.pallas.problem import Problem

# The last two axes of a grid are a program's phases, with a barrier between them, and its threads.
PROGRAM_AXES = 2
_STORED_TOGETHER = 2  # Adjacent results, which are a word in bfloat16.


class LaneGroup(NamedTuple):
    """Lanes of a subgroup that have the same rows of w.

    Attributes:
      spacing: between their numbers.
      shares_blocks: they decode each block together, and each keeps some of the rows of x.
        Otherwise each has blocks of its own.
    """

    size: int
    spacing: int
    shares_blocks: bool = False


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Sizes that divide a problem among threads.

    The last programs may reach past an edge of x or w. There they read its last rows again.

    Attributes:
      tile_m, tile_n: the rows of x and of w that a lane group multiplies.
      groups_n, groups_k: a program's lane groups along N, and how many such sets share its sums.
      splits: programs along K, each with a result of its own.
      depth: adjacent blocks in one iteration of a thread's loop.
    """

    tile_m: int
    tile_n: int
    lane_group: LaneGroup
    groups_n: int
    groups_k: int
    splits: int = 1
    depth: int = 1

    @property
    def block_n(self) -> int:
        return self.groups_n * self.tile_n

    @property
    def threads(self) -> int:
        return self.groups_n * self.groups_k * self.lane_group.size

    @property
    def kept(self) -> int:
        """Rows of x for which a thread has accumulators."""
        return self.tile_m // self.lane_group.size if self.lane_group.shares_blocks else self.tile_m

    @property
    def slices(self) -> int:
        """The partial sums that a program has of each result."""
        return self.groups_k * (1 if self.lane_group.shares_blocks else self.lane_group.size)

    def programs(self, problem: Problem) -> tuple[int, int, int]:
        """Those that read the same weights come first, so that they run together."""
        along_m, along_n = pl.cdiv(problem.m, self.tile_m), pl.cdiv(problem.n, self.block_n)
        return along_m, problem.groups * self.splits, along_n

    def blocks_of(self, problem: Problem) -> int:
        """The most that one thread goes through."""
        return pl.cdiv(problem.blocks, self.splits * self.slices)


class Activations(NamedTuple):
    """x, as the kernel reads it.

    Attributes:
      pairs: for tensor cores, `[groups, m, k / 2]`. Of bfloat16 x, that is x itself.
      prepared: what the microkernel has prepared, each `[groups, m in whole tiles, blocks, ...]`.
    """

    pairs: jax.Array | None
    prepared: Any


def prepare(
    problem: Problem, tiling: Tiling, microkernel: Microkernel, x: jax.Array
) -> Activations:
    """In plain JAX, which XLA fuses with whatever has made x."""
    x, pairs = x.reshape(problem.groups, problem.m, problem.blocks, -1), None
    padding = (0, 0), (0, -problem.m % tiling.tile_m), (0, 0), (0, 0)
    if isinstance(microkernel, TensorCoreMicrokernel):
        # Where x is written anew, padding it first lets XLA sum it in the same launch.
        is_ready = x.dtype == jnp.bfloat16 and not problem.int8
        x = x if is_ready else microkernel.rounded(jnp.pad(x, padding).astype(jnp.float32))
        pairs = lax.bitcast_convert_type(x.reshape(*x.shape[:2], -1, 2), jnp.int32)
    x = x if x.shape[1] > problem.m else jnp.pad(x, padding)
    return Activations(pairs, jax.vmap(jax.vmap(microkernel.prepare, 1, 1))(x.astype(jnp.float32)))


def _divmod(number: jax.Array, divisor: int) -> tuple[jax.Array, jax.Array]:
    """Of a number that is not negative, in a form that keeps its bounds known to the compiler."""
    return lax.div(number, divisor), lax.rem(number, divisor)


def _place(t: Tiling, thread: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | int]:
    """A thread's lane group along N, its slice of K, and its share of the rows of x."""
    size, spacing, shares_blocks = t.lane_group
    rest, inner = _divmod(thread, spacing)
    rest, member = _divmod(rest, size)
    along_k, outer = _divmod(rest, t.groups_n // spacing)
    along_n = outer * spacing + inner
    return (along_n, along_k, member) if shares_blocks else (along_n, along_k * size + member, 0)


def forward(
    problem: Problem,
    t: Tiling,
    microkernel: Microkernel,
    launch: Launch,
    words: Words,
    x: Activations,
    ids: jax.Array | None,
) -> jax.Array:
    """`Problem`'s product, as `[groups * splits, m, n]`. No ids stand for the first matrix."""
    half_block = problem.format.block_size // 2

    def kernel(
        word_refs: Mapping[str, Ref], x_refs: Activations, ids_ref: Ref, y_ref: Ref, sums_ref: Ref
    ) -> None:
        tile, result, program_n, phase, thread = map(pl.program_id, range(5))
        (group, split), (along_n, along_k, share) = _divmod(result, t.splits), _place(t, thread)
        matrix = jnp.int32(0) if ids_ref is None else ids_ref[group]
        corner = tile * t.tile_m, program_n * t.block_n

        def add_block(block: jax.Array, acc: jax.Array) -> jax.Array:
            refs = {name: ref.at[lax.max(matrix, 0)] for name, ref in word_refs.items()}
            row = corner[1] + along_n * t.tile_n
            w = microkernel.decode(load_block(problem.format, refs, row, t.tile_n, block))
            rows = pl.ds(corner[0], t.tile_m)
            inputs = jax.tree.map(lambda ref: ref[group, rows, block], x_refs.prepared)
            if x_refs.pairs is not None:
                pairs = x_refs.pairs[group, :, pl.ds(block * half_block, half_block)]
                inputs = Tile(pairs, corner[0], share, inputs)
            return microkernel.accumulate(acc, inputs, w)

        def multiply() -> None:
            zeros = jnp.zeros((t.kept, t.tile_n), jnp.float32)
            acc = _sum_over_blocks(problem, t, split * t.slices + along_k, add_block, zeros)
            rows, columns = pl.ds(share * t.kept, t.kept), pl.ds(along_n * t.tile_n, t.tile_n)
            sums_ref[along_k, rows, columns] = acc

        def add_up() -> None:
            _add_up(t, sums_ref, y_ref.at[result], corner, thread)

        pl.when(matrix >= 0)(lambda: lax.switch(phase, [multiply, add_up]))

    dtype = problem.result_dtype if t.splits == 1 else jnp.float32
    return launch(
        kernel,
        jax.ShapeDtypeStruct((problem.groups * t.splits, problem.m, problem.n), dtype),
        grid=(*t.programs(problem), 2, t.threads),
        scratch_shapes=[scratch((t.slices, t.tile_m, t.block_n))],
    )(words, x, ids)


def _sum_over_blocks(
    problem: Problem,
    t: Tiling,
    own: jax.Array,
    add_block: Callable[[jax.Array, jax.Array], jax.Array],
    acc: jax.Array,
) -> jax.Array:
    """Slice number `own` of a sum. The slices take turns, with `depth` blocks each."""
    slices = t.splits * t.slices
    turns, left = divmod(problem.blocks, slices * t.depth)

    def add_blocks(first: jax.Array, count: int, acc: jax.Array) -> jax.Array:
        return lax.fori_loop(0, count, lambda i, acc: add_block(first + i, acc), acc, unroll=True)

    def take_turn(turn: jax.Array, acc: jax.Array) -> jax.Array:
        return add_blocks((turn * slices + own) * t.depth, t.depth, acc)

    acc = lax.fori_loop(0, turns, take_turn, acc) if turns else acc
    each, odd = divmod(left, slices)
    acc = add_blocks(problem.blocks - left + own * each, each, acc) if each else acc
    if not odd:
        return acc
    # A tensor core needs all its lanes, so those that have no block left go along.
    last = lax.min(problem.blocks - odd + own, problem.blocks - 1)
    return jnp.where(own < odd, add_block(last, acc), acc)


def _add_up(
    t: Tiling, sums_ref: Ref, y_ref: Ref, corner: tuple[jax.Array, jax.Array], thread: jax.Array
) -> None:
    """Writes a thread's part of the program's results. The order of each sum is fixed."""
    (m, n), in_row = y_ref.shape, t.block_n // _STORED_TOGETHER
    rows = min(t.tile_m, m)

    @pl.loop(0, pl.cdiv(rows * in_row, t.threads))
    def _(turn: jax.Array) -> None:
        row, column = _divmod(turn * t.threads + thread, in_row)
        column *= _STORED_TOGETHER
        y_row, y_column = corner[0] + row, corner[1] + column

        @pl.when((row < rows) & (y_row < m) & (y_column < n))
        def _() -> None:
            total = sums_ref[:, row, pl.ds(column, _STORED_TOGETHER)].sum(0)
            y_ref[y_row, pl.ds(y_column, _STORED_TOGETHER)] = total.astype(y_ref.dtype)
