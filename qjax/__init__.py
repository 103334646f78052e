"""Quantized matmul for JAX."""

from qjax import (
    _operators,  # noqa: F401 (gives QArray its operators)
    formats,
    kernels,
    testing,
)
from qjax._experts import gather_qmatmul
from qjax._explain import explain
from qjax._gguf.load import load_gguf
from qjax._gguf.save import save_gguf
from qjax._options import options
from qjax._pallas_call import pallas_call
from qjax._qmatmul import qmatmul
from qjax._quantize import fake_quantize, quantize
from qjax._shard import shard
from qjax._stack import stack
from qjax._take import take
from qjax._trees import dequantize_tree, quantize_tree
from qjax._tuning.kernel import autotune_kernel
from qjax._tuning.products import autotune
from qjax._tuning.result import TuningResult
from qjax.formats.convert import dequantize, from_bytes, to_bytes
from qjax.formats.qarray import QArray, is_qarray
from qjax.pallas.problem import Config

__all__ = [
    "Config",
    "QArray",
    "TuningResult",
    "autotune",
    "autotune_kernel",
    "dequantize",
    "dequantize_tree",
    "explain",
    "fake_quantize",
    "formats",
    "from_bytes",
    "gather_qmatmul",
    "is_qarray",
    "kernels",
    "load_gguf",
    "options",
    "pallas_call",
    "qmatmul",
    "quantize",
    "quantize_tree",
    "save_gguf",
    "shard",
    "stack",
    "take",
    "testing",
    "to_bytes",
]
