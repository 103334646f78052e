"""Generation and perplexity from a Llama-family GGUF file, whose weights stay packed.

python examples/llama.py --model=model.gguf --prompt="The capital of France is"
python examples/llama.py --model=model.gguf --perplexity=text.txt
"""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import qjax

Matrix = qjax.QArray | jax.Array
Cache = list[jax.Array]  # For each layer, keys then values: [2 * KV heads, positions, head size].

CHUNK = 256  # The most tokens of a prompt that are fed at once.


class Layer(NamedTuple):
    attention_norm: jax.Array
    query_key_value: list[Matrix]
    attention_output: Matrix
    feed_forward_norm: jax.Array
    gate_up: list[Matrix]
    down: Matrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Llama:
    embedding: Matrix
    layers: list[Layer]
    output_norm: jax.Array
    output: Matrix
    frequencies: jax.Array  # The angle by which each pair of a head turns from token to token.
    kv_heads: int = dataclasses.field(metadata={"static": True})
    epsilon: float = dataclasses.field(metadata={"static": True})


def load(file) -> Llama:
    """The model in the result of `qjax.load_gguf`."""
    if (architecture := file.metadata.get("general.architecture")) != "llama":
        raise ValueError(f"This example runs the architecture 'llama', not {architecture!r}.")
    config = {key.removeprefix("llama."): value for key, value in file.metadata.items()}
    tensors = dict(file)

    def layer(index: int) -> Layer:
        def pop(*names: str) -> list[Matrix]:
            return fuse([tensors.pop(f"blk.{index}.{name}.weight") for name in names])

        return Layer(
            *pop("attn_norm"),
            pop("attn_q", "attn_k", "attn_v"),
            *pop("attn_output"),
            *pop("ffn_norm"),
            pop("ffn_gate", "ffn_up"),
            *pop("ffn_down"),
        )

    heads = int(config["attention.head_count"])
    size = len(tensors["blk.0.attn_q.weight"]) // heads
    scaling = config.get("rope.scaling.type", "none")
    if scaling != "none" or config.get("rope.dimension_count", size) != size:
        raise ValueError("This example has no scaled or partial rotary embedding.")
    if config.get("expert_count"):
        raise ValueError("This example has no mixture of experts.")
    frequencies = config.get("rope.freq_base", 1e4) ** (-np.arange(0, size, 2) / size)
    frequencies /= np.asarray(tensors.pop("rope_freqs.weight", 1))
    embedding = tensors.pop("token_embd.weight")
    model = Llama(
        embedding=embedding,
        layers=[layer(index) for index in range(config["block_count"])],
        output_norm=tensors.pop("output_norm.weight"),
        output=tensors.pop("output.weight", embedding),
        frequencies=jax.device_put(frequencies.astype(np.float32)),
        kv_heads=int(config.get("attention.head_count_kv", heads)),
        epsilon=float(config["attention.layer_norm_rms_epsilon"]),
    )
    if tensors:
        raise ValueError(f"This example has no use for the tensor {next(iter(tensors))!r}.")
    return model


def fuse(matrices: list[Matrix]) -> list[Matrix]:
    """Joins neighbours of one format by their rows, so that one product does the work of all."""
    fused = []
    for format, group in itertools.groupby(matrices, lambda w: qjax.is_qarray(w) and w.format):
        run = list(group)
        if format and len(run) > 1:
            raw = np.concatenate([qjax.to_bytes(w) for w in run])
            run = [qjax.from_bytes(raw, format, shape=(len(raw), run[0].shape[1]))]
        fused += run
    return fused


def project(x: jax.Array, matrices: list[Matrix]) -> jax.Array:
    return jnp.concatenate([qjax.qmatmul(x, w) for w in matrices], axis=-1)


