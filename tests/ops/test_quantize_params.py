"""quantize_params: the axes that it finds, rules, calibration and bad input."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from tests.ops.lift_cases import (
    CASES,
    DENSE,
    LAYERS,
    ORIGINAL,
    SUMMED,
    K,
    X,
    layer,
    rounded,
)
from tests.support.operands import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*of the weights stay dense")


@pytest.mark.parametrize("name", [name for name in CASES if name != "unused"])
def test_what_quantize_params_makes_runs_packed(name):
    def quantized_and_run(params, x):
        params = qjax.quantize_params(CASES[name], params, x, format="q8_0")
        assert any(map(qjax.is_qarray, params.values()))
        return qjax.lift(CASES[name], dense="raise")(params, x)

    shapes = jax.eval_shape(quantized_and_run, ORIGINAL, X)
    assert shapes == jax.eval_shape(CASES[name], ORIGINAL, X)


def mixed_model(p, ids, scale):
    def block(x, layer):
        heads = jnp.einsum("td,dnh->tnh", x * layer["gain"][None], layer["in"])
        heads = jnp.einsum("tnh,fnh->tnf", heads, layer["each_head"])
        return jnp.einsum("tnh,nhd->td", heads, layer["out"]) * scale, None

    x = p["table"][ids] + p["positions"][: len(ids)] + p["biases"][1][None]
    x = lax.scan(block, x, p["layers"])[0]
    x = lax.scan(lambda x, w: (x @ w, None), x, p["layers_second"].swapaxes(0, 1))[0]
    return x @ p["table"].T + (x @ p["vector"])[:, None] + p["image"].sum()


MIXED_SHAPES = {
    "table": (40, K),
    "positions": (9, K),
    "biases": (2, K),
    "layers": {
        "gain": (2, K),
        "in": (2, K, 2, 32),
        "each_head": (2, 32, 2, 32),
        "out": (2, 2, 32, K),
    },
    "layers_second": (K, 2, K),
    "vector": (K,),
    "image": (4, K),
    "unused": (K, K),
}


@functools.cache
def mixed_params():
    seeds = iter(range(100))
    return jax.tree.map(
        lambda shape: normal(*shape, seed=next(seeds)) / 6,
        MIXED_SHAPES,
        is_leaf=lambda node: isinstance(node, tuple),
    )


def test_each_weight_is_quantized_along_what_is_summed_and_the_rest_stays():
    params, ids = mixed_params(), np.int32([1, 39, 5])
    example = jax.ShapeDtypeStruct(ids.shape, ids.dtype)
    result = qjax.quantize_params(mixed_model, params, example, 0.5, format=lambda *_: "q8_0")
    summed = {"table": 1, "positions": 1, "layers_second": 0, "in": 1, "each_head": 3, "out": 2}
    for (path, leaf), before in zip(
        jax.tree.leaves_with_path(result, is_leaf=qjax.is_qarray),
        jax.tree.leaves(params),
        strict=True,
    ):
        if (name := path[-1].key) in summed:
            np.testing.assert_array_equal(qjax.dequantize(leaf), rounded(before, summed[name]))
        else:
            assert leaf is before
    y = jax.jit(qjax.lift(mixed_model, dense="raise"))(result, ids, 0.5)
    assert_close(y, mixed_model(qjax.dequantize_tree(result), ids, 0.5))


def test_buffers_and_adapters_that_only_look_like_weights_stay():
    def model(p, x):
        x = x * p["cosines"][: len(x)] + p["gains"][1:6]
        return (
            (x @ (p["kernel"] + p["down"] @ p["up"]))[:, :5]
            + p["mask"][:5, :5]
            + (x @ p["head"])[:, :5]
        )

    params = {n: normal(K, K) for n in ["cosines", "gains", "kernel", "down", "up", "mask", "head"]}
    result = qjax.quantize_params(model, params, X, format="q8_0")
    assert [name for name, leaf in result.items() if qjax.is_qarray(leaf)] == ["head"]


def test_weights_within_shard_map_get_a_warning():
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    model = jax.shard_map(CASES["dot"], mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with pytest.warns(
        UserWarning, match=r"\['kernel'\] at .*`shard_map`.*lift the function inside"
    ):
        qjax.quantize_params(model, ORIGINAL, X)


def test_calibration_tells_experts_apart():
    x = X * np.linspace(0.1, 3, K, dtype=np.float32)[None]
    result = qjax.quantize_params(
        CASES["ragged"], ORIGINAL, x, format="q4_0", calibration=[(x,)], feedback=False
    )
    importance = np.stack([x[0] ** 2, 0 * x[0], np.square(x[1:4]).mean(0)])
    expected = qjax.quantize(ORIGINAL["layers"], "q4_0", axis=1, importance=importance)
    assert_close(qjax.dequantize(result["layers"]), qjax.dequantize(expected), 1e-6)


def test_a_rule_sees_only_weights_and_may_leave_them():
    seen = []

    def rule(path, leaf):
        seen.append(path[-1].key)
        return "q8_0" if path[-1].key == "table" else None

    params = jax.tree.map(lambda a: a.astype(jnp.bfloat16), mixed_params())
    result = qjax.quantize_params(mixed_model, params, np.int32([1, 2]), 0.5, format=rule)
    assert sorted(seen) == ["each_head", "in", "layers_second", "out", "positions", "table"]
    assert result["table"].dtype == jnp.bfloat16 and result["positions"] is params["positions"]
    again = qjax.quantize_params(
        mixed_model,
        result,
        np.int32([1, 2]),
        0.5,
        format=lambda path, leaf: "f16" if qjax.is_qarray(leaf) else None,
    )
    assert (again["table"].format.name, again["table"].dtype) == ("f16", jnp.bfloat16)


def test_calibration_measures_the_mean_square_that_each_matrix_meets():
    def model(p, x, passes):
        for _ in range(passes):
            x = lax.scan(layer, x, p["layers"])[0]
        return jnp.split(p["kernel"].T, 2)[1] @ x.T

    batches = [(X * np.linspace(0.1, 3, K, dtype=np.float32), 1), (normal(9, K, seed=7), 2)]
    met = [[] for _ in range(LAYERS + 1)]
    for x, passes in batches:
        for index in [*range(LAYERS)] * passes:
            met[index].append(x)
            x = np.tanh(x @ ORIGINAL["layers"][index])
        met[-1].append(x)
    *of_layers, of_kernel = (np.square(np.concatenate(rows)).mean(0) for rows in met)

    result = qjax.quantize_params(
        model, ORIGINAL, *batches[0], format="q4_0", calibration=iter(batches), feedback=False
    )
    for name, importance in ("layers", np.stack(of_layers)), ("kernel", of_kernel):
        quantize = functools.partial(qjax.quantize, ORIGINAL[name], "q4_0", axis=SUMMED[name])
        wanted, flat = (
            qjax.dequantize(quantize(importance=a)) for a in (importance, 0 * importance + 1)
        )
        assert_close(qjax.dequantize(result[name]), wanted, 1e-6)
        assert qjax.testing.nmse(flat, wanted) > 1e-4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: qjax.lift(f, dense="never"), ValueError, "'allow'.*'never'"),
        (lambda f: qjax.lift(ORIGINAL), TypeError, "function.*not a dict"),
        (
            lambda f: qjax.quantize_params(f, ORIGINAL, X, format=lambda *_: "q4_k"),
            ValueError,
            r"\['kernel'\]: K = 64.*None",
        ),
        (lambda f: qjax.quantize_params(f, ORIGINAL, X, format="q9"), ValueError, "Unknown format"),
        (lambda f: calibrated(f, ORIGINAL, []), ValueError, "is empty"),
        (lambda f: calibrated(f, ORIGINAL, [X]), TypeError, r"\(batch,\)"),
        (lambda f: calibrated(f, ORIGINAL, [(X * np.nan,)]), ValueError, "Item 0.*not finite"),
        (lambda f: jax.jit(lambda p: calibrated(f, p, [(X,)]))(ORIGINAL), TypeError, "outside jit"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(CASES["dot"])


def calibrated(function, params, batches):
    return qjax.quantize_params(function, params, X, format="q4_0", calibration=batches)


def test_a_function_without_weights_gets_a_warning():
    with pytest.warns(UserWarning, match="(?s)Nothing is quantized.*close over"):
        result = qjax.quantize_params(lambda p, x: x @ DENSE["kernel"], ORIGINAL, X)
    assert result["kernel"] is ORIGINAL["kernel"]
