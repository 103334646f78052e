"""For a Pallas kernel of your own that reads a QArray."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl

from qjax.formats.layout import TILE
from qjax.formats.qarray import QArray
from qjax.pallas import matmul
from qjax.pallas.steps import FloatStep

__all__ = ["block_spec", "decode"]


def block_spec(w: QArray, rows: int, index_map: Callable[..., Any]) -> Any:
    """The entry of `in_specs` that hands a kernel `rows` whole rows of the matrix `w`.

    `index_map` takes the program ids and returns the number of the block of rows.
    """
    if w.ndim != 2 or w._structure.indexed_axes or w.shape[0] != w._structure.segment_rows:
        raise ValueError(
            f"block_spec takes one whole matrix, not a stack, a view or shards, and got {w!r}. "
            "Call vmap or scan over a stack, or shard_map over shards."
        )
    if rows < 1 or rows % TILE:
        raise ValueError(f"Rows are stored in tiles of {TILE}, so rows={rows} must be a multiple.")

    def spec(words: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((rows // TILE, *words.shape[1:]), lambda *ids: (index_map(*ids), 0, 0))

    return jax.tree.map(spec, w)


def decode(w_ref: QArray, block: int | jax.Array) -> jax.Array:
    """Within a kernel: block number `block` along K, as float32 `[block_size, rows]`.

    `w_ref` is what `block_spec` delivers. The result is transposed, ready for `x @ decode(...)`.
    """
    format, refs = w_ref.format, w_ref._words
    rows = TILE * refs[format.fields[0].name].shape[0]
    words = matmul.load_block(format, refs, 0, rows, block)
    return FloatStep(format).decode(words)
