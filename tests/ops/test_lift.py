"""lift and quantize_params on small functions: each primitive, transformation and refusal."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import qjax
from tests import oracle
from tests.operands import abstract, assert_close, normal, temporary_bytes

K, N, LAYERS = 64, 96, 3
X, IDS = normal(5, K), np.int32([[3, 0], [N - 1, -2]])


def rounded(values, axis):
    """The values of `qjax.quantize(values, "q8_0", axis=axis)`, by gguf's quantizer."""
    rows = np.ascontiguousarray(np.moveaxis(values, axis, -1))
    return np.moveaxis(oracle.dequantize(oracle.quantize(rows, "q8_0"), "q8_0"), -1, axis)


SUMMED = {"kernel": 0, "table": 1, "layers": 1}
ORIGINAL = {
    "kernel": normal(K, N, seed=2) / 8,
    "table": normal(N, K, seed=3) / 8,
    "layers": normal(LAYERS, K, K, seed=4) / 8,
}
DENSE = {name: jnp.asarray(rounded(ORIGINAL[name], axis)) for name, axis in SUMMED.items()}


@functools.cache
def packed():
    return {name: qjax.quantize(ORIGINAL[name], "q8_0", axis=a) for name, a in SUMMED.items()}


@jax.custom_vjp
def doubled_backwards(x, w):
    return x @ w


doubled_backwards.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda saved, dy: (2 * dy @ saved[1].T, saved[0].T @ dy)
)


@jax.custom_jvp
def tripled_forwards(x, w):
    return x @ w


tripled_forwards.defjvp(lambda a, da: (a[0] @ a[1], 3 * da[0] @ a[1]))


def layer(x, w):
    return jnp.tanh(x @ w), x.sum()


def carries_its_weights(p, x):
    @jax.checkpoint
    def body(carry, _):
        x, p = carry
        return (jnp.tanh(x @ p["layers"][1]), p), None

    x, p = lax.scan(body, (x, p), length=2)[0]
    return x @ p["kernel"]


CASES = {
    "dot": lambda p, x: jnp.dot(x, p["kernel"]),
    "left": lambda p, x: p["table"] @ x.T,
    "over_rows": lambda p, x: x @ p["kernel"] @ p["table"],
    "heads": lambda p, x: jnp.einsum("td,dnh->nth", x, p["kernel"].reshape(K, 4, -1)),
    "batch": lambda p, x: jnp.einsum("ltd,ldf->tlf", jnp.stack([x, -x, 2 * x]), p["layers"]),
    "split": lambda p, x: sum(jnp.tanh(x @ w) for w in jnp.split(p["kernel"], 3, axis=1)),
    "slices": lambda p, x: x[:, 32:] @ p["kernel"][32:, 5:50:2][:, ::-1],
    "joined": lambda p, x: x @ jnp.concatenate([p["kernel"], p["table"].T], axis=1),
    "unrolled": lambda p, x: sum(x @ w for w in p["layers"]) + x @ p["layers"][-1],
    "lookup": lambda p, x: p["table"][IDS] @ x.T,
    "take": lambda p, x: x @ jnp.take(p["table"], jnp.array([1, N]), axis=0, fill_value=7).T,
    "lookup_by_vmap": lambda p, x: jax.vmap(lambda i: p["table"][i])(IDS[0]) @ x.T,
    "lookup_of_columns": lambda p, x: x @ p["kernel"][:, IDS[0]] + p["kernel"][IDS[0]].sum(),
    "positions": lambda p, x: (
        (x[None] + p["table"][None, :5]) + p["table"][jax.ds(jnp.int32(3), 5)][None]
    ),
    "one_row": lambda p, x: (
        x * p["table"][7, 5:6][None] * p["table"][IDS[0, 0]][None] @ p["kernel"]
    ),
    "rows_times_weights": lambda p, x: (p["table"][IDS[0]] @ p["kernel"])[:1, :K] * x,
    "experts_by_take": lambda p, x: jnp.einsum(
        "td,tdf->tf", x, jnp.take(p["layers"], jnp.arange(5) % 3, axis=0)
    ),
    "ragged": lambda p, x: lax.ragged_dot(x, p["layers"], np.int32([1, 0, 3])),
    "experts": lambda p, x: jnp.einsum("td,tdf->tf", x, p["layers"][np.int32([2, 0, 0, 1, 2])]),
    "marks": lambda p, x: x @ checkpoint_name(lax.stop_gradient(jnp.array(p["kernel"])), "w"),
    "jit": lambda p, x: jax.jit(lambda x, w: x @ w)(x, jax.jit(jnp.transpose)(p["table"])),
    "scan": lambda p, x: lax.scan(layer, x, p["layers"], reverse=True),
    "scan_of_stacked": lambda p, x: lax.scan(layer, x, jnp.stack([p["layers"][0]] * 2)),
    "carried": carries_its_weights,
    "fori": lambda p, x: lax.fori_loop(0, LAYERS, lambda i, x: x @ p["layers"][i], x),
    "cond": lambda p, x: lax.cond(x.sum() > 0, lambda: x @ p["kernel"], lambda: x @ p["table"].T),
    "remat": lambda p, x: lax.scan(jax.checkpoint(layer), x, p["layers"])[0],
    "custom_vjp": lambda p, x: jnp.tanh(doubled_backwards(x, p["kernel"])),
    "custom_vjp_in_scan": lambda p, x: lax.scan(
        lambda x, w: (doubled_backwards(x, w), None), x, p["layers"]
    )[0],
    "custom_jvp": lambda p, x: jnp.tanh(tripled_forwards(x, p["kernel"])),
    "gradient_inside": lambda p, x: jax.grad(lambda x: lax.scan(layer, x, p["layers"])[0].sum())(x),
    "unused": lambda p, x: (x, lax.scan(lambda x, w: (x, w * 2), x, p["layers"]))[0],
}


