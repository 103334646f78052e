"""`qjax quantize` from a safetensors folder. With transformers installed, that reads the result."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import numpy as safetensors

import qjax
from qjax._cli import main
from qjax.testing import nmse
from tests.support.operands import normal

LINEAR = ["self_attn.q_proj", "self_attn.k_proj", "mlp.gate_proj", "mlp.experts.0.up_proj"]
LINEAR = [f"model.layers.0.{layer}.weight" for layer in LINEAR]
OTHERS = ["model.embed_tokens", "lm_head", "model.layers.0.mlp.gate", "vision_tower.fc1"]
OTHERS = [f"{layer}.weight" for layer in OTHERS]
CONFIG = {"model_type": "llama", "torch_dtype": "bfloat16"}
SIDE_FILES = ["LICENSE", "chat_template.jinja", "generation_config.json", "tokenizer.model"]


@pytest.fixture
def tensors():
    sizes = dict.fromkeys(LINEAR + OTHERS, 0.05) | {LINEAR[1]: 0.004}
    found = {n: size * normal(16, 64, seed=i) for i, (n, size) in enumerate(sizes.items())}
    return {
        n: a.astype(jnp.bfloat16) for n, a in (found | {"model.norm.weight": normal(64)}).items()
    }


@pytest.fixture
def source(tmp_path, tensors):
    """Two shards, and links for files, as in the hub's cache."""
    (folder := tmp_path / "in").mkdir()
    places = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        safetensors.save_file(
            {n: a for n, a in tensors.items() if places[n] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "pytorch_model.bin").write_text("dense")
    for name in SIDE_FILES:
        (tmp_path / f"blob of {name}").write_text(name)
        (folder / name).symlink_to(tmp_path / f"blob of {name}")
    return folder


def quantize(source, output, format, *rules):
    options = [word for rule in rules for word in ("--tensor-format", rule)]
    return main(["quantize", str(source), str(output), "--format", format, *options])


def formats_in(folder):
    model = qjax.load_safetensors(folder)
    return {name: w.format.name for name, w in model.items() if qjax.is_qarray(w)}


def test_linear_layers_are_quantized_and_the_rest_is_copied(source, tensors, tmp_path, capsys):
    out = tmp_path / "out"
    assert quantize(source, out, "affine4_g32_zero_bf16") == 0
    assert formats_in(out) == dict.fromkeys(sorted(LINEAR), "affine4_g32_zero_bf16")
    model, printed = qjax.load_safetensors(out), capsys.readouterr().out
    assert model.keys() == tensors.keys() and model.metadata.items() > CONFIG.items()
    for name in tensors.keys() - LINEAR:
        assert np.asarray(model[name]).tobytes() == tensors[name].tobytes()
    for name in LINEAR:
        error = nmse(qjax.dequantize(model[name]), np.float32(tensors[name]))
        [line] = [line for line in printed.splitlines() if line.startswith(name)]
        assert error < 0.01 and float(line.split()[-1]) == pytest.approx(error, rel=0.01)
    assert "Quantized 4 tensors and copied 5" in printed
    names = sorted(file.name for file in out.iterdir())
    assert names == sorted([*SIDE_FILES, "config.json", "model.safetensors"])
    assert all((out / n).read_text() == n and not (out / n).is_symlink() for n in SIDE_FILES)


def test_nothing_that_the_model_needs_is_lost(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    needed = "1_Pooling/config.json", "2_Dense/model.safetensors", "additional_chat_templates/a"
    for name in *needed, "onnx/config.json":
        (source / name).parent.mkdir(parents=True)
        (source / name).write_text(name)
    (source / "config.json").write_text(json.dumps(CONFIG))
    tensors = {"up.weight": normal(4, 32), "embed_tokens.0.weight": normal(4, 32)}
    safetensors.save_file(tensors | {"attn.k_scale": normal(4)}, source / "model.safetensors")
    assert quantize(source, out, "q8_0") == 0
    assert all((out / name).read_text() == name for name in needed) and not (out / "onnx").exists()
    assert formats_in(out).keys() == {"up.weight"} and "attn.k_scale" in qjax.load_safetensors(out)


def test_rules_and_input_that_is_quantized_already(source, tmp_path):
    rules = "q_proj=dense", "gate|_proj=fp8_e4m3", "lm_head=fp8_e4m3"
    first, second = tmp_path / "first", tmp_path / "second"
    assert quantize(source, first, "mxfp4", *rules) == 0
    assert formats_in(first) == dict.fromkeys(sorted([*LINEAR[1:], "lm_head.weight"]), "fp8_e4m3")
    assert quantize(first, second, "mxfp4") == 0
    assert formats_in(second) == dict.fromkeys(sorted(LINEAR), "mxfp4_signed")
    assert qjax.load_safetensors(second)["lm_head.weight"].dtype == jnp.bfloat16


def test_nvfp4_is_scaled_into_its_range(source, tensors, tmp_path):
    out = tmp_path / "out"
    assert quantize(source, out, "nvfp4") == 0
    model = qjax.load_safetensors(out)
    q, k, _, expert = (qjax.to_fields(model[name])["divisor"][0, 0] for name in LINEAR)
    assert q == k > 1000 and expert == 1
    assert all(nmse(qjax.dequantize(model[n]), np.float32(tensors[n])) < 0.011 for n in LINEAR)


def test_what_does_not_fit_stays_dense_with_a_warning(tmp_path, capsys):
    (source := tmp_path / "in").mkdir()
    (source / "config.json").write_text(json.dumps(CONFIG))
    tensors = {"a.weight": normal(16, 64), "b\x1b.weight": normal(4, 40)}
    safetensors.save_file(tensors | {"experts.up": normal(2, 4, 64)}, source / "model.safetensors")
    assert quantize(source / "model.safetensors", tmp_path / "out", "mxfp4") == 0
    assert formats_in(tmp_path / "out").keys() == {"a.weight"}
    warned = capsys.readouterr().err
    assert r"b\x1b.weight stayed dense, since rows of 40" in warned and "experts.up" in warned


@pytest.mark.parametrize(
    ("output", "arguments", "config", "message"),
    [
        ("out", ["q4_k_m"], CONFIG, "folder takes affine formats without an offset"),
        ("out", ["nf4"], CONFIG, "'nvfp4', not 'nf4'"),
        ("out", ["int8", "embed=int8"], CONFIG, "matches no Linear layer"),
        ("out", ["dense"], CONFIG, "No matrix can be quantized"),
        ("out", ["int8"], {"model_type": "gpt2"}, "Conv1D"),
        ("out", ["int8"], {"decoder": {"model_type": "gpt2"}}, "Conv1D"),
        ("out", ["int8"], {}, "has no config.json"),
        ("out.gguf", ["int8"], CONFIG, "not a GGUF file"),
        ("in", ["int8"], CONFIG, "would destroy the input"),
        ("in/../in/other.safetensors", ["int8"], CONFIG, "would destroy the input"),
        ("blob of LICENSE", ["int8"], CONFIG, "it is a file, not a folder"),
        ("no/out", ["int8"], CONFIG, "its parent does not exist"),
    ],
)
def test_mistakes_write_nothing(source, tmp_path, capsys, output, arguments, config, message):
    (source / "config.json").write_text(json.dumps(config))
    before = {file: file.stat().st_size for file in tmp_path.rglob("*")}
    assert quantize(source, tmp_path / output, *arguments) == 1
    assert message in capsys.readouterr().err
    assert {file: file.stat().st_size for file in tmp_path.rglob("*")} == before


@pytest.mark.parametrize("name", ["LICENSE", "config.json", "out.safetensors"])
def test_only_an_earlier_export_is_replaced(source, tmp_path, capsys, name):
    (own := tmp_path / name).write_text("{}")
    assert quantize(source, tmp_path / "out.safetensors", "int8") == 1
    assert f"would replace '{own}'" in capsys.readouterr().err and own.read_text() == "{}"
    own.unlink()
    assert [quantize(source, tmp_path / "out.safetensors", "int8") for _ in range(2)] == [0, 0]


def test_an_input_that_links_to_the_output_is_safe(source, tensors, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    safetensors.save_file(tensors, out / "model.safetensors")
    (link := source / "linked.safetensors").symlink_to(out / "model.safetensors")
    assert quantize(link, out, "int8") == 1
    assert "would destroy the input" in capsys.readouterr().err


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "not finite"), (1e30, "--tensor-format")])
def test_a_weight_out_of_range_is_named_and_leaves_no_folder(
    tensors, tmp_path, capsys, value, cause
):
    (source := tmp_path / "in").mkdir()
    (source / "config.json").write_text(json.dumps(CONFIG))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text("{}")
    tensors[LINEAR[0]][3, 5] = value
    safetensors.save_file(tensors, source / "model.safetensors")
    assert quantize(source, tmp_path / "out", "affine4_g32_zero_f16") == 1
    assert f"{LINEAR[0]}': weights[3, 5]" in (error := capsys.readouterr().err) and cause in error
    assert not (tmp_path / "out").exists()


