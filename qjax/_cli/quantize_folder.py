"""`qjax quantize FOLDER OUT`: a safetensors model as a checkpoint for transformers and vLLM."""

import argparse
import functools
import math
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import qjax
from qjax._files.model import Listing, Model
from qjax._files.safetensors import export, export_layers
from qjax._files.safetensors.export_targets import is_expert, is_table
from qjax._files.safetensors.folder import read_json
from qjax._ops.quantize import OutOfRange
from qjax._table import printable
from qjax.formats import registry
from qjax.formats.format import Format
from qjax.formats.nonlinear import NVFP4
from qjax.formats.qarray import QArray
from qjax.formats.qarray.convert import placeholder

DENSE = "dense"
# A file does not give a layer's class, so these go by the names that transformers' models use.
_HEADS = re.compile(
    r"(?:^|\.)(?:lm_head|output|proj_out|embed_out|score|classifier|qa_outputs|decoder)$|_head$"
)
_ROUTERS = re.compile(r"(?:^|[._])gate$|router")
_TOWERS = re.compile(r"(?:^|\.)(?:vision_tower|vision_model|visual|audio_tower|\w*_projector)\.")
# Their Conv1D layers are [in features, out features], and compressed-tensors takes only Linear.
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
# Those of a model that is quantized already. The result leaves activations as they are.
_ACTIVATION_SCALES = re.compile(r"\.(?:input_(?:global_)?scale|input_zero_point|[kv]_scale)$")
_SIDE_FILES = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py", ".spm", ".bpe", ".codes")
_SIDE_NAMES = ("tokenizer", "LICENSE", "NOTICE")
# Further chat templates, and the modules of sentence-transformers, such as 1_Pooling and 2_Dense.
_SIDE_FOLDERS = "additional_chat_templates/*", "[0-9]_[A-Z]*/*"
_NVFP4_PEAK = 6 * 448 / 2  # Half its range, which leaves room for the search of each scale.

Rules = list[tuple[re.Pattern[str], str]]


def run(arguments: argparse.Namespace, rules: Rules) -> None:
    source, output = Path(arguments.input), Path(arguments.output)
    model, beside = qjax.load_safetensors(source), source if source.is_dir() else source.parent
    _check_arguments(arguments, model, beside)
    side_files = _side_files(beside)
    _refuse_overwriting(export.weights_file(output), side_files)
    listings = {entry.name: entry for entry in model._listings()}
    if any(entry.format for entry in listings.values()):
        listings = {n: entry for n, entry in listings.items() if not _ACTIVATION_SCALES.search(n)}
    formats, unfit = _choose(listings, _format_named(arguments.format), rules)
    scaled = [name for name in formats if formats[name] is NVFP4 and not is_expert(name)]
    second_scales = _second_scales(model, scaled)

    total = sum(math.prod(listings[name].shape) for name in formats)
    with tqdm(total=total, unit=" weights", unit_scale=True, disable=None) as progress:

        def quantized(name: str) -> QArray:
            w, error = _quantize(model[name], formats[name], second_scales.get(name))
            change = f"{listings[name].kind} -> {formats[name].name}"
            progress.write(f"{printable(name):<48} {change:<30} NMSE {error:.2e}")
            progress.update(w.size)
            return w

        checkpoint = export.Export()
        for name, entry in listings.items():
            if name in formats:
                like = placeholder(formats[name], entry.shape)
                checkpoint.add_matrix(name, like, functools.partial(quantized, name))
            else:
                checkpoint.add(name, functools.partial(_dense, model, name))
        checkpoint.write(output, model.metadata, side_files)

    before = sum(entry.nbytes for entry in listings.values())
    after = export.weights_file(output).stat().st_size
    print(
        f"Quantized {len(formats)} tensors and copied {len(listings) - len(formats)}: "
        f"{before / 1e6:,.2f} MB -> {after / 1e6:,.2f} MB."
    )
    for reason, names in unfit.items():
        more = f" and {len(names) - 1} more" if names[1:] else ""
        print(
            printable(f"Warning: {names[0]}{more} stayed dense, since {reason}."), file=sys.stderr
        )


