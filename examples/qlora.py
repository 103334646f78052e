"""QLoRA: trains low-rank adapters over the frozen, packed weights of a Llama-family GGUF file.

python examples/qlora.py --model=model-Q4_0.gguf --text=text.txt
"""

import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import llama  # The file beside this one, as is vocabulary.
import numpy as np
import optax
from absl import app, flags
from vocabulary import Vocabulary

import qjax


class Adapter(NamedTuple):
    down: jax.Array  # [rank, K]
    up: jax.Array  # [N, rank]


Adapters = list[dict[str, Adapter]]  # For each layer, by the name of the weights that they adapt.


def new_adapters(model: llama.Llama, rank: int, rng: np.random.Generator) -> Adapters:
    """Adapters for every product in every layer. They start as zero, and so change nothing."""

    def adapter(matrices: list[llama.Matrix]) -> Adapter:
        n, k = sum(len(w) for w in matrices), matrices[0].shape[1]
        down = rng.standard_normal((rank, k), np.float32) * k**-0.5
        return jax.device_put(Adapter(down, np.zeros((n, rank), np.float32)))

    return [{name: adapter(ws) for name, ws in frozen(layer).items()} for layer in model.layers]


def frozen(layer: llama.Layer) -> dict[str, list[llama.Matrix]]:
    return {
        "query_key_value": layer.query_key_value,
        "attention_output": [layer.attention_output],
        "gate_up": layer.gate_up,
        "down": [layer.down],
    }


@functools.partial(jax.jit, static_argnames=("kv_heads", "epsilon"))  # Traced once for each kind.
def run_layer(layer: llama.Layer, adapters, x, turns, kv_heads, epsilon) -> jax.Array:
    def project(x: jax.Array, name: str) -> jax.Array:
        down, up = adapters[name]
        return llama.project(x, frozen(layer)[name]) + x @ down.T @ up.T

    heads = project(llama.normalize(x, layer.attention_norm, epsilon), "query_key_value")
    heads = heads.reshape(len(x), -1, turns.shape[-1])
    turned, values = llama.rotate(heads[:, :-kv_heads], turns), heads[:, -kv_heads:]
    queries, keys = turned[:, :-kv_heads], turned[:, -kv_heads:]
    mixed = jax.nn.dot_product_attention(queries, keys, values, is_causal=True)
    x += project(mixed.reshape(len(x), -1), "attention_output")

    gate_up = project(llama.normalize(x, layer.feed_forward_norm, epsilon), "gate_up")
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return x + project(jax.nn.silu(gate) * up, "down")


def loss(adapters: Adapters, model: llama.Llama, tokens: jax.Array) -> jax.Array:
    """The mean cross-entropy of each token, given those before it."""
    turns = llama.new_cache(model, len(tokens)).turns[:, : len(tokens) - 1]
    x = qjax.take(model.embedding, tokens[:-1])
    for layer, own in zip(model.layers, adapters, strict=True):
        x = run_layer(layer, own, x, turns, model.kv_heads, model.epsilon)
    logits = qjax.qmatmul(llama.normalize(x, model.output_norm, model.epsilon), model.output)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()


def train(
    model: llama.Llama,
    tokens: Sequence[int],
    *,
    steps: int,
    context: int,
    rank: int = 8,
    learning_rate: float = 1e-3,
) -> Iterator[tuple[float, Adapters]]:
    """The loss on a random piece of `tokens`, and the adapters after learning it, at each step."""
    if len(tokens) <= context:
        raise ValueError(f"A context of {context} needs more than the text's {len(tokens)} tokens.")
    rng, optimizer = np.random.default_rng(0), optax.adam(learning_rate)
    adapters = new_adapters(model, rank, rng)
    state = jax.jit(optimizer.init)(adapters)

    # The optimizer sees the adapters alone. The model is an argument, since jit would copy
    # closed-over weights into the program.
    @jax.jit
    def step(adapters, state, model, piece):
        value, gradients = jax.value_and_grad(loss)(adapters, model, piece)
        updates, state = optimizer.update(gradients, state)
        return value, optax.apply_updates(adapters, updates), state

    for start in rng.integers(len(tokens) - context, size=steps):
        piece = np.int32(tokens[start : start + context + 1])
        value, adapters, state = step(adapters, state, model, piece)
        yield float(value), adapters


def main(_: list[str]) -> None:
    options = flags.FLAGS
    try:
        file = qjax.load_gguf(options.model)
        tokens = Vocabulary(file.metadata).encode(Path(options.text).read_text("utf-8-sig"))
        settings = {n: options[n].value for n in ("steps", "context", "rank", "learning_rate")}
        for step, (value, _adapters) in enumerate(train(llama.load(file), tokens, **settings), 1):
            print(f"step {step}: loss {value:.3f}", flush=True)
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    flags.DEFINE_string("model", None, "A GGUF file.", required=True)
    flags.DEFINE_string("text", None, "A text file to learn from.", required=True)
    flags.DEFINE_integer("steps", 100, "Updates of the adapters.", lower_bound=1)
    flags.DEFINE_integer("context", 128, "The tokens in each step.", lower_bound=1)
    flags.DEFINE_integer("rank", 8, "Of each adapter.", lower_bound=1)
    flags.DEFINE_float("learning_rate", 1e-3, "Adam's.", lower_bound=0)
    app.run(main)
