"""Generation and perplexity from a Llama-family model, whose weights stay packed.

python examples/llama.py --model=model.gguf --prompt="The capital of France is"
python examples/llama.py --model=safetensors_folder --perplexity=text.txt
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import lax
from jax.experimental import pallas as pl

import qjax

CHUNK = 256  # The most tokens of a prompt that are fed at once.
BURST = 8  # Tokens generated in one call, which spreads the cost of passing it all the weights.
FUSED = 1 << 23  # The most weights that are joined. With more, the copy costs more than it saves.
STACKED = 1 << 28  # Likewise, the bytes of layers that are stacked.
BLOCK = 64  # Positions of the cache that attention reads at once.
# metaljax fuses no product within a nested jit, and repacks the weights if a jit is given others.
ONE_PROGRAM = "metal" in (jax.config.jax_platforms or "").split(",")


Matrix = qjax.QArray | jax.Array


class Layer(NamedTuple):
    attention_norm: jax.Array
    query_key_value: list[Matrix]
    attention_output: Matrix
    feed_forward_norm: jax.Array
    gate_up: list[Matrix]
    down: Matrix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """Layers of one kind, as a few arrays. A call takes time for each array that it is passed."""

    layers: Layer

    def __len__(self) -> int:
        return len(self.layers.attention_norm)

    def __getitem__(self, number) -> Layer:
        return jax.tree.map(lambda stack: stack[number], self.layers, is_leaf=qjax.is_qarray)

    def __iter__(self) -> Iterator[Layer]:
        return map(self.__getitem__, range(len(self)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Llama:
    embedding: Matrix
    layers: list[Layer] | Stack
    output_norm: jax.Array
    output: Matrix
    frequencies: tuple[float, ...] = dataclasses.field(metadata={"static": True})
    kv_heads: int = dataclasses.field(metadata={"static": True})
    epsilon: float = dataclasses.field(metadata={"static": True})


class Cache(NamedTuple):
    # Keys [layers, KV heads, head size, positions] and values [..., positions, head size]. They are
    # stacked, since a call takes time for each array that it returns.
    layers: tuple[jax.Array, jax.Array] | tuple[qjax.QArray, qjax.QArray]
    turns: jax.Array  # The rotary embedding's cosines and sines: [2, positions, 1, head size].


def load(file, prompt: Sequence[int] = (), activations: str | None = None) -> Llama:
    """The model in the result of `qjax.load_gguf`, or in a `hub.Translation`.

    While a large one loads, other threads compile the kernels that will read `prompt`.
    """
    if (architecture := file.metadata.get("general.architecture")) != "llama":
        raise ValueError(f"This example runs the architecture 'llama', not {architecture!r}.")
    config = {key.removeprefix("llama."): value for key, value in file.metadata.items()}
    unused = dict.fromkeys(file)

    def tensor(name: str, default=None):
        unused.pop(name, None)
        return file[name] if default is None else file.get(name, default)

    def layer(index: int) -> Layer:
        def pop(*names: str) -> list[Matrix]:
            return fuse([tensor(f"blk.{index}.{name}.weight") for name in names])

        return Layer(
            *pop("attn_norm"),
            pop("attn_q", "attn_k", "attn_v"),
            *pop("attn_output"),
            *pop("ffn_norm"),
            pop("ffn_gate", "ffn_up"),
            *pop("ffn_down"),
        )

    heads, count = int(config["attention.head_count"]), config["block_count"]
    size = len(file["blk.0.attn_q.weight"]) // heads
    if config.get("expert_count"):
        raise ValueError("This example has no mixture of experts (MoE).")
    frequencies = rotary_frequencies(config, size) / np.asarray(tensor("rope_freqs.weight", 1))
    embedding = tensor("token_embd.weight")
    output = tensor("output.weight") if "output.weight" in file else embedding
    layers, started = [layer(0)], {}
    is_large = count * sum(leaf.nbytes for leaf in jax.tree.leaves(layers)) > STACKED

    def compile_soon(rows: int, matrices) -> None:
        for w in filter(qjax.is_qarray, jax.tree.leaves(matrices, is_leaf=qjax.is_qarray)):
            if is_large and len(prompt) and (w.format, w.shape) not in started:
                started[w.format, w.shape] = pool.submit(compile_kernel, rows, w, activations)

    with ThreadPoolExecutor(2) as pool:  # One can trace while the other is in LLVM.
        compile_soon(1, output)
        compile_soon(chunk_for(prompt), layers)
        for index in range(1, count):
            layers.append(layer(index))
            compile_soon(chunk_for(prompt), layers[-1])
    for compilation in started.values():
        compilation.result()
    model = Llama(
        embedding=embedding,
        layers=layers if is_large else stacked(layers),
        output_norm=tensor("output_norm.weight"),
        output=output,
        frequencies=tuple(frequencies.tolist()),
        kv_heads=int(config.get("attention.head_count_kv", heads)),
        epsilon=float(config["attention.layer_norm_rms_epsilon"]),
    )
    if unused:
        raise ValueError(f"This example has no use for the tensor {next(iter(unused))!r}.")
    return model


def compile_kernel(rows: int, w: qjax.QArray, activations: str | None) -> None:
    """qjax compiles a kernel when its product is lowered, and keeps it for all of that shape."""
    multiply = jax.jit(functools.partial(qjax.qmatmul, activations=activations))
    multiply.lower(jax.ShapeDtypeStruct((rows, w.shape[1]), jnp.float32), w)


def stacked(layers: list[Layer]) -> list[Layer] | Stack:
    """A `Stack` where that pays: on a CPU, of packed layers alike, which no index copies."""
    parts = jax.tree.leaves(layers[0], is_leaf=qjax.is_qarray)
    is_packed = all(a.ndim < 2 or qjax.is_qarray(a) for a in parts)
    are_alike = len(set(map(jax.tree.structure, layers))) == 1
    if not (is_packed and are_alike and jax.default_backend() == "cpu"):
        return layers

    def stack(*parts):
        return qjax.stack(parts) if qjax.is_qarray(parts[0]) else jnp.asarray(np.stack(parts))

    return Stack(jax.tree.map(stack, *layers, is_leaf=qjax.is_qarray))


def rotary_frequencies(config: dict, size: int) -> np.ndarray:
    scaling = config.get("rope.scaling.type", "linear")  # A factor with no type is linear.
    if (
        scaling not in ("none", "linear")
        or config.get("rope.scaling.attn_factor", 1) != 1
        or config.get("rope.dimension_count", size) != size
    ):
        raise ValueError("This example has no partial rotary embedding, and only linear scaling.")
    factor = config.get("rope.scaling.factor", config.get("rope.scale_linear"))
    frequencies = config.get("rope.freq_base", 1e4) ** (-np.arange(0, size, 2) / size)
    return frequencies / factor if factor and scaling == "linear" else frequencies


def fuse(matrices: list[Matrix]) -> list[Matrix]:
    """Joins neighbours of one format by their rows, so that one product does the work of all."""
    fused = []
    for format, group in itertools.groupby(matrices, lambda w: qjax.is_qarray(w) and w.format):
        run = list(group)
        if format and len(run) > 1 and sum(w.size for w in run) <= FUSED:
            with contextlib.suppress(ValueError):  # Their columns may be in different orders.
                run = [qjax.concatenate(run)]
        fused += run
    return fused


def project(x: jax.Array, matrices: list[Matrix]) -> jax.Array:
    return jnp.concatenate([qjax.qmatmul(x, w) for w in matrices], axis=-1)


def normalize(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon) * gain[np.newaxis]


def rotate(heads: jax.Array, turns: jax.Array) -> jax.Array:
    """The rotary embedding. GGUF files order the rows so that neighbours turn together."""
    partners = jnp.flip(heads.reshape(*heads.shape[:-1], -1, 2), -1).reshape(heads.shape)
    return heads * turns[0] + partners * turns[1]


def attention_kernel(place_ref, queries_ref, keys_ref, values_ref, out_ref) -> None:
    """Some tokens' attention to one KV head, which reads the cache only as far as they see."""
    tokens, group, size = queries_ref.shape
    layer, first = place_ref[0], place_ref[1] + pl.program_id(1) * tokens
    token, offset = (lax.broadcasted_iota(jnp.int32, (tokens, 1, BLOCK), axis) for axis in (0, 2))

    def add_block(index, carry):
        acc, row_sum, old_max = carry
        block = pl.ds(index * BLOCK, BLOCK)
        scores = jnp.dot(queries_ref[...], keys_ref[layer, :, block]) * size**-0.5
        scores = jnp.where(index * BLOCK + offset <= first + token, scores, -jnp.inf)
        row_max = jnp.maximum(old_max, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - row_max), jnp.exp(old_max - row_max)
        acc = acc * decay + jnp.dot(weights, values_ref[layer, block, :])
        return acc, row_sum * decay + weights.sum(-1, keepdims=True), row_max

    zero = jnp.zeros((tokens, group, 1), jnp.float32)
    empty = jnp.zeros(queries_ref.shape, jnp.float32), zero, zero - jnp.inf
    acc, row_sum, _ = lax.fori_loop(0, pl.cdiv(first + tokens, BLOCK), add_block, empty)
    out_ref[...] = acc / row_sum


