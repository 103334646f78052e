"""Quantizing the weights within a pytree."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from qjax._ops.quantize import quantize
from qjax.formats.format import Format
from qjax.formats.qarray import QArray, is_qarray
from qjax.formats.qarray.convert import dequantize

Rule = Callable[[jax.tree_util.KeyPath, Any], str | Format | None]
Tensor = QArray | jax.Array | np.ndarray


class LazyTensors(Mapping[str, Tensor]):
    """A file's tensors by name, each read when it is asked for. As a pytree, it is one leaf."""


def quantize_tree(params: Any, rule: Rule) -> Any:
    """`params` with each array quantized to the format `rule(path, leaf)`, unless that is None.

    `path` is as in `jax.tree.map_with_path`. The rule sees the floating arrays and the QArrays.
    A leaf is read as `[..., N, K]`, as Equinox and GGUF store weights; for Flax, see `qjax.nnx`.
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

    return _map_tensors(convert, params)


def quantize_at(path: jax.tree_util.KeyPath, weights: Any, format: str | Format) -> QArray:
    """`quantize`, with errors that say which weights are meant."""
    try:
        return quantize(weights, format)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"Cannot quantize {jax.tree_util.keystr(path)}: {error} A rule that returns None for "
            "it leaves it as it is."
        ) from error


def dequantize_tree(params: Any, dtype: DTypeLike = jnp.float32) -> Any:
    """`params` with each QArray dequantized to `dtype`, and all else as it was."""
    return _map_tensors(lambda _, w: dequantize(w, dtype) if is_qarray(w) else w, params)


def _map_tensors(function: Callable[[jax.tree_util.KeyPath, Any], Any], params: Any) -> Any:
    """`map_with_path` over whole QArrays. `LazyTensors` become a dict, one at a time."""

    def visit(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, LazyTensors):
            return {key: function((*path, jax.tree_util.DictKey(key)), leaf[key]) for key in leaf}
        return function(path, leaf)

    return jax.tree.map_with_path(visit, params, is_leaf=is_qarray)
