"""Quantizers for codes that stand for floats, under a float32 scale."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats.field import bits_of, float32
from qjax.formats.format import Quantizer
from qjax.formats.quantizers.affine import Floats
from qjax.formats.quantizers.alphabets import Table
from qjax.formats.quantizers.groups import Values, clamp, extreme, reciprocal
from qjax.formats.quantizers.rounding import divide
from qjax.formats.quantizers.search import Search, spread

_LARGEST_E4M3, _LARGEST_E2M1 = 448, 6
_FLOAT32_EXPONENT = 0xFF << 23


def _in_groups(weights: jax.Array, group_size: int | None) -> jax.Array:
    """`[rows, blocks or 1, groups in one, weights]`."""
    rows, blocks, _ = weights.shape
    if group_size is None:
        return weights.reshape(rows, 1, 1, -1)
    return weights.reshape(rows, blocks, -1, group_size)


@dataclasses.dataclass(frozen=True)
class ScaledTable:
    """A group's largest magnitude is its scale, as in bitsandbytes. With importance, a search."""

    group_size: int
    levels: Sequence[float]

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        alphabet, top = Table(self.levels), max(map(abs, self.levels))
        if importance is not None:
            peaks = spread(-1.25 * top, -0.9 * top, 8) + spread(0.9 * top, 1.25 * top, 8)
            scales = Floats(np.dtype(np.float32))
            search = Search(
                group_size=self.group_size, alphabet=alphabet, scales=scales, peaks=peaks
            )
            return search(weights, importance)
        groups = _in_groups(weights, self.group_size)
        scale = abs(extreme(groups, -1)) / top
        _, fields = alphabet.nearest(groups * reciprocal(scale), jnp.ones_like(scale))
        return {"scale": bits_of(scale[..., 0]), "codes": fields["codes"].reshape(weights.shape)}


@dataclasses.dataclass(frozen=True)
class ScaledFloat8:
    """A group's largest magnitude becomes `dtype`'s, and weights round to nearest even."""

    group_size: int | None
    dtype: np.dtype[Any]

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        groups = _in_groups(weights, self.group_size)
        top = int(jnp.finfo(self.dtype).max)
        scale = divide(abs(extreme(groups, -1)), top)
        codes = bits_of(clamp(divide(groups, scale), -top, top).astype(self.dtype))
        return {"scale": bits_of(scale[..., 0]), "codes": codes.reshape(weights.shape)}


@dataclasses.dataclass(frozen=True)
class MicroscaledFloat8:
    """The smallest power of two under which no weight of a block is clipped is its scale."""

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        largest = bits_of(abs(extreme(weights, -1)))
        # E4M3 ends at 1.75 * 2**8. A larger mantissa than that carries into the exponent.
        exponent = jnp.maximum((largest - (8 << 23) + 0x1FFFFF) >> 23, 1)
        levels = weights * float32((254 - exponent) << 23)
        return {"exponent": exponent, "codes": bits_of(levels.astype(jnp.float8_e4m3fn))}


@dataclasses.dataclass(frozen=True)
class TernaryRows:
    """Each row becomes -1, 0 and 1 times its scale, by a few steps of Lloyd's algorithm."""

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        largest = abs(extreme(weights, (1, 2)))
        sizes = divide(abs(weights), largest)  # At most 1, so that their sum cannot overflow.
        mean = jnp.zeros_like(largest)
        for _ in range(4):
            is_kept = sizes > mean / 2
            count = is_kept.sum((1, 2), jnp.float32, keepdims=True)
            mean = divide(jnp.where(is_kept, sizes, 0).sum((1, 2), keepdims=True), count)
        codes = jnp.where(sizes > mean / 2, jnp.where(weights < 0, 0, 2), 1)
        return {"scale": bits_of(mean * largest), "codes": codes.astype(jnp.int32)}


@dataclasses.dataclass(frozen=True)
class UnderDivisor:
    """Stretches each row to the range of E2M1 codes under E4M3 scales, for `quantize`."""

    quantize: Quantizer

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        largest = abs(extreme(weights, (1, 2)))
        divisor = _LARGEST_E4M3 * _LARGEST_E2M1 / jnp.maximum(largest, 2.0**-100)
        return {**self.quantize(weights * divisor, importance), "divisor": bits_of(divisor)}


@dataclasses.dataclass(frozen=True)
class UnderRowScale:
    """Divides each row by a power of two, so that `quantize` meets weights of up to 1024."""

    quantize: Quantizer

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        power_of_two = float32(bits_of(extreme(weights, (1, 2))) & _FLOAT32_EXPONENT)
        scale = jnp.maximum(power_of_two, 2.0**-102) / 512
        return {**self.quantize(weights / scale, importance), "row_scale": bits_of(scale)}
