"""The scales of sharded weights. test_scales.py runs these in a process with four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import qjax
from tests.ops.sharding_cases import AUTO, EXPLICIT, MIXED, either_mesh, place, run_in_place
from tests.support.operands import normal
from tests.support.scale_gradients import assert_same_gradient, case, check, gradient, loss_of

N, K = 40, 128
X = normal(4, K)


def product(w, x):
    return qjax.qmatmul(x, w)


def check_product(mesh, format, w_spec, x_spec, k=K):
    """Also that no packed words move between devices."""
    whole, x, loss = case(format, (N, k)), normal(4, k), loss_of(product)
    w = place(whole.w, mesh, *w_spec)
    of_scales = jax.grad(lambda scales, w, x: loss(qjax.with_scales(w, scales), x))
    with jax.set_mesh(mesh):
        found = run_in_place(of_scales, qjax.scales(w), w, place(x, mesh, *x_spec))
    assert_same_gradient(found, whole.expected(loss_of(lambda w, x: x @ w.T), x))


def test_quick():
    check_product(EXPLICIT, "q4_0_scaled", ["a", "b"], [])


@pytest.mark.parametrize(
    ("mesh", "format", "w_spec", "x_spec"),
    [
        (AUTO, "q4_0_scaled", ["a", "b"], []),
        (AUTO, "q4_1", [], [("a", "b")]),
        (EXPLICIT, "q4_1", ["b"], ["a"]),
        (MIXED, "nvfp4_divided", ["a", "b"], []),
    ],
)
def test_product(mesh, format, w_spec, x_spec):
    check_product(mesh, format, w_spec, x_spec)


@either_mesh
def test_new_scales_keep_the_sharding(mesh):
    whole = case("q4_0_scaled", (N, K))
    w = place(whole.w, mesh, "a", "b")
    doubled = {name: 2 * whole.fields[name].astype(np.float32) for name in whole.slopes}
    for scales in doubled, jax.tree.map(lambda a: 2 * a, qjax.scales(w)):
        changed = qjax.with_scales(w, scales)
        assert jax.tree.structure(changed) == jax.tree.structure(w)
        for new, old in zip(jax.tree.leaves(changed), jax.tree.leaves(w), strict=True):
            assert new.sharding == old.sharding
        np.testing.assert_allclose(qjax.dequantize(changed), 4 * whole.dense, rtol=1e-6)


@either_mesh
def test_rows_and_dense_weights(mesh):
    def fn(w):
        return w[np.array([1, 39, 1, 20])].sum(0) + qjax.dequantize(w, w.dtype).sum(0)

    whole = case("q4_0_scaled", (N, K))
    check(whole, fn, w=place(whole.w, mesh, "a", "b"))


@either_mesh
def test_a_lifted_scan_over_a_stack(mesh):
    def model(w, x):
        return lax.scan(lambda _, w: (None, x @ w.T), None, w)[1]

    whole = case("q4_1", (2, N, K))
    check(whole, qjax.lift(model, "raise"), X, w=place(whole.w, mesh, None, "a"), dense_fn=model)


def test_vmap_over_a_stack_that_is_split():
    whole, x = case("q4_1", (2, N, K)), normal(2, 4, K)
    w, loss = place(whole.w, EXPLICIT, "a"), loss_of(jax.vmap(lambda w, x: x @ w.T))
    assert_same_gradient(gradient(loss, w, place(x, EXPLICIT, "a")), whole.expected(loss, x))


@either_mesh
def test_experts(mesh):
    whole, ids = case("q4_1", (2, N, K)), np.array([[0, 1], [1, 1], [1, 0], [1, 1]])
    check(
        whole,
        lambda w, x: qjax.gather_qmatmul(x, w, ids),
        X,
        w=place(whole.w, mesh, "a", None, "b"),
        dense_fn=lambda w, x: jnp.einsum("tk,tunk->tun", x, w[ids]),
    )


def test_ones_own_shard_map_of_weights_that_are_sharded_within_the_gradient():
    def fn(w, x):
        def local(w, x):
            return lax.psum(jnp.tanh(x @ w.T / 8) @ w, "a")

        specs = {"in_specs": (P("a"), P("b")), "out_specs": P("b")}
        return jax.shard_map(local, mesh=AUTO, **specs)(place(w, AUTO, "a"), x)

    check(case("q4_1", (N, K)), fn, X, dense_fn=lambda w, x: jnp.tanh(x @ w.T / 8) @ w)


def test_scales_that_are_set_within_shard_map():
    whole = case("q5_1", (N, K))
    w = place(whole.w, AUTO, "a")

    @jax.shard_map(mesh=AUTO, in_specs=(P("a"), P("a"), P("b")), out_specs=P("b", "a"))
    def local(scales, w, x):
        return x @ qjax.with_scales(w, scales).T

    found = jax.jit(jax.grad(loss_of(local)))(qjax.scales(w), w, X)
    assert_same_gradient(found, whole.expected(loss_of(lambda w, x: x @ w.T), X))
