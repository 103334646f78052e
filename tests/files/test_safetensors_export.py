"""scheme="compressed-tensors", beside a NumPy reading of that layout, and its makers' own files."""

import json
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors

import qjax
from qjax.testing import random_qarray
from tests.support.operands import normal, weights, with_permutation

CASES = Path(__file__).parents[3] / "shared/cases/checkpoints"
TYPES = {
    "I32": "<u4", "I64": "<i8", "U8": "u1", "F16": "<f2", "F32": "<f4", "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
}  # fmt: skip
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def export(path, tree):
    qjax.save_safetensors(path, tree, scheme="compressed-tensors")


def tensors_in(folder):
    stored = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    return {n: np.frombuffer(t["data"], TYPES[t["dtype"]]).reshape(t["shape"]) for n, t in stored}


def config_in(folder):
    return json.loads((folder / "config.json").read_bytes())


def group_of(folder, layer):
    """That of a Linear, as compressed-tensors finds it: names before classes. None if ignored."""
    config = config_in(folder)["quantization_config"]

    def matches(target):
        return re.match(target[3:], layer) if target.startswith("re:") else target == layer

    groups = config["config_groups"].values()
    named = [group for group in groups if any(map(matches, group["targets"]))]
    assert len(named) <= 1
    by_class = [group for group in groups if "Linear" in group["targets"]]
    return None if any(map(matches, config["ignore"])) else (named + by_class)[0]


def unpacked(rows, bits, count):
    stream = np.unpackbits(np.ascontiguousarray(rows).view(np.uint8), axis=1, bitorder="little")
    return stream[:, : count * bits].reshape(len(rows), count, bits) @ 2 ** np.arange(bits)


