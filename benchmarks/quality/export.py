"""SmolLM2-135M, quantized by qjax and exported: its perplexity here, and in transformers.

    pip install ".[test]" torch transformers accelerate compressed-tensors
    python -m benchmarks.quality export [--formats=int8,nvfp4] [--folder=keep_them_here]

qjax's figure is from examples/llama.py on the weights in memory, which no file has held. The other
is from transformers in float32, on the exported folder.
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import jax.numpy as jnp
import torch
import transformers
from absl import flags

import qjax
from benchmarks.support.real_model import REPOSITORY, source_file
from benchmarks.support.tables import table
from examples import hub, llama

_CONTEXT, _PIECES = 512, 2
_TOLERANCE = 1e-3
FORMATS = [
    "affine4_g64_bf16", "affine4_g64_zero_f16", "affine3_g32_zero_f16", "int8", "fp8_e4m3", "mxfp8",
    "mxfp4", "nvfp4",
]  # fmt: skip
_FORMATS = flags.DEFINE_list("formats", FORMATS, "Which to run.")
_FOLDER = flags.DEFINE_string("folder", None, "Where to keep the checkpoints.")


class Quantized(dict):
    """A checkpoint's tensors, with its projections in a format."""

    def __init__(self, model, format):
        def rule(path, _):
            return format if path[-1].key.endswith("_proj.weight") else None

        super().__init__(qjax.quantize_tree(model, rule))
        self.metadata = model.metadata


def here(tensors, tokens):
    translated = hub.Translation(tensors)
    translated["token_embd.weight"] = jnp.float32(translated["token_embd.weight"])
    return llama.perplexity(llama.load(translated), tokens, _CONTEXT, [])


@torch.no_grad()
def in_transformers(folder, tokens):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    pieces = torch.tensor(tokens).reshape(_PIECES, _CONTEXT)
    # The first call decodes the weights: the MX and FP4 formats to bfloat16, whatever the model's
    # type, which is exact. So each layer is widened before it runs.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
    logits = model(pieces).logits[:, _CONTEXT // 2 : -1].flatten(0, 1)
    wanted = pieces[:, _CONTEXT // 2 + 1 :].flatten()
    return float(torch.nn.functional.cross_entropy(logits, wanted).exp())


def main():
    config = source_file("config.json")
    model = qjax.load_safetensors(source_file("model.safetensors"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    tokens = tokenizer.encode(topics["objects"] + topics["types"])[: _CONTEXT * _PIECES]
    add_row, worst = table("format", "MB", "qjax", "transformers", "difference"), 0
    with tempfile.TemporaryDirectory() as temporary:
        for format in _FORMATS.value:
            (folder := Path(_FOLDER.value or temporary, format)).mkdir(parents=True, exist_ok=True)
            (folder / "config.json").write_bytes(config.read_bytes())
            tensors = Quantized(model, format)
            qjax.save_safetensors(folder, dict(tensors), scheme="compressed-tensors")
            ours, theirs = here(tensors, tokens), in_transformers(folder, tokens)
            size = (folder / "model.safetensors").stat().st_size / 1e6
            worst = max(worst, difference := abs(theirs / ours - 1))
            add_row(
                f"`{format}`", f"{size:.0f}", f"{ours:.4f}", f"{theirs:.4f}", f"{difference:.4%}"
            )
    if worst > _TOLERANCE:
        sys.exit(f"A difference is over {_TOLERANCE:.1%}.")
