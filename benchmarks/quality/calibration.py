"""GPT-2's perplexity with and without an importance matrix, on text that it did not see.

python -m benchmarks.quality calibration
"""

import math
from pydoc_data.topics import topics  # Python's reference manual.

import jax
import numpy as np

import qjax
from benchmarks.support import models
from benchmarks.support.tables import table

FORMATS = "q4_k", "q3_k", "affine3_g32_zero_f16"
CONTEXT = 256


def pieces(*names, count):
    tokens = models.gpt2_tokens(" ".join(word for name in names for word in topics[name].split()))
    return tokens[: count * CONTEXT].reshape(count, CONTEXT)


@jax.jit
def loss(params, tokens):
    logits = qjax.lift(models.gpt2, dense="raise")(params, tokens)
    return -jax.nn.log_softmax(logits)[np.arange(CONTEXT - 1), tokens[1:]].mean()


def perplexity(params):
    return math.exp(np.mean([loss(params, tokens) for tokens in pieces("objects", count=3)]))


def plain_and_calibrated(params, format):
    seen = [(tokens,) for tokens in pieces("execmodel", "exceptions", count=4)]
    return [
        qjax.quantize_params(
            models.gpt2, params, *seen[0], format=format, calibration=batches, feedback=False
        )
        for batches in (None, seen)
    ]


def main():
    params = models.published_gpt2()
    print(f"In float32: {perplexity(params):.1f}")
    add_row = table("`format`", "MB", "perplexity", "calibrated")
    for format in FORMATS:
        both = plain_and_calibrated(params, format)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(both[0])) / 1e6
        add_row(f"`{format}`", f"{size:.0f}", *(f"{perplexity(packed):.1f}" for packed in both))
