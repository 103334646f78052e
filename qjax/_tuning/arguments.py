"""A user's arguments, of which only the arrays are traced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def split_arrays(args: Sequence[Any]) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays in `args`, and a function that rebuilds `args` around others."""
    leaves, tree = jax.tree.flatten(args)
    traced = [isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct) for leaf in leaves]

    def rebuild(arrays: Sequence[Any]) -> Any:
        supply = iter(arrays)
        pairs = zip(leaves, traced, strict=True)
        return jax.tree.unflatten(tree, [next(supply) if is_array else x for x, is_array in pairs])

    return [leaf for leaf, is_array in zip(leaves, traced, strict=True) if is_array], rebuild
