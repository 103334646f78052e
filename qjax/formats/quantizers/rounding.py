"""Quantizers that take the scale from the extremes and round: ggml's and oneDNN's, to the bit."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.quantizers.common import extreme, float16_bits, reciprocal


def _rounded(value: jax.Array) -> jax.Array:
    """Keeps XLA from merging the operation that made `value` with the next, which moves ties."""
    return jnp.where(value == value, value, jnp.nan)


def _divide(value: jax.Array, constant: float) -> jax.Array:
    """A true division, where XLA would multiply by a rounded reciprocal."""
    return _rounded(value / lax.optimization_barrier(np.float32(constant)))


def centred(weights: jax.Array, zero: int) -> dict[str, jax.Array]:
    """The weight of the largest magnitude gets code 0, of `2 * zero` codes."""
    d = (extreme(weights, -1) + 0.0) / -zero
    codes = _rounded(weights * reciprocal(d)) + (zero + 0.5)
    return {"d": float16_bits(d), "codes": jnp.clip(codes, 0, 2 * zero - 1).astype(jnp.int32)}


def spanning(weights: jax.Array, max_code: int) -> dict[str, jax.Array]:
    """The smallest weight gets code 0, and the largest `max_code`."""
    low = weights.min(-1, keepdims=True)
    d = _divide(weights.max(-1, keepdims=True) - low, max_code)
    codes = jnp.clip(_rounded((weights - low) * reciprocal(d)) + 0.5, 0, max_code)
    return {"d": float16_bits(d), "m": float16_bits(low), "codes": codes.astype(jnp.int32)}


def signed_bytes(weights: jax.Array, importance: jax.Array | None) -> dict[str, jax.Array]:
    """The largest magnitude becomes 127."""
    d = _divide(jnp.abs(weights).max(-1, keepdims=True), 127)
    codes = lax.round(_rounded(weights * reciprocal(d)), lax.RoundingMethod.AWAY_FROM_ZERO)
    return {"d": float16_bits(d), "codes": codes.astype(jnp.int32) + 128}


def per_row(weights: jax.Array, importance: jax.Array | None, *, zero: int) -> dict[str, jax.Array]:
    """The largest magnitude in a row becomes `zero - 1`."""
    scale = _divide(jnp.abs(weights).max((1, 2), keepdims=True), zero - 1)
    # Hides that the divisor is the same along the row, or XLA would multiply by its reciprocal.
    divisor = jnp.where((scale == 0) | (weights == 0), 1, scale)
    codes = lax.round(weights / divisor, lax.RoundingMethod.AWAY_FROM_ZERO)
    return {
        "scale": lax.bitcast_convert_type(scale, jnp.int32),
        "codes": jnp.clip(codes, -zero, zero - 1).astype(jnp.int32) + zero,
    }


def halves(
    weights: jax.Array, importance: jax.Array | None, *, dtype: type
) -> dict[str, jax.Array]:
    """Each weight becomes the nearest 16-bit float."""
    bits = lax.bitcast_convert_type(weights.astype(dtype), jnp.uint16).astype(jnp.int32)
    return {"low": bits, "high": bits >> 8}
