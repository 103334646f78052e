"""MLX's fused product, by the counters of the real metaljax, and by jax-mps's own Python.

These need what `.ci/metal` sets up. Later versions of metaljax keep no counters in Python.
"""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import mlir

import qjax
from benchmarks.support import real_model
from qjax import Config
from qjax._cli import main
from qjax.formats import registry
from qjax.lowering import backend, first_use
from qjax.testing import assert_parity, random_qarray
from tests.support import oracle, own_formats
from tests.support.backends import FORMATS, normal

qmm = pytest.importorskip("metaljax.qmm", reason="needs metaljax 0.11.3, as .ci/metal has")

import mlx.core as mx  # noqa: E402

from benchmarks.gpu import metal_bytes  # noqa: E402
from benchmarks.support.mlx_plugins import as_jax_mps  # noqa: E402

AFFINE = (
    *(f"affine4_g{size}{zero}_f16" for size in (32, 64, 128) for zero in ("", "_zero")),
    *("affine8_g64_zero_f16", "affine3_g64_offset_bf16", "affine2_row_zero_f32"),
)
MUST_FUSE = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q5_k", "iq4_xs", "mxfp4", *AFFINE)
ALL = tuple(dict.fromkeys((*FORMATS, *AFFINE, *own_formats.NAMES)))
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    monkeypatch.setattr(registry, "_FORMATS", {**registry._FORMATS})


@pytest.fixture
def fused_calls(monkeypatch):
    """The options of each call of MLX's fused product."""
    calls = []

    def record(*operands, multiply=mx.quantized_matmul, **options):
        calls.append(options)
        return multiply(*operands, **options)

    monkeypatch.setattr(mx, "quantized_matmul", record)
    return calls


def weights(format, *shape):
    if format in own_formats.NAMES:
        return own_formats.weights(format, *shape)
    w = random_qarray(format, shape)
    if w.format.row_fields and format not in oracle.FLOATS:  # The oracle lacks these.
        with jax.default_device("cpu"):
            return w, np.asarray(qjax.dequantize(random_qarray(format, shape)))
    return w, oracle.dequantize(qjax.to_bytes(w), format)


def counted(function, *operands, calls=3):
    """The result, and how many products metaljax matched, repacked and gave up in a few calls."""
    compiled = jax.jit(function).lower(*operands).compile()  # Which runs any check on first use.
    qmm.reset_stats()
    for _ in range(calls):
        y = np.asarray(compiled(*operands))
    return y, tuple(qmm.stats()[name] for name in ("recognized", "packs", "fallbacks"))


ONCE, NEVER = (1, 1, 0), (0, 0, 0)


@pytest.mark.parametrize("format", ALL)
def test_metaljax_fuses_what_explain_says(format):
    x, (w, dense) = normal(1, 512), weights(format, 40, 512)
    explanation = qjax.explain(x, w)
    is_fused = explanation.config.algorithm == "fused"
    assert is_fused or format not in (*MUST_FUSE, *own_formats.NAMES)
    assert ("\nfused: " if is_fused else f"dense product, since {format}") in repr(explanation)
    y, counts = counted(qjax.qmatmul, x, w)
    assert counts == (ONCE if is_fused else NEVER)
    assert_parity(y, x, dense, precision="highest")


def in_a_while_loop(x, stack):
    start = jnp.zeros((len(x), 40))
    return lax.fori_loop(0, (x == x).all().astype(int), lambda _, y: y + x @ stack[1].T, start)


def layer(x, stack):
    return x @ stack[1].T


@pytest.mark.parametrize("format", ["q5_0", "q4_k"])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(layer, ONCE, id="operator"),
        pytest.param(lambda x, s: qjax.qmatmul(x, s[1], precision="highest"), ONCE, id="highest"),
        pytest.param(lambda x, s: qjax.einsum("mk,nk->mn", x, s[1]), ONCE, id="einsum"),
        pytest.param(qjax.lift(layer), ONCE, id="lift"),
        pytest.param(qjax.lift(jax.jit(layer)), ONCE, id="lift of jit"),
        pytest.param(jax.vmap(layer, (0, None)), ONCE, id="vmap"),
        pytest.param(jax.jit(layer, inline=True), ONCE, id="inlined jit"),
        pytest.param(in_a_while_loop, ONCE, id="while"),
        pytest.param(lambda x, s: jax.jit(layer)(x, s), NEVER, id="nested jit"),
        pytest.param(lambda x, s: lax.map(lambda w: x @ w.T, s)[1], NEVER, id="scan"),
        pytest.param(lambda x, s: x @ s[(x == x).all().astype(int)].T, NEVER, id="traced index"),
        pytest.param(
            lambda x, s: qjax.gather_qmatmul(x, s, np.ones((3, 1), int))[:, 0], NEVER, id="experts"
        ),
        pytest.param(
            lambda x, s: qjax.qmatmul(x, s[1], config=Config(algorithm="dot")), NEVER, id="dot"
        ),
    ],
)
def test_where_metaljax_fuses(function, expected, format):
    x, (stack, dense) = normal(3, 256), weights(format, 3, 40, 256)
    y, counts = counted(function, x, stack)
    assert counts == expected
    assert_parity(y, x, dense[1])


