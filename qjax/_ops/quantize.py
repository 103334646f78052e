"""quantize and fake_quantize: their arguments, gradients and errors."""

from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from qjax._ops.quantize_chunks import quantize_in_chunks, survey
from qjax.formats import registry
from qjax.formats.format import Format
from qjax.formats.qarray import QArray
from qjax.formats.qarray.convert import dequantize
from qjax.formats.qarray.shard import is_sharded

_SAFE_MAGNITUDE = 2.0**14  # Weights up to this overflow no float16 scale or minimum.


def quantize(
    weights: ArrayLike | QArray, format: str | Format, *, importance: ArrayLike | None = None
) -> QArray:
    """Quantizes `weights`, `[..., N, K]`, along K. A QArray is requantized.

    Args:
      weights: floating-point weights, or a QArray.
      format: one of `qjax.formats.names()`.
      importance: how much the squared error in each column counts, such as the mean square of
        the activations that it meets: `[K]`, or `[..., K]` with a row for each matrix of a stack.

    Raises:
      ValueError: if a weight is NaN, infinite or too large for the format. Under `jit`, where
        values are not known, its block decodes as non-finite instead.
    """
    format = registry.get(format)
    if format.quantize is None:
        raise ValueError(
            f"{format.name} declares no quantizer. Give its Format one, or use qjax.from_bytes."
        )
    if isinstance(weights, QArray) and is_sharded(weights):
        weights = dequantize(weights)
    if not isinstance(weights, QArray):
        weights = _refuse_gradient(_gathered(_as_floats(weights)))
    if weights.ndim < 2:
        raise ValueError(
            f"Weights must be [..., N, K], not {weights.shape}. A single row is (1, K)."
        )
    registry.check_row_length(format, weights.shape[-1])
    if importance is not None:
        importance = _refuse_gradient(_gathered(_as_importance(importance, weights.shape)))
    result, largest = quantize_in_chunks(weights, importance, format)
    if not isinstance(largest, jax.core.Tracer) and not float(largest) <= _SAFE_MAGNITUDE:
        _check_representable(weights, result)
    return result


def fake_quantize(
    weights: ArrayLike, format: str | Format, *, importance: ArrayLike | None = None
) -> jax.Array:
    """`dequantize(quantize(weights))` in the dtype of `weights`, with the identity's gradient."""
    if isinstance(weights, QArray):
        raise TypeError("fake_quantize takes a dense array. qjax.quantize requantizes a QArray.")
    weights = _as_floats(weights)
    constant, importance = lax.stop_gradient((weights, importance))
    rounded = dequantize(quantize(constant, format, importance=importance))
    # Rounding can step just past the largest float16, which must not make a weight infinite.
    limit = min(float(jnp.finfo(weights.dtype).max), float(jnp.finfo(jnp.float32).max))
    rounded = jnp.where(jnp.isfinite(rounded), rounded.clip(-limit, limit), rounded)
    rounded = rounded.astype(weights.dtype)
    if any((sharding := jax.typeof(weights).sharding).spec):
        rounded = jax.reshard(rounded, sharding)
    return _straight_through(weights, rounded)


@jax.custom_jvp
def _straight_through(weights: jax.Array, rounded: jax.Array) -> jax.Array:
    return rounded


@_straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _straight_through(*primals), tangents[0]


@jax.custom_jvp
def _refuse_gradient(values: jax.Array) -> jax.Array:
    """The identity. Without it, a gradient through the integer codes would silently be zero."""
    return values


@_refuse_gradient.defjvp
def _refuse_gradient_jvp(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "qjax.quantize has no gradient. Use qjax.fake_quantize for a straight-through one, or "
        "pass jax.lax.stop_gradient(weights) if the weights are frozen."
    )


def _as_floats(weights: ArrayLike) -> jax.Array:
    if isinstance(weights, Mapping):
        raise TypeError(
            f"Weights must be one array, not a {type(weights).__name__}. Use qjax.quantize_tree."
        )
    # jnp.asarray would hold two copies of a NumPy array at once.
    array = jax.device_put(weights) if isinstance(weights, np.ndarray) else jnp.asarray(weights)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"Weights must be floating-point, not {array.dtype}. Cast them, or use "
            "qjax.from_bytes if they are quantized already."
        )
    return array


def _gathered(array: jax.Array) -> jax.Array:
    """`array`, no longer split over explicit mesh axes, which chunks would cut across."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


def _as_importance(importance: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    array = jnp.asarray(importance, jnp.float32)
    allowed = dict.fromkeys([shape[-1:], shape[:-2] + shape[-1:]])
    if array.shape not in allowed:
        raise ValueError(
            f"importance has a value for each column, so for weights of shape {shape} its shape "
            f"is {' or '.join(map(str, allowed))}, not {array.shape}."
        )
    if not isinstance(array, jax.core.Tracer):
        values = np.asarray(array)
        if at := _first(~np.isfinite(values) | (values < 0)):
            raise ValueError(
                f"importance{list(at)} is {values[at]}. It must be finite and not negative."
            )
    return array


def _first(mask: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element, or () if there is none."""
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))) if mask.any() else ()


def _check_representable(weights: jax.Array | QArray, result: QArray) -> None:
    rows = jax.device_get(survey(weights, result))
    if at := _first(rows.not_finite > 0):
        raise ValueError(
            f"weights{[*at, int(rows.column[at])]} is {rows.value[at]}, the first of "
            f"{rows.not_finite.sum()} that are not finite. Mend them first, for example with "
            "jnp.nan_to_num."
        )
    magnitudes = np.where(rows.overflowed, abs(rows.value), -1)
    if at := _first(rows.overflowed & (magnitudes == magnitudes.max())):
        raise ValueError(
            f"weights{[*at, int(rows.column[at])]} is {rows.value[at]:g}, too large for "
            f"{result.format.name}. Scale the weights down, or use a format with float32's range: "
            "int8, int4, mxfp4 or bf16."
        )
