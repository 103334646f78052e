"""The kernel that only decodes: a chunk of weights, for a dense product to take."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from qjax.formats.field import QUAD
from qjax.formats.format import Format
from qjax.formats.qarray.layout import Words, stored_shape
from qjax.pallas.gemm import Launch, Ref, load_block
from qjax.pallas.gemm_simt import PROGRAM_AXES
from qjax.pallas.microkernels.floats import FloatMicrokernel

RUN = 32  # Columns that a thread decodes: the smallest block, which keeps the code short.
LANES = 4  # Adjacent rows that a thread decodes, and stores at once.
_RUNS_TOGETHER = 4


class Chunk(NamedTuple):
    """The size of a chunk. Rows are a multiple of `LANES` times the subgroup, columns of `RUN`."""

    matrices: int
    columns: int
    rows: int


def dequantize(
    format: Format,
    chunk: Chunk,
    cuts_columns: bool,
    dtype: Any,
    subgroup_size: int,
    launch: Launch,
    ids: jax.Array,
    part: jax.Array,
    words: Words,
    before: jax.Array | None,
) -> jax.Array:
    """The weights of the matrices `ids`, in the shape `chunk`.

    The matrices are cut into such chunks along one axis, and `part` says which this is. What lies
    past an edge repeats weights from within it. The result takes the place of `before`, if there is
    one, and a negative id leaves that matrix as it was.
    """
    together = math.gcd(_RUNS_TOGETHER, chunk.columns // RUN)
    block_n, runs = LANES * subgroup_size, format.block_size // RUN
    _, n, k = stored_shape(format, words)
    extent = (k, chunk.columns) if cuts_columns else (n, chunk.rows)

    def kernel(
        ids_ref: Ref, part_ref: Ref, word_refs: Mapping[str, Ref], _: Ref, w_ref: Ref
    ) -> None:
        j, matrix, i, thread = map(pl.program_id, (0, 1, 2, 4))
        run, lane = lax.div(thread, subgroup_size), lax.rem(thread, subgroup_size)
        number = lax.min(lax.max(part_ref[0], 0), pl.cdiv(*extent) - 1)
        place = number * (chunk.columns // RUN * cuts_columns) + i * together + run
        row = number * (chunk.rows * (not cuts_columns)) + j * block_n + lane * LANES

        @pl.when(ids_ref[matrix] >= 0)
        def decode() -> None:
            refs = {name: ref.at[lax.max(ids_ref[matrix], 0)] for name, ref in word_refs.items()}
            weights = FloatMicrokernel(format).decode(
                load_block(format, refs, row, LANES, lax.div(place, runs))
            )
            weights = lax.dynamic_slice_in_dim(
                weights, lax.rem(place, runs) * RUN, RUN, allow_negative_indices=False
            )
            w_ref[pl.ds(run * RUN, RUN), pl.ds(lane * LANES, LANES)] = weights.astype(dtype)

    programs = chunk.rows // block_n, chunk.matrices, chunk.columns // RUN // together
    return launch(
        kernel,
        jax.ShapeDtypeStruct(chunk, dtype),
        grid=(*programs, 1, together * subgroup_size),
        out_specs=pl.BlockSpec((None, together * RUN, block_n), lambda j, g, i, *_: (g, i, j)),
        input_output_aliases={} if before is None else {2 + len(words): 0},
    )(ids, part, words, before)


def first_quad(format: Format, launch: Launch, words: Words) -> jax.Array:
    """The shortest kernel that has all of a format's decode."""

    def kernel(word_refs: Mapping[str, Ref], w_ref: Ref) -> None:
        w_ref[...] = FloatMicrokernel(format).decode(load_block(format, word_refs, 0, 1, 0))[:QUAD]

    result = jax.ShapeDtypeStruct((QUAD, 1), jnp.float32)
    return launch(kernel, result, grid=(1,) * (1 + PROGRAM_AXES))(words)
