"""The search for affine formats, whose scales are any float and whose zero points are whole."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats.field import bits_of
from qjax.formats.quantizers.alphabets import Integers
from qjax.formats.quantizers.groups import Values, clamp, reciprocal
from qjax.formats.quantizers.search import Groups, Line, Search, best_of, spread

_ZERO_POINT_TURNS = 6  # The two whole numbers beside the best line's, and four improvements.


@dataclasses.dataclass(frozen=True)
class Floats:
    """A group's delta is `scale`, and any offset is `offset`."""

    dtype: np.dtype[Any]
    max_offset = math.inf

    def store(self, groups: Groups, line: Line) -> tuple[Line, Values]:
        stored = {"scale": _as_scale(line.delta, self.dtype)}
        if line.offset is not None:
            stored["offset"] = line.offset.astype(self.dtype)
        fields = {name: bits_of(value) for name, value in stored.items()}
        return Line(*(_value_of(bits, self.dtype) for bits in fields.values())), fields


@dataclasses.dataclass(frozen=True)
class _ZeroPoint:
    """A group's delta is `scale`, and its offset `-scale * zero`, for a code `zero`."""

    dtype: np.dtype[Any]
    max_code: int
    max_offset = 0.0

    def store(self, groups: Groups, line: Line) -> tuple[Line, Values]:
        assert line.offset is not None
        delta = jnp.maximum(line.delta, -line.offset / self.max_code)
        below = jnp.floor(clamp(-line.offset * reciprocal(delta), 0, self.max_code))

        def propose(number: jax.Array, best: Any) -> Any:
            zero = jnp.minimum(below + number.astype(jnp.float32), self.max_code)
            return jax.tree.map(
                lambda new, old: jnp.where(number < 2, new, old), (delta, zero), best
            )

        def judge(candidate: Any) -> Any:
            delta, zero = candidate
            codes, residuals, _ = groups.round(Line(delta, -delta * zero))
            along, length = (
                groups.total(residuals * (codes - zero)),
                groups.total((codes - zero) ** 2),
            )
            stretch = along * reciprocal(length)
            return groups.total(residuals**2) - stretch * along, (delta + stretch, zero)

        delta, zero = best_of(_ZERO_POINT_TURNS, propose, judge, (delta, below))
        scale = bits_of(_as_scale(delta, self.dtype))
        delta = _value_of(scale, self.dtype)
        return Line(delta, -delta * zero), {"scale": scale, "zero": zero.astype(jnp.int32)}


def _as_scale(delta: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """`delta` in `dtype`, where it is zero only if `delta` is."""
    smallest = float(jnp.finfo(dtype).smallest_subnormal)
    return (jnp.sign(delta) * jnp.maximum(abs(delta), smallest)).astype(dtype)


def _value_of(bits: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """By way of the bits, since XLA may skip a cast there and back."""
    return bits.astype(f"uint{8 * dtype.itemsize}").view(dtype).astype(jnp.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class AffineSearch:
    """The `Quantizer` of an affine format.

    Attributes:
      group_size: None for a whole row.
      shift: the field that each group has beside its scale: "zero", "offset" or None.
      planes: for each field of the codes, the place of its lowest bit.
    """

    bits: int
    group_size: int | None
    shift: str | None
    dtype: np.dtype[Any]
    planes: Mapping[str, int]

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        blocks = weights.shape
        if self.group_size is None:
            weights, importance = jax.tree.map(
                lambda a: a.reshape(len(a), 1, -1), (weights, importance)
            )
        values = self._search(self.group_size or weights.shape[-1])(weights, importance)
        codes = values.pop("codes").reshape(blocks)
        return values | {name: codes >> lowest for name, lowest in self.planes.items()}

    def _search(self, group_size: int) -> Search:
        # How many levels an extreme weight may lie inside or beyond the last one. The more weights
        # there are, the further out it is, and the more they gain if it is clipped.
        top = 2**self.bits - 1
        inward, outward = min(0.75, top / 8), max(1, math.log2(group_size) / 2 - 1.25)
        margins = (-inward, -inward / 2, *spread(0, outward, 4))
        if self.shift is None:
            middle = 2 ** (self.bits - 1)
            finer = (-inward, -inward / 2, *spread(0, outward, 10))
            peaks = [-middle - margin for margin in finer]
            peaks += [middle - 1 + margin for margin in margins if middle > 1]
            alphabet = Integers(-middle, middle - 1)
            return Search(
                group_size=group_size, alphabet=alphabet, scales=Floats(self.dtype), peaks=peaks
            )
        return Search(
            group_size=group_size,
            alphabet=Integers(0, top),
            scales=_ZeroPoint(self.dtype, top) if self.shift == "zero" else Floats(self.dtype),
            peaks=[top + margin for margin in margins],
            troughs=[-margin for margin in margins],
        )
