"""What training the scales alone gains for a 3-bit model, by the code of examples/distill.py.

    python -m benchmarks.quality scales

The model has had error feedback. It trains on Python's reference manual, and its KL divergence from
the float model is measured on software licences, before and after, and after saving and loading.
"""

import tempfile
import time
from pathlib import Path

import jax
from absl import flags

import qjax
from benchmarks.quality import language
from benchmarks.support.tables import table

_STEPS = flags.DEFINE_integer("steps", 200, "Each is on 256 tokens.")
_FORMATS = {"SmolLM2": "affine3_g32_zero_f16", "GPT-2": "q3_k"}


def main():
    add_row = table("model", "`format`", "before", "trained", "reloaded", "ratio", "s")
    for name in language.MODELS.value:
        model = language.LanguageModel(name)
        before, pieces = (
            model.quantized(format=_FORMATS[name]),
            model.pieces(language.manual(6000), 256),
        )
        start, distill = time.perf_counter(), language.example("distill").distill
        trained = distill(model.apply, model.params, before, pieces, _STEPS.value)
        seconds = jax.block_until_ready(trained) and time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            qjax.save_safetensors(path := Path(folder, "trained.safetensors"), trained)
            reloaded = qjax.load_safetensors(path).restore(model.params)
        found = model.divergences(before, trained, reloaded)
        figures = *(f"{kl:.3f}" for kl in found), f"{found[-1] / found[0]:.2f}", f"{seconds:.0f}"
        add_row(name, f"`{_FORMATS[name]}`", *figures)