SMALL = {
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 128,
    "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32,
}  # fmt: skip
VISION = SMALL | {"image_size": 28, "patch_size": 14}
MODELS = {
    "LlamaForCausalLM": SMALL | {"tie_word_embeddings": True},
    "MixtralForCausalLM": SMALL | {"num_local_experts": 4},
    "BertForMaskedLM": SMALL,
    "Gemma3ForConditionalGeneration": {"text_config": SMALL, "vision_config": VISION},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("LlamaForCausalLM", ["affine3_g32_zero_bf16", "q_proj=mxfp8", "k_proj=mxfp4", "up=nvfp4"]),
        ("MixtralForCausalLM", ["nvfp4"]),
        ("MixtralForCausalLM", ["affine4_g32_bf16", "attn=affine8_row_bf16"]),
        ("BertForMaskedLM", ["affine4_g32_bf16"]),
        ("Gemma3ForConditionalGeneration", ["affine4_g32_bf16", "down=mxfp4", "up_=dense"]),
    ],
)
def test_transformers_runs_the_weights_that_qjax_reads(tmp_path, architecture, arguments):
    _, torch, transformers = map(
        pytest.importorskip, ["compressed_tensors", "torch", "transformers"]
    )
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    kind(kind.config_class(**MODELS[architecture])).save_pretrained(tmp_path / "in")
    assert quantize(tmp_path / "in", tmp_path / "out", *arguments) == 0
    dense = qjax.dequantize_tree(qjax.load_safetensors(tmp_path / "out"))
    twin = shutil.copytree(tmp_path / "in", tmp_path / "dense")
    safetensors.save_file({n: np.asarray(a) for n, a in dense.items()}, twin / "model.safetensors")
    found, expected = (
        kind.from_pretrained(folder, dtype=torch.bfloat16)(torch.arange(1, 20)[None]).logits
        for folder in (tmp_path / "out", twin)
    )
    assert torch.equal(found, expected)