def decoded(folder, layer):
    group, tensors = group_of(folder, layer), tensors_in(folder)
    about, scale = group["weights"], tensors[f"{layer}.weight_scale"]
    if group["format"] == "pack-quantized":
        (n, k), bits = tensors[f"{layer}.weight_shape"], about["num_bits"]
        codes = tensors[f"{layer}.weight_packed"]
        assert codes.shape == (n, -(-k * bits // 32))
        zero = np.full(scale.shape, 2 ** (bits - 1))
        if not about["symmetric"]:
            zero = unpacked(tensors[f"{layer}.weight_zero_point"].T, bits, n).T
        levels = unpacked(codes, bits, k) - zero.repeat(k // scale.shape[1], axis=1)
    elif about["num_bits"] == 4:
        codes = tensors[f"{layer}.weight_packed"]
        levels = E2M1[unpacked(codes, 4, 2 * codes.shape[1])]
    else:
        levels = tensors[f"{layer}.weight"]
    scale = np.exp2(scale - 127.0) if group["format"].startswith("mx") else scale
    scale = np.float32(scale) / tensors.get(f"{layer}.weight_global_scale", np.float32(1))
    return np.float32(levels) * scale.repeat(about.get("group_size", levels.shape[1]), axis=1)


def check(folder, layer, w):
    expected = np.asarray(qjax.dequantize(w))
    np.testing.assert_array_equal(decoded(folder, layer), expected)
    found = qjax.load_safetensors(folder)[f"{layer}.weight"]
    np.testing.assert_array_equal(qjax.dequantize(found), expected)


def random_weights(format, shape):
    w = random_qarray(format, shape)
    if "zero" not in format:
        return w
    fields = qjax.to_fields(w)
    return qjax.from_fields(format, fields | {"zero": fields["zero"] & np.uint8(w.format.max_code)})


@pytest.mark.parametrize(
    ("format", "n", "k"),
    [
        ("affine4_g128_f16", 20, 256),
        ("affine4_g128_zero_bf16", 1030, 576),  # The last group is partial.
        ("affine1_g16_zero_f32", 5, 48),
        ("affine2_g256_f16", 5, 100),  # One group is a row.
        ("affine3_g32_zero_f16", 270, 64),
        ("affine5_row_zero_f16", 7, 35),
        ("affine6_g64_bf16", 5, 64),
        ("affine7_g16_f32", 5, 80),
        ("affine8_g32_zero_f16", 5, 64),
        ("int8", 5, 35),
        ("int4", 5, 35),
        ("q8_0", 5, 96),
        ("q5_0", 5, 96),
        ("q4_0", 5, 96),
        ("fp8_e4m3", 5, 35),
        ("fp8_e4m3_g128", 5, 192),
        ("mxfp8", 5, 64),
        ("mxfp4", 5, 64),
        ("mxfp4_signed", 5, 64),
        ("nvfp4", 5, 128),
    ],
)
def test_each_format_keeps_its_values(tmp_path, format, n, k):
    w = random_weights(format, (n, k))
    export(tmp_path, {"up": {"weight": w, "bias": normal(n)}})
    check(tmp_path, "up", w)
    np.testing.assert_array_equal(tensors_in(tmp_path)["up.bias"], normal(n))


def test_what_quantize_params_chooses_for_the_head_is_exported(tmp_path):
    def model(params, tokens):
        return params["embed.weight"][tokens] @ params["up.weight"].T @ params["lm_head.weight"].T

    shapes = {"embed.weight": (4200, 256), "up.weight": (256, 256), "lm_head.weight": (4200, 256)}
    params = {name: normal(*shape) for name, shape in shapes.items()}
    packed = qjax.quantize_params(model, params, jnp.arange(3), format="affine4_g128_f16")
    assert packed["lm_head.weight"].format.name == "q8_0"
    export(tmp_path, packed)
    for layer in "up", "lm_head":
        check(tmp_path, layer, packed[f"{layer}.weight"])


@pytest.mark.parametrize("case", ["ct_w4a16_w8a16", "ct_nvfp4"])
def test_a_makers_checkpoint_is_written_back_byte_for_byte(tmp_path, case):
    if not CASES.exists():
        pytest.skip("../shared is absent")
    export(tmp_path, qjax.load_safetensors(CASES / case))
    found, original = tensors_in(tmp_path), tensors_in(CASES / case)
    assert found.keys() == original.keys()
    for name, tensor in original.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        assert found[name].tobytes() == tensor.tobytes(), name


def with_second_scales(format, name, scales):
    fields = qjax.to_fields(qjax.quantize(100 * normal(len(scales), 64), "nvfp4"))
    return qjax.from_fields(format, fields | {name: np.float32(scales)[:, np.newaxis]})


def test_nvfp4_gets_one_second_scale_for_the_layers_that_vllm_fuses(tmp_path):
    layers = {
        "attn.q_proj": with_second_scales("nvfp4_scaled", "row_scale", [2**-10, 2**-12]),
        "attn.k_proj": with_second_scales("nvfp4_scaled", "row_scale", [2**-13, 2**-11]),
        "attn.o_proj": with_second_scales("nvfp4_divided", "divisor", [4000.3, 2 * 4000.3]),
        "experts.0.w1": with_second_scales("nvfp4_multiplied", "row_scale", [0.5, 0.25]),
    }
    export(tmp_path, {f"{layer}.weight": w for layer, w in layers.items()})
    for layer, w in layers.items():
        check(tmp_path, layer, w)
    found = [tensors_in(tmp_path)[f"{layer}.weight_global_scale"][0] for layer in layers]
    assert found == [2**10, 2**10, np.float32(4000.3), 1]


def test_a_second_scale_that_multiplies_may_change_the_last_bits(tmp_path):
    w = with_second_scales("nvfp4_multiplied", "row_scale", [0.0123] * 5)
    export(tmp_path, {"up.weight": w})
    np.testing.assert_array_max_ulp(decoded(tmp_path, "up"), np.asarray(qjax.dequantize(w)), 3)


def test_views_tables_and_a_head_of_its_own(tmp_path):
    stack, table = random_qarray("int8", (2, 6, 64)), weights((4100, 64), "q8_0")
    kernel = random_qarray("int8", (6, 64)).T
    layers = {"a": stack[1], "b": stack.reshape(12, 64), "lm_head": kernel.T}
    tied = {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(tied | {"text_config": tied}))
    export(tmp_path, {n: {"weight": w} for n, w in {**layers, "embed_tokens": table[0]}.items()})
    for layer, w in layers.items():
        check(tmp_path, layer, w)
    np.testing.assert_array_equal(tensors_in(tmp_path)["embed_tokens.weight"], table[1])
    config = config_in(tmp_path)
    assert config["tie_word_embeddings"] is config["text_config"]["tie_word_embeddings"] is False


def test_a_head_is_not_untied_where_that_changes_the_model(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5", "is_encoder_decoder": true}')
    with pytest.raises(ValueError, match=r"'lm_head\.weight' .* Leave the head out"):
        export(tmp_path, {"lm_head.weight": random_qarray("int8", (6, 64))})


def test_each_layer_finds_its_group_even_as_transformers_renames_it(tmp_path):
    rng, saved = np.random.default_rng(0), "language_model.model.layers.{}.{}"
    kinds = {4: random_qarray("affine4_g32_f16", (2, 32)), 8: random_qarray("fp8_e4m3", (2, 32))}
    parts = "attn.q", "attn.qq", "attn.q+k", "blocks.0.w1", "blocks.10.w1"
    bits = {(i, part): rng.choice([4, 4, 8, 0]) for i in range(12) for part in parts}
    tree = {saved.format(*at) + ".weight": kinds.get(b, normal(2, 32)) for at, b in bits.items()}
    export(tmp_path, tree | {"vision_tower.vision_model.layers.0.attn.q.weight": normal(2, 32)})
    model = qjax.load_safetensors(tmp_path)
    for at, wanted in bits.items():
        group = group_of(tmp_path, saved.format(*at))
        assert (group["weights"]["num_bits"] if group else 0) == wanted
        assert qjax.is_qarray(model[saved.format(*at) + ".weight"]) == bool(wanted)
        assert group_of(tmp_path, "model.language_model.layers.{}.{}".format(*at)) == group
    assert config_in(tmp_path)["quantization_config"]["format"] == "mixed-precision"
    for absent in "model.vision_tower.layers.0.attn.q", "lm_head", "cls.predictions.decoder":
        assert group_of(tmp_path, absent) is None


def test_the_config_is_the_folders_or_else_the_models(tmp_path):
    old = {"model_type": "llama", "quantization": {"bits": 4}}
    old["text_config"] = {"quantization_config": {"quant_method": "gptq"}, "size": 1}
    (tmp_path / "config.json").write_text(json.dumps(old))
    tree = {"up.weight": random_qarray("int8", (2, 32))}
    qjax.save_safetensors(tmp_path / "own.safetensors", tree)  # Which goes by no config.
    export(tmp_path / "model.safetensors", tree)
    (tmp_path / "used").mkdir()
    (tmp_path / "used/config.json").write_text('{"model_type": "bert"}')
    export(tmp_path / "used", tree)
    export(tmp_path / "used", qjax.load_safetensors(tmp_path))
    export(tmp_path / "new", qjax.load_safetensors(tmp_path))
    for folder in tmp_path, tmp_path / "new", tmp_path / "used":
        config = config_in(folder)
        assert config.pop("quantization_config")["quant_method"] == "compressed-tensors"
        assert config == {"model_type": "llama", "text_config": {"size": 1}}


def layer(format, shape=(4, 256)):
    return lambda: {"up.weight": random_qarray(format, shape)}


def int8(shape=(4, 32)):
    return random_qarray("int8", shape)


def experts(second):
    return {"experts.0.w1.weight": int8(), "experts.0.w2.weight": second}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (layer("q4_k"), r"'up.weight': .* has no q4_k\. It takes affine .*'int8', .*'fp8_e4m3'"),
        (layer("nf4"), "has no nf4.*'mxfp4' and 'nvfp4'"),
        (layer("affine4_g32_offset_f16"), "formats without an offset"),
        (layer("affine4_g32_f16", (4, 40)), "rows of 40 weights end within a group"),
        (layer("mxfp8", (4, 48)), "rows of 48 weights end within a group"),
        (layer("affine4_g32_zero_f16"), r"zero point \d+, but .* in 4 bits"),
        (lambda: {"up.weight": qjax.quantize(normal(4, 64), "nvfp4_divided")}, "one second scale"),
        (layer("int8", (2, 4, 32)), "each matrix of a stack its own name"),
        (layer("int8", (0, 32)), "with some weights"),
        (lambda: {"up.kernel": int8()}, "'up.kernel': .*'<layer>.weight'"),
        (lambda: {"up.weight": int8().T}, "not quantized along its last axis"),
        (lambda: {"up.weight": with_permutation(int8(), normal(4, 32))[0]}, "act-order"),
        (lambda: {"up.weight": int8(), "up.weight_scale": normal(4)}, "'up.weight_scale'"),
        (lambda: {"up.weight": int8(), "up.lora_a": normal(4)}, "'up.lora_a'"),
        (lambda: {"up.weight": int8(), "step": 1}, "'step': .*holds no int"),
        (lambda: {"up.weight": np.ones((2, 2), np.int8)}, "taken for codes"),
        (lambda: experts(random_qarray("int4", (4, 32))), "'experts.0.w1' and 'experts.0.w2'"),
        (lambda: experts(normal(4, 32)), "Give them one format"),
        (lambda: {"up.weight": normal(4, 32)}, "has no QArray"),
    ],
)
def test_what_it_cannot_hold_is_refused_and_nothing_is_lost(tmp_path, make, message):
    export(tmp_path / "old", {"up.weight": int8()})
    before = {file: file.read_bytes() for file in (tmp_path / "old").iterdir()}
    for folder in "old", "new":
        with pytest.raises((ValueError, TypeError), match=message):
            export(tmp_path / folder, make())
    assert {file: file.read_bytes() for file in (tmp_path / "old").iterdir()} == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "other", ["dense.safetensors", "model.safetensors.index.json", "quantize_config.json"]
)
def test_a_folder_of_another_model_is_refused(tmp_path, other):
    (tmp_path / other).write_bytes(safetensors.serialize({}))
    with pytest.raises(ValueError, match=f"{other}' in that folder belongs to another model"):
        export(tmp_path, {"up.weight": int8()})
    assert [file.name for file in tmp_path.iterdir()] == [other]
