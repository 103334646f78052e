"""KL divergence from the float model, with an importance matrix and with error feedback.

    python -m benchmarks.quality feedback --formats=q4_0,q4_k

Calibration is on 8,192 tokens of Python's reference manual, and the divergence on 2,048 tokens of
software licences. A format is left out where its blocks do not fit the model's width. The time and
the memory are those of `quantize_params` with feedback; the memory is the process's peak so far.
"""

import resource
import time

from absl import flags

import qjax
from benchmarks.quality import language
from benchmarks.support.tables import table
from qjax.formats import registry

_LOSSY = [name for name in qjax.formats.names() if name != "f16"]  # The files are in F16.
_FORMATS = flags.DEFINE_list("formats", [*_LOSSY, "affine3_g32_zero_f16"], "Their names.")
_LAYERS = flags.DEFINE_integer("layers", None, "Quantize only the first so many, which is quicker.")


def in_first_layers(format):
    def rule(path, leaf):
        kind, number, *_ = path[0].key.split(".")
        return format if kind == "blk" and int(number) < _LAYERS.value else None

    return rule if _LAYERS.value else format


def main():
    add_row = table("model", "`format`", "importance", "feedback", "ratio", "s", "GB")
    for name in language.MODELS.value:
        model = language.LanguageModel(name)
        width = model.params["token_embd.weight"].shape[1]
        for format in (each for each in _FORMATS.value if registry.find(each).fits(width)):
            chosen, start = in_first_layers(format), time.perf_counter()
            fed_back = model.quantized(format=chosen)
            seconds = time.perf_counter() - start
            gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
            old, new = model.divergences(model.quantized(format=chosen, feedback=False), fed_back)
            figures = f"{old:.3g}", f"{new:.3g}", f"{new / old:.2f}", f"{seconds:.0f}"
            add_row(name, f"`{format}`", *figures, f"{gigabytes:.1f}")
