"""Whatever changes the meaning of a checkpoint's weights is applied, or the checkpoint refused."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import qjax
from benchmarks.support import checkpoints as make
from benchmarks.support.checkpoints import E4M3, WEIGHT
from tests.support import oracle
from tests.support.backends import normal

GPTQ, AWQ, FP8, MLX, PACKED = make.gptq(), make.awq(), make.fp8(), make.mlx(), make.packed()
V2 = make.gptq(v2=True)
F8, I8, U8, U32 = (np.ones((16, 32), type) for type in (E4M3, np.int8, np.uint8, np.uint32))
ONE, ROWS = np.float32([2]), np.ones(16, np.float32)
EXPONENTS = np.full((16, 1), 120, np.uint8)


def save(folder, tensors, files=()):
    tensors = {name: np.array(a, order="C") for name, a in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return with_files(folder, files)


def with_files(folder, files):
    for name, values in dict(files).items():
        (folder / name).write_text(json.dumps(values))
    return folder


def config(**settings):
    return {"config.json": {"quantization_config": settings}}


def assert_refused(folder, cause):
    with pytest.raises(ValueError, match=f"Cannot read .*{cause}"):
        qjax.load_safetensors(folder)


def assert_loads(folder, made):
    oracle.assert_same_bits(qjax.dequantize(qjax.load_safetensors(folder)[WEIGHT]), made.decode())


@pytest.mark.parametrize(
    "tensors",
    [
        *({"up.weight": F8, f"up.{name}": ONE} for name in ("scale", "scale_weight", "alpha")),
        {"up.weight": F8.astype(ml_dtypes.float8_e5m2), "up.qscale_weight": ONE},
        {"up.weight": F8, "up.weight_scale": F8[:, :1]},
        {"up.weight": I8, "up.weight.step": ROWS},
        {"up.weight": I8, "scales.up": ROWS},
        {"up.weight": I8, "up_scale": ROWS},
        {"weight": I8, "d": ROWS},
        {"up.w": F8, "up.s": ONE},
        {"up/kernel": I8, "up/multiplier": ROWS},
        {"up.weight._data": I8, "up.weight._scale": ROWS},
        {"up._weight_qdata": F8, "up._weight_scale": ROWS},
        {"up.W_q": U8, "up.scale": ROWS, "up.zero": ROWS},
        {"experts.w1": F8[None], "experts.w1_s": ONE},
        {"experts.w1.blocks": U8[None], "experts.w1.scales": EXPONENTS[None]},
        {"up.B": U32.view(np.int32), "up.s": ROWS},
        {"up.weight": np.float32(F8), "up.weight_scale_inv": ONE},
    ],
    ids=",".join,
)
def test_codes_are_refused_whatever_their_scales_are_called(tensors, tmp_path):
    assert_refused(save(tmp_path, tensors), "is quantized, but no config says how")
    assert_refused(save(tmp_path, GPTQ.named() | tensors, config(**GPTQ.settings)), "not the conf")


@pytest.mark.parametrize("name", ["up.weight", "experts.w1"])
def test_fp8_that_the_config_does_not_explain_is_refused(name, tmp_path):
    folder = save(tmp_path, GPTQ.named() | {name: F8}, config(**GPTQ.settings))
    assert_refused(folder, f"'{name}' is quantized")


@pytest.mark.parametrize(
    "tensors",
    [
        {"up.weight": F8, "up.bias": ROWS, "up.norm.scale": ROWS, "w1": F8, "w10": ROWS},
        {"gate.weight": F8, "gate.temperature": F8[0], "norm.weight": F8[0], "norm.scale": F8[0]},
        {"gate.weight": F8, "gate.e_score_correction_bias": ROWS},
        {"up/w": F8, "up/b": ROWS},
        {"attn.bias": U8, "attn.masked_bias": ONE, "attn.scale": ONE},
        {"attn.relative_position_index": np.int64(U8), "attn.logit_scale": ONE},
        {"embeddings.position_ids": np.int64(U8), "embeddings.scale": ONE},
        {"bn.num_batches_tracked": np.int64(3), "bn.scale": ROWS},
        {"conv.weight": np.float32(F8), "conv.scale": ONE, "conv.weight_g": ROWS},
    ],
    ids=",".join,
)
def test_what_only_looks_like_codes_stays_as_it_is(tensors, tmp_path):
    model = qjax.load_safetensors(save(tmp_path, tensors))
    for name, expected in tensors.items():
        np.testing.assert_array_equal(np.asarray(model[name]), expected, strict=True)


UNSUPPORTED = {
    "another maker's": ({"qweight": U32}, config(quant_method="aqlm"), "'aqlm' is a layout"),
    "comfyui unmarked": ({"weight": F8, "scale_weight": ONE}, {}, r"see 'up\.scale_weight'"),
    "auto-round's other packings": (
        {"qweight": U32},
        config(quant_method="auto-round", packing_format="auto_round:marlin"),
        "'auto_round:marlin' is a layout",
    ),
    "auto-round as gptq": (
        {"qweight": U32},
        config(quant_method="gptq", packing_format="auto_round:gptqmodel"),
        "'auto_round:gptqmodel' is a layout",
    ),
}


@pytest.mark.parametrize(("parts", "files", "cause"), UNSUPPORTED.values(), ids=UNSUPPORTED)
def test_a_scheme_that_is_not_supported_is_refused(parts, files, cause, tmp_path):
    assert_refused(save(tmp_path, {f"up.{name}": a for name, a in parts.items()}, files), cause)


@pytest.mark.parametrize(
    ("made", "files", "cause"),
    [
        (GPTQ.but(rotation="hadamard"), {}, "'rotation' in config.json's quantization_config"),
        (GPTQ.but(meta={"rotation": "random"}), {}, "'rotation' in"),
        (GPTQ, {"quantize_config.json": {"rotation": "hadamard"}}, "in quantize_config.json"),
        (AWQ, {"quantization_config.json": {"rotation_config": {"block_size": 32}}}, "rotates"),
        (FP8.but(spinquant_config={"r4": True}), {}, "'spinquant_config' in"),
        (FP8.but(pre_quant_scale=True), {}, "'pre_quant_scale' in"),
        (FP8, {"config.json": {"spinquant_config": {"r4": True}}}, "in config.json rotates"),
        (MLX, {"hadamard_packing.json": {}}, "hadamard_packing.json rotates"),
        (FP8.but({".pre_quant_scale": normal(200)}), {}, "must be applied to activations"),
        (FP8.but({".svdquant_lora_a": normal(4, 200)}), {}, "must be applied to activations"),
        (PACKED.but({".input_rotation": normal(4, 4)}), {}, "must be applied to activations"),
        (AWQ.but({"_gelu.scales": normal(160)}), {}, "must be applied to activations"),
        (GPTQ.but({".smooth": normal(160)}), {}, r"\.smooth' that qjax does not know"),
        (FP8.but({".weight_scale_2": ONE}), {}, r"\.weight_scale_2' that qjax does not know"),
        (make.fp8(experts=(2,)).but({"_scale_2": ONE}), {}, "_scale_2' that qjax does not know"),
        (make.mxfp4().but({".global_scale": ONE}), {}, r"\.global_scale' that qjax does not know"),
    ],
)
def test_a_rotation_or_another_scale_is_refused(made, files, cause, tmp_path):
    assert_refused(with_files(made.save(tmp_path), files), cause)


FOLDED = {"config_groups": {"R1": {"type": "hadamard", "apply": [{"location": "weight_input"}]}}}


@pytest.mark.parametrize(
    "made",
    [
        GPTQ.but(rotation=None, rotation_config={}, meta={"quantizer": ["gptqmodel:7.7.0"]}),
        GPTQ.but(packing_format="auto_round:auto_gptq", enable_hadamard=False),
        PACKED.but(transform_config=FOLDED),
        MLX.but(**{"cls.predictions.transform": {"bits": 4, "group_size": 64}}),
        FP8.but({".activation_scale": ONE, ".k_scale": ONE, ".expert_bias": ROWS}),
        make.nvfp4().but({".input_global_scale": ONE}),
        make.mxfp4(gpt_oss=True).but({"_bias": normal(3, 37)}),
    ],
)
def test_what_leaves_the_weights_as_they_are_loads(made, tmp_path):
    assert_loads(made.save(tmp_path), made)


@pytest.mark.parametrize(
    ("made", "files", "cause"),
    [
        (GPTQ.but(checkpoint_format="gptq"), {"quantize_config.json": V2.settings}, "disagree"),
        (GPTQ.but(format="gptq"), {"quantize_config.json": V2.settings}, "contradicts its format"),
        (GPTQ, {"quantize_config.json": AWQ.settings}, "disagree: 'quant_method'"),
        (GPTQ, {"quantization_config.json": {"group_size": 64}}, "disagree: 'group_size'"),
        (AWQ, {"quant_config.json": {"w_bit": 4, "version": "GEMV"}}, "disagree: 'version'"),
        (
            V2,
            {"config.json": {"quantization_config": V2.settings, "text_config": {
                "quantization_config": {"checkpoint_format": "gptq"}}}},
            "'gptq' in config.json's text_config",
        ),
        (
            MLX,
            {"config.json": {"quantization": MLX.settings, "quantization_config": {
                "bits": 8, "group_size": 32}}},
            "disagree: 'bits'",
        ),
        (
            make.gptq(desc_act=True).but({".g_idx": None}),
            {"quantize_config.json": {"desc_act": False}},
            "g_idx' is missing",
        ),
    ],
)  # fmt: skip
def test_configs_that_disagree_are_refused(made, files, cause, tmp_path):
    assert_refused(with_files(made.save(tmp_path), files), cause)


@pytest.mark.parametrize(
    ("made", "files"),
    [
        (V2.but(checkpoint_format=None), {"quantize_config.json": V2.settings}),
        (V2, {"quantize_config.json": GPTQ.settings}),
        (GPTQ.but(damp_percent=0.1), {"quantize_config.json": {"damp_percent": 0.01}}),
        (make.gptq(desc_act=True), {"quantize_config.json": GPTQ.settings}),
        (AWQ, {"quant_config.json": {"w_bit": 4, "q_group_size": 32, "version": "gemm"}}),
        (MLX, {"config.json": {"quantization": MLX.settings, "quantization_config": FP8.settings}}),
    ],
)
def test_configs_that_differ_but_leave_no_doubt_load(made, files, tmp_path):
    assert_loads(with_files(made.save(tmp_path), files), made)
