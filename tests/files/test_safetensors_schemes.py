"""Each way of quantizing a checkpoint, against its maker's values and against NumPy."""

import functools
import pickle
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from benchmarks.support import checkpoints as make
from benchmarks.support.checkpoints import BF16, E8M0, LAYER, WEIGHT
from qjax.formats.qarray import repack
from qjax.testing import assert_parity
from tests.support import oracle
from tests.support.backends import normal

GIVEN = """
    awq_g128 bnb_fp4 bnb_int8 bnb_nf4_double ct_fp8 ct_int8 ct_nvfp4 ct_w4a16_asym_actorder
    ct_w4a16_w8a16 fp8_block gptoss_mxfp4 gptq_4bit_asym_actorder gptq_4bit_sym gptq_8bit_per_row
    gptq_v2_3bit_2bit mlx_4bit_6bit mlx_mxfp4_8bit
""".split()  # noqa: SIM905
CASES = Path(__file__).parents[3] / "shared" / "cases" / "checkpoints"
needs_cases = pytest.mark.skipif(not CASES.is_dir(), reason="needs ../shared/cases/checkpoints")


def layers_of(case):
    model = qjax.load_safetensors(CASES / case)
    expected = dict(np.load(CASES / case / "expected.npz"))
    assert {name for name in model if qjax.is_qarray(model[name])} == expected.keys()
    return [(model[name], values) for name, values in expected.items()]


@needs_cases
@pytest.mark.parametrize("case", GIVEN)
def test_the_makers_values(case):
    for w, expected in layers_of(case):
        if case == "bnb_int8":  # Its maker divides by 127 last.
            np.testing.assert_array_max_ulp(np.asarray(qjax.dequantize(w)), expected, 2)
        else:
            oracle.assert_same_bits(qjax.dequantize(w), expected)


def case(maker, **options):
    name = "-".join(
        [maker.__name__, *(f"{k}={getattr(v, '__name__', v)}" for k, v in options.items())]
    )
    return pytest.param(functools.partial(maker, **options), id=name)


@pytest.mark.parametrize(
    "maker",
    [
        *(case(make.gptq, n=64, bits=bits, v2=v2) for bits in (2, 3, 4, 8) for v2 in (0, 1)),
        case(make.gptq, bits=3, n=64, desc_act=True),
        case(make.gptq, k=576, group=128, desc_act=True),
        case(make.gptq, k=1056, group=512, dtype=BF16),
        case(make.gptq, k=192, group=48, desc_act=True),
        case(make.gptq, k=104, group=-1, desc_act=True),
        case(make.gptq, group=16, dtype=np.float32),
        case(make.awq),
        case(make.awq, n=136, k=420, group=128),
        case(make.awq, group=-1),
        *(case(make.packed, bits=b, version=v) for b in (3, 5, 7) for v in ("0.13.0", "0.21.0")),
        *(case(make.packed, bits=3, k=30, group=-1, version=v) for v in ("0.13.0", "0.21.0")),
        case(make.packed, k=150, group=64, scattered=True),
        case(make.packed, bits=6, symmetric=True, scattered=True, version="0.13.0"),
        case(make.packed, bits=8, group=-1),
        *(
            case(make.unpacked, type=type, strategy=strategy)
            for type in ("int", "float")
            for strategy in ("tensor", "channel", "group", "block")
        ),
        case(make.unpacked, k=101, symmetric=False, dtype=np.float32),
        case(make.nvfp4),
        case(make.microscaled, bits=4),
        case(make.microscaled, bits=8, k=100),
        case(make.bnb_4bit, nested=True),
        case(make.bnb_4bit, k=104, storage=BF16),
        case(make.bnb_4bit, k=100, block=4096, nested=True),
        *(case(make.mlx, bits=bits) for bits in (2, 3, 5, 6, 8)),
        case(make.mlx, k=128, group=128, dtype=np.float16, experts=(2, 3)),
        case(make.mxfp4),
        case(make.mxfp4, gpt_oss=True),
        case(make.fp8),
        case(make.fp8, n=576, k=384, dtype=E8M0),
        case(make.fp8, block=(64, 96), experts=(2,)),
    ],
)
def test_every_layout(maker, tmp_path, monkeypatch):
    monkeypatch.setattr(repack, "_CHUNK_BYTES", 256)  # So there are many chunks, and threads.
    model = qjax.load_safetensors((made := maker()).save(tmp_path))
    assert list(model) == [WEIGHT] and qjax.is_qarray(w := model[WEIGHT])  # noqa: RUF018
    oracle.assert_same_bits(qjax.dequantize(w), made.decode())


