"""Quantized matmul for JAX."""

from qjax import formats
from qjax._qmatmul import qmatmul
from qjax.formats.convert import dequantize, from_bytes, to_bytes
from qjax.formats.qarray import QArray, is_qarray
from qjax.pallas.problem import Config

__all__ = [
    "Config",
    "QArray",
    "dequantize",
    "formats",
    "from_bytes",
    "is_qarray",
    "qmatmul",
    "to_bytes",
]
