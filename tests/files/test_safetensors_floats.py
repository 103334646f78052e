"""FP8 and FP4 checkpoints under each maker's names and configs, against NumPy."""

import json

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import qjax
from benchmarks.support import checkpoints as make
from benchmarks.support.checkpoints import BF16, E4M3, E8M0
from qjax._cli import main
from tests.support import oracle
from tests.support.gguf_files import normal

E5M2 = ml_dtypes.float8_e5m2


def spread(values, shape, rows, columns):
    return np.float32(values).repeat(rows, -2).repeat(columns, -1)[..., : shape[-2], : shape[-1]]


def positive(*shape, dtype=np.float32):
    return (np.abs(normal(*shape)) + 0.1).astype(dtype)


def exponents(*shape):
    return np.random.default_rng(shape).integers(118, 126, shape, np.uint8)


def eights(*shape, dtype=E4M3):
    return (normal(*shape) * 50).astype(dtype)


def fours(*shape):
    """Bytes, and the levels that they hold."""
    codes = np.random.default_rng(shape).integers(0, 16, shape, np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, oracle.E2M1[codes]


# Each of these gives codes, scales, any second scale, and the weights that they stand for.
def fp8(shape=(40, 96), block=None, form=None, dtype=E4M3, scale_dtype=np.float32):
    block, codes = block or shape[-2:], eights(*shape, dtype=dtype)
    grid = *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])
    scales = positive(*grid, dtype=scale_dtype)
    weights = np.float32(codes) * spread(scales, shape, *block)
    return codes, scales.reshape(grid if form is None else form), None, weights