@pytest.mark.slow
@pytest.mark.parametrize(
    "maker",
    [
        case(make.gptq, desc_act=True),
        case(make.gptq, n=64, bits=3, v2=True),
        case(make.gptq, bits=8, group=-1),
        case(make.awq, k=256, group=128),
        case(make.packed, symmetric=True),
        case(make.unpacked, type="int"),
        case(make.unpacked, type="float"),
        case(make.nvfp4),
        case(make.bnb_4bit, nested=True),
        case(make.mlx, bits=6),
        case(make.mxfp4, gpt_oss=True),
        case(make.fp8),
    ],
)
def test_products_with_each_scheme(maker, tmp_path):
    w, expected = loaded(made := maker(), tmp_path), made.decode()
    w, expected = (w[1], expected[1]) if w.ndim == 3 else (w, expected)
    for m, backend, activations in [
        (2, "cpu", None), (20, "cpu", "int8"), (20, "xla", None), (2, "interpret", "int8")
    ]:  # fmt: skip
        x = normal(m, w.shape[-1])
        y = qjax.qmatmul(x, w, backend=backend, activations=activations)
        assert_parity(y, x, expected, activations)


def loaded(made, folder):
    return qjax.load_safetensors(made.save(folder))[WEIGHT]


def test_llm_int8_is_within_two_ulp(tmp_path):
    made = make.bnb_int8(n=500)
    values = np.asarray(qjax.dequantize(loaded(made, tmp_path)))
    np.testing.assert_array_max_ulp(values, made.decode(), 2)


def test_blocks_that_no_format_fits_load_dense_with_a_warning(tmp_path):
    made = make.bnb_4bit(n=5, k=33)
    with pytest.warns(UserWarning, match="loaded as float32"):
        oracle.assert_same_bits(loaded(made, tmp_path), made.decode())


def test_fp8_has_nans_and_no_infinities(tmp_path):
    codes = np.arange(256, dtype=np.uint8).reshape(-1, 1).repeat(32, 1).view(make.E4M3)
    tensors = {".weight": codes, ".weight_scale": np.ones((), np.float32)}
    w = loaded(make.Made({"quant_method": "fp8"}, tensors, None), tmp_path)
    oracle.assert_same_bits(qjax.dequantize(w), np.float32(codes))
    for m in 1, 40:
        y = qjax.qmatmul(np.ones((m, 32), np.float32), w)
        np.testing.assert_array_equal(y[-1], 32 * np.float32(codes[:, 0]))


def groups_of(made, **groups):
    (own,) = made.settings["config_groups"].values()
    other = own | {"weights": own["weights"] | {"num_bits": 8}}
    return {name: (own if name == "own" else other) | {"targets": t} for name, t in groups.items()}


PACKED, GPTQ, MLX = make.packed(), make.gptq(), make.mlx(bits=8, group=32)
OVERRIDE = {"bits": 8, "group_size": 32}


def auto_round(made, packing, **settings):
    return made.but(quant_method="auto-round", packing_format=packing, **settings)


@pytest.mark.parametrize(
    "made",
    [
        GPTQ.but({".g_idx": None}),
        GPTQ.but(bits=8, dynamic={"down": {"bits": 2}, r"+:.*down": {"bits": 4}, "-:.*": {}}),
        GPTQ.but(group_size=64, dynamic={"-:lm_head": {}, r".*\.0\.": {"group_size": 32}}),
        make.gptq(v2=True).but(checkpoint_format=None, format="gptq_v2"),
        auto_round(make.gptq(n=64, bits=5), "auto_round:auto_gptq"),
        auto_round(make.gptq(n=64, bits=6, v2=True), "auto_round"),
        auto_round(make.gptq(v2=True), "auto_round:gptqmodel"),
        auto_round(make.gptq(v2=True), None, backend="auto_round:exllamav2"),
        auto_round(GPTQ, None, backend="auto_round:gptq:exllamav2"),
        auto_round(make.awq(), "auto_round:auto_awq"),
        auto_round(GPTQ, None, bits=8, extra_config={"mlp": {"bits": 2}, LAYER: {"bits": 4}}),
        auto_round(GPTQ, None, bits=8, extra_config={r"0\.mlp": {"bits": 4}, ".*": {"bits": 2}}),
        auto_round(GPTQ, None, extra_config={LAYER.removesuffix("_proj"): {"bits": 16}}),
        make.awq().but(zero_point=False, provider="auto-round"),
        PACKED.but(config_groups=groups_of(PACKED, other=["Linear", "re:.*"], own=[LAYER])),
        PACKED.but(config_groups=groups_of(PACKED, other=["Linear"], own=["re:.*down_proj$"])),
        PACKED.but(config_groups=groups_of(PACKED, other=["Embedding"], own=["Linear"])),
        PACKED.but({".weight_g_idx": np.full(160, -1, np.int32)}, ignore=["re:down", "lm_head"]),
        make.packed(symmetric=True).but({".weight_zero_point": np.zeros((37, 5), np.int8)}),
        MLX.but(bits=4, group_size=64, **{LAYER: OVERRIDE}),
        MLX.but(bits=4, mode="mxfp4", **{LAYER: OVERRIDE, "lm_head": False}),
        MLX.but(bits=4, group_size=64, **{f"language_model.{LAYER}": OVERRIDE}),
        MLX.but(bits=4, group_size=64, **{LAYER.removeprefix("model."): OVERRIDE}),
        make.mlx(bits=8).but(bits=4, group_size=32, **{LAYER: {"bits": 8}}),
        MLX.but(**{LAYER: True, "gone": {"bits": 6, "group_size": 64}}),
    ],
)
def test_a_layer_gets_the_settings_that_are_meant_for_it(made, tmp_path):
    oracle.assert_same_bits(qjax.dequantize(loaded(made, tmp_path)), made.decode())