def normalize(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * gain[np.newaxis]


def rotate(heads: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """The rotary embedding. GGUF files order the rows so that neighbours turn together."""
    even, odd = heads[..., 0::2], heads[..., 1::2]
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(heads.shape)


def attend(queries: jax.Array, cache: jax.Array, start: jax.Array) -> jax.Array:
    """Causal attention for `[heads, tokens, head size]`, the first token being at `start`."""
    keys, values = jnp.split(cache, 2)
    grouped = queries.reshape(len(keys), -1, *queries.shape[1:])
    scores = jnp.einsum("hgtd,hpd->hgtp", grouped, keys) * queries.shape[-1] ** -0.5
    token, position = (jax.lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (2, 3))
    weights = jax.nn.softmax(scores, where=position <= start + token)
    return jnp.einsum("hgtp,hpd->thgd", weights, values).reshape(queries.shape[1], -1)


@functools.partial(jax.jit, static_argnames="epsilon")  # Traced once for all layers of a kind.
def run_layer(layer: Layer, x, cache, start, cos, sin, epsilon) -> tuple[jax.Array, jax.Array]:
    heads = project(normalize(x, layer.attention_norm, epsilon), layer.query_key_value)
    heads = heads.reshape(len(x), -1, cache.shape[-1]).swapaxes(0, 1)
    queries, keys, values = heads[: -len(cache)], *jnp.split(heads[-len(cache) :], 2)
    entry = jnp.concatenate([rotate(keys, cos, sin), values])
    cache = jax.lax.dynamic_update_slice_in_dim(cache, entry, start, axis=1)
    x += qjax.qmatmul(attend(rotate(queries, cos, sin), cache, start), layer.attention_output)

    gate_up = project(normalize(x, layer.feed_forward_norm, epsilon), layer.gate_up)
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return x + qjax.qmatmul(jax.nn.silu(gate) * up, layer.down), cache


@functools.partial(jax.jit, donate_argnames="cache")  # So the cache is updated in place.
def forward(model: Llama, cache: Cache, tokens, start, wanted) -> tuple[jax.Array, Cache]:
    """Feeds `tokens` from position `start` on, and gives the logits after `tokens[wanted]`."""
    positions = start + jnp.arange(len(tokens), dtype=jnp.int32)
    angles = jnp.outer(positions.astype(jnp.float32), model.frequencies)[np.newaxis]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    x = qjax.take(model.embedding, tokens)
    for index, layer in enumerate(model.layers):
        x, cache[index] = run_layer(layer, x, cache[index], start, cos, sin, model.epsilon)
    return qjax.qmatmul(normalize(x[wanted], model.output_norm, model.epsilon), model.output), cache


def new_cache(model: Llama, positions: int) -> Cache:
    shape = 2 * model.kv_heads, positions, 2 * len(model.frequencies)
    return [jnp.zeros(shape, jnp.float32) for _ in model.layers]


def generate(
    model: Llama, prompt: Sequence[int], count: int, temperature: float = 0, seed: int = 0
) -> Iterator[int]:
    """The `count` tokens that follow `prompt`."""
    if not len(prompt):
        raise ValueError("The prompt is empty.")
    # Sizes are rounded up, so that few shapes are ever compiled. Padding comes after the real
    # tokens, which do not see it, and its place in the cache is overwritten before it is read.
    chunk = min(CHUNK, max(16, 1 << (len(prompt) - 1).bit_length()))
    tokens = np.pad(np.int32(prompt), (0, -len(prompt) % chunk))
    cache = new_cache(model, -(-max(len(tokens), len(prompt) + count - 1) // 128) * 128)
    last = np.int32([(len(prompt) - 1) % chunk])
    for start in range(0, len(tokens), chunk):
        logits, cache = forward(model, cache, tokens[start : start + chunk], start, last)

    rng = np.random.default_rng(seed)
    for position in range(len(prompt), len(prompt) + count):
        scores = np.asarray(logits)[0]
        if temperature:
            scores = scores + temperature * rng.gumbel(size=len(scores))
        yield (token := int(scores.argmax()))
        if position + 1 < len(prompt) + count:
            logits, cache = forward(model, cache, np.int32([token]), position, np.int32([0]))


def perplexity(model: Llama, tokens: Sequence[int], context: int, start: Sequence[int]) -> float:
    """As llama.cpp has it: over the second half of each piece of `context` tokens.

    Each piece begins with `start`, the tokens that begin any text, in place of its own.
    """
    if not 2 < context <= len(tokens):
        raise ValueError(f"The context must be from 3 to the text's {len(tokens)} tokens.")
    cache, wanted = new_cache(model, context), np.arange(context // 2, context - 1, dtype=np.int32)
    losses = []
    for piece in np.int32(tokens[: len(tokens) // context * context]).reshape(-1, context):
        piece[: len(start)] = start
        logits, cache = forward(model, cache, piece, 0, wanted)
        losses.append(-jax.nn.log_softmax(logits)[np.arange(len(wanted)), piece[wanted + 1]])
    return float(np.exp(np.mean(losses)))


def main(_: list[str]) -> None:
    from vocabulary import Vocabulary  # The file beside this one.

    options = flags.FLAGS
    try:
        file = qjax.load_gguf(options.model)
        model, vocabulary = load(file), Vocabulary(file.metadata)
        with qjax.options(activations="int8" if options.int8 else None):
            if options.perplexity:
                tokens = vocabulary.encode(Path(options.perplexity).read_text("utf-8-sig"))
                print(f"{perplexity(model, tokens, options.context, vocabulary.start):.4f}")
                return
            prompt = vocabulary.encode(options.prompt)
            tokens = generate(model, prompt, options.tokens, options.temperature, options.seed)
            for token in itertools.takewhile(lambda token: token not in vocabulary.ends, tokens):
                sys.stdout.buffer.write(vocabulary.decode(token))
                sys.stdout.flush()
            print()
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    flags.DEFINE_string("model", None, "A GGUF file.", required=True)
    flags.DEFINE_string("prompt", "Once upon a time", "The text to continue.")
    flags.DEFINE_integer("tokens", 100, "The most tokens to generate.", lower_bound=1)
    flags.DEFINE_float("temperature", 0, "0 takes the likeliest token.", lower_bound=0)
    flags.DEFINE_integer("seed", 0, "For sampling.", lower_bound=0)
    flags.DEFINE_string("perplexity", None, "A text file to score, instead of generating.")
    flags.DEFINE_integer("context", 512, "The tokens in each piece of that file.")
    flags.DEFINE_boolean("int8", True, "Quantize activations, as llama.cpp does.")
    app.run(main)
