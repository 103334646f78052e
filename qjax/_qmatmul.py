"""qmatmul."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from qjax._primitive import Request, product_p
from qjax.formats.qarray import QArray, drop_padding_rows, matrices
from qjax.lowering import select
from qjax.pallas.problem import Config


def qmatmul(
    x: jax.Array,
    w: QArray,
    *,
    bias: jax.Array | None = None,
    activations: str | None = None,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    backend: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """`x @ dequantize(w).T + bias`, without ever unpacking all of `w`."""
    select.check_name(backend)
    request = Request(
        format=w.format,
        int8=activations == "int8",
        precise=precision == "highest",
        backend=backend,
        config=config,
    )
    return _qmatmul(x, w, bias, request, preferred_element_type or x.dtype)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _qmatmul(
    x: jax.Array, w: QArray, bias: jax.Array | None, request: Request, dtype: Any
) -> jax.Array:
    words, ids = matrices(w)
    rows = x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])
    rows = jnp.pad(rows, ((0, 0), (0, 0), (0, w._structure.k_padding)))
    y = product_p.bind(rows, ids.reshape(1), *words.values(), request=request)
    y = drop_padding_rows(w, y, axis=-1).reshape(*x.shape[:-1], w.shape[-2])
    return (y if bias is None else y + bias).astype(dtype)
