"""Quantizing weights that lie on a mesh. test_quantize.py runs these with two CPU devices."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import qjax

WEIGHTS = np.random.default_rng(0).normal(size=(32, 64)).astype(np.float32)
IMPORTANCE = np.linspace(0.1, 3, 64, dtype=np.float32)


def make_mesh(axis_type):
    return jax.make_mesh((2,), ("model",), axis_types=(axis_type,))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("spec", [jax.P("model"), jax.P(None, "model")])
def test_split_weights_quantize_as_whole_ones_do(axis_type, spec):
    sharding = NamedSharding(make_mesh(axis_type), spec)
    split, whole = jax.device_put(WEIGHTS, sharding), qjax.quantize(WEIGHTS, "int8")
    np.testing.assert_array_equal(qjax.to_bytes(qjax.quantize(split, "int8")), qjax.to_bytes(whole))

    rounded = jax.jit(lambda w: qjax.fake_quantize(w, "int8"))(split)
    assert jax.typeof(rounded) == jax.typeof(split)
    np.testing.assert_array_equal(rounded, qjax.dequantize(whole))

    np.testing.assert_array_equal(
        qjax.to_bytes(qjax.quantize(qjax.shard(whole, sharding), "q4_0")),
        qjax.to_bytes(qjax.quantize(whole, "q4_0")),
    )

    spoilt = WEIGHTS.copy()
    spoilt[-1, 3] = np.inf
    with pytest.raises(ValueError, match=rf"weights\[{len(WEIGHTS) - 1}, 3\] is inf"):
        qjax.quantize(jax.device_put(spoilt, sharding), "int8")


def test_each_device_searches_its_own_rows_under_shard_map():
    def rounded(w):
        return qjax.fake_quantize(w, "q4_1", importance=IMPORTANCE)

    rows = jax.P("model")
    local = jax.shard_map(rounded, mesh=make_mesh(AxisType.Auto), in_specs=rows, out_specs=rows)
    np.testing.assert_allclose(jax.jit(local)(WEIGHTS), rounded(WEIGHTS), atol=1e-2)
