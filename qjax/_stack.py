"""Stacks of weights, and views of them that copy nothing."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats.qarray import QArray, materialize, single_view


def stack(ws: Iterable[QArray]) -> QArray:
    """Weights of one format and shape along a new first axis, like `jnp.stack`."""
    ws = list(ws)
    if not ws:
        raise ValueError("stack needs at least one QArray.")
    first = ws[0]
    for position, w in enumerate(ws):
        if not isinstance(w, QArray):
            raise TypeError(
                f"stack takes QArrays, but item {position} is a {type(w).__name__}. Use jnp.stack "
                "for plain arrays."
            )
        if (w.format, w.shape) != (first.format, first.shape):
            raise ValueError(
                f"A stack has one format and shape, but item 0 is {first!r} and item {position} "
                f"is {w!r}. Keep these in a list, or requantize with qjax.quantize."
            )
    ws = [materialize(w) for w in ws]
    if len({w._structure for w in ws}) > 1:
        raise ValueError("These weights are sharded differently. Stack first, then qjax.shard.")
    return jax.tree.map(lambda *words: jnp.stack(words), *ws)


def view(w: QArray, index: Any) -> QArray:
    """`w[index]` for a stack and one int32, which is clamped as JAX clamps any index."""
    w = single_view(w)
    size, depth = len(w), w._structure.indexed_axes
    arrays = jnp if isinstance(index, jax.Array) else np
    index = arrays.clip(arrays.where(index < 0, index + size, index), 0, size - 1)
    if depth:
        index = w._index * size + index
    structure = dataclasses.replace(w._structure, indexed_axes=depth + 1)
    return QArray(structure, w._words, index)
