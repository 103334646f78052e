"""For a Pallas kernel of your own that reads a QArray."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl

from qjax.formats.qarray import QArray
from qjax.formats.qarray.checks import refuse_gradient
from qjax.formats.qarray.floats import float_leaves
from qjax.formats.qarray.layout import TILE, stored_shape
from qjax.formats.qarray.views import is_whole_matrix, leaves_by_field
from qjax.pallas import gemm
from qjax.pallas.microkernels.floats import FloatMicrokernel

__all__ = ["block_spec", "decode"]

_NO_GRADIENT = (
    "A kernel of your own has no gradient for the scales of its weights. Use qjax.qmatmul, or give "
    "block_spec and the kernel jax.lax.stop_gradient(w)."
)


def block_spec(w: QArray, rows: int, index_map: Callable[..., Any]) -> Any:
    """The entry of `in_specs` that hands a kernel `rows` whole rows of the matrix `w`.

    `index_map` takes the program ids and returns the number of the block of rows.
    """
    if not is_whole_matrix(w):
        raise ValueError(
            f"block_spec takes one whole matrix, not a stack, a view or shards, and got {w!r}. "
            "Call vmap or scan over a stack, or shard_map over shards."
        )
    if rows < 1 or rows % TILE:
        raise ValueError(f"Rows are stored in tiles of {TILE}, so rows={rows} must be a multiple.")
    if leaves := float_leaves(w):
        refuse_gradient(leaves, _NO_GRADIENT)

    def spec(words: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((rows // TILE, *words.shape[1:]), lambda *ids: (index_map(*ids), 0, 0))

    return jax.tree.map(spec, w)


def decode(w_ref: QArray, block: int | jax.Array) -> jax.Array:
    """Within a kernel: block number `block` along K, as float32 `[block_size, rows]`.

    `w_ref` is what `block_spec` delivers. The result is transposed, ready for `x @ decode(...)`.
    """
    format, refs = w_ref.format, leaves_by_field(w_ref)
    rows = stored_shape(format, refs)[-2]
    words = gemm.load_block(format, refs, 0, rows, block)
    weights = FloatMicrokernel(format).decode(words)
    if leaves := [ref[0] for ref in float_leaves(w_ref).values()]:  # Given without `block_spec`.
        weights, _ = refuse_gradient((weights, leaves), _NO_GRADIENT)
    return weights
