"""fake_quantize: dense weights with the values of packed ones, for quantization-aware training."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from qjax._ops.quantize import Axes, as_floats, as_matrices, quantize, quantize_along
from qjax._ops.trees import Tensor, map_tensors, naming
from qjax.formats.format import Format
from qjax.formats.qarray import QArray, is_qarray
from qjax.formats.qarray.axes import Parts
from qjax.formats.qarray.convert import dequantize
from qjax.formats.qarray.floats import with_tangent_of
from qjax.formats.qarray.layout import gathered
from qjax.formats.qarray.permutation import ColumnOrder
from qjax.formats.qarray.views import is_permuted, permutations_of


def fake_quantize(
    weights: Any,
    format: str | Format | None = None,
    *,
    axis: int | Sequence[int] | None = None,
    importance: ArrayLike | None = None,
    like: Any = None,
) -> Any:
    """`dequantize(quantize(weights))` in the dtype of `weights`, with the identity's gradient.

    Args:
      weights: a floating array or, with `like`, any pytree.
      format, axis, importance: as in `quantize`. The axis is by default the last.
      like: in place of those, the same tree with QArrays in it, as from `quantize_params`. A leaf
        is rounded with its twin's format, axes and order of columns, or else left as it is.
    """
    if like is not None:
        if any(option is not None for option in (format, axis, importance)):
            raise TypeError("like gives the formats and axes. Give no format, axis or importance.")
        return _tree_like(weights, like)
    if format is None:
        raise TypeError("fake_quantize needs a format, or like= and a tree that has QArrays.")
    if isinstance(weights, QArray):
        raise TypeError("fake_quantize takes a dense array. qjax.quantize requantizes a QArray.")
    weights = as_floats(weights)
    constant, importance = lax.stop_gradient((weights, importance))
    packed = quantize(constant, format, axis=-1 if axis is None else axis, importance=importance)
    return _with_values(weights, dequantize(packed), packed.format)


def _tree_like(params: Any, like: Any) -> Any:
    params, like = (map_tensors(lambda _, leaf: leaf, tree) for tree in (params, like))
    leaves, twins = (dict(jax.tree.leaves_with_path(t, is_leaf=is_qarray)) for t in (params, like))
    twins = {path: twin for path, twin in twins.items() if is_qarray(twin)}
    if not twins:
        raise ValueError("like has no QArray. Give the result of quantize_params.")
    for path, twin in twins.items():
        leaf = leaves.get(path)
        if not isinstance(leaf, Tensor) or leaf.shape != twin.shape:
            found = f"the shape {leaf.shape}" if isinstance(leaf, Tensor) else "no array"
            raise ValueError(
                f"like{jax.tree_util.keystr(path)} is {twin!r}, but the weights have {found} "
                "there. Give two trees of the same model."
            )

    def rounded(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if path not in twins or is_qarray(leaf):
            return leaf
        with naming(path, advice=""):
            return _array_like(as_floats(leaf), twins[path])

    return map_tensors(rounded, params)


def _array_like(weights: jax.Array, twin: QArray) -> jax.Array:
    parts, constant = Parts.of(twin), lax.stop_gradient(weights)
    axes = Axes(parts.stack_axes, parts.row_axes, parts.column_axes)
    if is_permuted(twin):
        order = ColumnOrder(permutations_of(parts.matrices)).for_rows()
        matrices: Any = as_matrices(constant, axes)
        values = order.from_stored(dequantize(quantize(order.to_stored(matrices), twin.format)))
        values = values.reshape(parts.factors).transpose(parts.order)
    else:
        values = dequantize(quantize_along(constant, twin.format, axes, None))
    return _with_values(weights, values, twin.format)


def _with_values(weights: jax.Array, rounded: jax.Array, format: Format) -> jax.Array:
    """Float32 `rounded`, with the type, the sharding and the gradient of `weights`."""
    if math.isfinite(format.max_weight):  # Under jit, the quantizer has clipped larger weights.
        sizes = abs(gathered(lax.stop_gradient(weights)).astype(jnp.float32))
        rounded = jnp.where(sizes <= format.max_weight, rounded, jnp.nan)
    # Rounding can step just past the largest float16, which must not make a weight infinite.
    limit = min(float(jnp.finfo(weights.dtype).max), float(jnp.finfo(jnp.float32).max))
    rounded = jnp.where(jnp.isfinite(rounded), rounded.clip(-limit, limit), rounded)
    rounded = rounded.astype(weights.dtype)
    if any((sharding := jax.typeof(weights).sharding).spec):
        rounded = jax.reshard(rounded, sharding)
    return with_tangent_of(rounded, weights)
