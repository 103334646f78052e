"""qmatmul: any shapes of x and w, as one grouped product."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax._ops.call import Call, as_traced, resolve, static_options
from qjax.formats.qarray import QArray
from qjax.formats.qarray.mesh import Placement, placement_of
from qjax.formats.qarray.views import matrix_ids, single_view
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
    """`x @ dequantize(w).T + bias`, without ever unpacking all of `w`.

    Args:
      x: floating, `[..., K]`.
      w: a QArray or a plain array, `[N, K]`. Leading axes broadcast as in `jnp.matmul`.
      bias: `[N]`, or any shape that broadcasts to the result's. It is added in float32.
      activations: rounds x first. "int8" has a scale for each block of w, as in llama.cpp, and is
        the fast one; "int8_row" is KleidiAI's rule and "uint8_tensor" is ONNX's. "float" rounds
        nothing, whatever `options` says.
      precision: as in `jnp.matmul`. Anything above the default gives float32 products.
      preferred_element_type: the result's type, if not that of x.
      backend: "cpu", "gpu", "triton", "mosaic", "xla" or "interpret", which then runs or raises.
        None picks by the platform that the computation is lowered for.
      config: how that backend divides its work.

    Returns:
      `[..., N]`, differentiable in x and bias.
    """
    options = static_options(activations, precision, preferred_element_type, backend, config)
    return _qmatmul(x, w, bias, options)


# The checks are inside jit too, so a repeated call costs one look-up, traced or eager.
@functools.partial(jax.jit, static_argnums=3)
def _qmatmul(
    x: jax.Array, w: QArray | jax.Array, bias: jax.Array | None, options: tuple[Any, ...]
) -> jax.Array:
    x, w, bias = as_traced(x, w, bias)
    call = resolve(x, w, options)
    _check_batch(x.shape, w.shape)
    x = call.prepare(x)
    if not isinstance(w, QArray):
        y = call.multiply_dense(x, w)
    elif placement := placement_of(w := single_view(w), x):
        y = _over_mesh(call, x, w, placement)
    else:
        y = _packed(call, x, w)
    return (y if bias is None else _add_bias(y, bias)).astype(call.dtype)


def _check_batch(x: tuple[int, ...], w: tuple[int, ...]) -> None:
    try:
        lax.broadcast_shapes(x[:-2], w[:-2])
    except ValueError:
        raise ValueError(
            f"The leading axes of x {x} and w {w} do not broadcast: {x[:-2]} against {w[:-2]}. "
            "With a batch of weights, x is [..., M, K], as in jnp.matmul."
        ) from None


def _outer_shapes(x: jax.Array, w: QArray) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The result's shape without N, and the size of w along each of those axes."""
    batch, rows = lax.broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2:-1]
    sizes = (1,) * (len(batch) - (w.ndim - 2)) + w.shape[:-2] + (1,) * len(rows)
    return batch + rows, sizes


def _packed(call: Call, x: jax.Array, w: QArray) -> jax.Array:
    """Each matrix of w is a group, and all the rows of x that meet it are that group's rows."""
    n, k = w.shape[-2:]
    outer, sizes = _outer_shapes(x, w)
    own = [axis for axis, size in enumerate(sizes) if size != 1]
    order = [*own, *(axis for axis in range(len(outer) + 1) if axis not in own)]

    x = lax.transpose(jnp.broadcast_to(x, (*outer, k)), order)
    rows = x.reshape(math.prod(sizes), math.prod(x.shape[len(own) : -1]), k)
    y = call.multiply(rows, w, matrix_ids(w).reshape(-1))
    return lax.transpose(y.reshape(*x.shape[:-1], n), np.argsort(order).tolist())


def _over_mesh(call: Call, x: jax.Array, w: QArray, placement: Placement) -> jax.Array:
    """Each device multiplies by its own part of w. A split of K ends in a sum."""
    if x.ndim == 1:
        return _over_mesh(call, x[np.newaxis], w, placement).squeeze(-2)
    *batch_axes, n_axes, k_axes = placement.visible
    outer, sizes = _outer_shapes(x, w)
    x = jnp.broadcast_to(x, (*outer, x.shape[-1]))
    of_w = (*[()] * (len(outer) - len(batch_axes) - 1), *batch_axes, ())
    of_x = placement.split_rows(x, free=[size == 1 for size in sizes])
    spec = tuple(a or b for a, b in zip(of_w, of_x, strict=True))
    return placement.run(
        lambda part, x: _packed(call, x, part),
        w,
        (x, (*spec, k_axes)),
        result=(*spec, n_axes),
        summed=k_axes,
    )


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
