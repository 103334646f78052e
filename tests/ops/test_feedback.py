"""`quantize(hessian=)`, and the Hessians that `quantize_params` collects."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from qjax._ops.lift import hessians
from qjax.formats import Field, Format, Terms, float32, packed
from qjax.testing import nmse
from tests.support.operands import normal

pytestmark = pytest.mark.filterwarnings("ignore:.*of the weights stay dense")

K = 64


def activations(tokens, k, seed=0):
    """As in a network, a few directions carry most of them. `seed` chooses those."""
    random = np.random.default_rng(seed)
    mixing = random.standard_normal((k, k)) / np.arange(1, k + 1)[:, np.newaxis] ** 0.75
    return np.float32(random.standard_normal((tokens, k)) @ mixing * random.uniform(0.3, 3, k))


def error(w, weights, x):
    missed = np.float64(qjax.dequantize(w)) - weights
    return np.square(np.float64(x) @ missed.T).sum()


def gain(format, k):
    """On unseen activations, beside the importance matrix."""
    weights, (seen, unseen) = normal(40, k), np.split(activations(4096, k), 2)
    w = qjax.quantize(weights, format, hessian=seen.T @ seen)
    again = qjax.from_bytes(qjax.to_bytes(w), format, shape=w.shape)
    np.testing.assert_array_equal(qjax.dequantize(again), qjax.dequantize(w))
    plain = qjax.quantize(weights, format, importance=np.square(seen).sum(0))
    return error(w, weights, unseen) / error(plain, weights, unseen)


@pytest.mark.parametrize(
    ("format", "k"), [("q4_0", 128), ("q3_k", 256), ("int4", 101), ("affine3_g32_zero_f16", 80)]
)
def test_feedback_lowers_the_error_of_products(format, k):
    assert gain(format, k) < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("format", [*qjax.formats.names(), "q4_k_scaled", "nvfp4_divided", "i2_s"])
def test_feedback_serves_every_format(format):
    assert gain(format, 768) < 0.95


def test_feedback_serves_a_users_own_format():
    """Its codes are scrambled and in two fields, and its quantizer takes no heed of importance."""

    def quantize(blocks, importance):
        scale = abs(blocks).max(-1, keepdims=True) / 3
        codes = jnp.rint(blocks / scale + 3).astype(jnp.int32) ^ 5
        return {"scale": scale.view(jnp.int32), "top": codes >> 2, "rest": codes & 3}

    format = Format(
        name="scrambled",
        block_size=32,
        fields=[
            Field("top", packed(byte=0, count=32, bits=1)),
            Field("scale", packed(byte=4, bits=32)),
            Field("rest", packed(byte=8, count=32, bits=2)),
        ],
        decode=lambda f: Terms((f.top << 2 | f.rest) ^ 0x05050505, float32(f.scale)),
        max_code=7,
        zero=3,
        quantize=quantize,
    )
    assert gain(format, 32) < 0.8  # One block, so all the gain is from within it.


def test_the_codes_are_those_of_textbook_gptq():
    """With a scale for each row, only the codes are chosen. This is the paper's algorithm 1."""
    weights, x = np.float64(normal(16, 32)), activations(512, 32)
    x = x[:, np.argsort(-np.square(x).sum(0))]
    hessian = np.float64(x.T @ x)
    w = qjax.quantize(weights, "int4", hessian=hessian)
    scales = abs(weights).max(axis=1) / 7
    damping = hessian.diagonal() / 2 + 0.075 * np.median(hessian.diagonal())
    inverse = np.linalg.cholesky(np.linalg.inv(hessian + np.diag(damping))).T
    for j in range(32):
        rounded = np.clip(np.rint(weights[:, j] / scales), -7, 7) * scales
        weights -= np.outer((weights[:, j] - rounded) / inverse[j, j], inverse[j])
    same = np.isclose(qjax.dequantize(w), weights, atol=1e-5).all(axis=1)
    assert same.sum() >= 15  # A row keeps its plain codes if they happen to be better.


def test_ternary_weights_stay_ternary():
    x = activations(512, 256)
    w = qjax.quantize(normal(16, 256) ** 3, "tq2_0", hessian=x.T @ x)
    assert set(np.unique(qjax.to_fields(w)["codes"])) == {0, 1, 2}


