"""Quantizers that take the scale from the extremes and round: ggml's and oneDNN's, to the bit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from qjax.formats.quantizers.alphabets import Integers
from qjax.formats.quantizers.groups import Values, clamp, extreme, float16_bits, reciprocal
from qjax.formats.quantizers.scales import Float16
from qjax.formats.quantizers.search import Search, spread


def _unfused(value: jax.Array) -> jax.Array:
    """Keeps XLA from merging the operation that made `value` with the next, which moves ties."""
    return jnp.where(value == value, value, jnp.nan)


def divide(values: jax.Array, divisor: jax.Array | float) -> jax.Array:
    """A true division. XLA would multiply by the reciprocal of a divisor that it sees repeated."""
    return _unfused(values / jnp.where(values == 0, 1.0, jnp.float32(divisor)))


def _round_half_away(value: jax.Array) -> jax.Array:
    """Exact, as the addend is the float just below a half. `lax.round` is not vectorized."""
    almost_half = np.nextafter(np.float32(0.5), np.float32(0))
    return (value + jnp.where(value < 0, -almost_half, almost_half)).astype(jnp.int32)


def _largest_magnitude(weights: jax.Array, axis: int | tuple[int, ...] = -1) -> jax.Array:
    return abs(extreme(weights, axis))


def _least(weights: jax.Array) -> jax.Array:
    """Each block's minimum, by way of integers, whose reduction XLA fuses with its producers."""

    def flip_negatives(bits: jax.Array) -> jax.Array:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    keys = flip_negatives(lax.bitcast_convert_type(weights, jnp.int32))
    return lax.bitcast_convert_type(flip_negatives(keys.min(-1, keepdims=True)), jnp.float32)


def _signed_as_first(magnitude: jax.Array, weights: jax.Array, among: jax.Array) -> jax.Array:
    """`magnitude`, with the sign of each block's first weight where `among` holds."""
    place = lax.broadcasted_iota(jnp.int32, weights.shape, 2)
    keys = jnp.where(among, 2 * place + jnp.signbit(weights).astype(jnp.int32), 1 << 16)
    return jnp.where((keys.min(-1, keepdims=True) & 1) == 1, -magnitude, magnitude)


@dataclasses.dataclass(frozen=True)
class Legacy:
    """The `Quantizer` of 4- and 5-bit blocks: ggml's rounding, or a search if given importance.

    Levels that start from 0 come with a minimum.
    """

    alphabet: Integers

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        if importance is not None:
            return self._search()(weights, importance)
        low, high = self.alphabet.low, self.alphabet.high
        if low < 0:
            largest = _largest_magnitude(weights)
            peak = _signed_as_first(largest, weights, (abs(weights) == largest) & (largest > 0))
            d = peak / low
            fields = {"d": float16_bits(d)}
        else:
            least = _least(weights)
            least = _signed_as_first(abs(least), weights, weights == least)  # Zeros have signs.
            weights = weights - least
            d = divide(_largest_magnitude(weights), high)
            fields = {"d": float16_bits(d), "m": float16_bits(least)}
        codes = clamp(_unfused(weights * reciprocal(d)) + (0.5 - low), 0, high - low)
        return fields | self.alphabet.fields(codes.astype(jnp.int32))

    def _search(self) -> Search:
        low, high = self.alphabet.low, self.alphabet.high
        if low < 0:
            peaks = spread(low - 1.25, low + 1.5, 12) + spread(high - 0.75, high + 0.75, 6)
            return Search(group_size=32, alphabet=self.alphabet, scales=Float16(), peaks=peaks)
        return Search(
            group_size=32,
            alphabet=self.alphabet,
            scales=Float16(),
            peaks=spread(high - 0.75, high + 1, 6),
            troughs=spread(-1, 0.75, 6),
        )


def signed_bytes(weights: jax.Array, importance: jax.Array | None) -> Values:
    """The largest magnitude in a block becomes 127."""
    d = divide(_largest_magnitude(weights), 127)
    codes = _round_half_away(_unfused(weights * reciprocal(d)))
    return {"d": float16_bits(d), "codes": codes + 128}


@dataclasses.dataclass(frozen=True)
class PerRow:
    """The `Quantizer` that makes the largest magnitude in a row `zero - 1`."""

    zero: int

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        scale = divide(_largest_magnitude(weights, (1, 2)), self.zero - 1)
        codes = _round_half_away(clamp(divide(weights, scale), -self.zero, self.zero - 1))
        return {"scale": lax.bitcast_convert_type(scale, jnp.int32), "codes": codes + self.zero}


@dataclasses.dataclass(frozen=True)
class Cast:
    """The `Quantizer` that rounds each weight to a 16-bit float."""

    dtype: DTypeLike

    def __call__(self, weights: jax.Array, importance: jax.Array | None) -> Values:
        bits = lax.bitcast_convert_type(weights.astype(self.dtype), jnp.uint16).astype(jnp.int32)
        return {"low": bits, "high": bits >> 8}
