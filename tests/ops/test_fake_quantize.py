"""`fake_quantize(like=)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from benchmarks.support import models
from tests.support.operands import normal


@pytest.mark.filterwarnings("ignore:.*of the weights stay dense")
@pytest.mark.parametrize("name", ["gpt2", "bfloat16", "equinox"])
@jax.numpy_rank_promotion("allow")
@jax.numpy_dtype_promotion("standard")
def test_it_equals_an_uncalibrated_quantize_and_passes_the_gradient(name):
    (model, params), tokens = models.MODELS[name](64, 80, 2), jnp.arange(8)
    packed = qjax.quantize_params(model, params, tokens, format="q4_0")
    rounded, pull_back = jax.vjp(lambda p: qjax.fake_quantize(p, like=packed), params)
    for found, wanted in (rounded, qjax.dequantize_tree(packed)), (pull_back(params)[0], params):
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, wanted)


def test_it_takes_the_twins_order_of_columns_under_jit():
    weights, orders = normal(2, 20, 64), np.argsort(normal(2, 64, seed=1))
    stored = qjax.quantize(np.take_along_axis(weights, orders[:, np.newaxis], -1), "q4_0")
    twin = qjax.from_fields("q4_0", qjax.to_fields(stored) | {"permutation": orders})
    found = jax.jit(lambda w, twin: qjax.fake_quantize(w, like=twin))(weights.mT, twin.mT)
    np.testing.assert_array_equal(found, qjax.dequantize(twin).mT)
    assert (found != qjax.fake_quantize(weights.mT, "q4_0", axis=1)).any()


def test_the_twin_gives_no_values():
    weights = {"w": normal(64, 16), "frozen": qjax.quantize(normal(16, 64), "q8_0"), "name": "a"}
    like = jax.eval_shape(lambda: {"w": qjax.quantize(np.zeros((64, 16)), "q4_1", axis=0)})
    found = qjax.fake_quantize(weights, like=like | {"frozen": weights["frozen"]})
    np.testing.assert_array_equal(found["w"], qjax.fake_quantize(weights["w"], "q4_1", axis=0))
    assert found["frozen"] is weights["frozen"] and found["name"] == "a"


@pytest.mark.parametrize(
    ("weights", "options", "error", "message"),
    [
        ({"w": normal(16, 32)}, {}, ValueError, r"like\['w'\].*the shape \(16, 32\)"),
        ({"v": normal(16, 64)}, {}, ValueError, r"like\['w'\].*no array"),
        ({"w": normal(16, 64) * np.nan}, {}, ValueError, r"\['w'\]: weights\[0, 0\] is nan"),
        ({"w": normal(16, 64)}, {"axis": 0}, TypeError, "no format, axis or importance"),
        ({"w": normal(16, 64)}, {"like": {"w": normal(16, 64)}}, ValueError, "no QArray"),
        (normal(16, 64), {"like": None}, TypeError, "needs a format"),
    ],
)
def test_bad_input_is_refused(weights, options, error, message):
    like = {"w": qjax.quantize(normal(16, 64), "q4_0")}
    with pytest.raises(error, match=message):
        qjax.fake_quantize(weights, **{"like": like} | options)
