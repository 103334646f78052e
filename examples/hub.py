"""A safetensors checkpoint of a Llama, in the terms that llama.py knows from GGUF."""

import json
from pathlib import Path

import gguf
import jax.numpy as jnp
import numpy as np
import tokenizers

import qjax

# Activations and the cache stay in float32, and the rotary frequencies follow from the config.
_UNUSED = ".input_scale", ".input_global_scale", ".k_scale", ".v_scale", ".inv_freq"


class Translation(dict):
    """The result of `qjax.load_safetensors`, with GGUF's names, metadata and order of rows."""

    def __init__(self, checkpoint: qjax.Model) -> None:
        config = checkpoint.metadata
        if (kind := config.get("model_type")) != "llama":
            raise ValueError(f"This example runs a config.json of type 'llama', not {kind!r}.")
        if config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"This example has no activation {config['hidden_act']!r}.")
        heads = config["num_attention_heads"]
        size = config.get("head_dim") or config["hidden_size"] // heads
        rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
        scaling, base = rope.get("rope_type", rope.get("type")), rope.get("rope_theta", 1e4)
        self.metadata = {
            "general.architecture": "llama",
            "llama.block_count": config["num_hidden_layers"],
            "llama.attention.head_count": heads,
            "llama.attention.head_count_kv": config.get("num_key_value_heads") or heads,
            "llama.attention.layer_norm_rms_epsilon": config.get("rms_norm_eps", 1e-6),
            "llama.rope.freq_base": base,
            "llama.rope.dimension_count": size * rope.get("partial_rotary_factor", 1),
            "llama.rope.scaling.type": "none"
            if scaling in (None, "default", "llama3")
            else scaling,
            "llama.rope.scaling.factor": rope.get("factor"),
        }
        if scaling == "llama3":
            self["rope_freqs.weight"] = _stretches(base ** (-np.arange(0, size, 2) / size), rope)

        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
        for name, w in checkpoint.items():
            if name.endswith(_UNUSED) or (name.endswith(".bias") and not w.any()):
                continue
            if name.endswith(("q_proj.weight", "k_proj.weight")):  # A head's halves turn together.
                w = w.at[np.arange(len(w)).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()].get()
            self[names.get_name(name, [".weight"]) or name] = jnp.float32(w) if w.ndim == 1 else w


def _stretches(frequencies: np.ndarray, rope: dict) -> np.ndarray:
    """Llama 3 slows the frequencies that make few turns within its original context."""
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    limits = rope["low_freq_factor"], rope["high_freq_factor"]
    return 1 / np.interp(turns, limits, (1 / rope["factor"], 1))


class Vocabulary:
    """A checkpoint's tokenizer.json, with the methods of the one in vocabulary.py."""

    def __init__(self, folder: Path, config: dict) -> None:
        settings = json.loads((folder / "tokenizer.json").read_bytes())
        settings |= {"truncation": None, "padding": None}  # Calibration leaves its own there.
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
        self.tokenizer = getattr(tokenizer, "compile", lambda: tokenizer)()  # Since version 1.
        self.start = self.encode("")
        self.ends = set(np.ravel(config.get("eos_token_id")).tolist())
        self._shown, self._pending = self.encode("a")[-1:], []

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def decode(self, token: int) -> bytes:
        """The characters that this token completes."""
        self._pending.append(token)
        before = self.tokenizer.decode(self._shown, skip_special_tokens=False)
        text = self.tokenizer.decode(self._shown + self._pending, skip_special_tokens=False)
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            return b""
        self._shown, self._pending = self._pending, []  # Or a leading space would be dropped.
        return text[len(before) :].encode()
