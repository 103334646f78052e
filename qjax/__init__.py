"""Quantized matmul for JAX."""

from qjax import formats, testing
from qjax._gguf.load import load_gguf
from qjax._gguf.save import save_gguf
from qjax._qmatmul import qmatmul
from qjax._quantize import fake_quantize, quantize
from qjax.formats.convert import dequantize, from_bytes, to_bytes
from qjax.formats.qarray import QArray, is_qarray
from qjax.pallas.problem import Config

__all__ = [
    "Config",
    "QArray",
    "dequantize",
    "fake_quantize",
    "formats",
    "from_bytes",
    "is_qarray",
    "load_gguf",
    "qmatmul",
    "quantize",
    "save_gguf",
    "testing",
    "to_bytes",
]
