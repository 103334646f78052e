"""examples/budget.py and examples/distill.py, and the models that they share."""

import importlib
import re
import subprocess
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest

import qjax
from benchmarks.support import real_model
from examples.language_models import decoder_of, divergence, in_pieces, model_of, sample
from examples.vocabulary import Vocabulary
from tests.support.operands import output_of, start_python

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

TEXT = " ".join(
    f"The harbour at Vellin opens on bell {n}, and its keeper counts {n * 7 % 31} barges twice."
    for n in range(12)
)


@pytest.fixture(autouse=True)
def as_users_run():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT)
    return path


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """SmolLM2's first layer, with narrower tensors where llama.cpp allows it."""
    file = qjax.load_gguf(real_model.gguf_path())
    tensors = {name: file[name] for name in file if not re.match(r"blk\.[1-9]", name)}
    for name in "gate", "up", "down":
        w = qjax.dequantize(tensors[key := f"blk.0.ffn_{name}.weight"])
        tensors[key] = w[:, :576] if name == "down" else w[:576]
    changes = {"llama.block_count": 1, "llama.feed_forward_length": 576}
    path = tmp_path_factory.mktemp("model") / "small.gguf"
    qjax.save_gguf(path, tensors, {**file.metadata, **changes})
    return path


def opened(path):
    file = qjax.load_gguf(path)
    pieces = in_pieces(Vocabulary(file.metadata).encode(TEXT), 64)
    return (
        jax.jit(model_of(file.metadata)),
        {n: qjax.dequantize(w) for n, w in file.items()},
        pieces,
    )


def assert_llama_cpp_agrees(path, text, tolerance):
    model, params, pieces = opened(path)
    chances = (jax.nn.log_softmax(model(params, piece)) for piece in pieces[:2])
    losses = [-p[np.arange(32, 63), piece[33:]] for p, piece in zip(chances, pieces, strict=False)]
    options = "-m", path, "-f", text, "-c", "64", "--chunks", "2"
    command = [real_model.program("llama-perplexity"), *options]
    output = subprocess.run(command, check=True, capture_output=True, text=True)
    theirs = float(re.search(r"PPL = ([\d.]+)", output.stdout + output.stderr)[1])
    assert np.mean(losses) == pytest.approx(np.log(theirs), rel=tolerance)


@pytest.mark.parametrize("path_of", [real_model.gguf_path, real_model.gpt2_gguf_path])
def test_the_models_are_those_of_llama_cpp(path_of, text):
    assert_llama_cpp_agrees(path_of(), text, 5e-3)


@pytest.mark.parametrize("path_of", [real_model.gguf_path, real_model.gpt2_gguf_path])
def test_a_kv_cache_leaves_the_logits_as_they_are(path_of):
    model, params, pieces = opened(path_of())
    decoder, tokens = decoder_of(qjax.load_gguf(path_of()).metadata), pieces[0, :8]
    cache = decoder(params, pieces[1, :12]).cache  # What lies ahead of a token must not count.
    for start in range(0, 8, 2):
        logits, _, cache = decoder(params, tokens[start : start + 2], cache, start)
    np.testing.assert_allclose(logits, model(params, tokens)[-2:], atol=1e-3)


def test_sampled_tokens_are_as_likely_as_the_model_expects():
    model, params, pieces = opened(path := real_model.gpt2_gguf_path())
    decoder, prompt = decoder_of(qjax.load_gguf(path).metadata), pieces[0, :2]
    keys, surprises = jax.random.split(jax.random.key(0), 16), []
    for tokens in jax.vmap(lambda key: sample(decoder, 32, params, prompt, key))(keys):
        assert (tokens[:2] == prompt).all()
        chances = jax.nn.log_softmax(model(params, tokens)[1:-1])
        entropy = -(np.exp(chances) * chances).sum(-1)
        surprises += list(-chances[np.arange(30), tokens[2:]] - entropy)
    assert abs(np.mean(surprises)) < 0.4  # About three standard errors.


def test_llama_cpp_runs_the_file_of_a_budget(small, text, tmp_path):
    output = tmp_path / "output.gguf"
    flags = f"--model={small}", f"--text={text}", f"--output={output}", "--context=64"
    output_of(start_python("examples/budget.py", *flags, "--bits=5.6"))
    matrices = [t for t in gguf.GGUFReader(output).tensors if len(t.shape) == 2]
    assert 5.4 < 8 * sum(t.n_bytes for t in matrices) / sum(t.n_elements for t in matrices) <= 5.6
    assert_llama_cpp_agrees(output, text, 0.02)


def test_distilled_scales_are_saved_and_are_better(small, text, tmp_path, monkeypatch):
    output = tmp_path / "output.safetensors"
    flags = f"--model={small}", f"--text={text}", f"--output={output}", "--context=64"
    output_of(start_python("examples/distill.py", *flags, "--steps=12"))
    model, params, pieces = opened(small)
    trained = qjax.load_safetensors(output).restore(params)
    options = {"format": "affine3_g32_zero_f16", "calibration": [(piece,) for piece in pieces]}
    before = qjax.quantize_params(model, params, pieces[0], **options)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    decoder = decoder_of(qjax.load_gguf(small).metadata)
    seen = importlib.import_module("distill").own_text(decoder, params, 12, 64)
    logits = jax.vmap(model, (None, 0))
    true = logits(params, seen)
    old, new = (divergence(qjax.lift(logits)(p, seen), true) for p in (before, trained))
    assert new < 0.8 * old
