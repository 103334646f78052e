"""The xla backend: its chunks and steps, its memory, and what it asks of a plugin."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from benchmarks.gpu.metal import work_of
from qjax import Config
from qjax._compat.lookup import warn_once
from qjax._tuning.search import Search, Trial
from qjax.lowering import dispatch, tuned, xla
from qjax.lowering.backend import Device
from qjax.testing import assert_parity, random_qarray
from tests.support.backends import (
    APPLE,
    FORMATS,
    H100,
    HARD_VALUES,
    METALJAX,
    normal,
    one_quick,
    problem_for,
    simulate,
    some_quick,
    weights_like,
)

CPU, GRAFT = Device("cpu"), Device("mtl")
DOT = Config(algorithm="dot")
W = random_qarray("q4_k", (40, 256))

# What the Metal plugins run.
ALLOWED_OPS = {
    *("abs", "add", "divide", "maximum", "minimum", "multiply", "negate", "remainder", "subtract"),
    *("and", "not", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("bitcast_convert", "clamp", "compare", "convert", "round_nearest_even", "select", "sign"),
    *("broadcast_in_dim", "concatenate", "constant", "iota", "pad", "reshape", "transpose"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "slice"),
    *("dot_general", "reduce", "return", "while"),
    *("custom_call", "optimization_barrier"),
}
ALLOWED_TYPES = {"i1", "ui8", "ui16", "i32", "ui32", "f16", "bf16", "f32"}


@pytest.mark.parametrize("device", [CPU, APPLE], ids=lambda device: device.platform)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("subgroup_size", some_quick([None, 8, 16, 32, 64], [None, 8]))
def test_chunks_that_divide_neither_axis(subgroup_size, transposed, device):
    w = random_qarray("q5_1", (75, 17 * 32))
    dense = np.asarray(qjax.dequantize(w))
    dense = dense.T if transposed else dense
    x = normal(3, dense.shape[1])
    algorithm = "elementwise" if device is CPU and subgroup_size in (8, 32) else "dot"
    config = Config(algorithm=algorithm, block_n=48, block_k=96, subgroup_size=subgroup_size)
    assert_parity(simulate("xla", device, x, w, config=config, transposed=transposed), x, dense)


@pytest.mark.parametrize("format", one_quick(FORMATS))
def test_the_step_that_a_gpu_fuses(format):
    for case in HARD_VALUES:
        x, w = case.make(format)
        x = np.asarray(x)[[0, 1, 2, -1]]
        assert_parity(simulate("xla", H100, x, w), x, w)


@pytest.mark.parametrize("format", one_quick(FORMATS))
def test_the_step_in_few_operations(format):
    for case in HARD_VALUES:
        x, w = case.make(format)
        assert_parity(simulate("xla", APPLE, x, w, config=DOT), x, w)


@pytest.mark.parametrize("device", [H100, GRAFT], ids=lambda device: device.platform)
def test_a_gpu_multiplies_in_bfloat16_unless_asked_for_more(device):
    x, w = normal(16, 256), random_qarray("q4_k", (80, 256))
    assert assert_parity(simulate("xla", device, x, w), x, w, tolerance=5e-5) > 1e-7
    assert_parity(simulate("xla", device, x, w, precision="highest"), x, w, tolerance=1e-10)


@pytest.mark.parametrize(
    ("config", "most_at_once", "matrices"),
    [(Config(block_n=32, block_k=64), 9, 3), (DOT, 9, 3), (DOT, 2, 4), (DOT, 2, 1)],
    ids=["in chunks", "all at once", "two at a time", "one for all"],
)
def test_groups_read_their_own_matrices(config, most_at_once, matrices, monkeypatch):
    monkeypatch.setattr(xla, "_MOST_AT_ONCE", most_at_once * 48 * 96)
    x, w = normal(5, 2, 77), random_qarray("int4", (matrices, 40, 77))
    y = simulate("xla", APPLE, x, w, ids=[1, -1, 0, 99, 1], config=config)
    for group, matrix in (0, 1), (2, 0), (3, 99), (4, 1):
        dense = np.asarray(qjax.dequantize(w))[min(matrix, matrices - 1)]
        assert_parity(y[group], x[group], dense)


@pytest.mark.parametrize("device", [CPU, METALJAX, GRAFT], ids=lambda device: device.platform)
@pytest.mark.parametrize("config", [None, Config(block_n=16, block_k=32)], ids=str)
def test_x64_with_codes_that_it_widens(device, config, monkeypatch):
    monkeypatch.setattr(qjax.formats.registry, "_FORMATS", {})
    format = qjax.formats.Format(
        name="pairs",
        block_size=32,
        fields=[qjax.formats.Field("which", qjax.formats.packed(byte=0, count=8, bits=1))],
        decode=lambda f: qjax.formats.Terms(jnp.where(f.which == 1, 0x00020002, 0x02000200)),
        max_code=2,
    )
    raw, x = np.random.default_rng(0).integers(256, size=(48, 2), dtype=np.uint8), normal(8, 64)
    which = np.unpackbits(raw, axis=1, bitorder="little")[..., np.newaxis]
    dense = np.where(which, [2, 0, 2, 0], [0, 2, 0, 2]).reshape(48, 64)
    with jax.enable_x64():
        w = qjax.from_bytes(raw, format, shape=dense.shape)
        assert_parity(simulate("xla", device, x, w, config=config, precision="highest"), x, dense)


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("format", "n", "k"), [("q4_0", 16 * 257, 4096), ("q6_k", 16, 65536), ("q5_0", 576, 576)]
)
def test_temporaries_for_one_row(format, n, k):
    x, stack = jax.ShapeDtypeStruct((1, k), jnp.float32), weights_like(format, 4, n, k)
    size = temporaries(lambda x, w, i: qjax.qmatmul(x, w[i], backend="xla"), x, stack, 1)
    assert size < 0.05 * 4 * n * k


def test_temporaries_of_the_gradient():
    def loss(x, w):
        return jnp.sum(qjax.qmatmul(x, w, backend="xla") ** 2)

    x, w = jax.ShapeDtypeStruct((64, 4096), jnp.float32), weights_like("q4_k", 4096, 4096)
    assert temporaries(jax.grad(loss), x, w) < 0.25 * 4 * w.size


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config(block_n=24), "block_n to be a multiple of 16"),
        (Config(block_k=32), "block_k to be a multiple of 256"),
        (Config(subgroup_size=24), "subgroup_size to be a power of two"),
    ],
)
def test_bad_sizes_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        qjax.explain(normal(1, 256), weights_like("q4_k", 32, 256), backend="xla", config=config)


def types_in(text):
    return set(re.findall(r"tensor<(?:\d+x)*(\w+)>", text)) - {"index"}  # Of a call's layouts.


def foreign_to_metal(function, *arguments):
    """The operations and types that `function` needs and a Metal plugin lacks."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("mps",)).as_text()
    ops = set(re.findall(r"\b(?:stablehlo|chlo)\.(\w+)\b(?!<)", text))
    assert {"convert", "return"} & ops
    dots = re.findall(r"dot_general.*: (.*)", text)
    mixed = {dot for dot in dots if types_in(dot) != {"f32"}}
    return (ops - ALLOWED_OPS) | (types_in(text) - ALLOWED_TYPES) | mixed