def test_eager_calls_repack_a_matrix_once_and_a_view_never():
    x, (w, _), (stack, _) = normal(2, 96), weights("q4_0", 24, 96), weights("q4_0", 2, 24, 96)
    for matrix in w, stack[1]:  # So that the checks on first use are not counted.
        jax.jit(qjax.qmatmul).lower(x, matrix)
    qmm.reset_stats()
    for _ in range(3):
        jax.block_until_ready((x @ w.T, x @ stack[1].T))
    assert qmm.stats()["packs"] == 1


def test_rounded_activations_are_not_taken_for_weights():
    def model(tokens, table, w):
        return qjax.qmatmul(table[tokens], w, activations="int8")

    table, (w, dense) = normal(4, 64), weights("bf16", 16, 64)
    y, counts = counted(model, np.arange(4), table, w)
    assert counts == NEVER
    assert_parity(y, table, dense, "int8")


@pytest.mark.parametrize("format", ["q4_0", "q4_k"])
def test_a_product_that_metaljax_gives_up_leaves_the_others_working(format):
    x, (w, dense) = normal(1, 256), weights(format, 2, 32, 256)
    both = jax.jit(lambda x, kept, new: jnp.concatenate([x @ kept[1].T, x @ new[1].T], axis=1))
    qmm.reset_stats()
    for _ in range(10):
        y = both(x, w, jax.tree.map(jnp.copy, w))
    assert qmm.stats()["fallbacks"] == 1
    assert_parity(y, x, np.tile(dense[1], (2, 1)))


def test_a_nan_in_one_chunk_leaves_the_others_fused():
    x, raw = normal(1, 64), qjax.to_bytes(random_qarray("q4_1", (48, 64))).copy()
    raw[20, :2] = 0xFF
    w = qjax.from_bytes(raw, "q4_1", shape=(48, 64))
    y, counts = counted(functools.partial(qjax.qmatmul, config=Config(block_n=16)), x, w)
    assert counts == (3, 2, 1)
    assert_parity(y, x, oracle.dequantize(raw, "q4_1"))


def test_metaljax_without_its_matcher(monkeypatch):
    monkeypatch.setattr(qmm, "QMM_ENABLED", False)  # As METALJAX_QMM=0 does.
    x, (w, dense) = normal(7, 256), weights("q5_k", 40, 256)
    y, counts = counted(qjax.qmatmul, x, w)
    assert counts == NEVER
    assert_parity(y, x, dense, precision="highest")


@pytest.mark.parametrize("plugin", metal_bytes.PLUGINS)
@pytest.mark.parametrize("format", ["affine4_g128_zero_f16", "int8"])
def test_mlx_gets_the_configs_group_size(format, plugin, fused_calls):
    x, (w, dense) = normal(2, 256), weights(format, 40, 256)
    with metal_bytes.PLUGINS[plugin]():
        for size in 32, 64, 128:
            assert_parity(qjax.qmatmul(x, w, config=Config(group_size=size)), x, dense)
            assert fused_calls[-1]["group_size"] == size
            assert fused_calls[-1]["bits"] == (8 if format == "int8" else 4)


def test_the_tuner_times_the_fused_product(tmp_path, monkeypatch, fused_calls):
    monkeypatch.setenv("QJAX_CACHE_DIR", str(tmp_path))
    x, (w, _) = normal(8, 2048), weights("affine4_g128_f16", 2048, 2048)
    jax.jit(qjax.qmatmul).lower(x, w)
    fused_calls.clear()
    (search,) = qjax.autotune(qjax.qmatmul, x, w, budget=600, progress=False).searches.values()
    assert [trial.failure for trial in search.trials if trial.failure] == []
    assert {call["group_size"] for call in fused_calls} == {32, 64, 128}
    assert "dot" in {trial.config.config.algorithm for trial in search.trials}


