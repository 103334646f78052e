"""Public calls on two mock cards, in one process. test_cuda.py starts it."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.lowering import backend, first_use
from qjax.lowering.gpu import cuda, driver
from qjax.lowering.gpu.kernel import Compiled
from tests.support import mock_cuda, operands
from tests.support.operands import assert_close, normal, routed

pytestmark = [pytest.mark.optimized, pytest.mark.filterwarnings("error")]

DEFAULT = 5e-5
CARDS, CPU = jax.devices("cuda"), jax.devices("cpu")[0]


def weights(shape, format="q4_0", seed=0):
    with jax.default_device(CPU):
        w, dense = operands.weights(shape, format, seed)
    return jax.device_put(w, CARDS[0]), dense


@pytest.fixture
def events():
    """Gives those of a kind since the test began, but for XLA's own kernels."""
    start = len(mock_cuda.events())
    return lambda kind: [
        event
        for event in mock_cuda.events()[start:]
        if event["kind"] == kind and event.get("ours", True)
    ]


def test_a_card_tells_its_model():
    model = mock_cuda.MODELS["a100"]
    assert (CARDS[1].device_kind, CARDS[1].core_count) == (model.name, model.multiprocessors)


@pytest.mark.parametrize("m", [8, 600])
def test_a_product_and_its_gradient(m, events):
    (w, dense), x, dy = weights((272, 256)), normal(m, 256), normal(m, 272, seed=2)
    x, dy = x.astype(jnp.bfloat16), dy.astype(jnp.bfloat16)

    @jax.jit
    def both(x, w, dy):
        y, pull_back = jax.vjp(lambda x: qjax.qmatmul(x, w), x)
        return y, *pull_back(dy)

    y, dx = both(x, w, dy)
    assert_close(y, np.float64(x) @ dense.T, DEFAULT)
    assert_close(dx, np.float64(dy) @ dense, DEFAULT)
    assert any("n272_k256" in event["name"] for event in events("launch"))


@pytest.mark.parametrize("tokens", [2, 400])
def test_experts(tokens, events):
    (w, dense), x = weights((4, 144, 128)), normal(tokens, 128)
    ids = np.random.default_rng(0).integers(4, size=(tokens, 2), dtype=np.int32)
    assert_close(qjax.gather_qmatmul(x, w, ids), routed(x, dense, ids), DEFAULT)
    assert any("n144_k128" in event["name"] for event in events("launch"))


def test_a_lifted_model_with_a_scan(events):
    def model(params, tokens):
        def layer(x, w):
            return x + jnp.tanh(x @ w.T / 8), None

        x, _ = jax.lax.scan(layer, params["table"][tokens], params["layers"])
        return x @ params["table"].T

    (table, dense_table), (layers, dense_layers) = weights((48, 64)), weights((3, 64, 64), seed=1)
    tokens = np.int32([5, 47, 0])
    x = dense_table[tokens]
    for w in dense_layers:
        x = x + np.tanh(x @ w.T / 8)
    y = jax.jit(qjax.lift(model))({"table": table, "layers": layers}, tokens)
    assert_close(y, x @ dense_table.T, 4 * DEFAULT)
    assert sum("n64_k64" in event["name"] for event in events("launch")) == 3


def test_weights_that_are_split_over_both_cards(events):
    (w, dense), x = weights((256, 128)), normal(1, 128)
    with jax.set_mesh(mesh := jax.make_mesh((2,), ("n",))):
        y = qjax.qmatmul(x, qjax.shard(w, jax.NamedSharding(mesh, jax.P("n"))))
    assert_close(y, x @ dense.T, DEFAULT)
    assert sorted(e["card"] for e in events("launch") if "n128_k128" in e["name"]) == [0, 1]


def test_a_kernel_is_loaded_once_on_each_card_and_runs_in_graphs(events):
    ws, denses = zip(*(weights((96, 96), seed=seed) for seed in range(8)), strict=True)

    def chain(x, ws):
        return [qjax.qmatmul(x, w) for w in ws]

    held = []  # So that each call has other buffers, for which XLA must update its graph.
    for seed, (card, count) in enumerate([(0, 8), (0, 8), (0, 8), (0, 7), (1, 8), (1, 8)]):
        x = normal(1, 96, seed=seed)
        held.append(jax.jit(chain)(*jax.device_put((x, ws[:count]), CARDS[card])))
        assert_close(held[-1], [x @ dense.T for dense in denses[:count]], DEFAULT)
    assert [e["card"] for e in events("load") if "n96_k96" in e["names"][0]] == [0, 1]
    # The last call is one graph, and has launched nothing before it.
    kinds = [event["kind"] for event in mock_cuda.events()]
    assert kinds[len(kinds) - kinds[::-1].index("graph") :].count("launch") >= 8


