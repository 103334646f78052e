"""The dequant-GEMM, in Pallas, for any format and any microkernel.

A lane owns a weight row. A few rows of x times a subgroup of weight rows make a tile of
accumulators in registers. If x has only one such tile, weights are decoded straight into the
product. Otherwise each panel of them is decoded once, into scratch memory, for all the tiles.

A program goes through its tiles in a loop. In `gemm_simt.py`, each has a thread of its own.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from qjax._compat.kernels import scratch_type
from qjax.formats.format import Format
from qjax.formats.qarray.layout import TILE, Words, words_of_blocks
from qjax.pallas.microkernels import NO_FEATURES, Features, Microkernel
from qjax.pallas.problem import Problem

Ref = Any
Launch = Callable[..., Callable[..., Any]]  # Has the signature of `pl.pallas_call`.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Sizes that divide a problem.

    Attributes:
      tile_m, lanes: the rows of x and of w in a tile of accumulators.
      tiles_m, subgroups: how many of those one program takes.
      programs_m: programs along x. x is padded to fill them.
      depth: blocks in a panel.
      features: of the device that they are for.
    """

    tile_m: int
    lanes: int
    tiles_m: int
    subgroups: int
    programs_m: int
    depth: int
    features: Features = NO_FEATURES

    @property
    def block_m(self) -> int:
        return self.tiles_m * self.tile_m

    @property
    def block_n(self) -> int:
        return self.subgroups * self.lanes

    @property
    def padded_m(self) -> int:
        return self.programs_m * self.block_m


def scratch(shape: tuple[int, ...], dtype: Any = jnp.float32) -> Any:
    return scratch_type(shape, dtype)


def load_block(
    format: Format, refs: Mapping[str, Ref], first_row: Any, rows: int, block: Any
) -> dict[str, jax.Array]:
    """One block's words, `[field.words, rows]`, from refs to `[tiles, words along K, TILE]`."""
    tiles = pl.ds(lax.div(first_row, TILE), pl.cdiv(rows, TILE))
    lanes = pl.ds(lax.rem(first_row, TILE), rows) if rows < TILE else slice(None)
    words = {}
    for field in format.fields:
        along_k = words_of_blocks(field, block, 1)
        words[field.name] = refs[field.name][tiles, along_k, lanes].swapaxes(0, 1).reshape(-1, rows)
    return words


def prepared_types(
    problem: Problem, tiling: Tiling, microkernel: Microkernel
) -> tuple[list[Any], Any]:
    """The leaves of a prepared tile of x, each `[blocks, tile_m, ...]`, and their structure."""
    shape = problem.blocks, tiling.tile_m, problem.format.block_size
    blocks = jax.ShapeDtypeStruct(shape, jnp.float32)
    return jax.tree.flatten(jax.eval_shape(jax.vmap(microkernel.prepare), blocks))


def prepare_row(
    problem: Problem,
    microkernel: Microkernel,
    row_ref: Ref,
    part_refs: Sequence[Ref],
    row: jax.Array,
) -> None:
    """Fills one row of a prepared tile from `[1, k]`."""
    size = problem.format.block_size

    @pl.loop(0, problem.blocks)
    def _(block: jax.Array) -> None:
        values = microkernel.prepare(row_ref[:, pl.ds(block * size, size)])
        for ref, value in zip(part_refs, jax.tree.leaves(values), strict=True):
            ref[block, pl.ds(row, 1)] = value


def prepare_by_kernel(
    problem: Problem, tiling: Tiling, microkernel: Microkernel, launch: Launch, x: jax.Array
) -> Any:
    """Each tile and block of x, prepared, as `[groups, tiles, blocks, tile_m, ...]`."""
    outer = problem.groups, tiling.programs_m * tiling.tiles_m
    parts, structure = prepared_types(problem, tiling, microkernel)

    def kernel(x_ref: Ref, *part_refs: Ref) -> None:
        @pl.loop(0, tiling.tile_m)
        def _(row: jax.Array) -> None:
            prepare_row(problem, microkernel, x_ref.at[pl.ds(row, 1)], part_refs, row)

    def spec(shape: tuple[int, ...]) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, *shape), lambda g, i: (g, i, *(0 for _ in shape)))

    call = launch(
        kernel,
        [jax.ShapeDtypeStruct(outer + part.shape, part.dtype) for part in parts],
        grid=outer,
        in_specs=[pl.BlockSpec((None, tiling.tile_m, problem.k), lambda g, i: (g, i, 0))],
        out_specs=[spec(part.shape) for part in parts],
    )
    return jax.tree.unflatten(structure, call(x))


