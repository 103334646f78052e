"""Two published language models as F16 GGUF files, a text to calibrate on, and one to judge by."""

import importlib
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

import examples
import qjax
from benchmarks.support import real_model
from examples.language_models import decoder_of, divergence, in_pieces, model_of
from examples.vocabulary import Vocabulary

FILES = {"SmolLM2": real_model.gguf_path, "GPT-2": real_model.gpt2_gguf_path}
CONTEXT, CALIBRATION_PIECES = 512, 16

_LICENCES = Path("/usr/share/common-licenses")
MODELS = flags.DEFINE_list("models", list(FILES), "Which of them.")
_UNSEEN = flags.DEFINE_list(
    "unseen",
    [str(_LICENCES / name) for name in ("GPL-3", "GFDL-1.3", "Apache-2.0", "MPL-2.0")],
    "Text files to measure the KL divergence on. Each gives an equal share.",
)


def example(name):
    """One of examples/, which imports its neighbours as a script does."""
    sys.path.extend(examples.__path__)
    return importlib.import_module(name)


def manual(characters=500):
    """The start of each chapter of Python's reference manual."""
    chapters = dict.fromkeys(text for _, text in sorted(topics.items()))
    return "\n".join(" ".join(text.split())[:characters] for text in chapters)


def unseen(characters):
    texts = [" ".join(Path(path).read_text("utf-8").split()) for path in _UNSEEN.value]
    return "\n".join(text[400:][: characters // len(texts)] for text in texts)


class LanguageModel:
    def __init__(self, name):
        self.path = FILES[name]()
        file = qjax.load_gguf(self.path)
        self.apply, self.vocabulary = model_of(file.metadata), Vocabulary(file.metadata)
        self.decoder = decoder_of(file.metadata)
        self.params = {name: qjax.dequantize(w, jnp.float32) for name, w in file.items()}
        self._dense = jax.jit(self.apply)
        seen = self.pieces(manual(600))[:CALIBRATION_PIECES]
        self.batches = [(piece,) for piece in seen]
        self.calibration_text = b"".join(map(self.vocabulary.decode, seen.ravel())).decode()

    def pieces(self, text, length=CONTEXT):
        return in_pieces(self.vocabulary.encode(text), length)

    def quantized(self, **options):
        arguments = self.apply, self.params, *self.batches[0]
        packed = qjax.quantize_params(*arguments, calibration=self.batches, **options)
        return jax.block_until_ready(packed)

    def divergences(self, *trees):
        """Of each from the float model, on unseen text. Decoded, they share one compiled model."""
        found = []
        decoded = [qjax.dequantize_tree(tree) for tree in trees]
        for tokens in self.pieces(unseen(11_500))[:4]:
            true = self._dense(self.params, tokens)
            found.append([jax.jit(divergence)(self._dense(p, tokens), true) for p in decoded])
        return np.mean(found, axis=0)
