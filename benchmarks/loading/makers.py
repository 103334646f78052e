"""Tiny models that the makers' own tools quantize and save, read by qjax and by the maker.

    pip install torch transformers nvidia-modelopt auto-round compressed-tensors amd-quark \\
        gptqmodel mlx-lm "mlx[cpu]"
    python -m benchmarks.loading makers [--exports=REGEX] [--folder=keep_them_here]

A row has the largest difference from the maker's decoder, run in float32, in units of the last
place. Its last cell is the NMSE against the weights before they were quantized, which would be
about 2 if both had taken the axes wrongly. The command fails if a difference is over 2, an NMSE is
over 0.5, or what must be refused loads. A maker that is not installed is skipped.
"""

import contextlib
import copy
import functools
import importlib.util
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from absl import flags
from safetensors.torch import load_file

import qjax
from benchmarks.support.tables import table

_EXPORTS = flags.DEFINE_string("exports", "", "Only those whose names this regex finds.")
_FOLDER = flags.DEFINE_string("folder", None, "Where to keep the checkpoints.")
_TOKENS = torch.arange(64).reshape(2, 32)
_SIZES = {
    "vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# The last two keep their experts as [E, K, N], and one stack of each is square.
_ARCHITECTURES = {
    "llama": {},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS | {"intermediate_size": 128},
    "llama4_text": _EXPERTS | {"intermediate_size": 64, "intermediate_size_mlp": 128},
}


def tiny_model(folder, architecture="llama"):
    """Saves random weights and a tokenizer, and returns the model as it loads from there."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        architecture, **_SIZES | _ARCHITECTURES[architecture]
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    ).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def tensors_in(folder):
    return {k: a for file in folder.glob("*.safetensors") for k, a in load_file(file).items()}


def modelopt(source, folder, preset, architecture="llama", mixed=None):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    model, config = tiny_model(source, architecture), copy.deepcopy(getattr(mtq, f"{preset}_CFG"))
    if mixed:
        config["quant_cfg"].append({"quantizer_name": mixed, "cfg": {"num_bits": (4, 3)}})
    export_hf_checkpoint(mtq.quantize(model, config, lambda m: m(_TOKENS)), export_dir=folder)
    tensors = tensors_in(folder)
    for key in filter(re.compile(r"[._]weight_scale$").search, tensors):
        name, is_stack = key[: -len(".weight_scale")], key.endswith("_weight_scale")
        codes, scale = tensors[name if is_stack else f"{name}.weight"], tensors[key]
        options = {}
        is_turned = is_stack and scale.dtype == torch.float8_e4m3fn  # Only NVFP4 groups along K.
        if is_turned:
            codes, scale = codes.mT, scale.mT
        if codes.dtype == torch.uint8:
            shape = (*codes.shape[:-1], 2 * codes.shape[-1])
            kind = qtensor.MXFP4QTensor if scale.dtype == torch.uint8 else qtensor.NVFP4QTensor
            options = {"block_sizes": {-1: shape[-1] // scale.shape[-1]}}
            options["double_scale"] = tensors.get(f"{key}_2")
            scale = scale.reshape(-1, 1) if kind is qtensor.MXFP4QTensor else scale
        elif scale.dtype == torch.uint8:
            shape, kind = codes.shape, qtensor.MXFP8QTensor
        else:
            shape = codes.shape
            kind = qtensor.INT8QTensor if codes.dtype == torch.int8 else qtensor.FP8QTensor
            if scale.ndim == 4:
                options, scale = {"block_sizes": {-1: 128, -2: 128}}, scale[:, 0, :, 0]
            else:
                scale = scale.reshape(*scale.shape, *[1] * (codes.ndim - scale.ndim))
        packed = kind(shape, torch.float32, codes.contiguous())
        weights = packed.dequantize(scale=scale.contiguous(), **options)
        yield name, weights.mT if is_stack and not is_turned else weights


def auto_round(source, folder, scheme, format="auto_round", reads_it=True, **options):
    from auto_round import AutoRound

    tiny_model(source)
    calibration = {"dataset": list(_TOKENS[:, None]), "seqlen": 32, "nsamples": 2}
    options = copy.deepcopy(options) | calibration
    maker = AutoRound(str(source), scheme=scheme, iters=0, disable_opt_rtn=True, **options)
    with tempfile.TemporaryDirectory() as saved:
        maker.quantize_and_save(saved, format=format)
        next(Path(saved).rglob("config.json")).parent.rename(folder)
    if reads_it:
        yield from _as_loaded(folder, format)
    else:  # transformers fails to load this export, which leaves only the NMSE.
        layers = (name.removesuffix(".weight") for name in tensors_in(source))
        yield from ((name, None) for name in layers if name.endswith("_proj"))


def _as_loaded(folder, format):
    """What AutoRound's layers, or those of the layout that it has written, make of a checkpoint."""
    if format.endswith("mlx"):
        from mlx_lm import utils

        yield from _mlx_weights(utils.load_model(folder)[0])
        return
    if format == "auto_awq":
        yield from _awq_weights(folder)
        return
    if format == "llm_compressor":
        config = transformers.CompressedTensorsConfig(dequantize=True)
    elif format == "fp8":
        config = transformers.FineGrainedFP8Config(dequantize=True)
    else:
        config = transformers.AutoRoundConfig(backend="torch")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu", dtype=torch.float32
    )
    for name, layer in model.model.layers.named_modules(prefix="model.layers"):
        if hasattr(layer, "dequant_weight_online"):
            yield name, layer.float().dequant_weight_online()
        elif name.endswith("_proj"):
            k = getattr(layer, "in_features", None) or layer.infeatures
            yield name, layer.float()(torch.eye(k)).T


