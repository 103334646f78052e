"""A pickle names each function and class by its module, so a release's modules stay importable."""

import importlib
import sys

_MOVED = {
    "_experts": "_ops.experts",
    "_explain": "_ops.explain",
    "_gguf": "_files.gguf",
    "_gguf.load": "_files.gguf.load",
    "_gguf.save": "_files.gguf.save",
    "_operators": "formats.qarray.array",
    "_options": "_ops.options",
    "_pallas_call": "_ops.pallas_call",
    "_qmatmul": "_ops.qmatmul",
    "_quantize": "_ops.fake_quantize",  # Which has `quantize` too.
    "_shard": "formats.qarray.shard",
    "_stack": "formats.qarray.join",
    "_take": "_ops.take",
    "_trees": "_ops.trees",
    "formats.convert": "formats.qarray.convert",
}

for _before, _now in _MOVED.items():
    sys.modules[f"qjax.{_before}"] = importlib.import_module(f"qjax.{_now}")