_SUM_AND_DIFFERENCE = """
.version 7.0
.target sm_80
.address_size 64
.visible .entry both(.param .u64 a, .param .u64 b, .param .u64 sum, .param .u64 difference) {
    .reg .b32 %r<3>;
    .reg .b64 %at<4>;
    ld.param.u64 %at0, [a]; ld.param.u64 %at1, [b];
    ld.param.u64 %at2, [sum]; ld.param.u64 %at3, [difference];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %at0, %r0, 4, %at0; mad.wide.u32 %at1, %r0, 4, %at1;
    mad.wide.u32 %at2, %r0, 4, %at2; mad.wide.u32 %at3, %r0, 4, %at3;
    ld.global.b32 %r0, [%at0]; ld.global.b32 %r1, [%at1];
    add.s32 %r2, %r0, %r1; st.global.b32 [%at2], %r2;
    sub.s32 %r2, %r0, %r1; st.global.b32 [%at3], %r2;
    ret;
}"""


def test_a_kernel_may_have_several_results_and_write_over_an_operand():
    a, b = np.random.default_rng(0).integers(1000, size=(2, 1024), dtype=np.int32)
    results = [jax.ShapeDtypeStruct(a.shape, a.dtype)] * 2
    kernel = Compiled("both", _SUM_AND_DIFFERENCE, 1, 1024, results, aliases=((0, 1),))
    both = jax.jit(lambda *ab: driver.launch(cuda.DRIVER, kernel, *ab))
    np.testing.assert_array_equal(both(a, b), [a + b, a - b])
    assert "output_to_operand_aliasing={{1}: (0" in both.lower(a, b).compile().as_text()


class TestFirstUse:
    """A kernel stays loaded, so a test that needs its load to fail has a format of its own."""

    @pytest.fixture(autouse=True)
    def _as_if_new(self, monkeypatch):
        monkeypatch.setattr(first_use, "_passed", set())
        monkeypatch.setattr(backend, "_disabled", {})
        jax.clear_caches()
        yield
        mock_cuda.inject(None)

    @staticmethod
    def product(format="q4_0"):
        """Gives a function that multiplies, checks the result and returns the backend's name."""
        (w, dense), x = weights((40, 64), format), jax.device_put(normal(2, 64))

        def multiply():
            y = qjax.qmatmul(x, w)
            with jax.transfer_guard("allow"):
                assert_close(y, np.asarray(x) @ dense.T, DEFAULT)
            return qjax.explain(x, w).backend

        return multiply

    def test_a_transfer_guard_is_no_fault(self, request):
        multiply = self.product()
        request.addfinalizer(lambda: jax.config.update("jax_transfer_guard", "allow"))
        jax.config.update("jax_transfer_guard", "disallow_explicit")
        assert multiply() == "gpu"

    def test_a_full_pool_is_no_fault(self):
        multiply, ballast = self.product(), []
        room_for_the_product = jnp.empty(64 << 10, jnp.uint8)
        gc.collect()
        mock_cuda.inject("no_memory")  # So the pool cannot grow.
        while size := CARDS[0].memory_stats()["largest_free_block_bytes"]:
            ballast.append(jnp.empty(size, jnp.uint8).block_until_ready())
        room_for_the_product.delete()
        with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
            multiply()
        ballast.clear()
        mock_cuda.inject(None)
        assert multiply() == "gpu"

    def test_no_memory_for_the_module_is_no_fault(self, events):
        multiply = self.product("q8_0")
        mock_cuda.inject("no_memory")
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*could not load"):
            multiply()
        mock_cuda.inject(None)
        assert multiply() == "gpu" and len(events("load")) == 2

    @pytest.mark.parametrize(
        ("fault", "format", "words"),
        [
            ("invalid_ptx", "q4_1", "could not load qmatmul_q4_1.*CUDA_ERROR_INVALID_PTX"),
            ("no_resources", "q4_0", "could not launch qmatmul_q4_0.*OUT_OF_RESOURCES"),
            ("wrong_values", "q4_0", "values wrong"),
        ],
    )
    def test_after_a_fault_that_the_driver_survives_xla_runs(self, fault, format, words):
        multiply = self.product(format)
        mock_cuda.inject(fault)
        with pytest.warns(RuntimeWarning, match=f"from now on.*{words}.*driver for CUDA 13.1,"):
            assert multiply() == "xla"
