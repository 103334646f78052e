"""BitNet's I2_S, whose blocks run on across rows and whose scale comes last."""

import numpy as np
import pytest

import qjax
from qjax._cli import main
from qjax.formats.qarray import repack
from tests.support import oracle
from tests.support.gguf_files import build, normal, tensor

NAME, SCALE = "blk.0.ffn_up.weight", np.float32(1.37)


def written(folder, shape):
    """A file, and the weights in it."""
    codes = np.random.default_rng(0).integers(0, 3, shape, np.uint8)
    data = bytearray(codes.size // 4)
    for index, code in enumerate(codes.ravel().tolist()):
        data[index // 128 * 32 + index % 32] |= code << (6 - index % 128 // 32 * 2)
    tensors = [(NAME, shape, 36, data + SCALE.tobytes() + bytes(28)), tensor("norm", normal(8))]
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
