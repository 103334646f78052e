"""The arrangement that the quantizers work in, and the arithmetic that they share.

Weights are arranged as `[weights in a group, groups in a block, blocks]`. A value for each group
or block keeps all three axes. So every sum is over a leading axis, and compiles to plain vector
additions with a block in each lane.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

IN_GROUP, IN_BLOCK = 0, 1  # The axes to reduce.

Values = dict[str, jax.Array]  # Of a format's fields, by name.


def to_groups(blocks: jax.Array, group_size: int) -> jax.Array:
    """`[rows, blocks, block size]`, arranged in groups."""
    # Without the barrier, XLA would redo the transposition inside each loop that reads it.
    return lax.optimization_barrier(
        blocks.reshape(-1, blocks.shape[-1] // group_size, group_size).T
    )


def to_blocks(values: Mapping[str, jax.Array], like: jax.Array) -> Values:
    """Each field's values, from the arrangement in groups to that of the weights `like`."""
    values = lax.optimization_barrier({name: v.astype(jnp.int32) for name, v in values.items()})
    return {name: value.T.reshape(*like.shape[:2], -1) for name, value in values.items()}


def fold(
    combine: Callable[[jax.Array, jax.Array], jax.Array], values: jax.Array, axis: int = IN_GROUP
) -> jax.Array:
    """Reduces an axis whose length is a power of two, and keeps it.

    Halving fixes the order of a sum, and on a CPU is faster than XLA's own reductions.
    """
    while (half := values.shape[axis] // 2) > 0:
        low, high = (lax.slice_in_dim(values, at, at + half, axis=axis) for at in (0, half))
        values = combine(low, high)
    return values


def total(values: jax.Array, axis: int = IN_GROUP) -> jax.Array:
    return fold(lax.add, values, axis)


def extreme(values: jax.Array, axis: int = IN_GROUP) -> jax.Array:
    """A value of the largest magnitude. It is not finite if any value is not."""
    return fold(lambda a, b: jnp.where((abs(b) > abs(a)) | (b != b), b, a), values, axis)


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
    return lax.bitcast_convert_type(values.astype(jnp.float16), jnp.uint16).astype(jnp.int32)
