"""Llama and GPT-2 in plain JAX, on a GGUF file's tensors. Nothing here knows of quantization."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

Params = Mapping[str, jax.Array]


def model_of(metadata: Mapping) -> Callable[[Params, jax.Array], jax.Array]:
    """A function from the tensors and some tokens to their logits, `[tokens, vocabulary]`."""
    architecture = metadata.get("general.architecture")
    config = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    if architecture not in ("llama", "gpt2") or config.get("expert_count"):
        raise ValueError(f"This example runs 'llama' and 'gpt2' without experts: {architecture!r}.")
    if config.get("rope.scaling.factor", 1) not in (0, 1):
        raise ValueError("This example has no scaled rotary embedding.")
    heads = int(config["attention.head_count"])
    epsilon = config.get("attention.layer_norm_rms_epsilon")

    def normalize(p: Params, name: str, x: jax.Array) -> jax.Array:
        if epsilon is None:
            x = jax.nn.standardize(x, epsilon=config["attention.layer_norm_epsilon"])
        else:
            x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)
        return x * p[f"{name}.weight"] + p.get(f"{name}.bias", 0)

    @jax.jit
    def layer(p: Params, x: jax.Array, stretches) -> jax.Array:
        def linear(name: str, x: jax.Array) -> jax.Array:
            return x @ p[f"{name}.weight"].T + p.get(f"{name}.bias", 0)

        normed = normalize(p, "attn_norm", x)
        if architecture == "gpt2":
            q, k, v = jnp.split(linear("attn_qkv", normed), 3, axis=-1)
        else:
            q, k, v = (linear(f"attn_{name}", normed) for name in "qkv")
        q, k, v = (a.reshape(len(x), -1, q.shape[-1] // heads) for a in (q, k, v))
        if architecture == "llama":
            turn = functools.partial(rotate, config.get("rope.freq_base", 1e4), stretches)
            q, k = turn(q), turn(k)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear("attn_output", mixed.reshape(len(x), -1))

        normed = normalize(p, "ffn_norm", x)
        hidden = linear("ffn_up", normed)
        if architecture == "gpt2":
            return x + linear("ffn_down", jax.nn.gelu(hidden))
        return x + linear("ffn_down", jax.nn.silu(linear("ffn_gate", normed)) * hidden)

    def logits(params: Params, tokens: jax.Array) -> jax.Array:
        x = params["token_embd.weight"][tokens]
        if architecture == "gpt2":
            x += params["position_embd.weight"][: len(tokens)]
        for prefix in (f"blk.{number}." for number in range(config["block_count"])):
            own = {n.removeprefix(prefix): w for n, w in params.items() if n.startswith(prefix)}
            x = layer(own, x, params.get("rope_freqs.weight", 1.0))
        output = params.get("output.weight", params["token_embd.weight"])
        return normalize(params, "output_norm", x) @ output.T

    return logits


def rotate(base: float, stretches, heads: jax.Array) -> jax.Array:
    """The rotary embedding. GGUF files order the rows so that neighbours turn together."""
    tokens, _, size = heads.shape
    angles = jnp.outer(np.arange(tokens), base ** (-np.arange(0, size, 2) / size) / stretches)
    cos, sin = jnp.cos(angles)[:, np.newaxis], jnp.sin(angles)[:, np.newaxis]
    even, odd = heads[..., 0::2], heads[..., 1::2]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(heads.shape)


def divergence(logits: jax.Array, true: jax.Array) -> jax.Array:
    """The KL divergence of some predictions from the true ones, for each token on average."""
    p, q = jax.nn.log_softmax(true), jax.nn.log_softmax(logits)
    return (jnp.exp(p) * (p - q)).sum(-1).mean()


def in_pieces(tokens, length: int) -> np.ndarray:
    """`[pieces, length]`, without the rest."""
    if len(tokens) < length:
        raise ValueError(f"The text has {len(tokens)} tokens, fewer than the context of {length}.")
    return np.int32(tokens[: len(tokens) // length * length]).reshape(-1, length)