@pytest.mark.parametrize(
    "command",
    [
        ["check"],
        ["bench", "--shape", "64", "256", "--m", "1", "--dtype", "float32"],
    ],
    ids=lambda command: command[0],
)
def test_the_commands_stay_fused(command):
    qmm.reset_stats()
    assert main([*command, "--formats", "q4_0"]) == 0
    # A NaN scale is what metaljax does give up, in each of the three columns of hard values.
    assert qmm.stats()["packs"] and qmm.stats()["fallbacks"] == (3 if command == ["check"] else 0)


def test_llama_fuses_every_product_and_repacks_each_weight_once(monkeypatch, fused_calls):
    monkeypatch.syspath_prepend(EXAMPLES)
    import llama

    path, text = real_model.gguf_path("Q4_0"), "The capital of France is"
    file, vocabulary, _ = llama.open_model(path)
    model = llama.load(file)
    matrices = [w for w in jax.tree.leaves(model.layers, qjax.is_qarray) if qjax.is_qarray(w)]
    matrices.append(model.output)
    for w in {w.format: w for w in matrices}.values():
        for rows in 1, 16:  # So that the checks on first use are not counted.
            jax.jit(qjax.qmatmul).lower(normal(rows, w.shape[1]), w)
    qmm.reset_stats()
    fused_calls.clear()
    generated = b""
    for token in llama.generate(model, vocabulary.encode(text), 10):
        assert len(fused_calls) == len(matrices) == 121
        generated += vocabulary.decode(token)
        fused_calls.clear()
    assert (qmm.stats()["packs"], qmm.stats()["fallbacks"]) == (len(matrices), 0)

    options = f"--model={path}", f"--prompt={text}", "--tokens=10", "--noint8"
    on_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    expected = subprocess.check_output([sys.executable, llama.__file__, *options], env=on_cpu)
    assert generated + b"\n" == expected


@pytest.mark.parametrize("plugin", metal_bytes.PLUGINS)
@pytest.mark.parametrize("format", ["q4_0", "q4_k", "mxfp4"])
def test_the_bytes_moved_fall_fourfold(format, plugin):
    with metal_bytes.PLUGINS[plugin]():
        before, after = (metal_bytes.measure(format, c) for c in (Config(algorithm="dot"), None))
    assert 4096 * 4096 / 2 < after.moved < before.moved / 4 and after.peak < before.peak / 2


@pytest.fixture
def unchecked(monkeypatch):
    """A process in which nothing has been checked or has failed yet."""
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(backend, "_disabled", {})
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("unchecked")
@pytest.mark.filterwarnings("error")
class TestFirstUse:
    @pytest.mark.parametrize("plugin", metal_bytes.PLUGINS)
    def test_wrong_values_fall_back_with_one_warning(self, plugin, monkeypatch):
        def skip_a_row(x, codes, *rest, multiply=mx.quantized_matmul, **options):
            return multiply(x, mx.concatenate([codes[:-1], codes[:1]]), *rest, **options)

        monkeypatch.setattr(mx, "quantized_matmul", skip_a_row)
        x, (w, dense) = normal(1, 256), weights("q5_1", 48, 256)
        with metal_bytes.PLUGINS[plugin]():
            with pytest.warns(RuntimeWarning, match="q5_1 by groups of 32.* values wrong"):
                assert_parity(qjax.qmatmul(x, w, config=Config(group_size=32)), x, dense)
            assert_parity(qjax.qmatmul(x, w), x, dense)
            assert "values wrong" in qjax.explain(x, w).reason

    def test_a_plugin_without_the_call(self):
        x, (w, dense) = normal(9, 256), weights("q4_0", 40, 256)
        with as_jax_mps(has_call=False), pytest.warns(RuntimeWarning, match="failed to run"):
            assert_parity(qjax.qmatmul(x, w), x, dense)

    def test_each_of_mlxs_kernels_is_checked_once(self, fused_calls):
        w, counts = weights("q4_0", 40, 256)[0], []
        for rows in 1, 2, 64, 100:
            jax.jit(qjax.qmatmul).lower(normal(rows, 256), w)
            counts.append(len(fused_calls))
        assert counts == [1, 1, 2, 2]

    def test_it_is_not_disturbed_by_the_callers_options(self, fused_calls):
        x, (w, dense) = jnp.asarray(normal(1, 256)), weights("q4_k", 40, 256)
        mesh = jax.make_mesh((1,), ("all",))
        with jax.set_mesh(mesh), jax.enable_x64(), jax.transfer_guard_host_to_device("disallow"):
            jax.jit(qjax.qmatmul).lower(x, w)
        assert len(fused_calls) == 1
        assert_parity(qjax.qmatmul(x, w), x, dense)


