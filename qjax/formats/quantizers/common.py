"""Arithmetic that the quantizers share."""

import jax
import jax.numpy as jnp
from jax import lax


def float16_bits(value: jax.Array) -> jax.Array:
    """The field that holds `value` as a float16."""
    return lax.bitcast_convert_type(value.astype(jnp.float16), jnp.uint16).astype(jnp.int32)


def reciprocal(value: jax.Array) -> jax.Array:
    """`1 / value`, or 0 for 0."""
    return jnp.where(value == 0, 0, 1 / value)


def extreme(values: jax.Array, axis: int) -> jax.Array:
    """The first value of the largest magnitude along `axis`, which is kept."""
    return jnp.take_along_axis(values, jnp.abs(values).argmax(axis, keepdims=True), axis)


def planes(name: str, values: jax.Array, low_bits: int | None, high: str) -> dict[str, jax.Array]:
    """`values` as one field, or as two if those above `low_bits` are kept apart."""
    return {name: values} if low_bits is None else {name: values, high: values >> low_bits}
