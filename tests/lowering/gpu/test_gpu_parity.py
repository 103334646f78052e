"""The `gpu` backend's own code, executed: the promised numerics and the hard inputs."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import Config
from qjax.lowering.backend import Device
from qjax.lowering.gpu import chunks
from qjax.testing import assert_parity, nmse, random_qarray
from tests.lowering.test_parity import dense, nth
from tests.support import emulator, operands
from tests.support.backends import (
    A100,
    FORMATS,
    H100,
    HARD_SHAPES,
    HARD_VALUES,
    MI300,
    RADEON,
    RDNA2,
    RDNA4,
    VARIED,
    described,
    needs_linker,
)
from tests.support.fake_gpu import emulated
from tests.support.operands import normal

slow = pytest.mark.slow
PRECISE, DEFAULT, INT8 = 1e-10, 5e-5, 1e-4  # The NMSE that a GPU promises.
MODES = (None, "int8")
ROWS = (1, 8, 33)  # A thread to a tile, a lane group to a tile, and several tiles.
MANY_ROWS = list(itertools.product(ROWS[1:], MODES))
QUICK = ("q5_0", 1, None), ("iq4_nl", 1, "int8"), ("q4_k", 8, None)
multiply = functools.partial(qjax.qmatmul, preferred_element_type=jnp.float32)


def param(*values, plain, marks=()):
    name = "-".join(str(getattr(v, "kind", getattr(v, "__name__", v))) for v in values)
    return pytest.param(*values, id=name, marks=[*marks, *[slow] * (not plain)])


def tolerance_for(activations=None, precision=None, **_):
    return INT8 if activations == "int8" else PRECISE if precision else DEFAULT


@functools.lru_cache(maxsize=2)
def hard_weights(format, n):
    """A matrix for each hard value, as one stack with a ragged N, and what they stand for."""
    ws = [dataclasses.replace(case, n=n).make(format)[1] for case in HARD_VALUES]
    return qjax.stack(ws), [dense(w) for w in ws]


@np.errstate(invalid="ignore")
def cost_of_rounding(x, weights, block_size):
    """The NMSE of an exact product with x rounded to int8, by blocks."""
    x, weights = (np.nan_to_num(np.float64(a), posinf=0, neginf=0) for a in (x, weights))
    blocks = x.reshape(-1, block_size)
    step = abs(blocks).max(axis=1, keepdims=True) / 127
    rounded = np.rint(blocks / np.where(step, step, 1)) * step
    return nmse(rounded.reshape(x.shape) @ weights.T, x @ weights.T)


def check_hard_values(format, m, dtype=jnp.float32, **options):
    """Each hard value is a group of one call."""
    # The NMSE is checked from 1,024 finite outputs on, and some cases spoil a row of x or of w.
    w, weights = hard_weights(format, n=max(147, 1100 // m | 1))
    x = [dataclasses.replace(case, m=m, n=1).make(format, dtype=dtype)[0] for case in HARD_VALUES]
    assert qjax.explain(x[0], w[0], **options).backend == "gpu"
    y = np.asarray(multiply(np.stack(x), w, **options))
    activations = options.get("activations")
    for case, result, rows, matrix in zip(HARD_VALUES, y, x, weights, strict=True):
        tolerance = tolerance_for(**options)
        if activations and rows.size < 1024:  # For so few values, int8 has no promise.
            tolerance = max(tolerance, 1.1 * cost_of_rounding(rows, matrix, w.format.block_size))
        try:
            assert_parity(result, rows, matrix, activations, tolerance=tolerance)
        except AssertionError as error:
            error.add_note(f"The input is {case.name!r}.")
            raise


def check_gradient(w, weights, m, **options):
    x, dy = normal(m, w.shape[1]), normal(m, len(w), seed=2)
    (dx,) = jax.jit(lambda w: jax.vjp(lambda x: multiply(x, w, **options), x)[1](dy))(w)
    assert_parity(np.asarray(dx), dy, weights.T, tolerance=tolerance_for(**options))


@pytest.fixture(scope="class")
def _h100():
    with emulated(H100):
        yield


@pytest.mark.usefixtures("_h100")
class TestNvidia:
    @pytest.mark.parametrize(
        ("format", "m", "activations"),
        [
            param(format, m, mode, plain=(format, m, mode) in QUICK)
            for turn, format in enumerate(FORMATS)
            for m, mode in itertools.product(ROWS, MODES)
            # From five rows on, both modes take the same microkernel.
            if m == 1 or format in ("q5_0", "q4_k") or (m, mode) == nth(MANY_ROWS, turn)
        ],
    )
    def test_hard_values(self, format, m, activations):
        check_hard_values(format, m, activations=activations)

    @pytest.mark.parametrize("format", [param(name, plain=name == "q5_1") for name in VARIED])
    def test_one_row_with_enough_outputs_for_the_nmse(self, format):
        w = random_qarray(format, (1025, 17 * qjax.formats.registry.find(format).block_size))
        x = normal(1, w.shape[1])
        for activations in MODES:
            y = np.asarray(multiply(x, w, activations=activations))
            assert_parity(y, x, dense(w), activations, tolerance=tolerance_for(activations))

    @pytest.mark.parametrize(
        ("format", "m", "activations"),
        [
            param(name, *nth([(1, None), (9, None), (2, "int8")], turn), plain=name == "q8_0")
            for turn, name in enumerate(VARIED)
        ],
    )
    def test_a_loop_of_many_iterations(self, format, m, activations):
        w = random_qarray(format, (40, 11 * 256))
        x = normal(m, w.shape[1])
        y = np.asarray(multiply(x, w, activations=activations, config=Config(split_k=1)))
        assert_parity(y, x, dense(w), activations, tolerance=tolerance_for(activations))

    @pytest.mark.parametrize("format", [param(name, plain=name == "q4_1") for name in FORMATS])
    def test_the_gradient_and_highest_precision(self, format):
        (case,) = (case for case in HARD_VALUES if case.name == "w_unequal_scales")
        _, w = case.make(format)
        check_gradient(w, dense(w), 33)
        check_hard_values(format, 2, precision="highest")

    @pytest.mark.parametrize(
        ("case", "format", "activations"),
        [
            param(case, nth(VARIED, turn), nth(MODES, turn // 2), plain=case.name in ("n_1", "m_3"))
            for turn, case in enumerate(HARD_SHAPES)
        ],
    )
    def test_hard_shapes(self, case, format, activations):
        x, w = case.make(format)
        y = np.asarray(multiply(x, w, activations=activations))
        assert_parity(y, x, dense(w), activations, tolerance=tolerance_for(activations))

    @slow
    @pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
    @pytest.mark.parametrize("m", [3, 9])
    def test_half_precision_x(self, dtype, m):
        check_hard_values("q4_1", m, dtype)

    @pytest.mark.parametrize(
        ("format", "options"),
        [
            param("q5_0", {}, plain=True),
            param("q4_k", {"precision": "highest"}, plain=False),
            param("iq2_xs", {"activations": "int8"}, plain=False),
        ],
    )
    def test_many_rows_go_by_chunks(self, format, options):
        w, weights = operands.weights((300, 512), format)
        x = normal(130, 512)
        assert qjax.explain(x, w, **options).config.split_k is None
        y = np.asarray(multiply(x, w, **options))
        assert_parity(y, x, weights, options.get("activations"), tolerance=tolerance_for(**options))
        check_gradient(w, weights, 130, **options)

    @slow
    def test_hard_values_by_chunks(self):
        for case in HARD_VALUES:
            x, w = dataclasses.replace(case, m=129).make("q4_1")
            assert_parity(np.asarray(multiply(x, w)), x, dense(w), tolerance=DEFAULT)

    @pytest.mark.parametrize(
        ("tokens", "format", "activations"),
        [param(2, "mxfp4", "int8", plain=True), param(40, "q4_k", None, plain=False)],
    )
    def test_experts_and_their_gradient(self, tokens, format, activations):
        experts, weights = operands.weights((6, 40, 256), format)
        ids = np.random.default_rng(0).integers(0, 6, (tokens, 2))
        ids[0] = -1, 99
        x, dy = normal(tokens, 256), normal(tokens, 2, 40, seed=2)
        y, pull_back = jax.vjp(
            lambda x: qjax.gather_qmatmul(x, experts, ids, activations=activations), x
        )
        operands.assert_close(y, operands.routed(x, weights, ids), tolerance_for(activations))
        chosen = np.where(ids[..., None, None] < 6, weights[ids % 6], 0)
        operands.assert_close(pull_back(dy)[0], np.einsum("tun,tunk->tk", dy, chosen), DEFAULT)

    @pytest.mark.parametrize("slots", [param(1, plain=True), param(2, plain=False)])
    def test_experts_with_many_tokens_are_decoded_once(self, slots, monkeypatch):
        monkeypatch.setattr(chunks, "_LARGEST", slots * 128 * 64)
        experts, weights = operands.weights((4, 128, 64), "q5_0")
        ids = np.random.default_rng(0).choice(4, (600, 2), p=[0.6, 0.3, 0, 0.1])
        x, dy = normal(600, 64), normal(600, 2, 128, seed=2)
        decoded, run = [], emulator.run

        def watched(ptx, blocks, threads, buffers):
            decoded.extend(id for id in buffers[0].view(np.int32) if id >= 0)
            run(ptx, blocks, threads, buffers)

        monkeypatch.setattr(emulator, "run", watched)
        y, pull_back = jax.vjp(lambda x: qjax.gather_qmatmul(x, experts, ids), x)
        operands.assert_close(y, operands.routed(x, weights, ids), DEFAULT)
        # Where two slots meet, both may need the same expert.
        assert set(decoded) == {0, 1, 3} and len(decoded) <= 3 + slots - 1
        operands.assert_close(
            pull_back(dy)[0], np.einsum("tun,tunk->tk", dy, weights[ids]), DEFAULT
        )

    @pytest.mark.parametrize("parts", [param(3, plain=True), param(17, plain=False)])
    def test_a_matrix_of_several_chunks(self, parts, monkeypatch):
        monkeypatch.setattr(chunks, "_LARGEST", 128 * 96)
        w, weights = operands.weights((128 * parts - 20, 96), "q4_0")
        x = normal(130, 96).astype(jnp.bfloat16)
        operands.assert_close(qjax.qmatmul(x, w), np.float64(x) @ weights.T, DEFAULT)
        check_gradient(w, weights, 3)

    @pytest.mark.parametrize("seed", [param(seed, plain=seed < 2) for seed in range(16)])
    def test_any_shape_with_any_sizes(self, seed):
        """Edges of x and of w, and sums that leave some threads fewer blocks than others."""
        rng = np.random.default_rng(seed)
        m, n = int(rng.choice([1, 2, 3, 7, 19, 32, 45])), int(rng.integers(1, 200))
        format, activations = nth(("q4_0", "q5_1", "iq4_nl"), seed), nth(MODES, seed // 3)
        w, weights = operands.weights((n, 32 * int(rng.integers(1, 80))), format)
        sizes = {"block_n": 200, "block_k": 200, "split_k": 4, "num_warps": 17, "num_stages": 3}
        config = Config(
            **{k: int(rng.integers(1, most)) for k, most in sizes.items() if rng.random() < 0.6}
        )
        x = normal(m, w.shape[1]).astype(nth((jnp.bfloat16, jnp.float16, jnp.float32), seed // 2))
        y = qjax.qmatmul(x, w, activations=activations, config=config)
        assert y.dtype == x.dtype
        operands.assert_close(y, np.float64(x) @ weights.T, 2 * tolerance_for(activations))

    def test_a_scan_over_a_stack(self):
        stack, weights = operands.weights((3, 64, 64), "q8_0")
        x = normal(2, 64)
        y = jax.lax.map(lambda i: multiply(x, stack[i]), jnp.arange(3))
        operands.assert_close(y, x @ weights.mT, DEFAULT)

    @pytest.mark.parametrize("m", [1, 9])
    def test_a_sum_cut_unevenly_is_right_and_repeats_to_the_bit(self, m):
        w, weights = operands.weights((40, 43 * 32), "q5_1")
        x = normal(m, 43 * 32)
        y, again = (multiply(x, w, config=Config(split_k=8)) for _ in range(2))
        operands.assert_close(y, x @ weights.T, DEFAULT)
        np.testing.assert_array_equal(y, again)

    @pytest.mark.parametrize(
        ("m", "config"),
        [
            param(16, Config(num_warps=4, num_stages=3), plain=True),
            param(70, Config(algorithm="dequantize", block_n=128), plain=True),
            param(3, Config(block_n=48, block_k=96, subgroup_size=8), plain=False),
            param(9, Config(block_m=16, block_n=16, split_k=1000, num_warps=16), plain=False),
            param(5, Config(block_m=1, block_n=512, block_k=512, subgroup_size=128), plain=False),
        ],
    )
    def test_sizes_are_hints(self, m, config):
        w, weights = operands.weights((200, 192), "q4_0")
        x = normal(m, 192)
        assert qjax.explain(x, w, config=config).backend == "gpu"
        operands.assert_close(multiply(x, w, config=config), x @ weights.T, DEFAULT)

    def test_with_64_bit_types(self):
        w, weights = operands.weights((130, 64), "q4_1")
        with jax.enable_x64(True):
            for m, activations in (1, "int8"), (5, None), (130, None):
                x = normal(m, 64)
                y = multiply(x, w, activations=activations)
                operands.assert_close(y, x @ weights.T, tolerance_for(activations))


@needs_linker
@pytest.mark.parametrize(
    ("device", "subgroup_size", "format", "m", "activations"),
    [
        param(device, size, format, m, mode, plain=(format, m, mode, offset) == (*QUICK[1], 0))
        for turn, format in enumerate(FORMATS)
        for offset, (device, size) in enumerate(
            [(MI300, 64), (RADEON, 32), (RDNA4, 32), (RDNA2, 64)]
        )
        for m, mode in itertools.product((1, 9), MODES)
        # Each format with floats and with int8, and the cards by turns.
        if (format in ("iq4_nl", "q5_1") and offset < 3)
        or (m, mode, offset)
        in [(nth((1, 9), turn // 4), None, turn % 4), (1, "int8", (turn + 1) % 4)]
    ],
)
def test_amd_on_hard_values(device, subgroup_size, format, m, activations):
    with emulated(device) as hip:
        check_hard_values(
            format, m, activations=activations, config=Config(subgroup_size=subgroup_size)
        )
    assert hip.log[-1][0] == "launch"


@slow
@needs_linker
@pytest.mark.parametrize("device", [MI300, RADEON, RDNA4], ids=lambda device: device.kind)
@pytest.mark.parametrize("format", ["q4_k", "iq4_nl"])
def test_amd_with_many_rows_and_the_gradient(device, format):
    w, weights = operands.weights((300, 512), format)
    with emulated(device):
        for m in 33, 130:
            x = normal(m, 512)
            assert_parity(np.asarray(multiply(x, w)), x, weights, tolerance=DEFAULT)
        check_gradient(w, weights, 3)


@pytest.mark.parametrize(
    ("device", "instruction"),
    [
        param(H100, "cvt.rn.f16x2.e4m3x2", plain=True),
        param(A100, None, plain=False),
        param(MI300, None, plain=False, marks=[needs_linker]),
        param(Device("rocm", "gfx950"), "v_cvt_pk_f32_fp8", plain=False, marks=[needs_linker]),
        param(RDNA4, "v_cvt_pk_f32_fp8", plain=False, marks=[needs_linker]),
    ],
)
def test_every_float8_is_exact(device, instruction, tmp_path, monkeypatch):
    """By the card's own conversion, if it has one for this float."""
    floats = np.zeros((256, 32), np.uint8)
    floats[np.arange(256), np.arange(256) % 5] = np.arange(256)
    floats = floats.view(jnp.float8_e4m3fn)
    w = qjax.from_fields("fp8_e4m3", {"codes": floats.view(np.uint8), "scale": np.ones((256, 1))})
    x = np.ones((5, 32), np.float32)
    for options in {}, {"precision": "highest"}, {"config": Config(algorithm="dequantize")}:
        with emulated(device):
            np.testing.assert_array_equal(multiply(x, w, **options)[4], np.float32(floats).sum(1))
        with monkeypatch.context() as patch, described(device):
            patch.setenv("QJAX_DUMP_DIR", str(tmp_path))
            traced = jax.jit(functools.partial(multiply, **options)).trace(x, w)
            traced.lower(lowering_platforms=(device.platform,))
    listings = [file.read_text() for file in tmp_path.iterdir() if file.suffix != ".ll"]
    found = [re.search(r"cvt\S+e4m3\w*|v_cvt_pk_f32_fp8", listing) for listing in listings]
    assert [each and each[0] for each in found] == [instruction] * 3


@pytest.mark.parametrize(
    ("format", "m", "subgroup_size"),
    [
        param("q5_1", 9, 32, plain=True),
        *(
            param(name, nth((1, 9), i), nth((32, 64), i // 2), plain=False)
            for i, name in enumerate(VARIED)
        ),
    ],
)
def test_the_interpreter_runs_the_tensor_core_microkernel(format, m, subgroup_size):
    w = random_qarray(format, (40, 512))
    x, config = normal(m, 512), Config(algorithm="fused", subgroup_size=subgroup_size, split_k=2)
    y = multiply(x, w, backend="interpret", config=config)
    # Only x is rounded, which no other microkernel does. Sums of biased levels lose a few bits.
    operands.assert_close(y, np.float64(x.astype(jnp.bfloat16)) @ dense(w).T, 1e-8)
