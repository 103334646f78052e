"""The roundings of x that `activations=` names."""

import jax
import jax.numpy as jnp
from jax import lax

INT8_MAX = 127
_SMALLEST_PEAK = 1e-35  # Below it, the scale would be subnormal and its inverse overflow.
_ROUNDER = 1.5 * 2**23  # Adding it to a whole float32 leaves that number in the low 22 bits.


def peak_of(x: jax.Array) -> jax.Array:
    """The largest magnitude along the last axis. A NaN or an infinity ends up here."""
    return jnp.max(jnp.abs(x), axis=-1, keepdims=True)


def int8_scale(peak: jax.Array) -> jax.Array:
    return jnp.maximum(peak, _SMALLEST_PEAK) * (1 / INT8_MAX)


def int8_codes(x: jax.Array, peak: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """Symmetric int8 codes (as floats) of float32 `x`, and a scale for its last axis."""
    peak = peak_of(x) if peak is None else peak
    inverse = INT8_MAX / jnp.maximum(peak, _SMALLEST_PEAK)
    return lax.round(x * inverse, lax.RoundingMethod.TO_NEAREST_EVEN), int8_scale(peak)


def power_of_two_in(x: jax.Array) -> jax.Array:
    """The largest that is at most float32 `x`. Of a NaN, it is infinity."""
    exponent = lax.bitcast_convert_type(x, jnp.int32) & 0x7F800000
    return lax.bitcast_convert_type(exponent, jnp.float32)


def as_int32(whole: jax.Array) -> jax.Array:
    """Small whole floats as integers, without the checks that a conversion has."""
    return (lax.bitcast_convert_type(whole + _ROUNDER, jnp.int32) << 10) >> 10


def byte_range(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of x that has `Problem.zero_point`: a scale and a shift, for its last axis.

    `x / scale - shift` is exactly an int8. A NaN ends up in the shift.
    """
    low = jnp.minimum(jnp.min(x, axis=-1, keepdims=True), 0)
    high = jnp.maximum(jnp.max(x, axis=-1, keepdims=True), 0)
    scale = jnp.maximum(power_of_two_in(high * 0.5 - low * 0.5) * 2.0**-6, 2.0**-126)
    return scale, low * (1 / scale) + 128


def round_to_int8(x: jax.Array, block_size: int) -> jax.Array:
    """The float32 values that x stands for with an int8 scale for each block of the weights."""
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], x.shape[-1] // block_size, block_size)
    codes, scale = int8_codes(blocks)
    return (codes * scale).reshape(x.shape)
