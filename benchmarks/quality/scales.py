"""What training the scales alone gains for a 3-bit model, by the code of examples/distill.py.

    python -m benchmarks.quality scales

The model has had error feedback. It trains on text that SmolLM2 writes, and its KL divergence from
the float model is measured on software licences, before and after, and after saving and loading.
"""

import itertools
import tempfile
import time
from pathlib import Path

import jax
from absl import flags

import qjax
from benchmarks.quality import language
from benchmarks.support import real_model
from benchmarks.support.tables import table

_STEPS = flags.DEFINE_integer("steps", 200, "Each is on 256 tokens.")
_FORMAT, _CONTEXT = "affine3_g32_zero_f16", 256
_OPENINGS = "The In A This If When It We As For On After Any How You Our"


def sampled_text(pieces):
    """What SmolLM2 goes on to write after one word, which is on all manner of subjects."""
    llama = language.example("llama")
    file, vocabulary, _ = llama.open_model(real_model.gguf_path("Q8_0"))
    tokens, model = [], llama.load(file)
    with qjax.options(activations="int8"):
        for seed, word in zip(range(pieces), itertools.cycle(_OPENINGS.split())):
            prompt = vocabulary.encode("\n" + word)
            tokens += [*prompt, *llama.generate(model, prompt, _CONTEXT - len(prompt), 1.0, seed)]
    return b"".join(map(vocabulary.decode, tokens)).decode(errors="ignore")


def main():
    text = sampled_text(_STEPS.value)
    add_row = table("model", "before", "trained", "reloaded", "ratio", "s")
    for name in language.MODELS.value:
        model = language.LanguageModel(name)
        before, pieces = model.quantized(format=_FORMAT), model.pieces(text, _CONTEXT)
        start, distill = time.perf_counter(), language.example("distill").distill
        trained = distill(model.apply, model.params, before, pieces, _STEPS.value)
        seconds = jax.block_until_ready(trained) and time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            qjax.save_safetensors(path := Path(folder, "trained.safetensors"), trained)
            reloaded = qjax.load_safetensors(path).restore(model.params)
        found = model.divergences(before, trained, reloaded)
        figures = *(f"{kl:.3f}" for kl in found), f"{found[-1] / found[0]:.2f}", f"{seconds:.0f}"
        add_row(name, *figures)
