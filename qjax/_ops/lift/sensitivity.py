"""How far the rounding of one array moves a model's output, to second order.

The output's distance from its float self is a quadratic form in the weights' errors: the Fisher
information. One gradient, for a random cotangent, is a sample whose covariance is that form. For a
matrix with that gradient G, the form is taken to be `G.T @ G` in each row, times the row's share of
G, as in Shampoo. So a few rows, quantized in a format, tell what it would cost.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax._ops.feedback import Hessians, for_all
from qjax._ops.lift.calibration import Calibration, Tied
from qjax._ops.lift.model import Substitute
from qjax._ops.quantize import Axes, OutOfRange, axes_for, quantize_along
from qjax.formats.format import Format
from qjax.formats.qarray import is_qarray
from qjax.formats.qarray.convert import dequantize

_SAMPLED_ROWS = 64


def sample_gradients(calibration: Calibration, vocabularies: Container[int]) -> dict[Tied, Any]:
    """Summed over the batches, on the host. A result of a vocabulary's length is logits."""
    leaves = {tied: calibration.model.leaves[tied[0]] for tied in calibration.layouts}
    weights = [dequantize(w) if is_qarray(w) else jnp.asarray(w) for w in leaves.values()]
    places = {number: place for place, tied in enumerate(leaves) for number in tied}

    def gradient(model: Callable[[Substitute], Any], weights: Any, seed: jax.Array) -> Any:
        def outputs(weights: Any) -> list[jax.Array]:
            results = model(lambda n, leaf: weights[places[n]] if n in places else leaf)
            return [a for a in results if jnp.issubdtype(a.dtype, jnp.floating)]

        results, pull_back = jax.vjp(outputs, weights)
        return pull_back(_cotangents(results, vocabularies, jax.random.key(seed)))[0]

    totals = [np.zeros(w.shape, np.float32) for w in weights]
    for seed, run in enumerate(calibration.on_each_batch(gradient, "measuring sensitivity")):
        try:
            gradients = run(weights, np.int32(seed))
        except (NotImplementedError, ValueError) as error:
            raise ValueError(
                "bits needs the gradient of fn, which JAX could not take. Give the model's plain "
                f"forward pass, or choose the formats by a rule. {error}"
            ) from error
        for total, term in zip(totals, gradients, strict=True):
            total += np.asarray(term, np.float32)
    for tied, total in zip(leaves, totals, strict=True):
        if not np.isfinite(total).all():
            raise ValueError(
                f"bits needs the gradient of fn, which is not finite in "
                f"{calibration.model.name(tied[0])}. Run the model in float32, or use a rule."
            )
    return dict(zip(leaves, totals, strict=True))


def _cotangents(results: Sequence[jax.Array], vocabularies: Container[int], key: Any) -> list[Any]:
    """Their covariance is the curvature of the logits' KL divergence, or of a squared error."""
    are_logits = [a.ndim > 0 and a.shape[-1] in vocabularies for a in results]

    def cotangent(number: int, result: jax.Array) -> jax.Array:
        signs = jax.random.rademacher(jax.random.fold_in(key, number), result.shape, jnp.float32)
        if are_logits[number]:
            chances = jax.nn.softmax(result.astype(jnp.float32))
            signs *= jnp.sqrt(chances)
            signs -= chances * signs.sum(axis=-1, keepdims=True)
        counts = are_logits[number] or not any(are_logits)
        return jnp.zeros_like(result) + (signs.astype(result.dtype) if counts else 0)

    return [cotangent(*each) for each in enumerate(results)]


def losses(
    leaf: Any,
    gradient: np.ndarray,
    axes: Axes,
    formats: Sequence[Format],
    importance: np.ndarray | None,
    hessians: Hessians | None,
) -> np.ndarray:
    """What each of `formats` costs an array: infinity, if it cannot hold the values."""
    dense = np.asarray(dequantize(leaf) if is_qarray(leaf) else leaf)
    n, k = (math.prod(dense.shape[axis] for axis in run) for run in (axes.rows, axes.columns))
    matrices, gradients = (a.transpose(axes.stored).reshape(-1, n, k) for a in (dense, gradient))
    totals = np.zeros(len(formats))
    for index, (w, g) in enumerate(zip(matrices, gradients, strict=True)):
        rows, shares = _sample_rows(w.astype(np.float32), g)
        emphasis = None if importance is None else importance.reshape(-1, k)[index]
        # Without a gradient, all that is left to learn is which formats hold the values.
        feedback = for_all(hessians(index)) if hessians and shares.any() else None
        for place, format in enumerate(formats):
            try:
                packed = quantize_along(
                    rows, format, axes_for(rows.shape, 1), None, emphasis, feedback
                )
            except OutOfRange:
                totals[place] = np.inf
            else:
                totals[place] += (
                    _squared_norms(np.asarray(dequantize(packed) - rows) @ g.T) @ shares
                )
    return totals


def _sample_rows(w: np.ndarray, gradient: np.ndarray) -> tuple[jax.Array, np.ndarray]:
    """Rows, drawn by their likely cost, and the share of the gradient that each stands for."""
    sizes, slopes = _squared_norms(w), _squared_norms(gradient)
    ends = np.cumsum(sizes * slopes)
    if not ends[-1]:
        largest = np.resize(np.argsort(-sizes), _SAMPLED_ROWS)
        return jnp.asarray(w[largest]), np.zeros(_SAMPLED_ROWS)
    drawn = ends.searchsorted((np.arange(_SAMPLED_ROWS) + 0.5) / _SAMPLED_ROWS * ends[-1])
    return jnp.asarray(w[drawn]), ends[-1] / slopes.sum() / _SAMPLED_ROWS / sizes[drawn]


def _squared_norms(rows: np.ndarray) -> np.ndarray:
    return np.einsum("nk,nk->n", rows, rows, dtype=np.float64)