def with_gradient(function):
    def both(params, x):
        y, pullback = jax.vjp(functools.partial(function, params), x)
        return y, pullback(y)

    return jax.jit(both)


def assert_trees_close(actual, expected, tolerance=1e-10):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        assert_close(a, b, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_runs_packed_with_its_gradient(name):
    with qjax.options(backend=None if name in ("dot", "scan") else "xla"):  # It compiles soonest.
        actual = with_gradient(qjax.lift(CASES[name], dense="raise"))(packed(), X)
    assert_trees_close(actual, with_gradient(CASES[name])(DENSE, X))


def test_while_and_vmap():
    def model(p, x):
        return lax.while_loop(
            lambda x: (x @ p["kernel"]).std() > 0.1, lambda x: x @ p["layers"][0] / 2, x
        )

    lifted = jax.jit(jax.vmap(qjax.lift(model, dense="raise"), (None, 0)))
    assert_close(lifted(packed(), X), jax.vmap(model, (None, 0))(DENSE, X))
    inside = qjax.lift(jax.vmap(model, (None, 0)), dense="raise")
    uneven = X * np.float32([[1], [9], [0.01], [100], [2]])
    assert_close(inside(packed(), uneven), jax.vmap(model, (None, 0))(DENSE, uneven))
    over_weights = jax.vmap(qjax.lift(jnp.dot, dense="raise"), (None, 0))
    assert_close(over_weights(X, packed()["layers"]), X @ DENSE["layers"])


def test_other_arguments_and_results_pass_as_they_are():
    def model(x, *, params, name, scale):
        return {
            "y": x @ params["kernel"] * (2 if scale else 1),
            "name": name,
            "w": params["table"].T,
        }

    result = qjax.lift(model, dense="raise")(X, params=packed(), name="first", scale=True)
    assert_close(result["y"], 2 * X @ DENSE["kernel"])
    assert result["name"] == "first" and qjax.is_qarray(result["w"])
    np.testing.assert_array_equal(qjax.dequantize(result["w"]), DENSE["table"].T)


def test_an_expert_out_of_range_gives_nan():
    def model(p, x):
        chosen = jnp.take(p["layers"], jnp.array([2, LAYERS, 0, -1, 9]), axis=0)
        return jnp.einsum("tdf,td->ft", chosen, x)

    assert_close(qjax.lift(model, dense="raise")(packed(), X), model(DENSE, X))
    assert (
        qjax.quantize_params(model, ORIGINAL, X, format="q8_0")["layers"].mT.nbytes
        == packed()["layers"].nbytes
    )


def test_what_the_function_stores_in_its_arguments_is_stored():
    def step(p, state, x):
        state["outputs"].append(x @ p["kernel"])
        state["last"], state["count"] = (x, p["table"][3]), state["count"] + 1

    state = {"outputs": [], "last": (None, None), "count": 0}
    for x in X, 2 * X:
        qjax.lift(step, dense="raise")(packed(), state, x)
    assert_close(state["outputs"], [X @ DENSE["kernel"], 2 * X @ DENSE["kernel"]])
    assert_close(state["last"][1], DENSE["table"][3])
    assert state["count"] == 2


def test_a_jitted_function_is_compiled_once(caplog):
    lifted = qjax.lift(jax.jit(CASES["scan"]))
    lifted(packed(), X)
    with jax.log_compiles():
        lifted(packed(), X)
        assert "ompil" not in caplog.text
        lifted(packed(), X[:4])
        assert "ompil" in caplog.text


def test_views_copy_no_weight():
    stack, x = abstract("q4_0", (4, 1536, 512)).mT, normal(1, 512)

    def model(stack, x):
        def block(x, w):
            q, k, v = (x @ part.astype(x.dtype) for part in jnp.split(w, 3, axis=1))
            return q * k + v, None

        return lax.scan(block, x, stack)[0] + (x @ stack[2])[:, :512]

    assert temporary_bytes(qjax.lift(model, dense="raise"), stack, x) < stack.nbytes / 4 / 3 / 2


def decays(p, x):
    y = x @ p["kernel"]
    return y.sum() + jnp.linalg.norm(p["table"])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_any_other_use_says_which_leaf_and_which_line(wrap):
    jnp.linalg.norm(DENSE["table"])  # JAX keeps this call's trace, with this line in it.
    line = decays.__code__.co_firstlineno + 2
    message = rf"args\[0\]\['table'\], QArray\(q8_0.*decoded for .*test_lift.py:{line}\b"
    with pytest.raises(ValueError, match=message):
        qjax.lift(wrap(decays), dense="raise")(packed(), X)
    with pytest.warns(UserWarning, match=message):
        assert_close(qjax.lift(wrap(decays))(packed(), X), decays(DENSE, X))
    with warnings.catch_warnings(action="error"):
        assert_close(qjax.lift(wrap(decays), dense="allow")(packed(), X), decays(DENSE, X))


DECODED = {
    "whole blocks": lambda p, x: x[:, :40] @ p["kernel"][:40],
    "merged with others": lambda p, x: p["table"].reshape(-1)[:K] * x[0],
    "cannot run packed.*axis=0": lambda p, x: jnp.einsum("l,ldf->df", x[0, :3], p["layers"]),
    "Both sides": lambda p, x: p["table"] @ p["kernel"],
    "loop changes": lambda p, x: lax.fori_loop(0, 2, lambda _, w: w.at[0].set(x[0]), p["table"]),
    "result of a branch": lambda p, x: (
        x @ lax.cond(x.sum() > 0, lambda: p["kernel"], lambda: p["table"].T)
    ),
    "cannot stand for int32": lambda p, x: (p["table"].astype(jnp.int32), x)[0],
    "`mul`": lambda p, x: x @ (jnp.split(p["table"], 3)[0] * 2).T,
    "Only products": lambda p, x: p["layers"][1] * x[:1],
}


@pytest.mark.parametrize("reason", DECODED)
def test_what_cannot_run_packed_is_decoded_with_the_reason(reason):
    with pytest.warns(UserWarning, match=reason):
        actual = jax.jit(qjax.lift(DECODED[reason]))(packed(), X)
    assert_trees_close(actual, DECODED[reason](DENSE, jnp.asarray(X)))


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
    result = qjax.quantize_params(mixed_model, params, example, 0.5, format="q8_0")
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

    params = dict.fromkeys(
        ["cosines", "gains", "kernel", "down", "up", "mask", "head"], normal(K, K)
    )
    result = qjax.quantize_params(model, params, X, format="q8_0")
    assert [name for name, leaf in result.items() if qjax.is_qarray(leaf)] == ["head"]


def test_weights_within_shard_map_get_a_warning():
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    model = jax.shard_map(CASES["dot"], mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with pytest.warns(UserWarning, match=r"\['kernel'\] stays dense.*`shard_map`"):
        qjax.quantize_params(model, ORIGINAL, X)


def test_calibration_tells_experts_apart():
    x = X * np.linspace(0.1, 3, K, dtype=np.float32)[None]
    result = qjax.quantize_params(CASES["ragged"], ORIGINAL, x, format="q4_0", calibration=[(x,)])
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
        model, ORIGINAL, *batches[0], format="q4_0", calibration=iter(batches)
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
        (lambda f: qjax.quantize_params(f, ORIGINAL, X), ValueError, r"\['kernel'\]: K = 64.*None"),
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
    with pytest.warns(UserWarning, match="Nothing is quantized"):
        result = qjax.quantize_params(lambda p, x: x @ DENSE["kernel"], ORIGINAL, X)
    assert result["kernel"] is ORIGINAL["kernel"]
