"""A pytree's leaves by the names that they have in a file."""

import enum
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax._ops.trees import LazyTensors
from qjax.formats.qarray import is_qarray


class Leaf(NamedTuple):
    """A leaf of a tree, or a tensor of an open model within it.

    Attributes:
      is_lazy: `get` makes the value anew each time, so that only one need be in memory.
    """

    name: str
    get: Callable[[], Any]
    is_lazy: bool


def name_of(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def is_static(leaf: Any) -> bool:
    """Whether it is part of a model's code, as are the activation functions in Equinox's trees."""
    if isinstance(leaf, functools.partial):
        arguments = jax.tree.leaves((leaf.args, leaf.keywords))
        return is_static(leaf.func) and not any(
            isinstance(each, jax.Array | np.ndarray) for each in arguments
        )
    # A callable object without a name is more likely a model that is no pytree.
    is_function = callable(leaf) and hasattr(leaf, "__name__")
    return is_function or isinstance(leaf, enum.Enum | np.dtype)


def named_leaves(tree: Any) -> list[Leaf]:
    """All but the static ones. A QArray is one leaf."""
    paths: dict[str, jax.tree_util.KeyPath] = {}
    found = []
    for path, get, is_lazy in _flatten(tree):
        if (name := name_of(path)) in paths:
            first, second = map(jax.tree_util.keystr, (paths[name], path))
            raise ValueError(
                f"The leaves {first} and {second} would both be named {name!r} in a file, where a "
                "path is joined with dots. Rename one."
            )
        paths[name] = path
        found.append(Leaf(name, get, is_lazy))
    return found


def _flatten(tree: Any) -> Iterator[tuple[jax.tree_util.KeyPath, Callable[[], Any], bool]]:
    def constant(value: Any) -> Callable[[], Any]:
        return lambda: value

    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_qarray):
        if isinstance(leaf, LazyTensors):
            for key in leaf:
                get = functools.partial(read_next, leaf, key)
                yield (*path, jax.tree_util.DictKey(key)), get, True
        elif not is_static(leaf):
            yield path, constant(leaf), False


def read_next(model: LazyTensors, name: str) -> Any:
    """A tensor, in the memory of those that were read before and dropped."""
    gc.collect(0)  # Only then does JAX let go of the host memory that it has adopted.
    return model[name]