@pytest.mark.parametrize("order", ["reorder", "order"])
def test_quarks_awq_is_signed_and_renames_dense_weights_too(order, tmp_path):
    codes, scales = np.random.default_rng(0).integers(-8, 8, (64, 40), np.int8), normal(2, 40)
    nibbles = [0, 2, 4, 6, 1, 3, 5, 7] if order == "reorder" else slice(None)
    words = make.stream((codes.view(np.uint8) & 15).reshape(64, 5, 8)[..., nibbles], 4)[..., 0]
    tensors = {".qweight": words, ".qzeros": np.zeros((2, 5), np.int32), ".scales": scales}
    made = make.awq().but(
        tensors | {"_norm.qweight": scales[0]}, zero_point=False, pack_method=order
    )
    model = qjax.load_safetensors(made.save(tmp_path))
    np.testing.assert_array_equal(qjax.dequantize(model[WEIGHT]), (codes * scales.repeat(32, 0)).T)
    np.testing.assert_array_equal(model[f"{LAYER}_norm.weight"], scales[0])


def test_biases_and_scales_of_activations_stay_arrays(tmp_path):
    others = {".bias": normal(37), ".input_scale": np.float32([2])}
    model = qjax.load_safetensors(make.unpacked().but(others).save(tmp_path))
    assert list(model) == [f"{LAYER}.bias", f"{LAYER}.input_scale", WEIGHT]
    np.testing.assert_array_equal(model[f"{LAYER}.bias"], others[".bias"])


