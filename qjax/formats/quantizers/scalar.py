"""First quantizers for the block formats."""

import jax
import jax.numpy as jnp

from qjax.formats.field import float16
from qjax.formats.format import Quantizer
from qjax.formats.quantizers import rounding
from qjax.formats.quantizers.common import extreme, float16_bits, reciprocal


def legacy(bits: int, minimum: bool) -> Quantizer:
    def quantize(weights: jax.Array, importance: jax.Array | None) -> dict[str, jax.Array]:
        f = (
            rounding.spanning(weights, 2**bits - 1)
            if minimum
            else rounding.centred(weights, 2 ** (bits - 1))
        )
        return f | {"high": f["codes"] >> 4} if bits > 4 else f

    return quantize


def q4_k(weights: jax.Array, importance: jax.Array | None) -> dict[str, jax.Array]:
    w = weights.reshape(*weights.shape[:2], 8, 32)
    low = -jnp.minimum(w.min(-1), 0)
    step = (w.max(-1) + low) / 15
    d, dmin = (float16_bits(v.max(-1, keepdims=True) / 63) for v in (step, low))
    sub, submin = (
        jnp.clip(jnp.round(v * reciprocal(float16(s))), 0, 63) for v, s in ((step, d), (low, dmin))
    )
    codes = jnp.round(
        (w + (float16(dmin) * submin)[..., None]) * reciprocal(float16(d) * sub)[..., None]
    )
    codes = jnp.clip(codes, 0, 15).reshape(weights.shape)
    return {
        k: v.astype(jnp.int32)
        for k, v in dict(d=d, dmin=dmin, sub=sub, submin=submin, codes=codes).items()
    }


def q6_k(weights: jax.Array, importance: jax.Array | None) -> dict[str, jax.Array]:
    w = weights.reshape(*weights.shape[:2], 16, 16)
    step = extreme(w, -1)[..., 0] / -32
    d = float16_bits(extreme(step, -1) / -128)
    sub = jnp.clip(jnp.round(step * reciprocal(float16(d))), -128, 127)
    codes = jnp.clip(jnp.round(w * reciprocal(float16(d) * sub)[..., None]) + 32, 0, 63)
    codes = codes.reshape(weights.shape).astype(jnp.int32)
    return dict(d=d, sub=sub.astype(jnp.int32) + 128, codes=codes, high=codes >> 4)
