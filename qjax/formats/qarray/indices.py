"""Integer indices, as `w[i]`, `take` and `gather_qmatmul` read them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_indices(indices: Any) -> jax.Array | np.ndarray:
    """`indices` as an integer array that `jax.jit` takes without a change of value."""
    if not isinstance(indices, jax.Array):
        traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(indices))
        indices = jnp.asarray(indices) if traced else np.asarray(indices)
    if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"Indices must be integers, not {indices.dtype}.")
    if indices.dtype == np.int32:
        return indices
    if indices.dtype.itemsize >= 4 and indices.size:  # A cast would wrap some into range.
        limits = np.iinfo(np.int32)
        indices = indices.clip(max(limits.min, np.iinfo(indices.dtype).min), limits.max)
    return indices.astype(np.int32)


def positions(indices: jax.Array, size: int) -> jax.Array:
    """`indices` counted from the start of an axis of `size`; negative where out of range."""
    return jnp.where(indices < 0, indices + size, jnp.where(indices < size, indices, -1))