def _awq_weights(folder):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    tensors = tensors_in(folder)
    for name in (key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")):
        codes, zeros, scales = (
            tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")
        )
        yield name, dequantize_gemm(codes, zeros, scales.float(), 4, len(codes) // len(scales)).T


def compressed_tensors(source, folder, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model, scheme = tiny_model(source), q.preset_name_to_scheme(preset, ["Linear"])
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    q.apply_quantization_config(model, config)
    layers = {name: m for name, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        groups = layer.weight.data.unflatten(-1, (-1, scheme.weights.group_size))
        scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        layer.weight_scale.data = scale.to(layer.weight_scale.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    format = json.loads((folder / "config.json").read_bytes())["quantization_config"]["format"]
    for name, layer in layers.items():
        state = BaseCompressor.get_value_from_registry(format).decompress(
            layer.state_dict(), scheme
        )
        yield name, state["weight"]


def quark(source, folder, scheme, architecture="llama", mode="quark", **options):
    from quark.torch import (
        LLMTemplate,
        ModelQuantizer,
        export_safetensors,
        import_model_from_safetensors,
    )
    from quark.torch.export.nn.modules.qparamslinear import QParamsLinear
    from quark.torch.utils.llm import preprocess_for_quantization

    preprocess_for_quantization(model := tiny_model(source, architecture))
    quantizer = ModelQuantizer(LLMTemplate.get(architecture).get_config(scheme, **options))
    model = quantizer.freeze(quantizer.quantize_model(model, torch.utils.data.DataLoader(_TOKENS)))
    export_safetensors(model, folder, custom_mode=mode)
    fresh = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    preprocess_for_quantization(fresh)
    for name, layer in import_model_from_safetensors(fresh, str(folder)).named_modules():
        if isinstance(layer, QParamsLinear) and layer.weight_quantizer is not None:
            yield name, layer._get_qweight(layer.weight)


def gptqmodel(source, folder, **options):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # It fails with the one that it may choose.
    from gptqmodel import GPTQModel
    from gptqmodel.quantization.config import FP8Config

    tiny_model(source)
    model = GPTQModel.load(str(source), FP8Config(device="cpu", offload_to_disk=False, **options))
    with contextlib.chdir(source):  # It leaves logs where it runs.
        model.quantize(None)
        model.save(str(folder))
    for name, layer in model.model.named_modules():
        if hasattr(layer, "weight_scale_inv"):
            yield name, layer.dequantize_weight(dtype=torch.float32).T


def mlx(source, folder, mode, architecture="llama", **options):
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm import utils

    tiny_model(source, architecture)
    model, config = utils.load_model(source)
    dense = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(source / "renamed.safetensors"), dense)
    model, config = utils.quantize_model(model, config, None, None, mode, **options)
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    yield from _mlx_weights(model)


def _mlx_weights(model):
    import mlx.core as mx

    for name, layer in model.named_modules():
        if "scales" in layer:
            decode = functools.partial(mx.dequantize, mode=layer.mode, dtype=mx.float32)
            if "global_scale" in layer:
                each = zip(layer.weight, layer.scales, layer.global_scale, strict=True)
                yield name, np.stack([decode(w, s, global_scale=g) for w, s, g in each])
            else:
                parts = layer.weight, layer.scales, layer.get("biases")
                if layer.mode == "affine":
                    parts = layer.weight, *(a.astype(mx.float32) for a in parts[1:])
                yield name, np.array(decode(*parts, group_size=layer.group_size, bits=layer.bits))


def export(maker, *arguments, refused=False, **options):
    words = [maker.__name__, *arguments, *(f"{key}={value}" for key, value in options.items())]
    return " ".join(words), (maker, arguments, options, refused)


_MIXED = {"o_proj": {"bits": 8}, "model.layers.0.mlp.up_proj": {"bits": 2, "group_size": 32}}
EXPORTS = dict([
    *(export(modelopt, preset) for preset in (
        "NVFP4_DEFAULT", "W4A8_NVFP4_FP8", "FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY", "MXFP8_DEFAULT", "MXFP4_DEFAULT", "INT8_WEIGHT_ONLY",
    )),
    export(modelopt, "W4A16_NVFP4", mixed="*o_proj.weight_quantizer"),
    *(export(modelopt, "NVFP4_DEFAULT", name) for name in ("mixtral", "gpt_oss", "llama4_text")),
    *(export(modelopt, preset, "llama4_text") for preset in (
        "FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8_DEFAULT", "MXFP4_DEFAULT"
    )),
    export(modelopt, "INT8_SMOOTHQUANT", refused=True),
    *(export(auto_round, f"W{bits}A16") for bits in (2, 3, 4, 8)),
    *(export(auto_round, f"W{bits}A16", sym=False) for bits in (2, 4, 6)),
    export(auto_round, "W4A16", layer_config=_MIXED),
    export(auto_round, "W4A16", "auto_round:gptqmodel", sym=False),
    export(auto_round, "W4A16", "auto_gptq", layer_config=_MIXED),
    export(auto_round, "W4A16", "auto_awq"),
    export(auto_round, "W4A16", "auto_round:mlx"),
    export(auto_round, "W4A16", "llm_compressor"),
    *(export(auto_round, name) for name in ("MXFP4", "MXFP8", "NVFP4", "FP8_STATIC")),
    *(export(auto_round, name, reads_it=False) for name in ("FPW8A16", "FP8_BLOCK")),
    export(auto_round, "MXFP4", layer_config={"o_proj": "MXFP8"}),
    export(auto_round, "MXFP4", "llm_compressor", reads_it=False, layer_config={"o_proj": "MXFP8"}),
    export(auto_round, "FP8_BLOCK", "fp8"),
    export(auto_round, "MXINT4", refused=True),
    *(export(compressed_tensors, preset) for preset in ("MXFP4A16", "MXFP8A16")),
    *(export(quark, scheme) for scheme in ("mxfp4", "nvfp4", "fp8", "ptpc_fp8")),
    export(quark, "mxfp4", layer_config={"*o_proj": "ptpc_fp8"}),
    export(quark, "mxfp4", "gpt_oss"),
    export(quark, "fp8", mode="fp8"),
    export(quark, "uint4_wo_32", mode="awq", algorithm="awq"),
    export(quark, "int4_wo_32", mode="awq", algorithm="awq"),
    export(quark, "mxfp6_e2m3", refused=True),
    export(gptqmodel),
    export(gptqmodel, weight_scale_method="tensor"),
    export(gptqmodel, format="float8_e5m2"),
    export(gptqmodel, weight_scale_method="block", weight_block_size=(32, 64)),
    *(export(mlx, mode) for mode in ("nvfp4", "mxfp8")),
    export(mlx, "nvfp4", "mixtral", global_scale=True),
])  # fmt: skip


def _compare(folder, source, decoded):
    """The formats, the largest difference in ulp, and the largest NMSE."""
    model, dense = qjax.load_safetensors(folder), tensors_in(source)
    packed = {name: w for name, w in model.items() if qjax.is_qarray(w)}
    assert decoded and packed.keys() == {f"{name}.weight" for name in decoded}, list(packed)
    ulps, errors = [], []
    for name, theirs in decoded.items():
        ours = np.asarray(qjax.dequantize(packed[f"{name}.weight"]))
        if theirs is not None:
            theirs = torch.as_tensor(theirs).float().numpy()
            ulps.append((abs(ours - theirs) / np.spacing(abs(theirs))).max())
        before = dense[name].mT if name in dense else dense.get(f"{name}.weight")
        if before is not None:
            before = before.float().numpy()
            errors.append(np.square(ours - before).sum() / np.square(before).sum())
    formats = sorted({w.format.name for w in packed.values()})
    return ", ".join(formats), max(ulps, default=np.nan), max(errors)


def main():
    add_row, failures = table("export", "formats", "ulp", "NMSE"), []
    with tempfile.TemporaryDirectory() as temporary:
        for name, (maker, arguments, options, refused) in EXPORTS.items():
            if not re.search(_EXPORTS.value, name) or not importlib.util.find_spec(maker.__name__):
                continue
            place = Path(_FOLDER.value or temporary, re.sub(r"\W+", "-", name)).resolve()
            source, folder = place / "dense", place / "quantized"
            with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
                decoded = dict(maker(source, folder, *arguments, **options))
            try:
                formats, ulps, error = _compare(folder, source, decoded)
                difference = "not compared" if np.isnan(ulps) else f"{ulps:.0f}"
                add_row(name, formats, difference, f"{error:.4f}")
                failures += [name] * bool(refused or ulps > 2 or not error < 0.5)
            except ValueError as error:
                add_row(name, f"refused: {str(error).partition(': ')[2]}", "", "")
                failures += [name] * (not refused)
    if failures:
        sys.exit(f"These failed: {failures}")
