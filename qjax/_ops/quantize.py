"""quantize: its arguments, gradients and errors."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from qjax._ops.feedback import Hessian, Hessians, for_all, with_feedback
from qjax._ops.quantize_chunks import Magnitudes, errors_with_factors, quantize_in_chunks, survey
from qjax.formats import ranges, registry
from qjax.formats.format import Format
from qjax.formats.qarray import QArray
from qjax.formats.qarray.axes import Parts, inverse
from qjax.formats.qarray.checks import check_extent, refuse_gradient
from qjax.formats.qarray.convert import decoded_dtype, dequantize
from qjax.formats.qarray.layout import gathered
from qjax.formats.qarray.shard import is_sharded
from qjax.formats.qarray.views import is_permuted

_IN_RANGE_EXPONENT = 8  # Weights of up to 2**8 lie well within the range of any kind of scale.


class OutOfRange(ValueError):
    """Finite weights are too large or too small for a format's scales.

    Attributes:
      cause: the message, less its advice.
      instead: a built-in format of about the same size that holds them.
    """

    def __init__(self, cause: str, instead: Format) -> None:
        super().__init__(cause, instead)
        self.cause, self.instead = cause, instead

    def __str__(self) -> str:
        return f"{self.cause}. Use the format {self.instead.name!r}, which holds these weights."


class Underflow(OutOfRange):
    """They are too small."""


def quantize(
    weights: ArrayLike | QArray,
    format: str | Format,
    *,
    axis: int | Sequence[int] = -1,
    dtype: DTypeLike | None = None,
    importance: ArrayLike | None = None,
    hessian: ArrayLike | None = None,
) -> QArray:
    """Quantizes `weights` to a QArray of the same shape. A QArray is requantized.

    Args:
      weights: floating-point weights, or a QArray.
      format: one of `qjax.formats.names()`, or a `Format`.
      axis: the one or several that products sum over, along which the blocks lie. Axes before the
        first are a stack of matrices, and the others are the rows; if there are none, the stack's
        last is.
      dtype: the type that the weights stand for: by default float32, or a QArray's own.
      importance: how much the squared error in each column counts, such as the mean square of
        the activations that it meets. It has the shape of `axis`, alone or after the stack's.
      hessian: `x.T @ x` of those activations, in place of `importance`: `[K, K]`, alone or after
        the stack's shape. Each rounding error is then fed back into the other columns, as in GPTQ.

    Raises:
      ValueError: if a weight is NaN, infinite or too large for the format, or if a matrix is too
        small for it. Under `jit`, where values are not known, the weight's block decodes as
        non-finite instead, and the small matrix loses precision.
    """
    weights = weights if isinstance(weights, QArray) else as_floats(weights)
    axes = axes_for(weights.shape, axis)
    if hessian is None:
        return quantize_along(weights, format, axes, dtype, importance)
    if importance is not None:
        raise TypeError("Give importance or hessian, not both. The importance is its diagonal.")
    return quantize_along(weights, format, axes, dtype, *_as_hessians(hessian, weights.shape, axes))


class Axes(NamedTuple):
    """The axes of some weights that are to be the stack's, the rows' and the columns'."""

    stack: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @property
    def stored(self) -> tuple[int, ...]:
        return (*self.stack, *self.rows, *self.columns)


def axes_for(shape: tuple[int, ...], axis: int | Sequence[int], first: Sequence[int] = ()) -> Axes:
    """How to store weights that are summed over `axis`, with the axes `first` leading the stack."""
    columns = tuple(sorted(normalize_axis_tuple(axis, len(shape)))) if shape else ()
    if not 0 < len(columns) < len(shape):
        raise ValueError(
            f"Weights need an axis to be quantized along, and another for the rows, but these have "
            f"the shape {shape}, with axis={axis}. A single row is (1, K)."
        )
    others = [a for a in range(len(shape)) if a not in (*first, *columns)]
    rows = [a for a in others if a > columns[0]] or [*first, *others][-1:]
    return Axes(tuple(a for a in (*first, *others) if a not in rows), tuple(rows), columns)