@pytest.fixture(scope="class")
def jax_mps():
    with as_jax_mps(), mock.patch.object(first_use, "_passed", set()):
        yield


@pytest.mark.usefixtures("jax_mps")
class TestJaxMps:
    @pytest.mark.parametrize("format", ALL)
    def test_mlx_multiplies_the_calls_operands_rightly(self, format, fused_calls):
        x, (w, dense) = normal(3, 512), weights(format, 40, 512)
        is_fused = qjax.explain(x, w).config.algorithm == "fused"
        assert is_fused or format not in (*MUST_FUSE, *own_formats.NAMES)
        assert_parity(qjax.qmatmul(x, w), x, dense, precision="highest")
        assert bool(fused_calls) == is_fused

    @pytest.mark.parametrize("format", ["q4_0", "q5_1", "iq4_xs", "affine4_g128_zero_f16"])
    def test_the_call_is_that_of_the_plugins_wrapper(self, format, monkeypatch):
        import jax_mps_ops

        # The plugin registers this for its own platform, which is absent.
        primitive, rule = jax_mps_ops._quantized_matmul_p, jax_mps_ops._quantized_matmul_lowering
        mlir.register_lowering(primitive, rule)
        x, (w, dense), calls = normal(3, 512), weights(format, 48, 512), []

        def record(*operands, multiply=mx.quantized_matmul, **options):
            calls.append((list(map(np.array, operands)), options))
            return multiply(*operands, **options)

        monkeypatch.setattr(mx, "quantized_matmul", record)
        np.asarray(qjax.qmatmul(x, w))
        operands, options = calls[-1]
        wrapper = functools.partial(jax_mps_ops.quantized_matmul, **options)
        assert custom_call_of(qjax.qmatmul, x, w) == custom_call_of(wrapper, *operands)
        # Outside jit, the wrapper computes in plain JAX what it means by these operands.
        with jax.numpy_rank_promotion("allow"):
            assert_parity(wrapper(*operands), x, dense, precision="highest")

    def test_check(self):
        assert main(["check", "--formats", "q5_1", "q4_k", "iq4_xs"]) == 0

    @pytest.mark.parametrize("tokens", [1, 20])
    def test_experts_are_fused(self, tokens, fused_calls):
        x, (experts, dense) = normal(tokens, 256), weights("q4_k", 4, 40, 256)
        ids = np.random.default_rng(0).integers(4, size=(tokens, 2))
        jax.jit(qjax.gather_qmatmul).lower(x, experts, ids)
        fused_calls.clear()
        y = qjax.gather_qmatmul(x, experts, ids)
        assert qjax.testing.nmse(y, np.einsum("tk,tenk->ten", x, dense[ids])) < 1e-10
        assert fused_calls

    def test_a_scan_over_chunks_of_a_stack_is_fused(self, fused_calls):
        x, (stack, dense) = normal(2, 256), weights("q5_0", 3, 75, 256)
        multiply = functools.partial(qjax.qmatmul, x, config=Config(block_n=48))
        ys = lax.map(lambda i: multiply(stack[i]), jnp.arange(3))
        assert qjax.testing.nmse(ys, x @ dense.mT) < 1e-10 and len(fused_calls) > 1


def custom_call_of(function, *operands):
    """The target, options and types of the one custom call that jax-mps would be given."""
    text = jax.jit(function).trace(*operands).lower(lowering_platforms=("mps",)).as_text()
    main = text.split("func.func")[1]
    ((target, attributes, types),) = re.findall(r"custom_call @(\S+)\(.*?\) {(.*)} : (.*)", main)
    (options,) = re.findall(r'backend_config = "(.*?)"', attributes)
    version = re.findall(r"api_version = (\d)", attributes)
    return target, json.loads(options.replace("\\22", '"')), version, types