def _check_arguments(arguments: argparse.Namespace, model: Model, beside: Path) -> None:
    if arguments.imatrix is not None:
        raise ValueError("--imatrix names the tensors of a GGUF file, so it takes no safetensors.")
    if arguments.output.endswith(".gguf"):
        raise ValueError(
            "A safetensors model becomes a folder, not a GGUF file. For one, convert the model "
            "with llama.cpp's convert_hf_to_gguf.py, and quantize that."
        )
    target = export.weights_file(Path(arguments.output))
    pairs = [(beside, target.parent), *((file, target) for file in beside.glob("*.safetensors"))]
    if any(a.exists() and b.exists() and a.samefile(b) for a, b in pairs):
        raise ValueError(
            f"Writing to {arguments.output!r} would destroy the input or its config. Choose "
            "another folder."
        )
    if not model.metadata:
        raise ValueError(
            f"{str(beside)!r} has no config.json, which the result needs. Download it, or quantize "
            "in Python and use qjax.save_safetensors."
        )
    for config in model.metadata, *model.metadata.values():  # A decoder may have its own.
        if isinstance(config, dict) and (kind := config.get("model_type")) in _CONV1D_MODELS:
            raise ValueError(
                f"The layers of a {kind} model are Conv1D, which compressed-tensors cannot "
                "quantize. Use qjax.quantize_params, and qjax.save_safetensors with no scheme."
            )


def _refuse_overwriting(weights: Path, side_files: Iterable[str]) -> None:
    """Only an earlier export is replaced. Elsewhere a config.json or a LICENSE is the user's."""
    earlier = read_json(weights.with_name(export.CONFIG)).get("quantization_config")
    if isinstance(earlier, dict) and earlier.get("quant_method") == export.SCHEME:
        return
    for name in weights.name, *side_files:
        if (file := weights.parent / name).exists():
            raise ValueError(
                f"The result would replace {str(file)!r}, which is no part of an earlier export. "
                "Choose a new folder."
            )


def _format_named(name: str) -> Format | None:
    if name.lower() == DENSE:
        return None
    try:
        format = registry.find(name)
        export_layers.layout_of(format, 1, format.block_size)
    except ValueError:
        raise ValueError(
            f"A safetensors folder takes {export_layers.FORMATS}, not {name!r}."
        ) from None
    return NVFP4 if format in export_layers.NVFP4_FORMATS else format


def _choose(
    listings: Mapping[str, Listing], bulk: Format | None, rules: Rules
) -> tuple[dict[str, Format], dict[str, list[str]]]:
    """The format of each matrix that is to be quantized, and the rest that would be, by reason."""
    floats = [e for e in listings.values() if e.format or re.match(r"b?f(loat)?\d\d$", e.kind)]
    matrices = [e.name for e in floats if _is_matrix(e) and not is_table(e.name)]
    usual = [name for name in matrices if _is_usual(name.removesuffix(".weight"))]
    chosen: dict[str, Format | None] = {}
    for pattern, name in rules:
        format = _format_named(name)
        # `gate` means the weights, and not the router whose name has it too.
        if not (named := [*filter(pattern.search, usual)] or [*filter(pattern.search, matrices)]):
            raise ValueError(f"--tensor-format {pattern.pattern!r} matches no Linear layer.")
        chosen = dict.fromkeys(named, format) | chosen
    formats, unfit = {}, dict[str, list[str]]()
    for name, format in (dict.fromkeys(usual, bulk) | chosen).items():
        if format is None:
            continue
        if _fits(format, listings[name].shape):
            formats[name] = format
        else:
            reason = f"rows of {listings[name].shape[-1]} are not whole groups of {format.name}"
            unfit.setdefault(reason, []).append(name)
    if packed := [e.name for e in floats if e.format and len(e.shape) != 2]:
        raise ValueError(
            f"{packed[0]!r} is a quantized stack, which compressed-tensors cannot hold. Start from "
            "the unquantized model."
        )
    if stacks := [e.name for e in floats if len(e.shape) == 3 and "experts" in e.name]:
        unfit["compressed-tensors has no stacks of experts"] = stacks
    if not formats:
        raise ValueError(
            f"No matrix can be quantized: {next(iter(unfit), 'none is chosen')}. `qjax inspect` "
            "lists the tensors, and --tensor-format names those that end in '.weight'."
        )
    return formats, unfit


