"""What the formats should give, by code that shares nothing with qjax: gguf, NumPy and ggml."""

import re

import gguf
import ml_dtypes
import numpy as np
import pytest

from benchmarks.support import ggml
from benchmarks.support.error import relative_error as relative_error

# Weights and bytes in a block.
BLOCKS = {
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
    "iq1_s": (256, 50),
    "iq1_m": (256, 56),
    "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74),
    "iq2_s": (256, 82),
    "iq3_xxs": (256, 98),
    "iq3_s": (256, 110),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
}

needs_ggml = pytest.mark.skipif(not ggml.available(), reason=ggml.MISSING)


def dequantize_affine(raw, format):
    """By the docs' account of the bytes, for a format with groups."""
    bits, size, shift, name = re.fullmatch(r"affine(\d)_g(\d+)(?:_(\w+))?_(\w+)", format).groups()
    bits, size = int(bits), int(size)
    dtype = np.dtype({"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}[name])
    groups, second = max(1, 32 // size), {None: [], "zero": [np.uint8], "offset": [dtype]}[shift]
    numbers = [("", type, (groups, 1)) for type in (dtype, *second)]
    blocks = np.ascontiguousarray(raw).view([*numbers, ("", np.uint8, (groups, size * bits // 8))])
    scale, *other, stream = (blocks[name] for name in blocks.dtype.names)
    digits = np.unpackbits(stream, -1, bitorder="little").reshape(*stream.shape[:-1], size, bits)
    codes = np.float32(digits @ 2 ** np.arange(bits))
    scale, other = np.float32(scale), np.float32(other[0] if other else 2 ** (bits - 1))
    values = scale * codes + other if shift == "offset" else scale * (codes - other)
    return values.reshape(*raw.shape[:-1], -1)


E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
NF4 = np.float32([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
])  # fmt: skip
FLOATS = (
    "nf4", "fp8_e4m3", "fp8_e4m3_g128", "fp8_e5m2", "mxfp8", "mxfp4_signed", "nvfp4_divided",
    "nvfp4_multiplied", "i2_s",
)  # fmt: skip


def dequantize_floats(raw, format):
    """By the docs' account of the bytes, for one of `FLOATS`."""

    def cut(rows, size, at, dtype):
        blocks = rows.reshape(len(rows), -1, size)
        return np.float32(blocks[..., :at].copy().view(dtype)), blocks[..., at:].copy()

    rows = raw.reshape(-1, raw.shape[-1])
    if format == "nf4":
        scale, pairs = cut(rows, 36, 4, np.float32)
        values = scale * NF4[np.stack([pairs & 15, pairs >> 4], -1).reshape(len(rows), -1, 64)]
    elif format == "mxfp4_signed":
        scale, pairs = cut(rows, 17, 1, ml_dtypes.float8_e8m0fnu)
        values = scale * E2M1[np.concatenate([pairs & 15, pairs >> 4], -1)]
    elif format == "i2_s":
        scale, quads = cut(rows, rows.shape[1], 4, np.float32)
        codes = quads.reshape(len(rows), -1, 1, 32) >> np.uint8([6, 4, 2, 0]).reshape(4, 1) & 3
        values = scale[..., None] * (np.float32(codes) - 1)
    elif format == "mxfp8":
        scale, codes = cut(rows, 33, 1, ml_dtypes.float8_e8m0fnu)
        values = scale * np.float32(codes.view(ml_dtypes.float8_e4m3fn))
    elif format.startswith("nvfp4"):
        second, body = cut(rows, rows.shape[1], 4, np.float32)
        scale, pairs = cut(body, 36, 4, ml_dtypes.float8_e4m3fn)
        pairs = pairs.reshape(*scale.shape, 8)
        divides = format == "nvfp4_divided"
        scale = np.where(scale, scale / second, scale) if divides else scale * second
        values = scale[..., None] * E2M1[np.concatenate([pairs & 15, pairs >> 4], -1)]
    else:
        scale, codes = cut(rows, 132 if format.endswith("g128") else rows.shape[1], 4, np.float32)
        dtype = ml_dtypes.float8_e5m2 if format == "fp8_e5m2" else ml_dtypes.float8_e4m3fn
        values = scale * np.float32(codes.view(dtype))
    return values.reshape(*raw.shape[:-1], -1)


def dequantize_scaled_nvfp4(raw):
    """A row's scale multiplies its blocks' scales, and those the levels."""
    scales, levels = (raw[..., 4:].reshape(-1, 36).copy() for _ in range(2))
    scales[:, 4:], levels[:, :4] = 0x11, 0x40  # Codes of 0.5, and scales of 2.
    scales, levels = (dequantize(a, "nvfp4").reshape(*raw.shape[:-1], -1) for a in (scales, levels))
    return raw[..., :4].copy().view(np.float32) * scales * levels


def dequantize(raw, format):
    """float32 `[..., K]` from a block format's uint8 `[..., row bytes]`."""
    with np.errstate(all="ignore"):
        if format.startswith("affine"):
            return dequantize_affine(raw, format)
        if format == "nvfp4_scaled":
            return dequantize_scaled_nvfp4(raw)
        if format in FLOATS:
            return dequantize_floats(raw, format)
        if format not in ("q1_0", "q2_0"):  # The gguf package lacks these two.
            return gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[format.upper()])
        blocks = raw.reshape(-1, 18)
        d = blocks[:, :2].copy().view(np.float16).astype(np.float32)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        levels = 2 * bits - 1 if format == "q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return (d * levels).reshape(*raw.shape[:-1], -1)


def quantize(weights, format):
    """ggml's bytes, for the formats whose quantizers the gguf package has."""
    return gguf.quants.quantize(weights, gguf.GGMLQuantizationType[format.upper()])


def assert_same_bits(actual, expected):
    """Zeros must have the same sign, but any NaN equals any NaN."""
    actual, expected = (
        np.where(np.isnan(values), np.float32("nan"), values) for values in (actual, expected)
    )
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))