def test_each_matrix_has_its_own_hessian_along_any_axes_and_under_jit():
    weights, xs = normal(3, 2, 32, 20), [activations(512, K, seed) for seed in range(3)]
    stacked = np.stack([x.T @ x for x in xs])
    quantize = jax.jit(lambda w, h: qjax.quantize(w, "q4_0", axis=(1, 2), hessian=h))
    for given in stacked, stacked[1]:
        found = np.reshape(qjax.dequantize(quantize(weights, given)), (3, K, 20))
        for i, hessian in enumerate(np.broadcast_to(given, stacked.shape)):
            alone = qjax.quantize(weights[i].reshape(K, 20).T, "q4_0", hessian=hessian)
            assert nmse(found[i].T, qjax.dequantize(alone)) < 1e-3


@pytest.mark.parametrize(
    "x",
    [
        np.zeros((1, K)),
        np.ones((9, K)),
        activations(1, K),
        activations(99, K) * (np.arange(K) % 2),
        activations(99, K) * 1e-20,
        activations(99, K) * np.where(np.arange(K) % 4, 1, 1e-3),
        activations(99, K) * np.where(np.arange(K) % 40, 1, 1e15),
    ],
    ids=[
        "zero",
        "constant",
        "one token",
        "dead columns",
        "tiny",
        "nearly dead columns",
        "outliers",
    ],
)
def test_degenerate_activations_do_no_harm(x):
    weights, hessian = normal(16, K), np.float32(x.T @ x)
    w = qjax.quantize(weights, "q4_0", hessian=hessian)
    plain = qjax.quantize(weights, "q4_0", importance=hessian.diagonal())
    assert np.isfinite(qjax.dequantize(w)).all()
    assert error(w, weights, x) <= 1.5 * error(plain, weights, x)
    assert nmse(qjax.dequantize(w), weights) < max(0.03, 2 * nmse(qjax.dequantize(plain), weights))


@pytest.mark.parametrize(
    ("hessian", "message"),
    [
        (np.ones(K), r"\(64, 64\) or \(2, 64, 64\), not \(64,\)"),
        (np.stack([np.eye(K), np.eye(K) * np.nan]), r"hessian\[1, 0, 0\] is nan"),
        (-np.eye(K), "negative"),
        (np.tri(K), r"hessian\[0, 1\].*mirror"),
        (abs(normal(K, K) + normal(K, K).T), "diagonals allow"),
    ],
)
def test_what_is_no_hessian_is_refused(hessian, message):
    with pytest.raises(ValueError, match=message):
        qjax.quantize(normal(2, 16, K), "q4_0", hessian=hessian)


def test_weights_that_no_activation_met_do_not_underflow_unnoticed():
    weights = np.full((8, 32), 1e-10, np.float32)
    with pytest.raises(ValueError, match="too small for q4_0"):
        qjax.quantize(weights, "q4_0", hessian=np.zeros((32, 32)))


def test_importance_beside_a_hessian_is_refused():
    with pytest.raises(TypeError, match="not both"):
        qjax.quantize(normal(16, K), "q4_0", hessian=np.eye(K), importance=np.ones(K))


# Models in which matrix i of p["w"] `[3, K, K]` meets just xs[i].
def scanned(p, xs):
    return lax.scan(lambda _, pair: (None, pair[0] @ pair[1]), None, (xs, p["w"]))[1]


def ragged(p, xs):
    return lax.ragged_dot(xs.reshape(-1, K), p["w"], jnp.full(3, xs.shape[1], jnp.int32))


def gathered(p, xs):
    experts = jnp.arange(3).repeat(4)
    return jnp.einsum("gtk,gkn->gtn", xs.reshape(12, -1, K), p["w"].at[experts].get(mode="clip"))


def in_heads(p, xs):
    return jnp.einsum("ethd,ehdn->etn", xs.reshape(3, -1, 2, 32), p["w"].reshape(3, 2, 32, K))


def mapped(p, xs):
    return jax.vmap(lambda row: jnp.einsum("ek,ekn->en", row, p["w"]), 1)(xs)


def q4_0(*_):
    return "q4_0"


