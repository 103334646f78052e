"""Quantized linear layers for Flax NNX. Needs the `nnx` extra; `import qjax` does not load it."""

import importlib.metadata
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from qjax._ops.qmatmul import qmatmul
from qjax._ops.trees import Rule, quantize_at
from qjax.formats.format import Format
from qjax.formats.qarray import QArray

try:
    from flax import nnx
except ModuleNotFoundError as error:
    error.add_note("qjax.nnx needs Flax: pip install flax")
    raise
except (ImportError, AttributeError) as error:  # Flax uses JAX's private API.
    raise ImportError(
        f"flax {importlib.metadata.version('flax')} does not suit jax {jax.__version__} "
        f"({error}). Upgrade flax or, if it is the latest, install an earlier jax."
    ) from error

__all__ = ["QLinear", "QWeight", "quantize_linears"]


class QWeight(nnx.Variable[Any]):
    """Holds a QArray. It is no `nnx.Param`, so gradients and optimizers pass it by."""


class QLinear(nnx.Module):
    """What `quantize_linears` makes of an `nnx.Linear` or `nnx.LinearGeneral`.

    Attributes:
      weight: the kernel, transposed to `[out features, in features]` and quantized.
      bias: the layer's own, still an `nnx.Param`, or None.
    """

    def __init__(self, layer: nnx.Linear | nnx.LinearGeneral, weight: QArray) -> None:
        self.weight = QWeight(weight)
        self.bias = nnx.data(layer.bias)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.axis = getattr(layer, "axis", (-1,))
        self.dtype, self.param_dtype = layer.dtype, layer.kernel.dtype
        self.precision = layer.precision
        self.preferred_element_type = layer.preferred_element_type

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        axes = sorted(axis % inputs.ndim for axis in self.axis)
        x = lax.collapse(jnp.moveaxis(inputs, axes, range(-len(axes), 0)), -len(axes))
        y = qmatmul(
            x.astype(self.dtype or jnp.result_type(x, self.param_dtype)),
            self.weight.get_value(),
            bias=None if self.bias is None else self.bias[...].ravel(),
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
        )
        y = y.reshape(*y.shape[:-1], *_sizes(self.out_features))
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


def quantize_linears(model: nnx.Module, format: str | Format | Rule) -> Any:
    """A copy of `model` whose `nnx.Linear` and `nnx.LinearGeneral` layers are quantized.

    A layer that computes something of its own stays dense: a subclass, or one with batch axes or
    its own `dot_general`.

    Args:
      model: any module, with stacked layers or not.
      format: a format, or a `rule(path, weights)` as for `qjax.quantize_tree`. It sees each
        layer's path, and its kernel as `[..., out features, in features]`.
    """

    def convert(parts: tuple[Any, ...], layer: Any) -> Any:
        if not _is_plain_linear(layer):
            return layer
        ins, outs = _sizes(layer.in_features), _sizes(layer.out_features)
        kernel = layer.kernel[...]
        stacked = kernel.shape[: -len(ins + outs)]
        weights = kernel.reshape(*stacked, math.prod(ins), math.prod(outs)).mT
        path = tuple(map(_key, parts))
        chosen = format(path, weights) if callable(format) else format
        return layer if chosen is None else QLinear(layer, quantize_at(path, weights, chosen))

    return nnx.recursive_map(convert, model)


def _is_plain_linear(layer: Any) -> bool:
    return (
        type(layer) in (nnx.Linear, nnx.LinearGeneral)
        and layer.dot_general in (None, lax.dot_general)
        and not getattr(layer, "dot_general_cls", None)
        and not getattr(layer, "batch_axis", None)
    )


def _sizes(features: Any) -> tuple[int, ...]:
    return tuple(features) if isinstance(features, tuple) else (features,)


def _key(part: Any) -> Any:
    keys = jax.tree_util
    return keys.SequenceKey(part) if isinstance(part, int) else keys.GetAttrKey(part)
