"""BitNet's I2_S, whose blocks run on across rows and whose scale comes last."""

import gguf
import numpy as np
import pytest

import qjax
from benchmarks.support import real_model
from qjax._cli import main
from qjax.formats.qarray import repack
from tests.support import oracle
from tests.support.gguf_files import build, normal, tensor

NAME, SCALE = "blk.0.ffn_up.weight", np.float32(1.37)


def ternary_tensor(name, codes, block_size=128):
    index, run = np.arange(codes.size), block_size // 4
    data = np.zeros(codes.size // 4, np.uint8)
    shifted = codes.ravel() << (6 - index % block_size // run * 2)
    np.bitwise_or.at(data, index // block_size * run + index % run, np.uint8(shifted))
    return name, codes.shape, 36, data.tobytes() + SCALE.tobytes() + bytes(28)


def written(folder, shape):
    """A file, and the weights in it."""
    codes = np.random.default_rng(0).integers(0, 3, shape, np.uint8)
    tensors = [ternary_tensor(NAME, codes), tensor("norm", normal(8))]
    (path := folder / "bitnet.gguf").write_bytes(build(tensors))
    return path, (np.float32(codes) - 1) * SCALE


@pytest.mark.parametrize("shape", [(37, 384), (40, 208), (2, 18, 64)])
def test_it_loads_and_is_saved_as_it_was(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(repack, "_CHUNK_BYTES", 256)
    path, expected = written(tmp_path, shape)
    model = qjax.load_gguf(path)
    assert model[NAME].format.name == "i2_s"
    oracle.assert_same_bits(qjax.dequantize(model[NAME]), expected)
    for tensors in model, dict(model):
        with pytest.warns(UserWarning, match="ggml and llama.cpp cannot"):
            qjax.save_gguf(tmp_path / "copy.gguf", tensors)
        assert (tmp_path / "copy.gguf").read_bytes() == path.read_bytes()


def test_a_vector_loads_dense(tmp_path):
    path, expected = written(tmp_path, (256,))
    np.testing.assert_array_equal(qjax.load_gguf(path)[NAME], expected, strict=True)


def test_the_command_converts_it_to_a_type_of_ggmls(tmp_path):
    path, expected = written(tmp_path, (20, 256))
    main(["quantize", str(path), str(out := tmp_path / "out.gguf"), "--format", "tq2_0"])
    np.testing.assert_allclose(qjax.dequantize(qjax.load_gguf(out)[NAME]), expected, rtol=1e-3)


@pytest.mark.parametrize("place", [0, 1])
def test_ggmls_removed_type_of_that_id_is_not_taken_for_it(place, tmp_path):
    tensors = [tensor("norm", normal(8))]
    tensors.insert(place, (NAME, (4, 256), 36, bytes(4 * 8 * 18)))
    (path := tmp_path / "old.gguf").write_bytes(build(tensors))
    with pytest.raises(ValueError, match="not BitNet's I2_S"):
        qjax.load_gguf(path)[NAME]


def test_ternary_weights_survive_quantizing_and_others_cannot_be_saved(tmp_path):
    _, ternary = written(tmp_path, (16, 128))
    oracle.assert_same_bits(qjax.dequantize(qjax.quantize(ternary, "i2_s")), ternary)
    w = qjax.quantize(weights := normal(16, 256), "i2_s")
    assert oracle.relative_error(qjax.dequantize(w), weights) < 0.2  # The least possible is 0.19.
    with pytest.raises(ValueError, match="different scales"), pytest.warns(UserWarning):
        qjax.save_gguf(tmp_path / "rows.gguf", {NAME: w})


def model_file(path, weights, block_size):
    """Rounds as BitNet does, and returns the codes."""
    codes = {n: np.uint8(np.round(w / abs(w).mean()).clip(-1, 1) + 1) for n, w in weights.items()}
    path.write_bytes(build([ternary_tensor(n, c, block_size) for n, c in codes.items()]))
    return codes


def assert_loads(path, codes):
    for name, w in qjax.load_gguf(path).items():
        np.testing.assert_array_equal(qjax.dequantize(w), (np.float32(codes[name]) - 1) * SCALE)


def layer(strengths, k=128):
    into, out_of = (normal(len(strengths), k, seed=seed) * strengths[:, None] for seed in (1, 2))
    return {NAME: into, "blk.0.ffn_down.weight": out_of.T}


@pytest.mark.parametrize("neurons", [512, 576])
def test_arms_order_is_refused_by_every_reader(neurons, tmp_path, capsys):
    weights, path = layer(np.exp(normal(neurons) / 3)), tmp_path / "model.gguf"
    assert_loads(path, model_file(path, weights, 128))
    model_file(path, weights, 64)
    for name in weights:
        with pytest.raises(ValueError, match=f"{name}.*for Arm.*on x86"):
            qjax.load_gguf(path)[name]
    assert main(["quantize", str(path), str(out := tmp_path / "out.gguf"), "--format", "q8_0"])
    assert "for Arm" in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(
    "weights",
    [
        layer(np.ones(512)),
        layer(np.linspace(0.1, 2, 2048)),
        layer(np.repeat(np.exp(normal(16)), 128)),
        {name: np.sign(w) for name, w in layer(np.ones(512)).items()},
    ],
    ids=["alike", "sorted", "alike within blocks", "no zeros"],
)
def test_neurons_that_fit_both_orders_load(weights, tmp_path):
    assert_loads(path := tmp_path / "model.gguf", model_file(path, weights, 128))


@pytest.mark.slow
@pytest.mark.parametrize("source", [real_model.gguf_path, real_model.gpt2_gguf_path])
def test_a_trained_model_shows_its_order(source, tmp_path):
    tensors = gguf.GGUFReader(source()).tensors
    names = "ffn_up.weight", "ffn_down.weight"
    weights = {t.name: np.float32(t.data) for t in tensors if t.name.endswith(names)}
    assert_loads(path := tmp_path / "model.gguf", model_file(path, weights, 128))
    model_file(path, weights, 64)
    with pytest.raises(ValueError, match="for Arm"):
        qjax.load_gguf(path)[NAME]
