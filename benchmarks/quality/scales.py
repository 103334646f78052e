"""What training the scales alone gains for a 3-bit model, by the code of examples/distill.py.

    python -m benchmarks.quality scales

The model has had error feedback. It trains on text that it writes itself, and its KL divergence
from the float model is measured on software licences: before, after, and after saving and loading.
"""

import tempfile
import time
from pathlib import Path

import jax
from absl import flags

import qjax
from benchmarks.quality import language
from benchmarks.support.tables import table

distill = language.example("distill")
_STEPS = flags.DEFINE_integer("steps", distill.STEPS, f"Each is on {distill.CONTEXT} tokens.")
_FORMAT = flags.DEFINE_string("format", distill.FORMAT, "Of the layers.")


def main():
    add_row = table("model", "before", "trained", "reloaded", "ratio", "sampling, s", "training, s")
    for name in language.MODELS.value:
        model = language.LanguageModel(name)
        before, start = model.quantized(format=_FORMAT.value), time.perf_counter()
        pieces = distill.own_text(model.decoder, model.params, _STEPS.value, distill.CONTEXT)
        sampled = time.perf_counter()
        trained = distill.distill(model.decoder, model.params, before, pieces)
        jax.block_until_ready(trained)
        seconds = f"{sampled - start:.0f}", f"{time.perf_counter() - sampled:.0f}"
        with tempfile.TemporaryDirectory() as folder:
            qjax.save_safetensors(path := Path(folder, "trained.safetensors"), trained)
            reloaded = qjax.load_safetensors(path).restore(model.params)
        found = model.divergences(before, trained, reloaded)
        add_row(name, *(f"{kl:.4f}" for kl in found), f"{found[-1] / found[0]:.3f}", *seconds)