def quantize_along(
    weights: jax.Array | QArray,
    format: str | Format,
    axes: Axes,
    dtype: DTypeLike | None,
    importance: ArrayLike | None = None,
    hessians: Hessians | None = None,
) -> QArray:
    """`quantize`, with the part of each axis spelled out."""
    format, dtype = registry.find(format), decoded_dtype(weights, dtype)
    if format.quantize is None:
        raise ValueError(
            f"{format.name} declares no quantizer. Give its Format one, or use qjax.from_bytes."
        )
    stack, rows, columns = (tuple(weights.shape[axis] for axis in run) for run in axes)
    registry.check_row_length(format, k := math.prod(columns))
    if importance is not None:
        importance = _as_importance(importance, weights.shape, stack, columns)
        outer = importance.shape[: -len(columns)]
        importance = _refuse_gradient(gathered(importance)).reshape(*outer, k)
    matrices = as_matrices(weights, axes)
    result, magnitudes = quantize_in_chunks(matrices, importance, format)
    parts = Parts(result, rows, columns, inverse(axes.stored))
    if not isinstance(magnitudes.largest, jax.core.Tracer):
        magnitudes = Magnitudes(*map(np.asarray, magnitudes))
        if ranges.may_overflow(format, magnitudes.largest).any():
            _check_overflow(matrices, parts, magnitudes.largest)
        if ranges.may_underflow(format, *magnitudes).any():
            _check_underflow(matrices, importance, parts, magnitudes)
    if hessians:
        parts = parts._replace(matrices=with_feedback(matrices, result, hessians))
    return parts.joined().astype(dtype)


def as_matrices(weights: jax.Array | QArray, axes: Axes) -> jax.Array | QArray:
    """`weights` as `[*stack, N, K]`: still packed if that is how they are stored, on one device."""
    stack, rows, columns = (tuple(weights.shape[axis] for axis in run) for run in axes)
    shape = (*stack, math.prod(rows), math.prod(columns))
    if isinstance(weights, QArray):
        parts = Parts.of(weights)
        in_order = (parts.stored_axes, parts.matrices.shape) == (axes.stored, shape)
        if in_order and not is_sharded(weights) and not is_permuted(weights):
            return parts.matrices
        weights = dequantize(weights, jnp.float32)
    weights = _refuse_gradient(gathered(weights))
    if axes.stored != tuple(range(weights.ndim)):  # Even the identity would be a copy.
        weights = weights.transpose(axes.stored)
    return weights if weights.shape == shape else weights.reshape(shape)


def _refuse_gradient(values: jax.Array) -> jax.Array:
    return refuse_gradient(
        values,
        "qjax.quantize has no gradient. Use qjax.fake_quantize for a straight-through one, or "
        "pass jax.lax.stop_gradient(weights) if the weights are frozen.",
    )


def as_floats(weights: ArrayLike) -> jax.Array:
    if isinstance(weights, Mapping):
        raise TypeError(
            f"Weights must be one array, not a {type(weights).__name__}. Use qjax.quantize_tree."
        )
    check_extent(getattr(weights, "shape", ()))
    # jnp.asarray would hold two copies of a NumPy array at once.
    array = jax.device_put(weights) if isinstance(weights, np.ndarray) else jnp.asarray(weights)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"Weights must be floating-point, not {array.dtype}. Cast them, or use "
            "qjax.from_bytes if they are quantized already."
        )
    return array


def _as_importance(
    importance: ArrayLike, shape: tuple[int, ...], stack: tuple[int, ...], columns: tuple[int, ...]
) -> jax.Array:
    array = jnp.asarray(importance, jnp.float32)
    allowed = dict.fromkeys([columns, stack + columns])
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


