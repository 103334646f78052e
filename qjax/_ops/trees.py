"""Quantizing the weights within a pytree."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from qjax._ops.quantize import Axes, quantize, quantize_along
from qjax.formats.format import Format
from qjax.formats.qarray import QArray, is_qarray
from qjax.formats.qarray.axes import Parts
from qjax.formats.qarray.convert import dequantize

Rule = Callable[[jax.tree_util.KeyPath, Any], str | Format | None]
Tensor = QArray | jax.Array | np.ndarray


class LazyTensors(Mapping[str, Tensor]):
    """A file's tensors by name, each read when it is asked for. As a pytree, it is one leaf."""


def quantize_tree(params: Any, rule: Rule) -> Any:
    """`params` with each array quantized to the format `rule(path, leaf)`, unless that is None.

    `path` is as in `jax.tree.map_with_path`. The rule sees the floating arrays and the QArrays.
    A leaf is read as `[..., N, K]`, as Equinox and GGUF store weights, and a QArray keeps its axes.
    `quantize_params` finds out the axes from a model's code.
    """
    if not callable(rule):
        raise TypeError(
            f"rule is a function, such as lambda path, leaf: {rule!r} if leaf.ndim == 2 else None."
        )

    def convert(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        is_array = isinstance(leaf, Tensor)
        if not is_array or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        format = rule(path, leaf)
        return leaf if format is None else quantize_at(path, leaf, format)

    return map_tensors(convert, params)


def quantize_at(path: jax.tree_util.KeyPath, weights: Any, format: str | Format) -> QArray:
    """`quantize`, with errors that say which weights are meant."""
    with naming(path):
        if not is_qarray(weights):
            return quantize(weights, format)
        parts = Parts.of(weights)
        axes = Axes(parts.stack_axes, parts.row_axes, parts.column_axes)
        return quantize_along(weights, format, axes, None, None)


@contextlib.contextmanager
def naming(
    path: jax.tree_util.KeyPath, advice: str = "A rule that returns None for it leaves it as it is."
) -> Iterator[None]:
    """Puts a leaf's path into the errors of quantizing it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        message = f"Cannot quantize {jax.tree_util.keystr(path)}: {error} {advice}"
        raise kind(message.rstrip()) from error


def dequantize_tree(params: Any, dtype: DTypeLike | None = None) -> Any:
    """`params` with each QArray dequantized to `dtype` or its own, and all else as it was."""
    return map_tensors(lambda _, w: dequantize(w, dtype) if is_qarray(w) else w, params)


def map_tensors(function: Callable[[jax.tree_util.KeyPath, Any], Any], params: Any) -> Any:
    """`map_with_path` over whole QArrays. `LazyTensors` become a dict, one at a time."""

    def visit(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, LazyTensors):
            return {key: function((*path, jax.tree_util.DictKey(key)), leaf[key]) for key in leaf}
        return function(path, leaf)

    return map_shared(visit, params)


def map_shared(function: Callable[[jax.tree_util.KeyPath, Any], Any], tree: Any) -> Any:
    """`map_with_path` over whole QArrays. A container at two places stays one if its leaves do."""
    copies: dict[tuple[int, ...], tuple[Any, ...]] = {}  # With what the ids are of, to keep those.

    def visit(path: jax.tree_util.KeyPath, node: Any) -> Any:
        if is_leaf(node):
            return function(path, node)
        pairs, level = one_level(node)
        children = [visit((*path, *key), child) for key, child in pairs]
        key = id(node), *map(id, children)
        return copies.setdefault(key, (level.unflatten(children), node, children))[0]

    return visit((), tree)


def is_leaf(node: Any) -> bool:
    return is_qarray(node) or not jax.tree_util.is_tree_node(type(node))


def one_level(node: Any) -> tuple[list[tuple[jax.tree_util.KeyPath, Any]], Any]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
