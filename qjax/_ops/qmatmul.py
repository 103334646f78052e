"""qmatmul: `x @ w.mT`, for any shapes of x and w."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax._compat.rules import INLINE_WHEN_LOWERED
from qjax._ops.batched import batched_product
from qjax._ops.call import Call, as_traced, check_matrices, resolve, static_options, times
from qjax._ops.contract import contract
from qjax.formats.qarray import QArray
from qjax.formats.qarray.axes import is_as_stored
from qjax.pallas.problem import Config


def qmatmul(
    x: ArrayLike,
    w: QArray | ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activations: str | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    backend: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """`x @ dequantize(w).T + bias`, with `w` decoded as it is needed and never kept.

    Args:
      x: floating, `[..., K]`.
      w: a QArray or a plain array, `[N, K]`. Leading axes broadcast as in `jnp.matmul`.
      bias: `[N]`, or any shape that broadcasts to the result's. It is added in float32.
      activations: rounds x first. "int8" has a scale for each block of w, as in llama.cpp, and is
        the fast one; "int8_row" is KleidiAI's rule and "uint8_tensor" is ONNX's. "float" rounds
        nothing, whatever `options` says.
      precision: as in `jnp.matmul`. Anything above the default gives float32 products.
      preferred_element_type: the result's type, if not that of x.
      backend: "cpu", "gpu", "mosaic", "xla" or "interpret", which then runs or raises.
        None picks by the platform that the computation is lowered for.
      config: how that backend divides its work.

    Returns:
      `[..., N]`, differentiable in x and bias, and through `with_scales` in the scales.
    """
    options = static_options(
        activations, precision, preferred_element_type, backend, config, (x, w)
    )
    return _qmatmul(x, w, bias, options)


# The checks are inside jit too, so a repeated call costs one look-up, traced or eager.
@functools.partial(jax.jit, static_argnums=3, inline=INLINE_WHEN_LOWERED)
def _qmatmul(
    x: jax.Array, w: QArray | jax.Array, bias: jax.Array | None, options: tuple[Any, ...]
) -> jax.Array:
    x, w, bias = as_traced(x, w, bias)
    call = resolve(x, w, options)
    check_matrices(x, w)
    _check_batch(x.shape, w.shape)
    if not isinstance(w, QArray):
        x, factor = call.prepare(x)
        y = times(call.multiply_dense(x, w), factor)
    else:
        call = call.narrowed(x) if bias is None else call
        y = batched_product(call, x, w) if is_as_stored(w) else _by_view(call, x, w)
    return (y if bias is None else _add_bias(y, bias)).astype(call.dtype)


def _check_batch(x: tuple[int, ...], w: tuple[int, ...]) -> None:
    try:
        lax.broadcast_shapes(x[:-2], w[:-2])
    except ValueError:
        raise ValueError(
            f"The leading axes of x {x} and w {w} do not broadcast: {x[:-2]} against {w[:-2]}. "
            "With a batch of weights, x is [..., M, K], as in jnp.matmul."
        ) from None


def _by_view(call: Call, x: jax.Array, w: QArray) -> jax.Array:
    """Labels count the leading axes from the end, which is how they broadcast."""
    rows = ["m"] * (x.ndim > 1)
    of_x, of_w = [*range(2 - x.ndim, 0), *rows, "k"], [*range(2 - w.ndim, 0), "n", "k"]
    return contract(call, x, of_x, w, of_w, [*range(2 - max(x.ndim, w.ndim), 0), *rows, "n"])


def _add_bias(y: jax.Array, bias: Any) -> jax.Array:
    if not isinstance(bias, jax.Array) or jnp.iscomplexobj(bias):
        raise TypeError(f"bias must be a real array, not {getattr(bias, 'dtype', type(bias))}.")
    pairs = zip(reversed(bias.shape), reversed(y.shape), strict=False)
    if bias.ndim > y.ndim or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"bias of shape {bias.shape} does not broadcast to the result's, {y.shape}. Give one "
            f"value for each row of w: shape {y.shape[-1:]}."
        )
    return y + lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