@pytest.mark.parametrize("format", FORMATS)
def test_metal_has_all_that_is_lowered_for_it(format):
    def everything(x, w, indices):
        y, backward = jax.vjp(lambda x: qjax.qmatmul(x, w, activations="int8"), x)
        by_lanes = qjax.qmatmul(x[:1], w, config=Config(subgroup_size=32))
        return y, backward(y), by_lanes, qjax.take(w, indices)

    x = jax.ShapeDtypeStruct((9, 768), jnp.bfloat16)
    indices = jax.ShapeDtypeStruct((5,), jnp.int32)
    assert not foreign_to_metal(everything, x, weights_like(format, 100, 768), indices)


def test_the_metal_check_sees_what_it_should():
    def product(x):
        return jnp.matmul(x, jnp.sin(x), preferred_element_type=jnp.float32).astype(jnp.int4)

    found = foreign_to_metal(product, jax.ShapeDtypeStruct((8, 8), jnp.bfloat16))
    assert len(found) == 3 and {"sine", "i4"} < found


def rows(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def with_gradient(x, w, **options):
    y, pull_back = jax.vjp(lambda x: qjax.qmatmul(x, w, **options), x)
    return y, pull_back(y)


@pytest.mark.parametrize("platform", ["mps", "metal"])
class TestOnMlx:
    @pytest.mark.parametrize("config", [None, Config(subgroup_size=64)], ids=str)
    @pytest.mark.parametrize("m", [1, 300])
    @pytest.mark.parametrize(("n", "k"), [(576, 576), (8192, 8192), (16385, 4064)])
    def test_up_to_2_to_the_26_weights_take_no_loop(self, platform, n, k, m, config):
        product = functools.partial(with_gradient, config=config)
        work = work_of(platform, product, rows(m, k), weights_like("q5_0", n, k))
        assert work.iterations == 0 and work.operations < 50 and work.largest < 1.01 * n * k

    def test_a_view_and_experts_take_none(self, platform):
        def products(x, stack, ids):
            return qjax.qmatmul(x, stack[ids[0, 0]]), qjax.gather_qmatmul(x, stack, ids)

        ids = jax.ShapeDtypeStruct((2, 4), jnp.int32)
        work = work_of(platform, products, rows(2, 2048), weights_like("q6_k", 64, 768, 2048), ids)
        assert work.iterations == 0 and work.largest == 8 * 768 * 2048

    def test_many_tokens_take_no_more_memory(self, platform):
        experts, ids = (
            weights_like("q6_k", 8, 2048, 4096),
            jax.ShapeDtypeStruct((512, 2), jnp.int32),
        )
        work = work_of(platform, qjax.gather_qmatmul, rows(512, 4096), experts, ids)
        assert work.iterations < 8 and work.largest == 2**26

    def test_the_tuner_keeps_to_the_limit(self, platform):
        configs = xla.candidates(problem_for("q4_k", 1, 128256, 4096), Device(platform))
        assert 2**25 < max(c.block_n * (c.block_k or 4096) for c in configs) <= 1.07 * 2**26

    @pytest.mark.parametrize(
        "shape", [(8192, 8704 + 32), (262144, 4096), (16, 1 << 24), (64, 4096, 4096)], ids=str
    )
    def test_more_weights_take_few_trips_and_no_more_memory(self, platform, shape):
        x, w = rows(*shape[:-2], 1, shape[-1]), weights_like("q4_0", *shape)
        work = work_of(platform, functools.partial(qjax.qmatmul, config=DOT), x, w)
        assert 0 < work.iterations <= 2 * w.size / 2**26 and work.largest <= 1.07 * 2**26

    def test_the_fused_product_keeps_to_the_limit_too(self, platform):
        work = work_of(platform, qjax.qmatmul, rows(1, 4096), weights_like("q5_0", 262144, 4096))
        assert 2**25 < work.largest <= 1.07 * 2**26

    @pytest.mark.parametrize("config", [None, Config(subgroup_size=8)], ids=str)
    def test_an_export_may_leave_the_rows_open(self, platform, config):
        product = jax.jit(functools.partial(qjax.qmatmul, config=config))
        x = rows(*jax.export.symbolic_shape("m, 256"))
        exported = jax.export.export(product, platforms=[platform, "mtl", "cpu"])(x, W)
        assert_parity(exported.call(normal(3, 256), W), normal(3, 256), W)


@pytest.mark.parametrize("m", [1, 4, 256])
def test_jax_graft_gets_what_cuda_gets(m):
    traced = jax.jit(functools.partial(with_gradient, backend="xla")).trace(
        rows(m, 4096), weights_like("q4_k", 4096, 4096)
    )
    on_metal, on_cuda = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("mtl", "cuda"))
    assert on_metal == on_cuda and "bf16" in on_metal


@pytest.mark.filterwarnings("error")
def test_a_metal_tuning_result_from_the_first_release_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("QJAX_CACHE_DIR", str(tmp_path))
    problem, winner = problem_for("q4_0", 1, 4096, 4096), tuned.Choice("xla", Config(block_n=128))
    trials = Trial(tuned.Choice("xla", Config()), 2e-3, 0.5), Trial(winner, 1e-3, 0.5)
    qjax.TuningResult({tuned.key_of(problem, APPLE, None): Search(trials, 1)}).apply()
    assert dispatch.plan(problem, APPLE, None, None, tuning=True).config.block_n == 128

    (entry,) = tmp_path.rglob("*.json")
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"rival": None}))
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="an earlier default"):
        assert dispatch.plan(problem, APPLE, None, None, tuning=True).config.block_n == 4096
