"""The formats whose codes stand for floats, and how their names yield to users' own."""

import dataclasses
import pickle

import jax
import ml_dtypes
import numpy as np
import pytest

import qjax
from qjax.formats import registry
from tests.support import oracle
from tests.support.backends import normal

WEIGHTS = normal(35, 256) / 50


@pytest.mark.parametrize("format", oracle.FLOATS)
def test_bytes_decode_as_the_docs_say(format):
    raw = qjax.to_bytes(qjax.testing.random_qarray(format, (35, 256)))
    w = qjax.from_bytes(raw, format, shape=(35, 256))
    oracle.assert_same_bits(qjax.dequantize(w), oracle.dequantize(raw, format))


def test_nf4_takes_the_nearest_level_under_the_largest_magnitude():
    blocks = WEIGHTS.reshape(-1, 64)
    scales = np.abs(blocks).max(axis=1, keepdims=True)
    nearest = oracle.NF4[np.abs(np.subtract.outer(blocks / scales, oracle.NF4)).argmin(-1)]
    actual = qjax.dequantize(qjax.quantize(WEIGHTS, "nf4"))
    np.testing.assert_array_equal(actual, (scales * nearest).reshape(WEIGHTS.shape))


def test_nf4_heeds_importance():
    importance = np.exp(2 * normal(256))
    plain, weighted = (
        oracle.relative_error(qjax.fake_quantize(WEIGHTS, "nf4", importance=i), WEIGHTS, importance)
        for i in (None, importance)
    )
    assert weighted < 0.8 * plain


@pytest.mark.parametrize(
    ("format", "type", "top"), [("fp8_e4m3", "e4m3fn", 448), ("fp8_e5m2", "e5m2", 57344)]
)
def test_fp8_rounds_as_numpy_does(format, type, top):
    weights = WEIGHTS[:, :201]
    scales = np.abs(weights).max(axis=1, keepdims=True) / np.float32(top)
    expected = scales * np.float32((weights / scales).astype(f"float8_{type}"))
    np.testing.assert_array_equal(qjax.dequantize(qjax.quantize(weights, format)), expected)


def test_mxfp8_takes_the_smallest_power_of_two_that_clips_nothing():
    blocks = WEIGHTS.reshape(-1, 32).copy()
    blocks[:3, 0] = 448, np.nextafter(np.float32(448), np.float32(500)), -512
    scales = 2 ** np.ceil(np.log2(np.abs(np.float64(blocks)).max(axis=1, keepdims=True) / 448))
    expected = scales * np.float64((blocks / scales).astype(ml_dtypes.float8_e4m3fn))
    np.testing.assert_array_equal(qjax.dequantize(qjax.quantize(blocks, "mxfp8")), expected)


@pytest.mark.parametrize(
    "format", ["nf4", "fp8_e4m3", "mxfp8", "nvfp4_divided", "nvfp4_multiplied"]
)
def test_extremes(format):
    weights = WEIGHTS[:3] * np.float32([[0], [1e-20], [1e20]])
    values = np.asarray(qjax.dequantize(qjax.quantize(weights, format)))
    assert not values[0].any()
    assert max(oracle.relative_error(values[row], weights[row]) for row in (1, 2)) < 0.012
    weights[1, 70] = np.nan
    with pytest.raises(ValueError, match=r"1, 70"):
        qjax.quantize(weights, format)


def test_a_users_format_wins_the_name_and_is_never_taken_for_the_built_in_one(monkeypatch):
    built_in = qjax.quantize(WEIGHTS, "nf4")
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_FORMATS", {**registry._FORMATS})
        own = qjax.formats.register(dataclasses.replace(built_in.format, levels=range(16)))
        w = qjax.from_bytes(qjax.to_bytes(built_in), "nf4", shape=WEIGHTS.shape)
        assert w.format is own
        stored = pickle.dumps(w)
        assert pickle.loads(stored).format is own
        assert pickle.loads(pickle.dumps(built_in)).format is built_in.format
    with pytest.raises(ValueError, match="a format of your own by that name"):
        pickle.loads(stored)
    ours, theirs = ({path for path, _ in jax.tree.leaves_with_path(a)} for a in (built_in, w))
    assert ours.isdisjoint(theirs)
