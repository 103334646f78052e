"""Sharding on four devices. test_sharding.py runs these in a process that has that many."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import qjax
from tests.support.operands import assert_close, normal, products, routed, weights

N, K = 40, 128
X, DY = normal(4, K), normal(4, N, seed=2)


def make_mesh(*types):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=types)


AUTO = make_mesh(AxisType.Auto, AxisType.Auto)
EXPLICIT = make_mesh(AxisType.Explicit, AxisType.Explicit)
MIXED = make_mesh(AxisType.Auto, AxisType.Explicit)
either_mesh = pytest.mark.parametrize("mesh", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def place(array, mesh, *spec):
    return qjax.shard(array, NamedSharding(mesh, P(*spec)))


def run_in_place(fn, *args):
    """`fn(*args)`, whose program must move no packed words from one device to another."""
    compiled = jax.jit(fn).lower(*args).compile()
    moves = r"= \(?[su]\d+\[[\d,]*,16\]\S* (?:all-gather|all-to-all|collective-permute|all-reduce)"
    assert not re.search(moves, compiled.as_text())
    return compiled(*args)


def with_gradient(x, w, dy):
    y, pullback = jax.vjp(lambda x: qjax.qmatmul(x, w), x)
    return y, pullback(jnp.zeros_like(y) + dy)[0]


def test_the_check_sees_a_gather():
    w = jax.device_put(weights((64, K))[0], NamedSharding(AUTO, P("a")))
    with pytest.raises(AssertionError):
        run_in_place(qjax.qmatmul, X, w)


@pytest.mark.parametrize(
    ("mesh", "format", "w_spec", "x_spec", "local"),
    [
        (AUTO, "q4_0", [("a", "b")], [], (4, 16, 128)),
        (AUTO, "int8", ["a", "b"], [None, "b"], (4, 32, 64)),
        (AUTO, "q4_0", [], [("a", "b")], (1, 48, 128)),
        (EXPLICIT, "int8", [None, ("b", "a")], [], (4, 48, 32)),
        (EXPLICIT, "q4_0", ["b"], ["a"], (2, 32, 128)),
        (EXPLICIT, "q4_0", ["a"], ["a"], (4, 32, 128)),
        (MIXED, "q4_0", ["a", "b"], [], (4, 32, 64)),
    ],
)
def test_matrix(mesh, format, w_spec, x_spec, local):
    whole, dense = weights((N, K), format)
    w, x = place(whole, mesh, *w_spec), place(X, mesh, *x_spec)
    [(_, problem)] = products(qjax.qmatmul, x, w)
    assert (problem.m, problem.n, problem.k) == local
    y, dx = run_in_place(with_gradient, x, w, DY)
    assert_close(y, X @ dense.T)
    assert_close(dx, DY @ dense)
    np.testing.assert_array_equal(qjax.to_bytes(w), qjax.to_bytes(whole))


def test_a_vocabulary_of_32008():
    w, dense = weights((32008, 32))
    x = normal(32)
    y = run_in_place(qjax.qmatmul, x, place(w, AUTO, ("a", "b")))
    np.testing.assert_allclose(y, dense @ x, atol=1e-4)


@either_mesh
def test_eager_calls_with_bias_and_rounding(mesh):
    whole, dense = weights((N, K), "int8")
    w, options = place(whole, mesh, "a", "b"), {"bias": DY[0], "activations": "uint8_tensor"}
    y = qjax.qmatmul(place(X, mesh, "a", "b"), w, **options)
    assert_close(y, qjax.qmatmul(X, whole, **options))
    np.testing.assert_array_equal(qjax.dequantize(w), dense)


@either_mesh
def test_rounding_where_the_rows_of_x_and_of_w_share_an_axis(mesh):
    whole, _ = weights((N, K), "int8")
    y = qjax.qmatmul(place(X, mesh, "a"), place(whole, mesh, "a"), activations="int8_row")
    qjax.testing.assert_parity(y, X, whole, "int8_row")


@either_mesh
def test_a_batch_of_weights(mesh):
    w, dense = weights((2, N, K))
    w = place(w, mesh, "a", "b")
    assert_close(run_in_place(qjax.qmatmul, X, w), X @ dense.mT)
    x = place(np.stack([X, -X]), mesh, "a")
    mapped = jax.vmap(qjax.qmatmul, spmd_axis_name="a" if mesh is AUTO else None)
    # jax 0.10 gathers what a vmap splits over an explicit axis on entering any shard_map.
    gathers = mesh is EXPLICIT and jax.__version_info__ < (0, 11)
    assert_close(mapped(x, w) if gathers else run_in_place(mapped, x, w), np.asarray(x) @ dense.mT)


@either_mesh
@pytest.mark.parametrize("spec", [(None, "a", "b"), ("a", "b")])
def test_scan_over_views(mesh, spec):
    stack, dense = weights((4, N, K))

    def layers(x, stack):
        return lax.map(lambda i: with_gradient(x, stack[i], DY), jnp.arange(4))

    y, dx = run_in_place(layers, X, place(stack, mesh, *spec))
    assert_close(y, X @ dense.mT)
    assert_close(dx, DY @ dense)


def test_scan_over_the_stack_itself():
    stack, dense = weights((4, N, K))
    y = run_in_place(lambda s: lax.map(lambda w: X @ w.T, s), place(stack, AUTO, None, "a", "b"))
    assert_close(y, X @ dense.mT)


def test_vmap_that_claims_a_mesh_axis():
    w, dense = weights((N, K))
    x = normal(2, 4, K)
    mapped = jax.vmap(qjax.qmatmul, (0, None), spmd_axis_name="a")
    assert_close(run_in_place(mapped, place(x, AUTO, "a"), place(w, AUTO, "b")), x @ dense.T)


@either_mesh
@pytest.mark.parametrize(("tokens", "transposed"), [(2, False), (12, False), (2, True)])
def test_experts(mesh, tokens, transposed):
    experts, dense = weights((4, N, K))
    dense = dense.mT if transposed else dense
    x, dy = normal(tokens, dense.shape[2]), normal(tokens, 2, dense.shape[1])
    ids = np.random.default_rng(0).integers(-4, 4, (tokens, 2))
    ids[0, 0] = 4

    def both(x, experts):
        experts = experts.mT if transposed else experts
        y, pullback = jax.vjp(lambda x: qjax.gather_qmatmul(x, experts, ids), x)
        return y, pullback(jnp.zeros_like(y) + dy)[0]

    spec = ("a", None, "b") if tokens == 2 else ("a",)
    y, dx = run_in_place(both, place(x, mesh, "b"), place(experts, mesh, *spec))
    assert_close(y, routed(x, dense, ids))
    assert_close(dx, np.nansum(routed(dy, dense.mT, ids), axis=1))


@either_mesh
def test_take(mesh):
    w, dense = weights((N, K))
    rows = np.asarray(run_in_place(qjax.take, place(w, mesh, "a", "b"), np.array([39, 0, -20, 40])))
    assert rows[:3].tobytes() == dense[[39, 0, -20]].astype(np.float32).tobytes()
    assert np.isnan(rows[3]).all()


@pytest.mark.parametrize(
    ("backend", "check_vma"), [(None, True), (None, False), ("xla", True), ("interpret", True)]
)
def test_inside_shard_map(backend, check_vma):
    w, dense = weights((N, K), "int8")
    specs = {"in_specs": (P(None, "b"), P("a", "b")), "out_specs": P(None, "a")}

    @jax.shard_map(mesh=AUTO, check_vma=check_vma, **specs)
    def layer(x, w):
        assert w.shape == (N // 2, K // 2)
        return lax.psum(qjax.qmatmul(x, w, backend=backend), "b")

    def both(x, w):
        return layer(x, w), jax.grad(lambda x: (layer(x, w) * DY).sum())(x)

    y, dx = run_in_place(both, X, place(w, AUTO, "a", "b"))
    assert_close(y, X @ dense.T)
    assert_close(dx, DY @ dense)


def test_inside_a_shard_map_over_some_axes():
    w, dense = weights((N, K))
    layer = jax.shard_map(
        qjax.qmatmul, mesh=AUTO, axis_names={"a"}, in_specs=(P("a"), P()), out_specs=P("a")
    )
    assert_close(run_in_place(layer, X, place(w, AUTO, "b")), X @ dense.T)


@either_mesh
def test_weights_move_on(mesh):
    whole, dense = weights((N, K), "int8")
    w = place(whole, mesh, "a", "b")
    with jax.set_mesh(mesh):
        again = jax.jit(lambda w: place(w, mesh, ("a", "b")))(w)
        assert_close(run_in_place(qjax.qmatmul, X, again), X @ dense.T)
    np.testing.assert_array_equal(qjax.to_bytes(place(w, mesh, None, "a")), qjax.to_bytes(whole))
    for alone in jax.device_put(w, jax.devices()[1]), pickle.loads(pickle.dumps(w)):
        assert_close(X @ alone.T, X @ dense.T)


@either_mesh
def test_x_alone_on_the_mesh(mesh):
    w, dense = weights((N, K))
    x = place(X, mesh, ("a", "b"))
    assert_close(run_in_place(qjax.qmatmul, x, w), X @ dense.T)
    with jax.set_mesh(mesh):
        [(_, problem)] = products(qjax.qmatmul, x, w)
    assert problem.m == 1


@pytest.mark.parametrize(("x_axes", "w_axes", "rows"), [(("a", "b"), None, 1), ("a", "b", 2)])
def test_vmap_over_a_split_batch(x_axes, w_axes, rows):
    w, dense = weights((N, K))
    x, w = place(X, EXPLICIT, x_axes), place(w, EXPLICIT, w_axes)
    mapped, dy = jax.vmap(with_gradient, (0, None, 0)), place(DY, EXPLICIT, x_axes)
    assert [problem.m for _, problem in products(mapped, x, w, dy)] == [rows, rows]
    y, dx = run_in_place(mapped, x, w, dy)
    assert_close(y, X @ dense.T)
    assert_close(dx, DY @ dense)


def test_x_that_has_left_the_mesh():
    w, dense = weights((N, K))
    assert_close(jax.device_put(place(X, AUTO, "a"), jax.devices()[0]) @ w.T, X @ dense.T)


def test_bad_splits_are_refused():
    with pytest.raises(ValueError, match=r"4 ways along K = 192.*1 or 2 or 3 or 6 ways.*K to 256"):
        place(weights((N, 192))[0], AUTO, None, ("a", "b"))
    with pytest.raises(ValueError, match=r"N = 33.*1 or 3 or 11 or 33 ways.*N to 34"):
        place(weights((33, K))[0], AUTO, "a")
    with pytest.raises(ValueError, match="more entries"):
        place(weights((N, K))[0], AUTO, None, None, "a")
    with pytest.raises(TypeError, match="NamedSharding"):
        qjax.shard(weights((N, K))[0], P("a"))
    leaves_only = jax.device_put(weights((60, K))[0], NamedSharding(EXPLICIT, P("a")))
    with pytest.raises(ValueError, match=r"qjax\.shard"):
        qjax.qmatmul(X, leaves_only)
