"""The gradient of the scales, against float64."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import qjax
from qjax._ops import scale_tangent
from qjax.formats import Field, Format, Terms, float16, packed, registry
from tests.support.backends import FORMATS, some_quick
from tests.support.operands import (
    abstract,
    assert_close,
    normal,
    output_of,
    start_python,
    temporary_bytes,
    with_permutation,
)
from tests.support.scale_gradients import (
    Case,
    assert_same_gradient,
    case,
    check,
    gradient,
    loss_of,
)

N, K = 40, 64
X = normal(3, K)
IDS = np.random.default_rng(0).integers(3, size=(7, 2))
WITHOUT_FLOATS = "bf16", "f16", "mxfp4", "mxfp8"  # Their exponents are whole numbers.
WITH_FLOATS = [
    *(name for name in FORMATS if name not in WITHOUT_FLOATS),
    *("q4_k_scaled", "nvfp4_scaled", "mxfp4_scaled", "affine3_g32_offset_f32"),
]
slow = pytest.mark.slow


def matrix():
    return case("q4_1", (N, K))


def stack():
    return case("q4_1", (3, N, K))


def product(w, x):
    return x @ w.mT


def scanned(w, x):
    def layer(h, w):
        return jnp.tanh(h @ w.T / 16) @ w / 8, None

    return lax.scan(layer, x, w)[0]


def test_only_formats_without_floats_have_no_scales():
    found = {name for name in FORMATS if not any(f.float_dtype for f in registry.find(name).fields)}
    assert found == set(WITHOUT_FLOATS)


@pytest.mark.parametrize("format", some_quick(WITH_FLOATS, ["nvfp4_divided"]))
def test_each_format_under_jit_vmap_scan_and_lift(format):
    def model(w, x):
        return jax.vmap(lambda x: lax.scan(lambda _, w: (None, x @ w.T), None, w)[1])(x)

    lifted = qjax.lift(model, dense="raise")
    check(case(format, (2, 19, 256)), lifted, normal(3, 256), dense_fn=model)


def set_rows(w, x):
    return x @ w.at[3:8].set(w.at[10:15].get()).T


def joined(w, x):
    join = qjax.concatenate if qjax.is_qarray(w) else jnp.concatenate
    return x @ join([w.at[:5].get(), lax.stop_gradient(w), w.at[20:].get()]).T


def einsum(w, x):
    function = qjax.einsum if qjax.is_qarray(w) else jnp.einsum
    return function("mab,abhd->hmd", x.reshape(3, 2, 32), w.T.reshape(2, 32, 5, 8))


def penalty(w, x):
    return jax.grad(lambda x: jnp.tanh(x @ w.T / 8).sum())(x)


OF_A_MATRIX = {
    "both directions": lambda w, x: jnp.tanh(x @ w.T / 8) @ w,
    "tied embedding": lambda w, x: w[np.array([1, 39, 1])] @ w.T,
    "dequantize": lambda w, x: qjax.dequantize(w.T, x.dtype),
    "column": lambda w, x: w.T[np.array([5, 40])],
    "deepcopy": lambda w, x: x @ copy.deepcopy(w).T,
    "astype": lambda w, x: x @ w.astype(x.dtype).T,
    "checkpoint": jax.checkpoint(lambda w, x: jnp.sin(x @ w.T / 8)),
    "cond": lambda w, x: lax.cond(x.sum() > 0, product, lambda w, x: -product(w, x), w, x),
    "blocks": lambda w, x: x[:, 32:] @ w.at[7:, 32:].get().T,
    "set": set_rows,
    "concatenate": joined,
    "einsum": einsum,
    "gradient of x": penalty,
}
OF_A_STACK = {
    "scan": scanned,
    "index": lambda w, x: lax.map(lambda i: x @ w[i].T, np.array([2, 0, 2])),
    "batch": product,
    "vmap": jax.vmap(lambda w, v: w @ v),
    "vmap of indices": lambda w, x: jax.vmap(lambda i: x @ w[i].T)(np.array([2, 2, 1])),
    "merged": lambda w, x: x @ w.reshape(3 * N, K).T,
    "rows of a view": lambda w, x: w[1][np.array([0, 17])],
}


@pytest.mark.parametrize("name", some_quick(OF_A_MATRIX, ["both directions", "tied embedding"]))
def test_operations_on_a_matrix(name):
    check(matrix(), OF_A_MATRIX[name], X)


@pytest.mark.parametrize("name", some_quick(OF_A_STACK, ["scan", "vmap"]))
def test_operations_on_a_stack(name):
    check(stack(), OF_A_STACK[name], X)


@slow
def test_traced_weights_are_joined_to_others():
    other = case("q4_1", (N, K))

    def fn(w, x):
        return x @ qjax.stack([other.w, w, other.w.at[:9].set(w.at[4:13].get())]).mT

    def dense_fn(w, x):
        return x @ jnp.stack([other.dense, w, jnp.asarray(other.dense).at[:9].set(w[4:13])]).mT

    check(matrix(), fn, X, dense_fn=dense_fn)


@pytest.mark.parametrize(
    ("tokens", "transposed"),
    [(7, False), pytest.param(7, True, marks=slow), pytest.param(1, False, marks=slow)],
)
def test_experts(tokens, transposed):
    def turned(w):
        return w.mT if transposed else w

    check(
        stack(),
        lambda w, x: qjax.gather_qmatmul(x, turned(w), IDS[:tokens]),
        normal(tokens, N if transposed else K),
        dense_fn=lambda w, x: jnp.einsum("tk,tunk->tun", x, turned(w)[IDS[:tokens]]),
    )


@slow
@pytest.mark.parametrize("backend", ["cpu", "xla", "interpret"])
def test_backends(backend):
    check(matrix(), lambda w, x: qjax.qmatmul(x, w, backend=backend), X, dense_fn=product)


@slow
def test_narrow_and_rounded_activations():
    def fn(w, x):
        y = qjax.qmatmul(x.astype(jnp.bfloat16), w).astype(jnp.float32)
        return y + qjax.qmatmul(x, w, activations="int8")

    check(matrix(), fn, X, dense_fn=lambda w, x: 2 * x @ w.T, tolerance=1e-4)


def test_chunks_that_do_not_divide_the_rows(monkeypatch):
    monkeypatch.setattr(scale_tangent, "_CHUNK_WEIGHTS", 32 * K)
    check(matrix(), OF_A_MATRIX["both directions"], normal(5, K))


@slow
@pytest.mark.parametrize(("format", "k"), [("int8", 51), ("affine8_g16_offset_bf16", 40)])
def test_rows_that_end_within_a_block(format, k):
    check(case(format, (19, k)), OF_A_MATRIX["both directions"], normal(3, k))


@slow
def test_permuted_columns():
    w, _ = with_permutation(matrix().w, matrix().dense)
    places = np.argsort(qjax.to_fields(w)["permutation"])

    def fn(w, x):
        return (x + w[np.array([1, 2, 3])]) @ w.T

    check(matrix(), fn, X, w=w, dense_fn=lambda w, x: fn(w[:, places], x))


@slow
def test_the_scales_of_a_view_are_its_own():
    w = stack().w[1]
    expected = stack().expected(loss_of(lambda w, x: x @ w[1].T), X)
    found = gradient(loss_of(product), w, X)
    assert_same_gradient(found, {name: a[1] for name, a in expected.items()})


@slow
def test_a_scale_of_zero_under_a_divisor():
    fields = case("nvfp4_divided", (2, 19, 256)).fields
    changes = {"d": np.zeros_like(fields["d"]), "divisor": abs(fields["divisor"])}
    zeroed = Case(qjax.from_fields("nvfp4_divided", fields | changes))
    x = normal(3, 256)
    found, expected = gradient(loss_of(product), zeroed.w, x), zeroed.expected(loss_of(product), x)
    assert_same_gradient({"d": found["d"]}, {"d": expected["d"]})


@slow
def test_eagerly_in_forward_mode_and_for_a_batch_of_scales():
    w, loss = matrix().w, loss_of(product)
    scales, expected = qjax.scales(w), matrix().expected(loss, X)

    def of_scales(scales):
        return loss(qjax.with_scales(w, scales), X)

    assert_same_gradient(jax.grad(of_scales)(scales), expected)
    assert_same_gradient(jax.jit(jax.jacfwd(of_scales))(scales), expected)
    assert_same_gradient(jax.grad(of_scales)({"m": scales["m"]}), {"m": expected["m"]})
    batch = jax.vmap(jax.grad(of_scales))(jax.tree.map(lambda a: jnp.stack([a, 2 * a]), scales))
    assert_same_gradient(jax.tree.map(lambda a: a[1], batch), expected)
    again = jax.grad(lambda s: of_scales(qjax.scales(qjax.with_scales(w, s))))(scales)
    assert_same_gradient(again, expected)


@slow
def test_the_second_derivative_by_two_fields():
    both, x = case("q4_0_scaled", (N, K)), X
    scales, loss = qjax.scales(both.w), loss_of(product)

    def by_d(row_scale):
        of_scales = jax.grad(lambda s: loss(qjax.with_scales(both.w, s), x))
        return of_scales(scales | {"row_scale": row_scale})["d"].sum()

    expected = both.expected(loss, x)["d"].sum(-1, keepdims=True) / both.fields["row_scale"]
    assert_close(jax.jit(jax.grad(by_d))(scales["row_scale"]), expected, 1e-9)


@jax.custom_vjp
def doubled_backward(w, x):
    return x @ w.T


doubled_backward.defvjp(
    lambda w, x: (x @ w.T, (w, x)), lambda saved, dy: (2 * dy.T @ saved[1], dy @ saved[0])
)
LIFTED = {
    "stop_gradient": lambda w, x: jax.jit(product)(w, x) * product(lax.stop_gradient(w), x),
    "frozen in custom_vjp": lambda w, x: doubled_backward(lax.stop_gradient(w), x) @ w,
    "slices": lambda w, x: x @ jnp.concatenate([w[30:], w[:7]]).T,
    "embedding": lambda w, x: jnp.take(w, np.array([3, 3, 20]), axis=0) @ (w * 0.5).T,
    "checkpoint": OF_A_MATRIX["checkpoint"],
}


@pytest.mark.parametrize("name", some_quick(LIFTED, ["stop_gradient"]))
def test_lift(name):
    check(matrix(), qjax.lift(LIFTED[name], dense="raise"), X, dense_fn=LIFTED[name])


def test_a_lifted_custom_vjp_gives_the_scales_its_own_gradient():
    with pytest.warns(UserWarning, match="derivative rules of its own"):
        check(matrix(), qjax.lift(doubled_backward), X, dense_fn=doubled_backward)


@slow
def test_an_equinox_model_learns_with_optax():
    eqx, optax = pytest.importorskip("equinox"), pytest.importorskip("optax")
    layer = eqx.nn.Linear(K, N, key=jax.random.key(0))
    model = qjax.quantize_tree(layer, lambda _, leaf: "q4_1" if leaf.ndim == 2 else None)
    target, optimizer = jax.vmap(layer)(X), optax.adam(1e-4)

    def loss(scales):
        return jnp.square(jax.vmap(qjax.with_scales(model, scales))(X) - target).mean()

    @jax.jit
    def step(scales, state):
        updates, state = optimizer.update(jax.grad(loss)(scales), state)
        return optax.apply_updates(scales, updates), state

    state = (start := qjax.scales(model)), optimizer.init(start)
    with jax.numpy_dtype_promotion("standard"):
        for _ in range(50):
            state = step(*state)
    assert loss(state[0]) < loss(start) / 4


def own_format(decode):
    """Weights whose blocks are an E5M2 float, and then a byte for each weight."""
    fields = [
        Field("s", packed(byte=0, bits=8), dtype=jnp.float8_e5m2),
        Field("codes", packed(byte=1, count=32, bits=8)),
    ]
    format = Format(name="own", block_size=32, fields=fields, decode=decode, max_code=255)
    codes = np.random.default_rng(0).integers(256, size=(N, K))
    scales = normal(N, 2).astype(jnp.float8_e5m2)
    return qjax.from_fields(format, {"s": scales, "codes": codes}), codes, np.float64(scales)


@pytest.fixture
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_FORMATS", {**registry._FORMATS})


@pytest.mark.usefixtures("_own_registry")
def test_a_format_of_ones_own():
    read = jax.jit(lambda bits: float16(bits << 8))
    w, codes, scales = own_format(lambda f: Terms(f.codes, read(f.s) * read(f.s)))
    expected = 2 * scales * codes.reshape(N, 2, 32).sum(-1)
    with jax.debug_nans():  # The trial of a decode meets NaNs, which are not the user's.
        found = gradient(lambda w: qjax.dequantize(w).sum(), w)
    assert_same_gradient(found, {"s": expected})


@pytest.mark.usefixtures("_own_registry")
@pytest.mark.parametrize(
    "decode",
    [
        lambda f: Terms(f.codes, f.s.astype(jnp.float32)),
        lambda f: Terms(f.codes, float16(f.s << 8), sub=f.s & 3),
    ],
)
def test_a_field_that_is_not_read_as_its_float_has_no_gradient(decode):
    w, _, scales = own_format(decode)
    changed = jax.jit(qjax.with_scales)(w, {"s": np.float32(2 * scales)})
    np.testing.assert_array_equal(qjax.scales(changed)["s"], 2 * scales)
    with pytest.raises(TypeError, match="'s' of own has no derivative"):
        gradient(lambda w: qjax.dequantize(w).sum(), w)


def own_kernel(w, by_blocks=True):
    def kernel(w_ref, y_ref):
        y_ref[...] = qjax.kernels.decode(w_ref, 0)

    if not by_blocks:
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct((32, 48), "f"), interpret=True)(w)
    spec = qjax.kernels.block_spec(w, 16, lambda: 0)
    return qjax.pallas_call(kernel, jax.ShapeDtypeStruct((32, 16), "f"), in_specs=[spec])(w)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda w: qjax.dequantize(qjax.quantize(w, "q8_0")), "quantize has no gradient"),
        (lambda w: qjax.to_fields(w)["d"], "to_fields has no gradient"),
        (functools.partial(own_kernel, by_blocks=False), "kernel of your own has no gradient"),
        (own_kernel, "kernel of your own has no gradient"),
    ],
)
def test_what_cannot_carry_the_gradient_raises(fn, message):
    with pytest.raises(TypeError, match=message):
        gradient(lambda w: jax.jit(fn)(w).sum(), matrix().w)


@pytest.mark.parametrize("name", some_quick(["scan", "lifted", "dequantize", "experts"], ["scan"]))
def test_no_dense_weights_are_kept_for_the_backward_pass(name):
    fn = {
        "scan": scanned,
        "lifted": qjax.lift(scanned),
        "dequantize": lambda w, x: qjax.dequantize(w),
        "experts": lambda w, x: qjax.gather_qmatmul(x, w, IDS[:3]),
    }[name]
    w, x = abstract("q4_1", (3, 1024, 1024)), jax.ShapeDtypeStruct((3, 1024), np.float32)

    def residuals(w, x):
        return jax.vjp(lambda s: fn(qjax.with_scales(w, s), x), qjax.scales(w))[1]

    kept = jax.tree.leaves(jax.eval_shape(residuals, w, x))
    floats = [a.size for a in kept if jnp.issubdtype(a.dtype, jnp.floating)]
    assert sum(floats) < w.size / 8 and max(a.size for a in kept) <= w.size / 8


@slow
@pytest.mark.optimized
def test_the_backward_pass_never_holds_a_dense_matrix():
    w, x = abstract("q4_k", (16384, 8192)), jax.ShapeDtypeStruct((8, 8192), np.float32)
    assert temporary_bytes(lambda w, x: gradient(loss_of(product), w, x), w, x) < w.size


@pytest.mark.parametrize("cases", ["quick", pytest.param("not quick", marks=slow)])
def test_four_devices(cases):
    pytest_args = "tests/ops/scales_cases.py", "-k", cases, "-p", "no:cacheprovider"
    assert " passed" in output_of(
        start_python("-m", "pytest", *pytest_args, JAX_NUM_CPU_DEVICES="4")
    )