SCATTERED = make.gptq(desc_act=True)
V2_ZEROS = {".qzeros": make.stream(np.full((5, 40), 8, np.uint8), 4)}
ROTATION = {"apply": [{"location": "weight_input"}, {"location": "input"}]}
STATE = ".weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    ("made", "cause"),
    [
        (GPTQ.but(checkpoint_format="marlin"), "'marlin' is a layout"),
        (GPTQ.but(is_marlin_format=True), "Marlin is a layout"),
        (GPTQ.but(format="bitblas"), "'bitblas' is a layout"),
        (GPTQ.but(pack_dtype="int16"), "'int16' is a layout"),
        (GPTQ.but(bits=5), "bits = 5 is a layout"),
        (GPTQ.but(quant_method="aqlm"), "'aqlm' is a layout"),
        (make.awq().but(version="GEMV"), "'gemv' is a layout"),
        (make.awq().but(zero_point=False), "zero_point = False is a layout"),
        (PACKED.but(format="marlin-24"), "'marlin-24' is a layout"),
        (PACKED.but(sparsity_config={"format": "sparse-24-bitmask"}), "bitmask' is a layout"),
        (PACKED.but(transform_config={"config_groups": {"r": ROTATION}}), "rotates activations"),
        (GPTQ.but(checkpoint_format="gptq", format="gptq_v2"), "contradicts its format"),
        (make.fp8(experts=(2,)).but({"_scale_inv": None}), "_scale_inv' is missing"),
        (MLX.but(mode="mxfp6"), "'mxfp6' is a layout"),
        (auto_round(GPTQ, None, data_type="mx_fp"), "contradicts data_type"),
        (make.bnb_int8().but({".weight_format": np.uint8(2)}), "weight_format is not 0"),
        (make.gptq(group=8), "groups of 8 weights"),
        (make.packed(bits=3, k=30, group=-1).but(version=None), "tells how its 3-bit codes"),
        (SCATTERED.but({".g_idx": None}), "g_idx' is missing"),
        (make.packed(scattered=True).but({".weight_g_idx": None}), "g_idx' is missing"),
        (GPTQ.but(bits=8), r"qweight' is I32\[20, 40\], which contradicts the config"),
        (GPTQ.but(group_size=64), "qzeros' is .* contradicts"),
        (GPTQ.but(group_size=0), "'group_size' is 0"),
        (GPTQ.but(bits="4"), "'bits' is '4'"),
        (GPTQ.but(quant_method="awq"), "contradicts"),
        (make.awq().but(quant_method="gptq"), "contradicts"),
        (GPTQ.but(V2_ZEROS, sym=True), "Set checkpoint_format to 'gptq_v2'"),
        (GPTQ.but(dynamic={"-:.*down": {}}), "quantized, which contradicts"),
        (GPTQ.but(dynamic={"(": {}}), "pattern '\\(' is not valid"),
        (GPTQ.but({".g_idx": np.arange(160, dtype=np.int32)}), "32 columns into each group"),
        (GPTQ.but({".weight": normal(40, 160)}), "has a dense"),
        (GPTQ.but(quant_method="fp8"), "its layout is not the config's"),
        (PACKED.but(ignore=[LAYER]), "contradicts the config's 'ignore'"),
        (PACKED.but(config_groups=groups_of(PACKED, other=["a.b"], own=["a.c"])), "which of its"),
        (PACKED.but(config_groups=make.packed(symmetric=True).settings["config_groups"]), "zero p"),
        (make.fp8().but(weight_block_size=[64, 128]), "contradicts"),
        (make.fp8().but(weight_block_size=None), "contradicts"),
        (MLX.but(bits=4), "contradicts"),
        (MLX.but(bits=4, group_size=64, renamed=OVERRIDE), "'renamed', which is not the name"),
        (make.bnb_4bit().but({".weight": np.zeros((8, 1), np.uint8)}), "contradicts its 8 bytes"),
        (make.bnb_4bit().but({STATE: np.zeros(3, np.uint8)}), "quant_state is not JSON"),
        (make.bnb_4bit().but(load_in_4bit=False, load_in_8bit=True), "contradicts"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(made, cause, tmp_path):
    with pytest.raises(ValueError, match=f"Cannot read .*{cause}"):
        loaded(made, tmp_path)


EACH = [
    make.gptq().but({".g_idx": None}),
    make.awq(),
    make.packed(),
    make.unpacked(),
    make.nvfp4(),
    make.bnb_4bit(nested=True),
    make.bnb_int8().but({".weight_format": None}),
    make.mlx(),
    make.mxfp4(gpt_oss=True),
    make.fp8(),
]


@pytest.mark.parametrize("made", EACH)
def test_any_missing_companion_is_named(made, tmp_path):
    for suffix in made.tensors:
        with pytest.raises(ValueError, match=f"'{LAYER}{suffix}' is missing"):
            qjax.load_safetensors(made.but({suffix: None}).save(tmp_path))


@pytest.mark.parametrize("made", [*EACH, make.fp8(experts=(2,))])
def test_codes_without_a_config_are_refused(made, tmp_path):
    (made.save(tmp_path) / "config.json").unlink()
    with pytest.raises(ValueError, match="is quantized, but no config says how"):
        qjax.load_safetensors(tmp_path)


def test_act_order_is_honoured_by_all_that_follows(tmp_path):
    w, expected = loaded(SCATTERED, tmp_path), SCATTERED.decode()
    x = normal(3, 160)
    assert_parity(x @ w.T, x, expected)
    np.testing.assert_array_equal(qjax.take(w, np.int32([7, 2])), expected[[7, 2]])
    gradient = jax.grad(lambda x: jnp.sum(x @ w.T))(x)
    np.testing.assert_allclose(gradient[0], expected.sum(0), atol=1e-5)
    np.testing.assert_array_equal(qjax.dequantize(pickle.loads(pickle.dumps(w))), expected)


@pytest.mark.parametrize(
    "maker",
    [
        case(make.gptq, desc_act=True),
        case(make.awq, group=128),
        case(make.nvfp4),
        case(make.bnb_4bit, nested=True),
        case(make.fp8),
    ],
)
def test_memory(maker, tmp_path, monkeypatch):
    monkeypatch.setattr(repack, "_CHUNK_BYTES", 1 << 16)
    made = maker(n=4096, k=512)
    model = qjax.load_safetensors(made.save(tmp_path))
    model[WEIGHT]  # Imports and compiles what loading takes.
    tracemalloc.start()
    w, (_, peak) = model[WEIGHT], tracemalloc.get_traced_memory()
    tracemalloc.stop()
    sizes = [a.nbytes for a in made.tensors.values()]
    assert w.nbytes <= 1.15 * sum(sizes)
    assert w.nbytes <= peak < w.nbytes + 2 * max(sizes)
