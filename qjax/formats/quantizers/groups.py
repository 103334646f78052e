"""The arrangement that the quantizers work in, and the arithmetic that they share.

Weights are arranged as `[weights in a group, groups in a block, blocks]`. A value for each group
or block keeps all three axes. So every sum is over a leading axis, and compiles to plain vector
additions with a block in each lane.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.field import bits_of

IN_GROUP, IN_BLOCK = 0, 1  # The axes to reduce.

# Relative to a block's largest, so that a weight of no importance still gets a sensible code.
_LEAST_IMPORTANCE = 1e-8
# Looping over parts keeps the transpositions out of the arithmetic, which they would make scalar.
_PARTS = 4
_LONGEST_PRODUCT = 32  # Beyond this, XLA stops vectorizing it.

Values = dict[str, jax.Array]  # Of a format's fields, by name.


def map_groups(
    quantize: Callable[[jax.Array, jax.Array], Values],
    weights: jax.Array,
    importance: jax.Array | None,
    group_size: int,
) -> Values:
    """Does a `Quantizer`'s job with `quantize(weights, importance)`, which works in groups."""
    rows, blocks, block_size = weights.shape
    if importance is not None:
        relative = importance * reciprocal(importance.max(axis=-1, keepdims=True))
        importance = jnp.broadcast_to(jnp.fmax(relative, _LEAST_IMPORTANCE), weights.shape)

    def to_groups(array: jax.Array) -> jax.Array:
        parts = array.reshape(math.gcd(rows, _PARTS), -1, block_size // group_size, group_size)
        return parts.transpose(0, 3, 2, 1)

    def quantize_part(part: tuple[jax.Array, jax.Array | None]) -> Values:
        weights, importance = part
        values = quantize(weights, jnp.ones_like(weights) if importance is None else importance)
        return {name: value.astype(jnp.int32) for name, value in values.items()}

    values = lax.map(quantize_part, jax.tree.map(to_groups, (weights, importance)))
    return {name: v.transpose(0, 3, 2, 1).reshape(rows, blocks, -1) for name, v in values.items()}


def total(values: jax.Array) -> jax.Array:
    """Each group's sum. As products it is faster on a CPU, where it leaves `values` vectorized."""
    while len(values) > 1:
        run = math.gcd(len(values), _LONGEST_PRODUCT)
        ones = np.ones(run if run > 1 else len(values), np.float32)
        terms = values.reshape(len(ones), -1, *values.shape[1:])
        values = jnp.tensordot(ones, terms, 1, precision="highest")
    return values


def extreme(values: jax.Array, axis: int | tuple[int, ...] = IN_GROUP) -> jax.Array:
    """A value of the largest magnitude, with `axis` kept. It is not finite if any value is not."""
    # With the sign moved to the lowest bit, floats order by magnitude, and NaN comes out on top.
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    key = ((bits << 1) | (bits >> 31)).max(axis, keepdims=True)
    return lax.bitcast_convert_type((key >> 1) | (key << 31), jnp.float32)


def clamp(values: jax.Array, low: float, high: float) -> jax.Array:
    """`jnp.clip`, except that a NaN becomes `low`, which is also cheaper."""
    values = jnp.where(values > low, values, float(low))
    return jnp.where(values < high, values, float(high))


def reciprocal(values: jax.Array) -> jax.Array:
    """`1 / values`, or 0 for 0."""
    return jnp.where(values == 0, 0.0, 1 / values)


def along_first_axis(values: np.typing.ArrayLike) -> np.ndarray:
    return np.reshape(values, (-1, 1, 1))


def float16_bits(values: jax.Array) -> jax.Array:
    """The field that holds `values` as float16."""
    return bits_of(values.astype(jnp.float16))
