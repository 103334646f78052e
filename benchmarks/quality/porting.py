"""SmolLM2-135M's Q4_K_M file in transformers' Flax Llama, by the code of docs/porting.md.

    pip install ".[test]" "transformers<5"
    python -m benchmarks.quality porting

The text is 4 pieces of 512 tokens of Python's help topics, and the second half of each counts, as
in llama-perplexity. That program and llama-quantize must be on PATH.
"""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import tokenizers

from benchmarks.support import real_model
from benchmarks.support.tables import table

_PAGE = Path(__file__).parents[2] / "docs" / "porting.md"
_CONTEXT, _PIECES = 512, 4


def _perplexity(logits_of, params, pieces):
    losses = []
    for piece in pieces:
        chances = jax.nn.log_softmax(logits_of(params, piece[np.newaxis])[0, _CONTEXT // 2 : -1])
        losses.append(-np.take_along_axis(chances, piece[_CONTEXT // 2 + 1 :, np.newaxis], 1))
    return np.exp(np.mean(losses))


def _by_llama_cpp(path, text):
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        options = "-m", path, "-f", file.name, "-c", str(_CONTEXT), "--chunks", str(_PIECES)
        command = [real_model.program("llama-perplexity"), *options]
        output = subprocess.run(command, check=True, capture_output=True, text=True)
    return float(re.search(r"PPL = ([\d.]+)", output.stdout + output.stderr)[1])


def main():
    path, text, page = real_model.gguf_path("Q4_K_M"), "".join(topics.values())[:20_000], {}
    tokenizer = tokenizers.Tokenizer.from_file(str(real_model.source_file("tokenizer.json")))
    pieces = np.reshape(tokenizer.encode(text).ids[: _PIECES * _CONTEXT], (_PIECES, _CONTEXT))
    with contextlib.chdir(path.parent):
        for block in re.findall(r"^```python\n(.*?)^```", _PAGE.read_text("utf-8"), re.M | re.S):
            exec(block, page)

    add_row = table("run", "perplexity")
    add_row("llama.cpp", f"{_by_llama_cpp(path, text):.2f}")
    add_row("the Flax model", f"{_perplexity(page['logits_of'], page['params'], pieces):.2f}")
    page["in_halves"] = lambda w, heads: w
    unordered = _perplexity(page["logits_of"], page["parameters_of"](page["file"]), pieces)
    add_row("the Flax model, with Q and K in the file's order", f"{unordered:.2f}")