def mx(bits, shape=(40, 96)):
    codes, levels = fours(*shape) if bits == 4 else (eights(*shape),) * 2
    scales = exponents(*shape[:-1], shape[-1] // 32)
    return codes, scales, None, np.float32(levels) * spread(scales.view(E8M0), shape, 1, 32)


def nvfp4(shape=(40, 80), group=16, second=()):
    (codes, levels), factors = fours(*shape), positive(*second) / 1000
    scales = eights(*shape[:-1], shape[-1] // group)
    by_row = np.reshape(factors, (*second, 1, 1)[: len(shape)] if second else ())
    by_row = by_row.repeat(shape[-2] // 2, 1) if len(second) == 2 else by_row
    return codes, scales, factors, levels * spread(np.float32(scales) * by_row, shape, 1, group)


def int8():
    codes, scales = (normal(40, 96) * 30).astype(np.int8), positive(40)
    return codes, scales, None, codes * scales[:, None]


def named(kind, weight="up.weight", scale="up.weight_scale", types=(None, None)):
    codes, scales, second, _ = kind
    codes, scales = (a.view(t or a.dtype) for a, t in zip((codes, scales), types, strict=True))
    return {weight: codes, scale: scales} | ({} if second is None else {f"{scale}_2": second})


def save(folder, tensors, files):
    tensors = {name: np.asarray(a) for name, a in tensors.items()}
    (folder / "model.safetensors").write_bytes(make.file_bytes(tensors))
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder


def config(method, outer=(), **settings):
    return {
        "config.json": {"quantization_config": {"quant_method": method} | settings, **dict(outer)}
    }


def modelopt(algorithm, **settings):
    return config("modelopt", quant_algo=algorithm, **settings)


def quark(*stages, **settings):
    weight = stages[0] if len(stages) == 1 else list(stages)
    return config("quark", global_quant_config={"weight": weight}, **settings)


def mistral(**settings):
    return {"params.json": {"quantization": {"qformat_weight": "fp8_e4m3"} | settings}}


def auto_round(data_type, **settings):
    settings = {"packing_format": "auto_round:llm_compressor"} | settings
    return config("auto-round", data_type=data_type, **settings)


def as_bytes(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


APART = {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
BLOCKS = config("fp8", weight_block_size=[32, 64])
DEEPSEEK = config("fp8", {"expert_dtype": "fp4"}, weight_block_size=[32, 64])
ROWS, BY_BLOCK = fp8(block=(1, 96), form=(40,)), fp8(block=(32, 64))
MIXED = {"up": {"quant_algo": "FP8_PB_WO", "group_size": 32}, "down": {"quant_algo": "NVFP4"}}
QUARK_MX = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": 32}
QUARK_MX |= {"scale_format": "e8m0"}
QUARK_SECOND = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True}
QUARK_ROWS = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}
INVERSE, MISTRAL = {"scale": "up.weight_scale_inv"}, {"scale": "up.qscale_weight"}
PACKED = {"weight": "up.weight_packed"}
COMPRESSED = make.unpacked(type="float", strategy="tensor").settings
LOADING = {
    "modelopt nvfp4": (nvfp4(), {}, modelopt("NVFP4")),
    "modelopt groups of 32": (nvfp4((40, 96), 32), {}, modelopt("W4A8_NVFP4_FP8")),
    "modelopt apart": (nvfp4(), {}, APART),
    "modelopt unnamed": (fp8(form=()), {}, config(None, quant_algo="FP8")),
    "modelopt over fp8": (nvfp4(), {}, APART | BLOCKS),
    "modelopt rows": (ROWS, {}, modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt blocks": (fp8((200, 384), (128, 128), (2, 1, 3, 1)), {}, modelopt("FP8_PB_WO")),
    "modelopt mix": (fp8(block=(32, 32)), {}, modelopt("MIXED_PRECISION", quantized_layers=MIXED)),
    "modelopt mxfp4": (mx(4), {}, modelopt("MXFP4")),
    "modelopt mxfp8": (mx(8), {}, modelopt("MXFP8")),
    "modelopt int8": (int8(), {}, modelopt("W8A16")),
    "modelopt parameter": (nvfp4(), {"weight": "up", "scale": "up_weight_scale"}, APART),
    "deepseek fp8": (fp8(block=(32, 64), scale_dtype=E8M0), {"scale": "up.scale"}, DEEPSEEK),
    "deepseek base": (BY_BLOCK, {"scale": "up.scale"}, BLOCKS),
    "deepseek fp4": (mx(4), {"scale": "up.scale", "types": (np.int8, E8M0)}, DEEPSEEK),
    "deepseek table": (mx(8), {"scale": "up.scale", "types": (None, E8M0)}, DEEPSEEK),
    "fp8 table": (fp8(form=(1,)), {}, BLOCKS),
    "mistral": (fp8(form=(), scale_dtype=BF16), MISTRAL, mistral()),
    "mistral blocks": (
        BY_BLOCK, MISTRAL, mistral(qscheme_weight="BLOCK", block_size_out=32, block_size_in=64)
    ),
    "mistral compressed": (fp8(form=(1,)), MISTRAL, {"params.json": {"quantization": COMPRESSED}}),
    "mxfp8": (mx(8), INVERSE, config("mxfp8", weight_block_size=[1, 32])),
    "quark mxfp4": (mx(4), {}, quark(QUARK_MX, algo_config=[{"name": "rotation", "r1": True}])),
    "quark nvfp4": (nvfp4(), {}, quark(QUARK_MX | {"scale_format": "float32"}, QUARK_SECOND)),
    "quark rows": (ROWS, {}, quark(QUARK_MX, layer_quant_config={"u*": {"weight": QUARK_ROWS}})),
    "quark blocks": (
        BY_BLOCK, {}, quark({"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [32, 64]})
    ),
    "auto-round mxfp4": (mx(4), PACKED, auto_round("mx_fp")),
    "auto-round mxfp8": (mx(8), {}, auto_round("int", extra_config={"up": {"data_type": "mx_fp"}})),
    "auto-round blocks": (BY_BLOCK, INVERSE, auto_round("fp", group_size=[32, 64])),
    "mlx mxfp8": (mx(8), {"scale": "up.scales", "types": ("u4", None)}, config(None, mode="mxfp8")),
}  # fmt: skip


@pytest.mark.parametrize(("kind", "names", "files"), LOADING.values(), ids=LOADING)
def test_each_makers_layout(kind, names, files, tmp_path):
    model = qjax.load_safetensors(save(tmp_path, named(kind, **names), files))
    assert list(model) == ["up.weight"] and qjax.is_qarray(w := model["up.weight"])  # noqa: RUF018
    oracle.assert_same_bits(qjax.dequantize(w), kind[-1])


def dequantized(folder, tensors, files, name="up.weight"):
    return np.asarray(qjax.dequantize(qjax.load_safetensors(save(folder, tensors, files))[name]))


@pytest.mark.parametrize(
    ("block", "form", "dtype"),
    [((1, 96), (40,), E4M3), ((32, 64), None, E4M3), ((40, 96), (), E5M2)],
)
def test_gptqmodels_scales_divide(block, form, dtype, tmp_path):
    codes, scales, *_ = kind = fp8(block=block, form=form, dtype=dtype)
    settings = {
        "weight_scale_semantics": "inverse",
        "dynamic": {"up": {"weight_block_size": [32, 64]}},
    }
    files = config("fp8") | {"quantize_config.json": settings}
    expected = np.float32(codes) / spread(scales.reshape(-(-40 // block[0]), -1), (40, 96), *block)
    actual = dequantized(tmp_path, named(kind, **INVERSE), files)
    np.testing.assert_array_max_ulp(actual, expected, 1)


def test_fp4_experts_may_have_float_scales_and_a_norms_scale_is_its_own(tmp_path):
    (codes, levels), scales = fours(40, 96), positive(40, 3)
    norm = {"norm.weight": normal(96), "norm.scale": normal(96, seed=1)}
    tensors = {"up.weight": codes.view(np.int8), "up.scale": scales} | norm
    model = qjax.load_safetensors(save(tmp_path, tensors, config("fp8", expert_dtype="fp4")))
    oracle.assert_same_bits(qjax.dequantize(model["up.weight"]), levels * scales.repeat(32, 1))
    for name, expected in norm.items():
        np.testing.assert_array_equal(model[name], expected)


def test_experts_in_compressed_tensors_nvfp4_beside_mxfp8(tmp_path):
    made = make.nvfp4()
    files = config("mxfp8", moe_quant_algo="NVFP4")
    oracle.assert_same_bits(dequantized(tmp_path, made.named("up"), files), made.decode())


@pytest.mark.parametrize("has_global_scale", [False, True])
def test_mlxs_nvfp4(has_global_scale, tmp_path):
    codes, scales, _, _ = nvfp4(shape := (3, 40, 80))
    tensors = {"up.weight": codes.view(np.uint32), "up.scales": scales.view(np.uint8)}
    factors = np.ones(3, np.float32)
    if has_global_scale:
        tensors["up.global_scale"], factors = positive(3), positive(3) / np.float32(6 * 448)
    expected = fours(*shape)[1] * spread(np.float32(scales) * factors[:, None, None], shape, 1, 16)
    # The layer's mode is not the model's, and nothing says so.
    files = {"config.json": {"quantization": {"bits": 4, "group_size": 64}}}
    oracle.assert_same_bits(dequantized(tmp_path, tensors, files), expected)


def test_comfyuis_file_has_no_config(tmp_path):
    kinds = {"a": fp8(form=()), "b": fp8(form=(1,), dtype=E5M2), "wide": fp8(form=(), dtype=BF16)}
    tensors = {"model.scaled_fp8": np.zeros(2, E4M3), "model.cast.weight": eights(8, 8)}
    for name, kind in kinds.items():
        tensors |= named(kind, f"model.{name}.weight", f"model.{name}.scale_weight")
    kernel, half = eights(4, 2, 3, 3), np.float32(0.5)
    tensors |= {
        "model.conv.weight": kernel,
        "model.conv.scale_weight": half,
        "model.a.scale_input": half,
    }
    tensors |= named(kinds["a"]) | {"up.comfy_quant": as_bytes({"format": "float8_e4m3fn"})}
    model = qjax.load_safetensors(save(tmp_path, tensors, {}))
    for name, kind in kinds.items():
        oracle.assert_same_bits(qjax.dequantize(model[f"model.{name}.weight"]), kind[-1])
    oracle.assert_same_bits(qjax.dequantize(model["up.weight"]), kinds["a"][-1])
    np.testing.assert_array_equal(model["model.conv.weight"], np.float32(kernel) / 2, strict=True)
    assert model["model.cast.weight"].dtype == E4M3


def turned(kind):
    """As a file has it whose last two axes are in the other order."""
    codes, scales, second, weights = kind
    return codes.mT, scales.mT if scales.ndim == 3 else scales, second, weights


def along_n(bits, shape):
    *parts, weights = mx(bits, (shape[0], shape[2], shape[1]))
    return *parts, weights.mT


def one_scale(shape):
    codes, scale = eights(*shape), np.float32(0.3)
    return codes, scale, None, np.float32(codes) * scale


STACKS = {
    "nvfp4": lambda shape: nvfp4(shape, second=shape[:1]),
    "nvfp4 by halves": lambda shape: nvfp4(shape, second=(shape[0], 2)),
    "nvfp4 [E, K, N]": lambda shape: turned(nvfp4(shape)),
    "fp8": lambda shape: fp8(shape, form=shape[:1]),
    "fp8 rows": lambda shape: fp8(shape, (1, shape[2]), shape[:2]),
    "fp8 [E, K, N]": lambda shape: turned(one_scale(shape)),
    "fp8 rows [E, K, N]": lambda shape: turned(fp8(shape, (1, shape[2]), shape[:2])),
    "fp8 blocks [E, K, N]": lambda shape: turned(fp8(shape, (32, 32))),
    "mxfp4": lambda shape: mx(4, shape),
    "mxfp4 [E, K, N]": lambda shape: along_n(4, shape),
    "mxfp8 [E, K, N]": lambda shape: along_n(8, shape),
}


@pytest.mark.parametrize("maker", STACKS.values(), ids=STACKS)
@pytest.mark.parametrize("inner", [32, 64])  # With either, one of the stacks is square.
def test_experts_load_as_gather_qmatmul_takes_them(maker, inner, tmp_path):
    kinds = {"e.gate_up_proj": maker((3, 2 * inner, 64)), "e.down_proj": maker((3, 64, inner))}
    tensors = {}
    for name, kind in kinds.items():
        tensors |= named(kind, name, f"{name}_weight_scale")
    model = qjax.load_safetensors(save(tmp_path, tensors, modelopt("FP8_PB_WO", group_size=32)))
    for name, kind in kinds.items():
        oracle.assert_same_bits(qjax.dequantize(model[f"{name}.weight"]), kind[-1])
    if inner == 32:
        x, ids = normal(2, inner), np.int32([[2, 0], [1, 2]])
        y = qjax.gather_qmatmul(x, model["e.down_proj.weight"], ids, backend="xla")
        expected = np.einsum("tk,tunk->tun", x, kinds["e.down_proj"][-1][ids])
        assert oracle.relative_error(y, expected) < 1e-9


@pytest.mark.parametrize(("tokens", "each"), [(1, False), (20, False), (20, True)])
def test_gather_qmatmul_takes_experts_whose_groups_run_along_n(tokens, each):
    stack = qjax.testing.random_qarray("mxfp4_signed", (4, 40, 64))
    dense = oracle.dequantize(qjax.to_bytes(stack), "mxfp4_signed")
    ids = np.random.default_rng(0).integers(-4, 4, (tokens, 2), np.int32)
    x, dy = normal(tokens, *[2] * each, 40), normal(tokens, 2, 64, seed=1)
    y, backward = jax.vjp(lambda x: qjax.gather_qmatmul(x, stack.mT, ids), x)
    of_x = "tuk" if each else "tk"
    assert oracle.relative_error(y, np.einsum(f"{of_x},tukn->tun", x, dense[ids])) < 1e-9
    expected = np.einsum(f"tun,tukn->{of_x}", dy, dense[ids])
    assert oracle.relative_error(backward(dy)[0], expected) < 1e-9


def test_experts_that_are_saved_one_by_one_stack_with_their_own_second_scales(tmp_path):
    codes, scales, seconds, expected = nvfp4((3, 40, 80), second=(3,))
    tensors = {}
    for e, kind in enumerate(zip(codes, scales, seconds, expected, strict=True)):
        tensors |= named(kind, f"{e}.weight", f"{e}.weight_scale")
    stack = qjax.stack(list(qjax.load_safetensors(save(tmp_path, tensors, APART)).values()))
    x, ids = normal(2, 80), np.int32([[2, 0], [1, 2]])
    y = qjax.gather_qmatmul(x, stack, ids)
    assert oracle.relative_error(y, np.einsum("tk,tunk->tun", x, expected[ids])) < 1e-9


def test_inspect_lists_experts_as_they_load(tmp_path, capsys):
    tensors = named(along_n(8, (3, 64, 96)), "e.gate_up_proj", "e.gate_up_proj_weight_scale")
    tensors["e.down_proj"] = normal(3, 32, 96)
    main(["inspect", str(save(tmp_path, tensors, modelopt("MXFP8")))])
    assert "[3, 64, 96]" in capsys.readouterr().out


NVFP4, ONE, STACK = named(nvfp4()), np.float32(1), nvfp4((3, 40, 80), second=(3, 2))
COMFY = named(fp8(form=()))
REFUSED = {
    "no second scale": (named((*nvfp4()[:2], None, None)), APART, "weight_scale_2' is missing"),
    "pre-scale": (NVFP4 | {"up.pre_quant_scale": normal(80)}, APART, "must be applied"),
    "a stack's pre-scale": (
        named(STACK, "e", "e_weight_scale") | {"e_pre_quant_scale": ONE}, APART, "must be applied"
    ),
    "pre-scale in its file": (
        NVFP4,
        {"hf_quant_config.json": {"quant_algo": "NVFP4", "pre_quant_scale": True}},
        "'pre_quant_scale' in hf_quant_config.json",
    ),
    "svdquant": (NVFP4 | {"up.svdquant_lora_a": normal(4, 80)}, APART, "must be applied"),
    "interleaved halves": (
        named(STACK, "e", "e_weight_scale") | {"e_bias": normal(3, 40)}, APART, "contradicts"
    ),
    "modelopt int4": (NVFP4, modelopt("W4A16_AWQ"), "'w4a16_awq' is a layout"),
    "modelopt mixed with int4": (
        NVFP4,
        modelopt("MIXED_PRECISION", quantized_layers={"down": {"quant_algo": "W4A8_AWQ"}}),
        "'w4a8_awq' is a layout",
    ),
    "blocks of no known size": (named(BY_BLOCK), modelopt("FP8"), "contradicts"),
    "scales by column": (
        {"up.weight": eights(32, 32), "up.weight_scale": positive(1, 32)}, BLOCKS, "contradicts"
    ),
    "int8 under fp8": (named(int8()), BLOCKS, "contradicts"),
    "bytes under one scale": (
        {"up.weight": eights(8, 32).view(np.uint8), "up.weight_scale": ONE}, BLOCKS, "contradicts"
    ),
    "other semantics": (COMFY, config("fp8", weight_scale_semantics="log"), "'log' is a layout"),
    "mistral int": (COMFY, mistral(qformat_weight="int8"), "'int8' is a layout"),
    "quark fp6": (named(mx(4)), quark(QUARK_MX | {"dtype": "fp6_e2m3"}), "'fp6_e2m3' is a layout"),
    "quark e5m3": (named(mx(4)), quark(QUARK_MX | {"scale_format": "e5m3"}), "'e5m3' is a layout"),
    "quark by column": (named(ROWS), quark(QUARK_ROWS | {"ch_axis": 1}), "ch_axis = 1 is a layout"),
    "quark rotation": (named(mx(4)), quark(QUARK_MX, algo_config=[{"r4": True}]), "rotates"),
    "quark's matrix": (
        named(mx(4)) | {"up.input_rotation": normal(4, 4)}, quark(QUARK_MX), "must be applied"
    ),
    "auto-round mxint4": (named(mx(4), **PACKED), auto_round("mx_int"), "'mx_int' is a layout"),
    "auto-round e5m3": (named(mx(4), **PACKED), auto_round("nvfp4_v2"), "'nvfp4_v2' is a layout"),
    "auto-round rotation": (
        named(mx(4), **PACKED), auto_round("mx_fp", rotation_config={"block_size": 32}), "rotates"
    ),
    "comfyui nvfp4": (NVFP4 | {"up.comfy_quant": as_bytes({"format": "nvfp4"})}, {}, "is a layout"),
    "comfyui rotation": (
        COMFY | {"up.comfy_quant": as_bytes({"format": "float8_e4m3fn", "convrot": True})},
        {},
        "'convrot', which qjax does not know",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("tensors", "files", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_would_be_misread_is_refused(tensors, files, cause, tmp_path):
    with pytest.raises(ValueError, match=f"Cannot read .*{cause}"):
        qjax.load_safetensors(save(tmp_path, tensors, files))


def with_metadata(folder, tensors, metadata):
    tensors = {name: np.array(a) for name, a in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata)
    return qjax.load_safetensors(folder)


def test_nvfp4_whose_scales_may_be_tiled_is_refused(tmp_path):
    with pytest.raises(ValueError, match="may have tiled its scales"):
        with_metadata(save(tmp_path, {}, APART), NVFP4, {"quantization_config": "{}"})


def test_comfyui_may_list_its_layers_in_the_header(tmp_path):
    def listing(format):
        return {"_quantization_metadata": json.dumps({"layers": {"up": {"format": format}}})}

    w = with_metadata(tmp_path, COMFY, listing("float8_e4m3fn"))["up.weight"]
    oracle.assert_same_bits(qjax.dequantize(w), fp8(form=())[-1])
    with pytest.raises(ValueError, match="'nvfp4' is a layout"):
        with_metadata(tmp_path, NVFP4, listing("nvfp4"))


def spoiled(value, rng):
    """JSON with one value, at any depth, replaced."""
    if not isinstance(value, dict) or not value or rng.random() < 0.15:
        return [None, 0, -1, 2**40, "x", [], [0, "x"], {}, {"x": 1}, True][rng.integers(10)]
    key = list(value)[rng.integers(len(value))]
    return value | {key: spoiled(value[key], rng)}


@pytest.mark.parametrize("seed", range(4))
def test_a_spoiled_checkpoint_loads_or_gets_a_value_error(seed, tmp_path):
    rng = np.random.default_rng(seed)
    for number, (kind, names, files) in enumerate(list(LOADING.values()) * 2):
        tensors = {name: np.asarray(a) for name, a in named(kind, **names).items()}
        if number < len(LOADING):
            files = {name: spoiled(values, rng) for name, values in files.items()}
        else:
            a = tensors[name := list(tensors)[rng.integers(len(tensors))]]
            tensors[name] = [a.ravel(), a.T, a[None], a[..., None], a.ravel()[:0], np.float32(a)][
                rng.integers(6)
            ]
        (folder := tmp_path / str(number)).mkdir()
        try:
            dict(qjax.load_safetensors(save(folder, tensors, files)))
        except ValueError as error:
            assert str(error).startswith("Cannot read") and "broadcast" not in str(error)