def attend_packed(queries: jax.Array, keys: qjax.QArray, values: qjax.QArray, mask) -> jax.Array:
    queries = queries.reshape(len(queries), len(keys), -1, queries.shape[-1])
    scores = qjax.einsum("thgd,hdp->hgtp", queries, keys, activations="float")
    weights = jax.nn.softmax(scores * queries.shape[-1] ** -0.5, where=mask[np.newaxis, np.newaxis])
    return qjax.einsum("hgtp,hpd->thgd", weights, values)


@jax.jit  # So that layers of different formats share one kernel.
def attend(queries: jax.Array, keys, values, start: jax.Array, layer=None) -> jax.Array:
    """Causal attention for `[tokens, heads, head size]`, the first token being at `start`.

    Keys and values are one layer's, or stacks from which `layer` picks without a copy.
    """
    if layer is None:
        keys, values, layer = keys[np.newaxis], values[np.newaxis], 0
    tokens, (_, kv_heads, positions, size) = len(queries), values.shape
    mask = jnp.arange(positions)[np.newaxis] <= start + jnp.arange(tokens)[:, np.newaxis]
    if qjax.is_qarray(keys):
        return attend_packed(queries, keys[layer], values[layer], mask)
    if jax.default_backend() != "cpu":
        keys, values = keys[layer].transpose(2, 0, 1), values[layer].swapaxes(0, 1)
        return jax.nn.dot_product_attention(queries, keys, values, mask=mask)
    queries = queries.reshape(tokens, kv_heads, -1, size)
    block_q = math.gcd(tokens, 8)
    rows = pl.BlockSpec((block_q, None, *queries.shape[2:]), lambda head, row: (row, head, 0, 0))
    heads = [
        pl.BlockSpec((len(a), None, *a.shape[2:]), lambda head, _: (0, head, 0, 0))
        for a in (keys, values)
    ]
    return qjax.pallas_call(
        attention_kernel,
        jax.ShapeDtypeStruct(queries.shape, queries.dtype),
        grid=(kv_heads, tokens // block_q),
        in_specs=[pl.BlockSpec(), rows, *heads],
        out_specs=rows,
    )(jnp.array([layer, start], jnp.int32), queries, keys, values)


def store(cache, new: jax.Array, layer: jax.Array, start: jax.Array, axis: int):
    """`cache` with `new` in one layer, from `start` on along `axis`. A packed one quantizes it."""
    if qjax.is_qarray(cache):
        return cache.at[layer, *[slice(None)] * axis, jax.ds(start, new.shape[axis])].set(new)
    corner = [start if other == axis else 0 for other in range(new.ndim)]
    return lax.dynamic_update_slice(cache, new[np.newaxis], (layer, *corner))


# Traced once for all layers of a kind.
@functools.partial(
    jax.jit, static_argnames="epsilon", donate_argnames=("keys", "values"), inline=ONE_PROGRAM
)
def run_layer(layer: Layer, x, keys, values, number, start, turns, epsilon):
    heads = project(normalize(x, layer.attention_norm, epsilon), layer.query_key_value)
    heads, kv = heads.reshape(len(x), -1, values.shape[-1]), values.shape[1]
    turned = rotate(heads[:, :-kv], turns)
    keys = store(keys, turned[:, -kv:].transpose(1, 2, 0), number, start, 2)
    values = store(values, heads[:, -kv:].swapaxes(0, 1), number, start, 1)
    mixed = attend(turned[:, :-kv], keys, values, start, number)
    x += qjax.qmatmul(mixed.reshape(len(x), -1), layer.attention_output)

    gate_up = project(normalize(x, layer.feed_forward_norm, epsilon), layer.gate_up)
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return x + qjax.qmatmul(jax.nn.silu(gate) * up, layer.down), (keys, values)


@jax.jit
def embed(table: Matrix, turns: jax.Array, tokens, start) -> tuple[jax.Array, jax.Array]:
    return qjax.take(table, tokens), lax.dynamic_slice_in_dim(turns, start, len(tokens), 1)


@functools.partial(jax.jit, static_argnames="epsilon", inline=ONE_PROGRAM)
def logits_of(x: jax.Array, wanted, gain: jax.Array, output: Matrix, epsilon: float) -> jax.Array:
    return qjax.qmatmul(normalize(x[wanted], gain, epsilon), output)


def feed(model: Llama, cache: Cache, tokens, start, wanted) -> tuple[jax.Array, Cache]:
    """Feeds `tokens` from position `start` on, and gives the logits after `tokens[wanted]`."""
    x, turns = embed(model.embedding, cache.turns, tokens, start)

    def run(layer: Layer, number, carry):
        x, seen = carry
        return run_layer(layer, x, *seen, number, start, turns, model.epsilon)

    carry, layers = (x, cache.layers), model.layers
    if isinstance(layers, Stack):
        carry = lax.fori_loop(0, len(layers), lambda i, carry: run(layers[i], i, carry), carry)
    else:
        for number, layer in enumerate(layers):
            # As a constant, the number would make XLA compile each layer's updates anew.
            carry = run(layer, lax.optimization_barrier(jnp.int32(number)), carry)
    x, seen = carry
    logits = logits_of(x, wanted, model.output_norm, model.output, model.epsilon)
    return logits, cache._replace(layers=seen)


forward = jax.jit(feed, donate_argnames="cache", inline=ONE_PROGRAM)  # Updates the cache in place.


def new_cache(model: Llama, positions: int, kv: str | None = None) -> Cache:
    """Room for at least `positions` tokens, in float32 or in the format `kv`.

    It is rounded up, so that few shapes are compiled.
    """
    positions += -positions % (2 * BLOCK)
    angles = np.outer(np.arange(positions), np.outer(model.frequencies, [-1, 1]))[:, np.newaxis]
    heads, size = model.kv_heads, angles.shape[-1]

    def empty(shape: tuple[int, ...], head_axis: int):
        zeros = jnp.zeros(shape, jnp.float32)
        return qjax.quantize(zeros, kv, axis=head_axis) if kv else zeros

    outer = len(model.layers), heads
    layers = empty((*outer, size, positions), 2), empty((*outer, positions, size), 3)
    return Cache(layers, jax.device_put(np.float32([np.cos(angles), np.sin(angles)])))


@functools.partial(jax.jit, static_argnames="temperature")
def sample(logits: jax.Array, position, seed, temperature: float) -> jax.Array:
    if not temperature:
        return logits.argmax(-1).astype(jnp.int32)
    key = jax.random.fold_in(jax.random.key(seed), position)
    return jax.random.categorical(key, logits / temperature).astype(jnp.int32)


@functools.partial(jax.jit, donate_argnames="cache", static_argnames="temperature")
def burst(model: Llama, cache: Cache, token, start, count, seed, temperature: float):
    """The `count` tokens, at most `BURST`, that follow `token` at position `start`."""

    def step(index, carry):
        tokens, cache = carry
        logits, cache = forward(
            model, cache, tokens[index][np.newaxis], start + index, np.int32([0])
        )
        return tokens.at[index + 1].set(sample(logits, start + index, seed, temperature)[0]), cache

    return lax.fori_loop(0, count, step, (jnp.full(BURST + 1, token, jnp.int32), cache))


def chunk_for(prompt: Sequence[int]) -> int:
    """How many of its tokens are fed at once."""
    return min(CHUNK, max(16, 1 << (len(prompt) - 1).bit_length()))


def generate(
    model: Llama,
    prompt: Sequence[int],
    count: int,
    temperature: float = 0,
    seed: int = 0,
    kv: str | None = None,
) -> Iterator[int]:
    """The `count` tokens, one or more, that follow `prompt`."""
    if not len(prompt):
        raise ValueError("The prompt is empty.")
    # Padding comes after the real tokens, which do not see it, and is overwritten by later ones.
    chunk = chunk_for(prompt)
    padded, end = np.pad(np.int32(prompt), (0, -len(prompt) % chunk)), len(prompt) + count - 1
    cache, last = new_cache(model, max(len(padded), end), kv), np.int32([(len(prompt) - 1) % chunk])
    # A call for each layer compiles only each kind of layer, and a prompt hides its cost.
    read = forward if ONE_PROGRAM or isinstance(model.layers, Stack) else feed
    for start in range(0, len(padded), chunk):
        logits, cache = read(model, cache, padded[start : start + chunk], start, last)
    yield (token := sample(logits, len(prompt) - 1, seed, temperature).item())
    if ONE_PROGRAM:  # A loop would repack the weights a second time.
        for start in range(len(prompt), end):
            logits, cache = forward(model, cache, np.int32([token]), start, np.int32([0]))
            yield (token := sample(logits, start, seed, temperature).item())
        return
    for start in range(len(prompt), end, BURST):
        steps = min(BURST, end - start)
        tokens, cache = burst(model, cache, token, start, steps, seed, temperature)
        yield from (fresh := tokens.tolist()[1 : steps + 1])
        token = fresh[-1]


def perplexity(
    model: Llama, tokens: Sequence[int], context: int, start: Sequence[int], kv: str | None = None
) -> float:
    """As llama.cpp has it: over the second half of each piece of `context` tokens.

    Each piece begins with `start`, the tokens that begin any text, in place of its own.
    """
    if not 2 < context <= len(tokens):
        raise ValueError(f"The context must be from 3 to the text's {len(tokens)} tokens.")
    cache = new_cache(model, context, kv)
    wanted = np.arange(context // 2, context - 1, dtype=np.int32)
    losses = []
    for piece in np.int32(tokens[: len(tokens) // context * context]).reshape(-1, context):
        piece[: len(start)] = start
        logits, cache = forward(model, cache, piece, 0, wanted)
        losses.append(-jax.nn.log_softmax(logits)[np.arange(len(wanted)), piece[wanted + 1]])
    return float(np.exp(np.mean(losses)))


def open_model(path: Path):
    """The tensors, the vocabulary, and whether its makers round activations to int8 here."""
    if not path.is_dir() and path.suffix != ".safetensors":
        from vocabulary import Vocabulary  # The files beside this one.

        file = qjax.load_gguf(path)
        return file, Vocabulary(file.metadata), jax.default_backend() not in ("metal", "mps")
    import hub

    file = qjax.load_safetensors(path)
    vocabulary = hub.Vocabulary(path if path.is_dir() else path.parent, file.metadata)
    return hub.Translation(file), vocabulary, False


def main(_: list[str]) -> None:
    options = flags.FLAGS
    try:
        file, vocabulary, int8 = open_model(Path(options.model))
        activations = "int8" if (int8 if options.int8 is None else options.int8) else None
        with qjax.options(activations=activations):
            if options.perplexity:
                tokens = vocabulary.encode(Path(options.perplexity).read_text("utf-8-sig"))
                model = load(file)
                score = perplexity(model, tokens, options.context, vocabulary.start, options.kv)
                print(f"{score:.4f}")
                return
            prompt = vocabulary.encode(options.prompt)
            model = load(file, prompt, activations)
            tokens = generate(
                model, prompt, options.tokens, options.temperature, options.seed, options.kv
            )
            for token in itertools.takewhile(lambda token: token not in vocabulary.ends, tokens):
                sys.stdout.buffer.write(vocabulary.decode(token))
                sys.stdout.flush()
            print()
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    flags.DEFINE_string("model", None, "A GGUF file, or a safetensors folder.", required=True)
    flags.DEFINE_string("prompt", "Once upon a time", "The text to continue.")
    flags.DEFINE_integer("tokens", 100, "The most tokens to generate.", lower_bound=1)
    flags.DEFINE_float("temperature", 0, "0 takes the likeliest token.", lower_bound=0)
    flags.DEFINE_integer("seed", 0, "For sampling.", lower_bound=0)
    flags.DEFINE_string("perplexity", None, "A text file to score, instead of generating.")
    flags.DEFINE_integer("context", 512, "The tokens in each piece of that file.")
    flags.DEFINE_boolean("int8", None, "Quantize activations. By default where llama.cpp would.")
    flags.DEFINE_string("kv", None, "A format for the cache of keys and values, such as q8_0.")
    app.run(main)
