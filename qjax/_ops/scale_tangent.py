"""How a grouped product changes with the weights' scales, in plain JAX and so on any backend.

It is `x @ dw.T`, for the tangent `dw` of a chunk of tiles at a time. JAX transposes that into the
gradient: `dy.T @ x` for each chunk, contracted with the derivative of the chunk's decode.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from qjax._ops.call import Call
from qjax.formats.decode import decode_rows
from qjax.formats.derivative import differentiable
from qjax.formats.qarray.layout import TILE, Words, as_one_stack, stored_shape
from qjax.pallas.problem import Precision
from qjax.pallas.routing import in_padded_groups

_CHUNK_WEIGHTS = 1 << 22

# Keeps a function's operands for the backward pass, and nothing that it computes from them.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def scale_tangent(
    call: Call, x: jax.Array, ids: jax.Array, words: Words, tangents: Words
) -> jax.Array:
    """The float32 tangent of a product, from the `tangents` of some float leaves among `words`."""

    @_recomputed
    def run(x: jax.Array, ids: jax.Array, words: Words, tangents: Words) -> jax.Array:
        grouped = functools.partial(_of_groups, call, words, tangents)
        if not call.routing:
            return grouped(x, ids)
        # Each group costs a pass over its matrix, so they are as large as an average matrix's rows.
        size = pl.cdiv(len(ids), call.routing.choices)
        return in_padded_groups(grouped, call.routing, x, ids, call.transposed, size)

    return run(x, ids, words, tangents)


def _of_groups(
    call: Call, words: Words, tangents: Words, x: jax.Array, ids: jax.Array
) -> jax.Array:
    def of_group(group: Any) -> jax.Array:
        return _of_matrix(call, words, *group)

    picked = {name: as_one_stack(a).at[ids].get(mode="clip") for name, a in tangents.items()}
    return lax.map(of_group, (picked, x.astype(jnp.float32), ids))


def _of_matrix(
    call: Call, words: Words, tangents: Words, x: jax.Array, matrix: jax.Array
) -> jax.Array:
    assert call.format
    format = differentiable(call.format)
    *_, n, k = stored_shape(format, words)
    chunks = min(pl.cdiv(n * k, _CHUNK_WEIGHTS), n // TILE)
    size = pl.cdiv(n // TILE, chunks)
    precision = None if call.precision == Precision.DEFAULT else lax.Precision.HIGHEST

    def in_chunks(by_tile: jax.Array) -> jax.Array:
        padding = [(0, chunks * size - len(by_tile)), (0, 0), (0, 0)]
        return jnp.pad(by_tile, padding).reshape(chunks, size, *by_tile.shape[1:])

    @_recomputed
    def times_chunk(x: jax.Array, tiles: jax.Array, moving: Words) -> jax.Array:
        chunk = {
            name: as_one_stack(a).at[matrix, tiles].get(mode="clip") for name, a in words.items()
        }
        still = {name: chunk[name] for name in moving}
        _, dw = jax.jvp(lambda leaves: decode_rows(format, chunk | leaves), [still], [moving])
        axes = "tml,tkl->mk" if call.transposed else "mk,tkl->mtl"
        return jnp.einsum(axes, x, dw, precision=precision)

    tiles = jnp.arange(chunks * size, dtype=jnp.int32).reshape(chunks, size)
    items = tiles, jax.tree.map(in_chunks, tangents)
    if not call.transposed:
        y = lax.map(lambda item: times_chunk(x, *item), items)
        return lax.collapse(y.swapaxes(0, 1), 1)[:, :n]
    by_tile = x.reshape(len(x), n // TILE, TILE).swapaxes(0, 1)
    zeros = jnp.zeros_like(x, shape=(len(x), k))
    return lax.scan(
        lambda total, item: (total + times_chunk(*item), None), zeros, (in_chunks(by_tile), *items)
    )[0]
