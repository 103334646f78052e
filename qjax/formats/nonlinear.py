"""Four-bit formats whose 16 levels are unevenly spaced: IQ4 and the two FP4 formats."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats.field import Field, RawFloat, float8_e4m3, float16, float32, packed
from qjax.formats.format import FLOAT32_MIN_PEAK, Format, Terms
from qjax.formats.quantizers.alphabets import Table
from qjax.formats.quantizers.floats import UnderDivisor, UnderRowScale
from qjax.formats.quantizers.groups import float16_bits
from qjax.formats.quantizers.minifloat import ByteScaleSearch
from qjax.formats.quantizers.scales import Float16, SubScales
from qjax.formats.quantizers.search import Search, spread

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_PEAKS = spread(-140, -100, 8) + spread(90, 125, 6)
# E2M1 values, doubled to make them integers. The scales are halved to match.
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_SIGNED_FP4_LEVELS = (*_FP4_LEVELS[:8], -0.0, *_FP4_LEVELS[9:])  # ggml has no -0.


def _half_e8m0(exponent: jax.Array) -> jax.Array:
    """2 ** (exponent - 128), with the two subnormal results flushed to zero."""
    return float32(jnp.maximum(exponent - 1, 0) << 23)


def _half_ue4m3(bits: jax.Array) -> jax.Array:
    # The bits of an E4M3 number, moved to the top of a float16, read as 2 ** -8 times its value.
    return float16(jnp.where(bits == 0x7F, 0, bits & 0x7F) << 7) * 128


def _half_quotient(bits: jax.Array, divisor: jax.Array) -> jax.Array:
    # Rows that are only padding would be 0 / 0. And a divisor that varies stays a divisor, where
    # XLA would multiply by the reciprocal. A sound one divides a zero too, for the derivative.
    value = float32(divisor)
    return float8_e4m3(bits) / jnp.where((bits != 0) | (value > 0), value, 1.0) * 0.5


IQ4_NL = Format(
    name="iq4_nl",
    ggml_type=20,
    block_size=32,
    fields=(
        Field("d", packed(byte=0, bits=16), dtype=np.float16),
        Field("codes", packed(byte=2, count=32, bits=4, run=16)),
    ),
    decode=lambda f: Terms(f.codes, float16(f.d)),
    max_code=15,
    levels=_IQ4_LEVELS,
    quantize=Search(group_size=32, alphabet=Table(_IQ4_LEVELS), scales=Float16(), peaks=_IQ4_PEAKS),
)

IQ4_XS = Format(
    name="iq4_xs",
    ggml_type=23,
    block_size=256,
    fields=(
        Field("d", packed(byte=0, bits=16), dtype=np.float16),
        Field("sub", np.hstack([packed(byte=4, count=8, bits=4), packed(byte=2, count=8, bits=2)])),
        Field("codes", packed(byte=8, count=256, bits=4, run=16)),
    ),
    decode=lambda f: Terms(f.codes, float16(f.d), f.sub - 32),
    max_code=15,
    levels=_IQ4_LEVELS,
    quantize=Search(
        group_size=32,
        alphabet=Table(_IQ4_LEVELS),
        scales=SubScales(range(-32, 32)),
        peaks=_IQ4_PEAKS,
    ),
)

MXFP4 = Format(
    name="mxfp4",
    ggml_type=39,
    block_size=32,
    fields=(
        Field("exponent", packed(byte=0, bits=8)),
        Field("codes", packed(byte=1, count=32, bits=4, run=16)),
    ),
    decode=lambda f: Terms(f.codes, _half_e8m0(f.exponent)),
    max_code=15,
    levels=_FP4_LEVELS,
    quantize=ByteScaleSearch(
        group_size=32,
        levels=_FP4_LEVELS,
        field="exponent",
        decode=_half_e8m0,
        encode=lambda scale: jnp.frexp(scale)[1] + 127,
        valid=range(2, 255),
        trials=range(2),
        overflow=255,
    ),
    min_peak=FLOAT32_MIN_PEAK,
)

NVFP4 = Format(
    name="nvfp4",
    ggml_type=40,
    block_size=64,
    fields=(
        RawFloat("d", packed(byte=0, count=4, bits=8), dtype=jnp.float8_e4m3fn),
        Field("codes", packed(byte=4, count=64, bits=4, run=8)),
    ),
    decode=lambda f: Terms(f.codes, _half_ue4m3(f.d)),
    max_code=15,
    levels=_FP4_LEVELS,
    quantize=ByteScaleSearch(
        group_size=16,
        levels=_FP4_LEVELS,
        field="d",
        decode=_half_ue4m3,
        encode=lambda scale: float16_bits(scale / 128) >> 7,
        valid=range(1, 0x7F),
        trials=range(-1, 7),
    ),
    min_peak=2.0**-6,
    max_weight=6 * 448,
)

FORMATS = (IQ4_NL, IQ4_XS, MXFP4, NVFP4)

# The two as safetensors files have them. NVFP4 has a second scale there, for the whole tensor.
MXFP4_SIGNED = dataclasses.replace(MXFP4, name="mxfp4_signed", levels=_SIGNED_FP4_LEVELS)
NVFP4_DIVIDED = dataclasses.replace(
    NVFP4,
    name="nvfp4_divided",
    ggml_type=None,
    fields=(
        Field("divisor", packed(byte=0, bits=32), per_row=True, dtype=np.float32),
        *NVFP4.fields,
    ),
    decode=lambda f: Terms(f.codes, _half_quotient(f.d, f.divisor)),
    levels=_SIGNED_FP4_LEVELS,
    padded=True,
    quantize=NVFP4.quantize and UnderDivisor(NVFP4.quantize),
    min_peak=FLOAT32_MIN_PEAK,
    max_weight=math.inf,
)
NVFP4_MULTIPLIED = dataclasses.replace(
    NVFP4_DIVIDED,
    name="nvfp4_multiplied",
    fields=(
        Field("row_scale", packed(byte=0, bits=32), per_row=True, dtype=np.float32),
        *NVFP4.fields,
    ),
    decode=lambda f: Terms(f.codes, float8_e4m3(f.d) * (float32(f.row_scale) * 0.5)),
    quantize=NVFP4.quantize and UnderRowScale(NVFP4.quantize),
)
VARIANTS = (MXFP4_SIGNED, NVFP4_DIVIDED, NVFP4_MULTIPLIED)
