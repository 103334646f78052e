"""SmolLM2-135M-Instruct and GPT-2 as GGUF files, made without qjax, for tests and benchmarks.

The files are kept in `$QJAX_TEST_MODELS`, or else `~/.cache/qjax-test-models`. Where the model or a
program is absent, these functions raise `unittest.SkipTest`, which pytest takes as a skip.
"""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import unittest
from pathlib import Path

import gguf
import numpy as np

from benchmarks.support.models import gpt2_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CACHE = Path(os.environ.get("QJAX_TEST_MODELS", Path.home() / ".cache" / "qjax-test-models"))


def program(name):
    """The path of one of llama.cpp's programs."""
    if path := shutil.which(name):
        return path
    raise unittest.SkipTest(f"{name}, from llama.cpp, is not on PATH")


@functools.cache
def source_file(name):
    """One of the model's published files."""
    try:
        import huggingface_hub

        cached = huggingface_hub.try_to_load_from_cache(REPOSITORY, name)
        return Path(cached or huggingface_hub.hf_hub_download(REPOSITORY, name))
    except Exception as error:
        raise unittest.SkipTest(f"{REPOSITORY} cannot be downloaded: {error}") from error


def gguf_path(kind="F16"):
    """The model as an F16 file, or as llama-quantize makes it of a kind such as "Q4_K_M"."""
    path = _CACHE / f"SmolLM2-135M-Instruct-{kind.upper()}.gguf"
    if not path.exists():
        with _appearing_whole(path) as partial:
            if kind.upper() == "F16":
                _write_f16(partial)
            else:
                command = [program("llama-quantize"), gguf_path(), partial, kind.upper()]
                subprocess.run(command, check=True, capture_output=True)
    return path


def gpt2_gguf_path():
    """GPT-2 as an F16 file."""
    path = _CACHE / "GPT-2-F16.gguf"
    if not path.exists():
        with _appearing_whole(path) as partial:
            _write_gpt2(partial)
    return path


def weights():
    """The published weights by their GGUF names, as NumPy bfloat16, in their published order."""
    import ml_dtypes  # noqa: F401  (Teaches NumPy the name "bfloat16".)

    path = source_file("model.safetensors")
    try:
        from safetensors.numpy import load_file
    except ImportError as error:
        raise unittest.SkipTest("safetensors is not installed") from error
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, _json("config")["num_hidden_layers"])
    return {names.get_name(name, [".weight"]): w for name, w in load_file(path).items()}


@contextlib.contextmanager
def _appearing_whole(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _json(name):
    return json.loads(source_file(f"{name}.json").read_bytes())


def _write_f16(path):
    config = _json("config")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("SmolLM2 135M Instruct")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer.add_rope_dimension_count(head_size)
    _add_tokenizer(writer, config)

    for name, w in weights().items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            # The published model rotates a head's two halves together; llama.cpp, neighbours.
            w = w.reshape(-1, 2, head_size // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        writer.add_tensor(name, w.astype(np.float16 if w.ndim == 2 else np.float32))
    _finish(writer)


def _write_gpt2(path):
    from safetensors.numpy import load_file

    config = json.loads(Path(gpt2_file("config.json")).read_bytes())
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_ctx"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    ids = json.loads(Path(gpt2_file("vocab.json")).read_bytes())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([gguf.TokenType.NORMAL] * (len(ids) - 1) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(Path(gpt2_file("merges.txt")).read_text("utf-8").splitlines()[1:])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, w in load_file(gpt2_file("model.safetensors")).items():
        if w.ndim == 2 and name != "wpe.weight":  # llama.cpp keeps the positions in float32.
            w = np.ascontiguousarray(w.T if name.startswith("h.") else w, np.float16)
        if w.ndim <= 2:  # The others are causal masks.
            writer.add_tensor(names.get_name(name, [".weight", ".bias"]), w)
    _finish(writer)


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, config):
    tokenizer = _json("tokenizer")
    vocabulary = tokenizer["model"]["vocab"]
    control = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([kinds[index in control] for index in range(len(vocabulary))])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_json("tokenizer_config")["chat_template"])