def _is_matrix(entry: Listing) -> bool:
    return entry.name.endswith(".weight") and len(entry.shape) == 2 and 0 not in entry.shape


def _is_usual(layer: str) -> bool:
    return not any(kind.search(layer) for kind in (_HEADS, _ROUTERS, _TOWERS))


def _fits(format: Format, shape: tuple[int, ...]) -> bool:
    try:
        export_layers.layout_of(format, *shape)
    except ValueError:
        return False
    return format.fits(shape[-1])


def _dense(model: Model, name: str) -> jax.Array | np.ndarray:
    """Weights that are quantized already and are not chosen become the model's own type."""
    if not isinstance(tensor := model[name], QArray):
        return tensor
    given = model.metadata.get("dtype") or model.metadata.get("torch_dtype")
    return qjax.dequantize(tensor, given if given in ("float16", "bfloat16") else jnp.float32)


def _second_scales(model: Model, names: list[str]) -> dict[str, float]:
    """The power of two that brings each matrix, and those fused with it, into NVFP4's range."""
    fused = {name: export.fused_name(name.removesuffix(".weight")) for name in names}
    peaks = dict.fromkeys(fused.values(), 0.0)
    for name in names:
        peaks[fused[name]] = max(peaks[fused[name]], float(_peak(model[name])))
    exponents = {name: math.frexp(peaks[fused[name]] / _NVFP4_PEAK)[1] for name in names}
    return {name: math.ldexp(1, max(-126, exponent)) for name, exponent in exponents.items()}


def _quantize(
    weights: QArray | jax.Array | np.ndarray, format: Format, second_scale: float | None
) -> tuple[QArray, float]:
    """The result, and its NMSE."""
    try:
        if second_scale is None:
            w = qjax.quantize(weights, format)
        else:
            fields = qjax.to_fields(qjax.quantize(qjax.dequantize(weights) / second_scale, format))
            scales = np.full((len(weights), 1), second_scale, np.float32)
            w = qjax.from_fields(export_layers.NVFP4_SCALED, fields | {"row_scale": scales})
    except OutOfRange as error:
        raise ValueError(
            f"{error.cause}. Give it a format with wider scales, or {DENSE!r}, by --tensor-format."
        ) from None
    return w, float(_nmse(w, weights))


@jax.jit
def _peak(weights: QArray | jax.Array) -> jax.Array:
    return abs(qjax.dequantize(weights, jnp.float32)).max()


@jax.jit
def _nmse(w: QArray, weights: QArray | jax.Array) -> jax.Array:
    unit = jnp.clip(_peak(weights), 1e-30, 1e30)  # Or squares could leave float32's range.
    rounded, exact = (qjax.dequantize(each, jnp.float32) / unit for each in (w, weights))
    return jnp.square(rounded - exact).sum() / jnp.maximum(jnp.square(exact).sum(), 1e-30)


def _side_files(folder: Path) -> dict[str, bytes]:
    """The tokenizer, the other configs, the model's own code and its licence."""
    files = [
        file
        for file in folder.iterdir()
        if (file.suffix in _SIDE_FILES or file.name.startswith(_SIDE_NAMES))
        and not file.name.endswith(".index.json")
        and file.name not in (*export.OTHER_CONFIGS, "params.json")
    ]
    files += (file for pattern in _SIDE_FOLDERS for file in folder.glob(pattern))
    return {str(f.relative_to(folder)): f.read_bytes() for f in sorted(files) if f.is_file()}
