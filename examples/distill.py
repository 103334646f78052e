"""Quantizes a model to 3 bits, and trains its scales alone to predict what the float model does.

python examples/distill.py --model=SmolLM2-135M-f16.gguf --text=train.txt --output=out.safetensors
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from language_models import divergence, in_pieces, model_of
from tqdm import tqdm
from vocabulary import Vocabulary

import qjax

FORMAT = "affine3_g32_zero_f16"
CALIBRATION_TOKENS = 8192
LEARNING_RATE = 4e-3  # Of a scale's logarithm, since scales differ widely in size.


def distill(model, params, qparams, pieces: np.ndarray, steps: int):
    """`qparams`, with scales that were trained on one of `pieces` at each step."""
    # The output layer has 8 bits, and steps that suit the others would add to its small error.
    start = qjax.scales({n: w if n.startswith("blk.") else None for n, w in qparams.items()})
    optimizer = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, steps), b2=0.99)

    def student(qparams, start, logarithms):
        scales = jax.tree.map(lambda scale, change: scale * jnp.exp(change), start, logarithms)
        return qjax.with_scales(qparams, scales)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(logarithms, state, qparams, start, tokens, true):
        def loss(logarithms):
            packed = student(qparams, start, logarithms)
            return divergence(qjax.lift(model, dense="raise")(packed, tokens), true)

        value, gradients = jax.value_and_grad(loss)(logarithms)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(logarithms, updates), state, value

    logarithms, teacher = jax.tree.map(jnp.zeros_like, start), jax.jit(model)
    state, shuffled = optimizer.init(logarithms), np.random.default_rng(0).permutation(pieces)
    for number in (bar := tqdm(range(steps), "distilling", unit="step", disable=None)):
        tokens = shuffled[number % len(pieces)]
        true = teacher(params, tokens)
        logarithms, state, value = step(logarithms, state, qparams, start, tokens, true)
        bar.set_postfix(KL=float(value))
    return student(qparams, start, logarithms)


def main(_: list[str]) -> None:
    options = flags.FLAGS
    try:
        file = qjax.load_gguf(options.model)
        model = model_of(file.metadata)
        params = {name: qjax.dequantize(w, jnp.float32) for name, w in file.items()}
        tokens = Vocabulary(file.metadata).encode(Path(options.text).read_text("utf-8-sig"))
        pieces = in_pieces(tokens, options.context)
        batches = [(piece,) for piece in in_pieces(tokens[:CALIBRATION_TOKENS], options.context)]
        qparams = qjax.quantize_params(
            model, params, pieces[0], format=options.format, calibration=batches
        )
        qjax.save_safetensors(
            options.output, distill(model, params, qparams, pieces, options.steps)
        )
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    flags.DEFINE_string("model", None, "A GGUF file of a float Llama or GPT-2.", required=True)
    flags.DEFINE_string("text", None, "To train on: some 50,000 varied tokens.", required=True)
    flags.DEFINE_string("output", None, "The safetensors file to write.", required=True)
    flags.DEFINE_string("format", FORMAT, "Of most weights.")
    flags.DEFINE_integer("steps", 200, "Each is one piece of the text.", lower_bound=1)
    flags.DEFINE_integer("context", 256, "The tokens in each piece.", lower_bound=1)
    app.run(main)
