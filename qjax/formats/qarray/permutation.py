"""Values along K, to and from the order in which a QArray's columns are stored."""

import jax
import jax.numpy as jnp

from qjax.formats.qarray.layout import gathered


def permute(values: jax.Array, orders: jax.Array) -> jax.Array:
    """`values` `[..., K]` in stored order. `orders` are permutations that broadcast with them."""
    values, orders = gathered(values), gathered(orders)
    if orders.size == orders.shape[-1] and orders.ndim <= values.ndim:
        return values.at[..., orders.ravel()].get(mode="clip")
    rank = max(values.ndim, orders.ndim)
    values, orders = (jax.lax.broadcast_to_rank(a, rank) for a in (values, orders))
    return jnp.take_along_axis(values, orders, axis=-1, mode="clip")


def unpermute(values: jax.Array, orders: jax.Array) -> jax.Array:
    """The inverse of `permute`."""
    return permute(values, jnp.argsort(gathered(orders), axis=-1))