@pytest.mark.parametrize("model", [scanned, ragged, gathered, in_heads, mapped])
def test_layers_and_experts_get_the_hessians_of_their_own_inputs(model):
    weights = normal(3, K, K)
    xs = np.stack([activations(2048, K, seed) for seed in range(3)])
    batches = ((part,) for part in np.split(xs, 2, axis=1))
    found = qjax.quantize_params(model, {"w": weights}, xs, format=q4_0, calibration=batches)["w"]
    wanted = qjax.quantize(weights, "q4_0", axis=1, hessian=xs.mT @ xs)
    for i, x in enumerate(xs):
        assert error(found[i].T, weights[i].T, x) < 1.1 * error(wanted[i].T, weights[i].T, x)
        assert error(found[i].T, weights[i].T, x) < 0.7 * error(found[i].T, weights[i].T, xs[i - 1])


def test_an_expert_with_few_tokens_or_none_is_as_good_as_without_feedback():
    def model(p, x):
        return lax.ragged_dot(x, p["w"], jnp.int32([0, 2, 510]))

    params, (x, unseen) = {"w": normal(3, K, K)}, np.split(activations(1024, K), 2)
    errors = []
    for feedback in True, False:
        w = qjax.quantize_params(
            model, params, x, format=q4_0, calibration=[(x,)], feedback=feedback
        )
        errors.append([error(w["w"][i].T, params["w"][i].T, unseen) for i in range(3)])
    none, few, many = np.divide(*errors)
    assert none == 1 and few < 1.05 and many < 0.7


def test_matrices_share_hessians_and_those_keep_to_their_memory(monkeypatch):
    layers, passes, given, alive = 4, [], [], []

    def model(p, x):
        def layer(x, p):
            return jnp.tanh(x @ p["a"] + x @ p["b"]), None

        jax.debug.callback(lambda: passes.append(None))
        return lax.scan(layer, x, p)[0]

    def note(array, make=hessians.Hessian):
        given.append(weakref.ref(array))
        alive.append(len({id(each()) for each in given if each() is not None}))
        return make(array)

    def quantized(room, feedback=True):
        for each in passes, given, alive:
            each.clear()
        monkeypatch.setattr(hessians, "MOST_BYTES", room * 4 * K**2)
        options = {"format": q4_0, "calibration": [(x,)], "feedback": feedback}
        return qjax.dequantize_tree(qjax.quantize_params(model, params, x, **options))

    params = {name: normal(layers, K, K, seed=ord(name)) / 40 for name in "ab"}
    x = activations(256, K)
    monkeypatch.setattr(hessians, "Hessian", note)
    at_once = quantized(layers)
    assert (len(passes), max(alive)) == (2, layers)  # The first pass is for the mean squares.
    jax.tree.map(np.testing.assert_array_equal, quantized(2), at_once)
    assert max(alive) <= 3  # XLA may still be reading one of the pass before.
    jax.tree.map(np.testing.assert_array_equal, quantized(0.5), quantized(layers, feedback=False))


def test_inputs_with_the_same_squares_do_not_share_a_hessian():
    def model(p, x):
        return x @ p["a"], (x * signs) @ p["b"]

    signs, x = np.sign(normal(1, K)), activations(1024, K)
    params = {"a": normal(K, K), "b": normal(K, K)}
    found = qjax.quantize_params(model, params, x, format=q4_0, calibration=[(x,)])
    of_a, of_b = (error(found[n].T, params[n].T, x * s) for n, s in (("a", 1), ("b", signs)))
    assert of_b == pytest.approx(of_a, rel=0.2)


def test_a_loader_may_reuse_its_buffer():
    params, parts = {"w": normal(K, K)}, np.split(activations(64, K), 4)

    def loader():
        buffer = np.empty_like(parts[0])
        for part in parts:
            buffer[:] = part
            yield (buffer,)

    found, wanted = (
        qjax.quantize_params(lambda p, x: x @ p["w"], params, parts[0], format=q4_0, calibration=c)
        for c in (loader(), [(part,) for part in parts])
    )
    np.testing.assert_array_equal(qjax.dequantize(found["w"]), qjax.dequantize(wanted["w"]))
