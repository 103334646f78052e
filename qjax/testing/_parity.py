"""A product against its float64 reference."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from qjax.formats.qarray import QArray
from qjax.formats.qarray.convert import dequantize
from qjax.testing import _activations
from qjax.testing._diagnosis import diagnose

FLOAT32_NMSE = 1e-10
HALF_NMSE = 5e-5
INT8_NMSE = 1e-4

_POOLED_OUTPUTS = 1024  # The NMSE of fewer is too much a matter of luck.
_DEVIATIONS = 8  # How many times the promised RMS error a single element may be off by.
_SMALLEST_WEIGHT = 2.0**-122  # Below it, a weight's scale may be subnormal and flush to zero.
_FORMULAS = {"int8_row": _activations.int8_row, "uint8_tensor": _activations.uint8_tensor}


def nmse(y: ArrayLike, reference: ArrayLike) -> float:
    """`sum((y - reference) ** 2) / sum(reference ** 2)` in float64; 0 if the two are equal."""
    actual, expected = _float64(y), _float64(reference)
    if actual.shape != expected.shape:
        raise ValueError(f"y has shape {actual.shape}, but the reference has {expected.shape}.")
    with np.errstate(divide="ignore", invalid="ignore"):
        error = np.sum((actual - expected) ** 2)
        return float(error and error / np.sum(expected**2))


def assert_parity(
    y: ArrayLike,
    x: ArrayLike,
    w: QArray | ArrayLike,
    activations: str | None = None,
    *,
    bias: ArrayLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    tolerance: float | None = None,
) -> float:
    """Raises AssertionError unless `y` is `x @ dequantize(w).T + bias` as closely as qjax promises.

    The NMSE is checked if there are 1,024 outputs or more, and each element in any case. An
    element must be non-finite if, and only if, its row of x or of w is.

    Args:
      y: `[..., N]`. The promise depends on its type and on the device that holds it.
      x: `[..., K]`.
      w: `[N, K]`: a QArray, or the dense weights that it stands for.
      activations, bias, precision: as given to `qmatmul`.
      tolerance: the largest NMSE to accept, in place of the promised one.

    Returns:
      The NMSE of the finite outputs.
    """
    if activations not in (None, "int8", *_FORMULAS):
        raise ValueError(
            f"Unknown activations {activations!r}. Use None, 'int8', 'int8_row' or 'uint8_tensor'."
        )
    if tolerance is None:
        tolerance = _promised_nmse(y, np.asarray(x).dtype, activations, precision)
    block_size = w.format.block_size if isinstance(w, QArray) else 32
    actual, rows = _float64(y), _float64(x)
    weights = _float64(dequantize(w) if isinstance(w, QArray) else w)
    if weights.ndim != 2 or rows.shape[-1:] != weights.shape[1:]:
        raise ValueError(f"x must be [..., K] and w [N, K], not {rows.shape} and {weights.shape}.")
    n, k = weights.shape
    if actual.shape != (shape := (*rows.shape[:-1], n)):
        raise AssertionError(f"y has shape {actual.shape}, but x @ w.T has {shape}.")
    m = math.prod(shape[:-1])
    actual, rows = actual.reshape(m, n), rows.reshape(m, k)

    finite_x, finite_w = (np.isfinite(a).all(axis=1, keepdims=True) for a in (rows, weights))
    finite = finite_x & finite_w.T
    if (hidden := np.argwhere(np.isfinite(actual) & ~finite)).size:
        row, column = hidden[0]
        raise AssertionError(
            f"y is {actual[row, column]:.6g} at row {row}, column {column}, though that row of "
            f"{'w' if finite_x[row] else 'x'} is not finite."
        )
    if activations == "uint8_tensor" and not finite_x.all():
        return 0.0  # All rows share the scale that the NaN spoiled.
    rows, weights = np.where(finite_x, rows, 0), np.where(finite_w, weights, 0)
    if activations in _FORMULAS:
        rows = _FORMULAS[activations](rows.astype(np.float32))
    reference = rows @ weights.T + (0 if bias is None else _float64(bias))
    actual, reference = np.where(finite, actual, 0), np.where(finite, reference, 0)

    # Independent rounding errors grow with the norms, and those of a sum of one sign with the sum.
    typical = np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(weights, axis=1)) / math.sqrt(k)
    flushed = _SMALLEST_WEIGHT * np.abs(rows).sum(axis=1, keepdims=True)
    bound = _DEVIATIONS * math.sqrt(tolerance) * (typical + np.abs(reference)) + flushed
    error = nmse(actual, reference)
    pooled = finite.sum() >= _POOLED_OUTPUTS and (np.abs(reference) > flushed).any()
    if (pooled and not error <= tolerance) or not (np.abs(actual - reference) <= bound).all():
        raise AssertionError(
            f"y is not x @ w.T: NMSE {error:.3g}, where {tolerance:.3g} is allowed.\n"
            + diagnose(actual, reference, bound, rows, weights, block_size)
        )
    return error


def assert_alike(actual: ArrayLike, expected: ArrayLike) -> None:
    """Raises unless two results of any computation differ by half-precision rounding at most."""
    if not jnp.issubdtype(np.asarray(expected).dtype, jnp.floating):
        np.testing.assert_array_equal(actual, expected, "The results differ.", strict=True)
        return
    actual, expected = _float64(actual), _float64(expected)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or (np.isfinite(actual) != finite).any():
        raise AssertionError("The results differ in shape, or in where they are finite.")
    actual, expected = actual[finite], expected[finite]
    typical = np.linalg.norm(expected) / math.sqrt(max(1, expected.size))
    bound = _DEVIATIONS * math.sqrt(HALF_NMSE) * (typical + np.abs(expected))
    wrong = np.sum(np.abs(actual - expected) > bound)
    if (error := nmse(actual, expected)) > HALF_NMSE or wrong:
        raise AssertionError(f"The results differ: NMSE {error:.3g}, {wrong} elements far off.")


def _float64(a: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN.
        return np.asarray(a).astype(np.float64)


def _promised_nmse(
    y: ArrayLike, x_dtype: np.dtype[Any], activations: str | None, precision: jax.lax.PrecisionLike
) -> float:
    if activations == "int8":
        return INT8_NMSE
    if np.asarray(y).itemsize < 4 or (x_dtype.itemsize < 4 and activations is None):
        return HALF_NMSE
    on_cpu = not isinstance(y, jax.Array) or all(d.platform == "cpu" for d in y.devices())
    highest = precision in ("highest", "float32", jax.lax.Precision.HIGHEST)
    return FLOAT32_NMSE if on_cpu or highest else HALF_NMSE