def _as_hessians(
    hessian: ArrayLike, shape: tuple[int, ...], axes: Axes
) -> tuple[jax.Array, Hessians]:
    """The importance that is their diagonal, and the Hessians."""
    stack, _, columns = (tuple(shape[axis] for axis in run) for run in axes)
    array, k = _refuse_gradient(gathered(jnp.asarray(hessian, jnp.float32))), math.prod(columns)
    allowed = dict.fromkeys([(k, k), (*stack, k, k)])
    if array.shape not in allowed:
        raise ValueError(
            f"hessian is x.T @ x for activations x [tokens, K], so for weights of shape {shape} "
            f"its shape is {' or '.join(map(str, allowed))}, not {array.shape}."
        )
    if not isinstance(array, jax.core.Tracer):
        for at in np.ndindex(array.shape[:-2]):
            _check_hessian(np.asarray(array[at]), at)
    importance = jnp.diagonal(array, axis1=-2, axis2=-1).reshape(*array.shape[:-2], *columns)
    if array.ndim > 2:
        return importance, lambda index: Hessian(array[np.unravel_index(index, stack)])
    return importance, for_all(Hessian(array))


def _check_hessian(hessian: np.ndarray, index: tuple[int, ...]) -> None:
    """Raises for entries that no `x.T @ x` has, even one that was summed in 16 bits."""
    sizes = np.sqrt(abs(hessian.diagonal()))
    bound = np.outer(sizes, sizes) + np.finfo(np.float32).tiny
    faults = {
        "not finite": lambda: ~np.isfinite(hessian),
        "negative, on the diagonal": lambda: np.diag(hessian.diagonal() < 0),
        "unlike its mirror image": lambda: abs(hessian - hessian.T) > bound / 8,
        "more than its row's and column's diagonals allow": lambda: abs(hessian) > 2 * bound,
    }
    for fault, where in faults.items():
        if at := _first(where()):
            raise ValueError(
                f"hessian{[*index, *at]} is {hessian[at]:g}, which is {fault}. Give x.T @ x, for "
                "finite float32 activations x [tokens, K]."
            )


def _first(mask: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element, or () if there is none."""
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))) if mask.any() else ()


def _check_overflow(weights: jax.Array | QArray, result: Parts, largest: np.ndarray) -> None:
    rows = jax.device_get(survey(weights, result.matrices))

    def blamed(at: tuple[int, ...]) -> str:
        flat = np.ravel_multi_index((*at, rows.column[at]), weights.shape)
        stored = np.unravel_index(flat, result.factors)
        return f"weights{[int(stored[axis]) for axis in result.order]}"

    if at := _first(rows.not_finite > 0):
        raise ValueError(
            f"{blamed(at)} is {rows.value[at]}, the first of "
            f"{rows.not_finite.sum()} that are not finite. Replace them first, for example with "
            "jnp.nan_to_num."
        )
    magnitudes = np.where(rows.overflowed, abs(rows.value), -1)
    if at := _first(rows.overflowed & (magnitudes == magnitudes.max())):
        cause = f"{blamed(at)} is {rows.value[at]:g}, too large for {result.matrices.format.name}"
        raise OutOfRange(cause, ranges.wider(result.matrices.format, largest))


def _check_underflow(
    weights: jax.Array | QArray, importance: jax.Array | None, result: Parts, sizes: Magnitudes
) -> None:
    """Judges whole matrices, since a few rows of next to nothing are usual, and do no harm."""
    format, largest = result.matrices.format, sizes.largest
    factors = np.ldexp(np.float32(1), (_IN_RANGE_EXPONENT - np.frexp(largest)[1]).clip(max=126))
    errors = errors_with_factors(weights, importance, result.matrices, factors)
    nmse, in_range = map(np.asarray, errors)
    lost = ranges.may_underflow(format, *sizes) & ranges.underflowed(nmse, in_range)
    if not lost.any():
        return
    at = _first(lost)
    index = dict(zip(result.stack_axes, map(str, at), strict=True))
    entries = [index.get(axis, ":") for axis in range(max(index, default=-1) + 1)]
    which = f"weights[{', '.join(entries)}]" if entries else "The weights"
    cause = (
        f"{which} are at most {largest[at]:.3g}, too small for {format.name}: their NMSE would be "
        f"{nmse[at]:.2g}, against {in_range[at]:.2g} within its range"
    )
    raise Underflow(cause, ranges.wider(format, largest))