def forward(
    problem: Problem,
    tiling: Tiling,
    microkernel: Microkernel,
    launch: Launch,
    words: Words,
    activations: Any,
    ids: jax.Array | None,
) -> jax.Array:
    """`Problem`'s product, of x as it was prepared. No ids stand for the first matrix.

    The result is `[groups, padded_m, n or more]`.
    """
    format, t = problem.format, tiling
    programs_n = pl.cdiv(problem.n, t.block_n)

    def kernel(word_refs: Mapping[str, Ref], x_refs: Any, ids_ref: Ref, y_ref: Ref) -> None:
        first_row = pl.program_id(2) * t.block_n
        matrix = jnp.int32(0) if ids_ref is None else ids_ref[pl.program_id(0)]

        def weights(subgroup: jax.Array, block: jax.Array) -> Any:
            chosen = lax.max(matrix, jnp.int32(0))
            refs = {name: ref.at[chosen] for name, ref in word_refs.items()}
            row = first_row + subgroup * t.lanes
            return microkernel.decode(load_block(format, refs, row, t.lanes, block))

        def inputs(tile: jax.Array | int, block: jax.Array) -> Any:
            return jax.tree.map(lambda ref: ref[tile, block], x_refs)

        def write(tile: jax.Array | int, subgroup: jax.Array, acc: jax.Array) -> None:
            y_ref[pl.ds(tile * t.tile_m, t.tile_m), pl.ds(subgroup * t.lanes, t.lanes)] = acc

        def decode_in_place(subgroup: jax.Array) -> None:
            def add_block(block: jax.Array, acc: jax.Array) -> jax.Array:
                return microkernel.accumulate(acc, inputs(0, block), weights(subgroup, block))

            zeros = jnp.zeros((t.tile_m, t.lanes), jnp.float32)
            write(0, subgroup, lax.fori_loop(0, problem.blocks, add_block, zeros))

        if t.tiles_m == 1:
            multiply = functools.partial(pl.loop(0, t.subgroups), decode_in_place)
        else:
            operands = problem, t, microkernel, inputs, weights, write
            multiply = functools.partial(decode_by_panels, *operands, t.tiles_m, t.tiles_m)
        pl.when(matrix >= 0)(multiply)

    def x_spec(array: jax.Array) -> pl.BlockSpec:
        block = (None, t.tiles_m, *array.shape[2:])
        return pl.BlockSpec(block, lambda g, i, j: (g, i, *(0 for _ in block[2:])))

    shape = problem.groups, t.padded_m, programs_n * t.block_n
    return launch(
        kernel,
        jax.ShapeDtypeStruct(shape, jnp.float32),
        grid=(problem.groups, t.programs_m, programs_n),
        in_specs=[
            dict.fromkeys(words, pl.BlockSpec()),
            jax.tree.map(x_spec, activations),
            None if ids is None else pl.BlockSpec(),
        ],
        out_specs=pl.BlockSpec((None, t.block_m, t.block_n), lambda g, i, j: (g, i, j)),
    )(words, activations, ids)


# (tile of x or subgroup of w, block) -> a microkernel's operand
Reader = Callable[[Any, jax.Array], Any]


def decode_by_panels(
    problem: Problem,
    t: Tiling,
    microkernel: Microkernel,
    inputs: Reader,
    weights: Reader,
    write: Callable[[jax.Array, jax.Array, jax.Array], None],
    tiles: jax.Array | int,
    most_tiles: int,
) -> None:
    """A program's result with so many `tiles` of x. `write` gets each by its tile and subgroup."""
    one_block = {
        field.name: jax.ShapeDtypeStruct((field.words, t.lanes), field.word_dtype)
        for field in problem.format.fields
    }
    parts, structure = jax.tree.flatten(jax.eval_shape(microkernel.decode, one_block))

    def for_each_tile(body: Callable[[jax.Array, jax.Array], None]) -> None:
        @pl.loop(0, tiles)
        def _(tile: jax.Array) -> None:
            pl.loop(0, t.subgroups)(functools.partial(body, tile))

    def run(acc_ref: Ref, *panel: Ref) -> None:
        @for_each_tile
        def clear(tile: jax.Array, subgroup: jax.Array) -> None:
            acc_ref[tile, subgroup] = jnp.zeros((t.tile_m, t.lanes), jnp.float32)

        @pl.loop(0, problem.blocks // t.depth)
        def add_panel(number: jax.Array) -> None:
            first = number * t.depth

            @pl.loop(0, t.subgroups)
            def fill(subgroup: jax.Array) -> None:
                @pl.loop(0, t.depth)
                def _(block: jax.Array) -> None:
                    values = jax.tree.leaves(weights(subgroup, first + block))
                    for ref, value in zip(panel, values, strict=True):
                        ref[subgroup, block] = value

            @for_each_tile
            def multiply(tile: jax.Array, subgroup: jax.Array) -> None:
                def add_block(block: jax.Array, acc: jax.Array) -> jax.Array:
                    decoded = jax.tree.unflatten(structure, [ref[subgroup, block] for ref in panel])
                    return microkernel.accumulate(acc, inputs(tile, first + block), decoded)

                acc_ref[tile, subgroup] = lax.fori_loop(
                    0, t.depth, add_block, acc_ref[tile, subgroup]
                )

        for_each_tile(lambda tile, subgroup: write(tile, subgroup, acc_ref[tile, subgroup]))

    pl.run_scoped(
        run,
        scratch((most_tiles, t.subgroups, t.tile_m, t.lanes)),
        *[scratch((t.subgroups, t.depth, *part.shape), part.dtype) for part in parts],
    )
