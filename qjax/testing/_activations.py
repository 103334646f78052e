"""The values that x stands for under `activations=`, in NumPy and apart from the kernels' code."""

import numpy as np

_ONE = np.float32(1)


def _round_half_away(x: np.ndarray) -> np.ndarray:
    return np.trunc(x.astype(np.float64) + np.copysign(0.5, x))


def int8_row(x: np.ndarray) -> np.ndarray:
    """KleidiAI's qai8dxp of float32 `x`: a scale and a zero point for each row."""
    low = x.min(axis=-1, keepdims=True, initial=0)
    high = x.max(axis=-1, keepdims=True, initial=0)
    scale = np.divide(255, high - low, out=np.ones_like(low), where=high != low)
    low, high = low * scale, high * scale
    zero = np.where((-128 + low) + (127 + high) > 0, -128 - low, 127 - high)
    zero = np.rint(zero.clip(-128, 127))
    return ((_round_half_away(x * scale) + zero).clip(-128, 127) - zero) / scale


def uint8_tensor(x: np.ndarray) -> np.ndarray:
    """ONNX's DynamicQuantizeLinear of float32 `x`: one scale and zero point for all of it."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / 255 if high != low else _ONE
    zero = np.rint(-low / scale).clip(0, 255)
    return ((np.rint(x / scale) + zero).clip(0, 255) - zero).astype(np.float64) * scale
