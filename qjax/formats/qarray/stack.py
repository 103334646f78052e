"""stack: weights along a new axis."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from qjax.formats.qarray.array import QArray
from qjax.formats.qarray.views import materialize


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
        if w.format is not first.format and w.format.name == first.format.name:
            raise ValueError(
                f"Items 0 and {position} have different declarations of {w.format.name!r}, which "
                "was registered again. Make them with the same one."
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
