"""qmatmul: any shapes of x and w, as one grouped product."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax._call import Call, resolve
from qjax.formats.qarray import QArray, matrix_ids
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
        the fast one; "int8_row" is KleidiAI's rule and "uint8_tensor" is oneDNN's.
      precision: as in `jnp.matmul`. Anything above the default gives float32 products.
      preferred_element_type: the result's type, if not that of x.
      backend: "cpu", "triton", "mosaic", "xla" or "interpret", which then runs or raises. None
        picks by the platform that the computation is lowered for.
      config: how that backend divides its work.

    Returns:
      `[..., N]`, differentiable in x and bias.
    """
    return _qmatmul(x, w, bias, activations, precision, preferred_element_type, backend, config)


# The checks are inside jit too, so a repeated call costs one look-up, traced or eager.
@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7))
def _qmatmul(
    x: jax.Array,
    w: QArray | jax.Array,
    bias: jax.Array | None,
    activations: str | None,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    backend: str | None,
    config: Config | None,
) -> jax.Array:
    call = resolve(
        x,
        w,
        activations=activations,
        precision=precision,
        preferred_element_type=preferred_element_type,
        backend=backend,
        config=config,
    )
    _check_batch(x.shape, w.shape)
    x = call.prepare(x)
    y = _packed(call, x, w) if isinstance(w, QArray) else _dense(call, x, w)
    return (y if bias is None else _add_bias(y, bias)).astype(call.dtype)


def _check_batch(x: tuple[int, ...], w: tuple[int, ...]) -> None:
    try:
        lax.broadcast_shapes(x[:-2], w[:-2])
    except ValueError:
        raise ValueError(
            f"The leading axes of x {x} and w {w} do not broadcast: {x[:-2]} against {w[:-2]}. "
            "With a batch of weights, x is [..., M, K], as in jnp.matmul."
        ) from None


def _packed(call: Call, x: jax.Array, w: QArray) -> jax.Array:
    """Each matrix of w is a group, and all the rows of x that meet it are that group's rows."""
    *matrices, n, k = w.shape
    outer = (*lax.broadcast_shapes(x.shape[:-2], tuple(matrices)), *x.shape[-2:-1])
    sizes = (*matrices, *(1 for _ in x.shape[-2:-1]))
    own = [axis + len(outer) - len(sizes) for axis, size in enumerate(sizes) if size != 1]
    order = [*own, *(axis for axis in range(len(outer) + 1) if axis not in own)]

    x = lax.transpose(jnp.broadcast_to(x, (*outer, k)), order)
    rows = x.reshape(math.prod(matrices), math.prod(x.shape[len(own) : -1]), k)
    y = call.multiply(rows, w, matrix_ids(w).reshape(-1))
    return lax.transpose(y.reshape(*x.shape[:-1], n), np.argsort(order).tolist())


def _dense(call: Call, x: jax.Array, w: jax.Array) -> jax.Array:
    wide = jnp.float64 if jnp.float64 in (x.dtype, w.dtype) else jnp.float32
    if x.dtype != w.dtype:
        x, w = x.astype(wide), w.astype(wide)
    subscripts = "k,...nk->...n" if x.ndim == 1 else "...mk,...nk->...mn"
    with jax.numpy_rank_promotion("allow"):
        return jnp.einsum(subscripts, x, w, precision=call.precision, preferred_element_type=wide)


def _add_bias(y: jax.Array, bias: Any) -> jax.Array:
    if not isinstance(bias, jax.Array) or jnp.iscomplexobj(bias):
        raise TypeError(f"bias must be a real array, not {bias!r}.")
    pairs = zip(reversed(bias.shape), reversed(y.shape), strict=False)
    if bias.ndim > y.ndim or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"bias of shape {bias.shape} does not broadcast to the result's, {y.shape}. Give one "
            f"value for each row of w: shape {y.shape[-1:]}."
        )
    return y + lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
