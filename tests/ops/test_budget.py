"""`quantize_params(bits=)`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from qjax._ops.lift import budget
from qjax.testing import nmse
from tests.support.operands import normal

pytestmark = pytest.mark.filterwarnings("ignore:.*of the weights stay dense")

K = 64
FORMATS = ["q2_0", "q4_0", "q8_0"]  # 2.25, 4.5 and 8.5 bits.
X = normal(96, K, seed=9)
PARAMS = {name: normal(K, K, seed=ord(name)) / 8 for name in "abcd"}


def within(bits, model, params=PARAMS, x=X, format=FORMATS, **options):
    batches = ((part,) for part in np.split(x, 2))
    return qjax.quantize_params(
        model, params, x, format=format, calibration=batches, bits=bits, **options
    )


def names(packed):
    return {name: w.format.name for name, w in packed.items() if qjax.is_qarray(w)}


def bits_of(packed):
    """By the bytes that a file would hold."""
    ws = [w if w.shape[-1] == K else w.T for w in packed.values() if qjax.is_qarray(w)]
    return 8 * sum(qjax.to_bytes(w).size for w in ws) / sum(w.size for w in ws)


def branches(p, x):
    gains = {"a": 0.05, "b": 6.0, "c": 0.002, "d": 0.6}
    return sum(gain * jnp.tanh(x @ p[name].T) for name, gain in gains.items())


@pytest.mark.parametrize("bits", [2.25, 3, 4.5, 6, 1e30])
def test_the_mix_is_the_best_of_all_that_fit(bits):
    packed = within(bits, branches, feedback=False)
    importance, true = np.square(X).mean(0), branches(PARAMS, X)
    rounded = {
        (name, format): qjax.quantize(w, format, importance=importance)
        for (name, w), format in itertools.product(PARAMS.items(), FORMATS)
    }

    def error(params):
        return nmse(branches(qjax.dequantize_tree(params), X), true)

    mixes = itertools.product(FORMATS, repeat=len(PARAMS))
    trees = [{name: rounded[name, f] for name, f in zip(PARAMS, mix, strict=True)} for mix in mixes]
    assert bits_of(packed) <= bits
    assert error(packed) < 1.05 * min(error(tree) for tree in trees if bits_of(tree) <= bits)


def test_logits_are_judged_by_their_kl_divergence():
    """`a` moves only the logits of tokens that hardly come. By squared error it counts most."""

    def model(p, tokens):
        x = p["table"][tokens]
        hidden = jnp.concatenate([3 * x @ p["a"].T, x @ p["b"].T], axis=-1)
        return hidden @ p["head"].T - np.float32([[40, 0]]).repeat(128, axis=1)

    head = np.kron(np.eye(2), normal(128, K) / 4).astype(np.float32)
    params = {"table": normal(256, K), "head": head, "a": PARAMS["a"], "b": PARAMS["b"]}
    found = names(within(8.1, model, params, np.arange(256)))
    assert (found["a"], found["b"]) == ("q2_0", "q8_0")


def test_a_stack_gets_one_format_and_keeps_its_dtype():
    def model(p, x):
        x += lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["layers"])[0] / 100
        return x @ p["last"]

    params = {"layers": normal(3, K, K) / 8, "last": PARAMS["a"]}
    params, x = jax.tree.map(jnp.bfloat16, (params, X))
    packed = within(4, model, params, np.asarray(x))
    assert names(packed) == {"layers": "q2_0", "last": "q8_0"}
    assert qjax.lift(model, dense="raise")(packed, x).dtype == jnp.bfloat16


def test_what_is_joined_or_cut_still_runs_packed():
    def model(p, x):
        joined = x @ jnp.concatenate([p["a"], p["b"]]).T
        halves = x[:, :32] @ p["c"][:, :32].T + x[:, 32:] @ p["c"][:, 32:].T
        return joined[:, :K] + joined[:, K:] / 1e3 + halves / 1e3 + x @ p["d"].T / 1e3

    packed = within(6, model)
    assert names(packed) == {"a": "q8_0", "b": "q8_0", "c": "q4_0", "d": "q2_0"}
    qjax.lift(model, dense="raise")(packed, X)


def test_weights_that_the_batches_do_not_reach_get_the_average():
    def model(p, x):
        rarely = lax.cond(x.max() > 100, lambda: x @ p["d"].T, lambda: x)
        return x @ p["a"].T + rarely

    assert names(within(5, model)) == {"a": "q4_0", "d": "q4_0"}


def test_weights_that_are_not_reached_get_less_if_the_others_need_it():
    def model(p, x):
        return lax.cond(x.max() > 100, lambda: x @ p["d"].T, lambda: x[:, :40] @ p["odd"].T)

    params = {"odd": normal(K, 40), "d": PARAMS["d"]}
    packed = within(9, model, params, format=["q4_0", "q8_0", "bf16"], feedback=False)
    assert names(packed) == {"odd": "bf16", "d": "q4_0"}


def test_formats_that_are_exact_are_not_taken_for_a_missing_gradient():
    params = {"a": np.sign(PARAMS["a"])}
    packed = within(16, lambda p, x: x @ p["a"].T, params, format=["f16", "bf16"], feedback=False)
    assert (qjax.dequantize(packed["a"]) == params["a"]).all()


def test_a_format_that_cannot_hold_the_values_is_passed_over():
    params = {"a": PARAMS["a"] * 1e-9, "b": PARAMS["b"]}
    packed = within(11, lambda p, x: x @ p["a"].T + x @ p["b"].T, params, format=["q4_0", "bf16"])
    assert names(packed) == {"a": "bf16", "b": "q4_0"}


def test_a_format_that_cannot_hold_an_unused_expert_is_passed_over():
    def model(p, x):
        return lax.ragged_dot(x, p["experts"], jnp.array([len(x), 0]))

    params = {"experts": np.stack([PARAMS["a"], PARAMS["b"] * 1e7])}
    packed = within(4.5, model, params, format=["q4_0", "mxfp4"], feedback=False)
    assert names(packed) == {"experts": "mxfp4"}


@pytest.mark.slow
def test_by_default_the_formats_are_ggmls(tmp_path):
    packed = within(5, branches, format=None)
    assert 4.5 < bits_of(packed) <= 5
    qjax.save_gguf(tmp_path / "model.gguf", packed)
    assert names(qjax.load_gguf(tmp_path / "model.gguf")) == names(packed)


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_is_solved(seed):
    random = np.random.default_rng(seed)
    sizes = [np.append(0, random.integers(0, 10**7, random.integers(4))) for _ in range(6)]
    losses, room = [random.exponential(size=len(each)) for each in sizes], 10**7

    def total(table, choices):
        return sum(each[choice] for each, choice in zip(table, choices, strict=True))

    every = itertools.product(*(range(len(each)) for each in sizes))
    best = min(total(losses, choices) for choices in every if total(sizes, choices) <= room)
    found = budget._cheapest(sizes, losses, room)
    assert total(sizes, found) <= room and total(losses, found) == pytest.approx(best)


def looping(p, x):
    return lax.while_loop(lambda x: x.std() > 0.5, lambda x: x @ p["a"].T / 2, x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: within(2, branches), ValueError, "bits=2 is too few.*take 2.25"),
        (lambda: within(-1, branches), ValueError, "such as 3.5, not -1"),
        (lambda: within("4", branches), ValueError, "such as 3.5"),
        (lambda: within(4, branches, format="q4_0"), TypeError, "a list to choose from"),
        (lambda: within(4, branches, format=[]), TypeError, "a list to choose from"),
        (lambda: within(None, branches), TypeError, "for bits="),
        (lambda: qjax.quantize_params(branches, PARAMS, X, bits=4), ValueError, "calibration="),
        (lambda: within(4, lambda *a: branches(*a).argmax()), ValueError, "No gradient"),
        (lambda: within(4, lambda *a: lax.stop_gradient(branches(*a))), ValueError, "No gradient"),
        (lambda: within(4, lambda *a: jnp.sqrt(branches(*a))), ValueError, r"not finite in params"),
        (lambda: within(4, looping), ValueError, "needs the gradient.*while_loop"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
