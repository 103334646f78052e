"""Quantizes a model to 3 bits, and trains its scales alone to predict what the float model does.

python examples/distill.py --model=SmolLM2-135M-f16.gguf --text=sample.txt --output=out.safetensors

The text serves for calibration only. The scales train on what the model itself writes.
"""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from language_models import Outputs, decoder_of, divergence, in_pieces, model_of, sample
from tqdm import tqdm
from vocabulary import Vocabulary

import qjax

FORMAT = "affine3_g32_zero_f16"
CALIBRATION_TOKENS = 8192
STEPS, CONTEXT = 200, 512
LEARNING_RATE = 2e-3  # Of a scale's logarithm, since scales differ widely in size.
MOMENTUM = 0.5  # Adam's usual 0.9 gains much less on batches this small.
HIDDEN_WEIGHT = 10  # Hidden states say more than logits, and the gain carries over to other text.
SAMPLE_TOKENS, SAMPLING_BATCH = 128, 64  # Short samples need little cache, and vary more.


def own_text(decoder, params, pieces: int, context: int) -> np.ndarray:
    """`[pieces, context]` tokens: what the model writes after random ones, joined."""
    samples, vocabulary = -(-pieces * context // SAMPLE_TOKENS), len(params["token_embd.weight"])
    prompts = np.random.default_rng(0).integers(vocabulary, size=(samples, 1), dtype=np.int32)
    keys = jax.random.split(jax.random.key(0), samples)
    write = jax.vmap(functools.partial(sample, decoder, SAMPLE_TOKENS), (None, 0, 0))
    packed = qjax.quantize_params(write, params, prompts[:1], keys[:1], format="q8_0")
    write, written = jax.jit(qjax.lift(write)), []
    with qjax.options(activations="int8"):
        for at in tqdm(range(0, samples, SAMPLING_BATCH), "sampling", unit="batch", disable=None):
            batch = slice(at, at + SAMPLING_BATCH)
            written.append(np.asarray(write(packed, prompts[batch], keys[batch])))
    return in_pieces(np.concatenate(written).ravel(), context)[:pieces]


def mismatch(student: Outputs, teacher: Outputs) -> jax.Array:
    """The KL divergence, and the hidden states' squared error relative to their variance."""
    # The first token is an attention sink, whose huge states would hide all others.
    found, true = student.hidden_states[:, 1:], teacher.hidden_states[:, 1:]
    errors = jnp.square(found - true).mean(1) / (true.var(1) + 1e-6)
    return divergence(student.logits, teacher.logits) + HIDDEN_WEIGHT * errors.mean()


def distill(decoder, params, qparams, pieces: np.ndarray):
    """`qparams`, with scales that were trained for one step on each of `pieces`."""
    # The output layer has 8 bits, and steps that suit the others would add to its small error.
    start = qjax.scales({n: w if n.startswith("blk.") else None for n, w in qparams.items()})
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, len(pieces))
    optimizer = optax.adam(schedule, b1=MOMENTUM, b2=0.99)

    def student(qparams, start, logarithms):
        scales = jax.tree.map(lambda scale, change: scale * jnp.exp(change), start, logarithms)
        return qjax.with_scales(qparams, scales)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(logarithms, state, qparams, start, tokens, true):
        def loss(logarithms):
            packed = student(qparams, start, logarithms)
            return mismatch(qjax.lift(decoder, dense="raise")(packed, tokens), true)

        value, gradients = jax.value_and_grad(loss)(logarithms)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(logarithms, updates), state, value

    logarithms, teacher = jax.tree.map(jnp.zeros_like, start), jax.jit(decoder)
    state = optimizer.init(logarithms)
    for tokens in (bar := tqdm(pieces, "distilling", unit="step", disable=None)):
        true = teacher(params, tokens)
        logarithms, state, value = step(logarithms, state, qparams, start, tokens, true)
        bar.set_postfix(loss=float(value))
    return student(qparams, start, logarithms)


def main(_: list[str]) -> None:
    options = flags.FLAGS
    try:
        file = qjax.load_gguf(options.model)
        model, decoder = model_of(file.metadata), decoder_of(file.metadata)
        params = {name: qjax.dequantize(w, jnp.float32) for name, w in file.items()}
        tokens = Vocabulary(file.metadata).encode(Path(options.text).read_text("utf-8-sig"))
        batches = [(piece,) for piece in in_pieces(tokens[:CALIBRATION_TOKENS], options.context)]
        qparams = qjax.quantize_params(
            model, params, *batches[0], format=options.format, calibration=batches
        )
        pieces = own_text(decoder, params, options.steps, options.context)
        qjax.save_safetensors(options.output, distill(decoder, params, qparams, pieces))
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    flags.DEFINE_string("model", None, "A GGUF file of a float Llama or GPT-2.", required=True)
    flags.DEFINE_string("text", None, "To calibrate on: some 8,000 tokens.", required=True)
    flags.DEFINE_string("output", None, "The safetensors file to write.", required=True)
    flags.DEFINE_string("format", FORMAT, "Of most weights.")
    flags.DEFINE_integer("steps", STEPS, "Each is on one piece of text.", lower_bound=1)
    flags.DEFINE_integer("context", CONTEXT, "The tokens in each piece.", lower_bound=16)
    app.run(main)
