"""Per-row int4 weights to and from the packings of Arm's KleidiAI micro-kernels.

Rows come in groups of `nr`, with K padded by zeros to a multiple of 32. A group holds its rows'
signed nibbles, interleaved, and then `int32 sums[nr]`, `float32 scales[nr]`, `float32 bias[nr]`.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.typing import ArrayLike

from qjax.formats.qarray import QArray
from qjax.formats.qarray.convert import as_bytes, from_bytes, to_bytes

__all__ = ["pack", "unpack"]

_BLOCK = 32


class _Packing(NamedTuple):
    """What a layout and its parameters come to.

    Attributes:
      distance: along K, from the weight in a byte's low nibble to that in its high one.
      factor: the kernels leave a code in a byte's high nibble, so it counts this many times over.
      repeats_last_row: to fill the last group, which otherwise gets zeros.
      run: bytes of one row before the next row's turn.
      rows: in a group.
    """

    distance: int
    factor: int
    repeats_last_row: bool
    run: int
    rows: int

    def group(self, k: int) -> np.dtype[Any]:
        runs = (k + -k % _BLOCK) // 2 // self.run
        columns = [("sum", "<i4"), ("scale", "<f4"), ("bias", "<f4")]
        return np.dtype(
            [("codes", "u1", (runs, self.rows, self.run)), *((*c, (self.rows,)) for c in columns)]
        )


def pack(
    w: QArray, bias: ArrayLike | None = None, *, layout: str, nr: int, kr: int, sr: int
) -> np.ndarray:
    """The bytes, as NumPy uint8, that KleidiAI's packer makes of an int4 matrix and its bias.

    `layout` is "s16s0" or "s1s0". `nr`, `kr` and `sr` are the micro-kernel's own.
    """
    packing = _packing(layout, nr, kr, sr)
    if not isinstance(w, QArray) or w.format.name != "int4" or w.ndim != 2:
        kind = repr(w) if isinstance(w, QArray) else type(w).__name__
        raise TypeError(f"pack takes one int4 matrix, not {kind}. Use qjax.quantize(w, 'int4').")
    n, k = w.shape
    bias = np.zeros(n, np.float32) if bias is None else np.asarray(bias, np.float32)
    if bias.shape != (n,):
        raise ValueError(
            f"For w of shape {w.shape}, bias must have shape {(n,)}, not {bias.shape}."
        )

    scales, pairs = np.split(to_bytes(w), [w.format.header_bytes], axis=1)
    nibbles = np.pad(_split_bytes(pairs, distance=1)[:, :k], ((0, 0), (0, -k % _BLOCK)))
    by_row = {
        "codes": _join_nibbles(nibbles, packing.distance),
        "sum": _sums(nibbles) * packing.factor,
        "scale": scales.view("<f4")[:, 0] / packing.factor,
        "bias": bias,
    }
    groups = np.zeros(pl.cdiv(n, nr), packing.group(k))
    for name, values in by_row.items():
        target = np.moveaxis(groups[name], 2, 1) if name == "codes" else groups[name]
        filler = values[-1:] if packing.repeats_last_row else np.zeros_like(values[-1:])
        target[...] = np.concatenate([values, filler.repeat(-n % nr, 0)]).reshape(target.shape)
    return groups.view(np.uint8)


def unpack(
    packed: Any, *, shape: Sequence[int], layout: str, nr: int, kr: int, sr: int
) -> tuple[QArray, jax.Array]:
    """The int4 matrix of `shape`, `(N, K)`, and the bias: the inverse of `pack`."""
    packing = _packing(layout, nr, kr, sr)
    shape = tuple(map(operator.index, shape))
    if len(shape) != 2 or shape[0] < 0 or shape[1] < 1:
        raise ValueError(f"shape must be (N, K), not {shape}.")
    n, k = shape
    data, group = as_bytes(packed).ravel(), packing.group(k)
    if data.size != (size := pl.cdiv(n, nr) * group.itemsize):
        raise ValueError(
            f"Weights of shape {shape} pack to {size} bytes with nr={nr}, not {data.size}."
        )

    groups = data.view(group)
    pairs = np.moveaxis(groups["codes"], 2, 1).reshape(len(groups) * nr, (k + -k % _BLOCK) // 2)
    nibbles = _split_bytes(pairs[:n], packing.distance)
    sums, scales, bias = (groups[name].flatten()[:n] for name in ("sum", "scale", "bias"))
    if nibbles[:, k:].any() or (sums != _sums(nibbles) * packing.factor).any():
        raise ValueError(
            f"These bytes are not weights of shape {shape} packed with layout={layout!r}, nr={nr}, "
            f"kr={kr} and sr={sr}: the rows' stored sums, or the zeros after K, do not match."
        )
    scale_bytes = (scales * packing.factor)[:, np.newaxis].view(np.uint8)
    raw = np.hstack([scale_bytes, _join_nibbles(nibbles[:, : k + k % 2], distance=1)])
    return from_bytes(raw, "int4", shape=shape), jnp.asarray(bias)


def _packing(layout: str, nr: int, kr: int, sr: int) -> _Packing:
    nr, kr, sr = map(operator.index, (nr, kr, sr))
    if min(nr, kr, sr) < 1:
        raise ValueError(f"nr, kr and sr must be positive, not {nr}, {kr} and {sr}.")
    if layout == "s16s0":
        divisor, packing = sr, _Packing(16, 16, True, kr // sr, nr)
    elif layout == "s1s0":
        divisor, packing = 2, _Packing(1, 1, False, kr // 2, nr)
    else:
        raise ValueError(f"layout must be 's16s0' or 's1s0', not {layout!r}.")
    if kr % divisor or _BLOCK // 2 % packing.run:
        raise ValueError(
            f"In {layout} rows interleave every kr / {divisor} bytes, which must be 1, 2, 4, 8 or "
            f"16, but kr = {kr}."
        )
    return packing


def _split_bytes(pairs: np.ndarray, distance: int) -> np.ndarray:
    rows, count = pairs.shape
    pairs = pairs.reshape(rows, count // distance, distance)
    return np.stack([pairs & 15, pairs >> 4], axis=2).reshape(rows, 2 * count)


def _join_nibbles(nibbles: np.ndarray, distance: int) -> np.ndarray:
    rows, count = nibbles.shape
    nibbles = nibbles.reshape(rows, count // 2 // distance, 2, distance)
    return (nibbles[:, :, 0] | (nibbles[:, :, 1] << 4)).reshape(rows, count // 2)


def _sums(nibbles: np.ndarray) -> np.ndarray:
    return ((nibbles ^ 8).view(np.int8) - 8).sum(axis=1, dtype=np.int32)
