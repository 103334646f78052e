"""Llama and GPT-2 in plain JAX, on a GGUF file's tensors. Nothing here knows of quantization."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Params = Mapping[str, jax.Array]
KeysAndValues = tuple[jax.Array, jax.Array]  # Each `[heads, positions, size]`.


class Outputs(NamedTuple):
    logits: jax.Array  # [tokens, vocabulary]
    hidden_states: jax.Array  # [layers, tokens, width]
    cache: list[KeysAndValues]


def model_of(metadata: Mapping) -> Callable[[Params, jax.Array], jax.Array]:
    """A function from the tensors and some tokens to their logits, `[tokens, vocabulary]`."""
    decoder = decoder_of(metadata)
    return lambda params, tokens: decoder(params, tokens).logits


def decoder_of(metadata: Mapping) -> Callable[..., Outputs]:
    """The same with all outputs. It may take a KV cache, and the position of the first token."""
    architecture = metadata.get("general.architecture")
    config = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if architecture not in ("llama", "gpt2") or config.get("expert_count"):
        raise ValueError(f"This example runs 'llama' and 'gpt2' without experts: {architecture!r}.")
    if config.get("rope.scaling.factor", 1) not in (0, 1):
        raise ValueError("This example has no scaled rotary embedding.")
    heads, layers = int(config["attention.head_count"]), int(config["block_count"])
    epsilon = config.get("attention.layer_norm_rms_epsilon")

    def normalize(p: Params, name: str, x: jax.Array) -> jax.Array:
        if epsilon is None:
            x = jax.nn.standardize(x, epsilon=config["attention.layer_norm_epsilon"])
        else:
            x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
        return x * p[f"{name}.weight"] + p.get(f"{name}.bias", 0)

    @jax.jit
    def layer(p: Params, x: jax.Array, stretches, cached: KeysAndValues | None, start):
        def linear(name: str, x: jax.Array) -> jax.Array:
            return x @ p[f"{name}.weight"].T + p.get(f"{name}.bias", 0)

        normed = normalize(p, "attn_norm", x)
        if architecture == "gpt2":
            q, k, v = jnp.split(linear("attn_qkv", normed), 3, axis=-1)
        else:
            q, k, v = (linear(f"attn_{name}", normed) for name in "qkv")
        q, k, v = (a.reshape(len(x), -1, q.shape[-1] // heads) for a in (q, k, v))
        if architecture == "llama":
            q, k = (rotate(a, start, config.get("rope.freq_base", 1e4), stretches) for a in (q, k))
        mixed, cached = attend(q, k, v, cached, start)
        x += linear("attn_output", mixed)

        normed = normalize(p, "ffn_norm", x)
        hidden = linear("ffn_up", normed)
        if architecture == "gpt2":
            return x + linear("ffn_down", jax.nn.gelu(hidden)), cached
        return x + linear("ffn_down", jax.nn.silu(linear("ffn_gate", normed)) * hidden), cached

    def decoder(params: Params, tokens: jax.Array, cache=None, start=0) -> Outputs:
        if len(tokens) > (most := config["context_length"]):
            raise ValueError(f"The model takes a context of {most} tokens, not {len(tokens)}.")
        x = params["token_embd.weight"][tokens]
        if architecture == "gpt2":
            x += jax.lax.dynamic_slice_in_dim(params["position_embd.weight"], start, len(tokens))
        cache, stretches = list(cache or [None] * layers), params.get("rope_freqs.weight", 1.0)
        states = []
        for number in range(layers):
            prefix = f"blk.{number}."
            own = {n.removeprefix(prefix): w for n, w in params.items() if n.startswith(prefix)}
            x, cache[number] = layer(own, x, stretches, cache[number], start)
            states.append(x)
        output = params.get("output.weight", params["token_embd.weight"])
        return Outputs(normalize(params, "output_norm", x) @ output.T, jnp.stack(states), cache)

    return decoder


def attend(q: jax.Array, k: jax.Array, v: jax.Array, cached: KeysAndValues | None, start):
    """Causal attention, in which several heads of `q` may share one of `k` and `v`."""
    k, v = k.swapaxes(0, 1), v.swapaxes(0, 1)
    if cached:
        store = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
        k, v = map(store, cached, (k, v))
    tokens, _, size = q.shape
    scores = jnp.einsum("thgd,hsd->hgts", q.reshape(tokens, len(k), -1, size) / size**0.5, k)
    is_past = jnp.arange(k.shape[1]) <= start + jnp.arange(tokens)[:, np.newaxis]
    mixed = jnp.einsum("hgts,hsd->thgd", jax.nn.softmax(jnp.where(is_past, scores, -np.inf)), v)
    return mixed.reshape(tokens, -1), (k, v)


def rotate(heads: jax.Array, start, base: float, stretches) -> jax.Array:
    """The rotary embedding. GGUF files order the rows so that neighbours turn together."""
    tokens, _, size = heads.shape
    speeds = base ** (-np.arange(0, size, 2) / size) / stretches
    angles = jnp.outer(start + jnp.arange(tokens), speeds)
    cos, sin = jnp.cos(angles)[:, np.newaxis], jnp.sin(angles)[:, np.newaxis]
    even, odd = heads[..., 0::2], heads[..., 1::2]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(heads.shape)


def sample(decoder, length: int, params: Params, prompt: jax.Array, key: jax.Array) -> jax.Array:
    """`prompt` and what the model goes on to write, `length` tokens in all."""

    def write(state, position):
        logits, cache = state
        # One random number a token, where `categorical` would draw one for each of the vocabulary.
        chances = jax.nn.softmax(logits[-1])
        token = jax.random.choice(jax.random.fold_in(key, position), len(chances), (1,), p=chances)
        logits, _, cache = decoder(params, token, cache, position)
        return (logits, cache), token[0]

    logits, _, cache = decoder(params, prompt)
    room = (0, 0), (0, length - len(prompt)), (0, 0)
    state = logits[-1:], jax.tree.map(lambda cached: jnp.pad(cached, room), cache)
    return jnp.append(prompt, jax.lax.scan(write, state, jnp.arange(len(prompt), length))[1])


def divergence(logits: jax.Array, true: jax.Array) -> jax.Array:
    """The KL divergence of some predictions from the true ones, for each token on average."""
    p, q = jax.nn.log_softmax(true), jax.nn.log_softmax(logits)
    return (jnp.exp(p) * (p - q)).sum(-1).mean()


def in_pieces(tokens, length: int) -> np.ndarray:
    """`[pieces, length]`, without the rest."""
    if len(tokens) < length:
        raise ValueError(f"The text has {len(tokens)} tokens, fewer than the context of {length}.")
    return np.int32(tokens[: len(tokens) // length * length]).reshape(-1, length)
