"""Quantized matmul for JAX."""

from qjax import formats, kernels, testing
from qjax._files import pickles as _pickles  # noqa: F401
from qjax._files.gguf.load import load_gguf
from qjax._files.gguf.save import save_gguf
from qjax._files.model import Model
from qjax._files.safetensors.load import load_safetensors
from qjax._files.safetensors.save import save_safetensors
from qjax._ops.einsum import dot_general, einsum
from qjax._ops.experts import gather_qmatmul
from qjax._ops.explain import Explanation, explain
from qjax._ops.fake_quantize import fake_quantize
from qjax._ops.lift.packed import lift
from qjax._ops.lift.params import quantize_params
from qjax._ops.options import options
from qjax._ops.pallas_call import pallas_call
from qjax._ops.qmatmul import qmatmul
from qjax._ops.quantize import quantize
from qjax._ops.scales import scales, with_scales
from qjax._ops.summary import Summary, summary
from qjax._ops.take import take
from qjax._ops.trees import dequantize_tree, quantize_tree
from qjax._tuning.kernel import autotune_kernel
from qjax._tuning.products import autotune
from qjax._tuning.result import TuningResult
from qjax._tuning.search import Search, Trial
from qjax.formats.qarray import QArray, TransposedQArray, is_qarray
from qjax.formats.qarray.array import Operations as _Operations
from qjax.formats.qarray.convert import dequantize, from_bytes, to_bytes
from qjax.formats.qarray.fields import from_fields, to_fields
from qjax.formats.qarray.join import concatenate, split, stack
from qjax.formats.qarray.shard import shard
from qjax.pallas.problem import Config

_Operations.qmatmul, _Operations.take, _Operations.quantize = qmatmul, take, quantize

__version__ = "0.1.0"

__all__ = [
    "Config",
    "Explanation",
    "Model",
    "QArray",
    "Search",
    "Summary",
    "TransposedQArray",
    "Trial",
    "TuningResult",
    "autotune",
    "autotune_kernel",
    "concatenate",
    "dequantize",
    "dequantize_tree",
    "dot_general",
    "einsum",
    "explain",
    "fake_quantize",
    "formats",
    "from_bytes",
    "from_fields",
    "gather_qmatmul",
    "is_qarray",
    "kernels",
    "lift",
    "load_gguf",
    "load_safetensors",
    "options",
    "pallas_call",
    "qmatmul",
    "quantize",
    "quantize_params",
    "quantize_tree",
    "save_gguf",
    "save_safetensors",
    "scales",
    "shard",
    "split",
    "stack",
    "summary",
    "take",
    "testing",
    "to_bytes",
    "to_fields",
    "with_scales",
]
