"""`qjax quantize IN OUT --format q4_k`: a GGUF file with its matrices in other formats.

A safetensors model is left to `quantize_folder`.
"""

import argparse
import dataclasses
import functools
import math
import os
import re
import sys
from collections.abc import Mapping
from typing import BinaryIO

import gguf
from tqdm import tqdm

from qjax._cli import quantize_folder
from qjax._cli.common import is_safetensors
from qjax._files.gguf import convert, recipes, save, scales, tensor_types
from qjax._files.gguf.importance import importance_of
from qjax._files.gguf.load import GGUFModel, open_gguf
from qjax._files.safetensors import export_layers
from qjax._table import printable
from qjax.formats import registry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = [name for name in registry.names() if registry.find(name).ggml_type is not None]
    parser.add_argument("input", help="a GGUF file or any shard of one, or a safetensors folder")
    parser.add_argument("output", help="the GGUF file, or the folder, to write")
    parser.add_argument(
        "--format",
        required=True,
        help=f"a mix of llama.cpp's: {', '.join(recipes.MIXES)}; or one format for all matrices: "
        f"{', '.join(formats)}, f32. A folder takes {export_layers.FORMATS}",
    )
    parser.add_argument(
        "--tensor-format",
        action="append",
        default=[],
        metavar="REGEX=FORMAT",
        help="another format for the matrices whose names match; the first match counts. "
        f"In a folder, {quantize_folder.DENSE} leaves them unquantized",
    )
    parser.add_argument(
        "--imatrix",
        metavar="FILE",
        help="a file from llama-imatrix, which says how much each column's error counts",
    )


def run(arguments: argparse.Namespace) -> None:
    if is_safetensors(arguments.input):
        return quantize_folder.run(arguments, list(map(_parse_rule, arguments.tensor_format)))
    model = open_gguf(arguments.input)
    _check_output(model, arguments)
    entries, wanted = model._stored, _wanted_types(model, arguments)
    planned = {name: save.plan_copy(entry) for name, entry in entries.items()}
    importance = {}
    if arguments.imatrix is not None:
        importance = importance_of([entries[name] for name in wanted], arguments.imatrix)
    conversions = [
        convert.Conversion(entry, type_id, importance.get(name))
        for name, entry in entries.items()
        if name in wanted
        and (type_id := convert.fitting_type(entry, wanted[name])) != entry.type_id
    ]

    for conversion in conversions:  # In another type, codes would pass for weights.
        if fault := model._scale_faults.get(conversion.entry.name):
            raise ValueError(conversion.entry.describe(fault))

    alarms: list[str] = []
    total = sum(math.prod(conversion.entry.shape) for conversion in conversions)
    with tqdm(total=total, unit=" weights", unit_scale=True, disable=None) as progress:
        for conversion in conversions:
            conversion, scale = _with_scale(conversion, model)
            write = functools.partial(_write, conversion, progress, alarms)
            name, shape = conversion.entry.name, conversion.entry.shape
            planned |= {name: save.Planned(name, shape, conversion.type_id, write), **scale}
        metadata = _restamp(model.metadata, arguments.format)
        save.write_file(arguments.output, list(planned.values()), metadata)

    before = sum(source.size for source in {entry.source for entry in entries.values()})
    print(
        f"Quantized {len(conversions)} tensors and copied {len(entries) - len(conversions)}: "
        f"{before / 1e6:,.2f} MB -> {os.path.getsize(arguments.output) / 1e6:,.2f} MB."
    )
    lacking = [each.entry.name for each in conversions if each.importance is None]
    if arguments.imatrix is not None and lacking:
        print(printable(f"The importance matrix has nothing for {', '.join(lacking)}."))
    for alarm in alarms:
        print(printable(alarm), file=sys.stderr)


def _check_output(model: GGUFModel, arguments: argparse.Namespace) -> None:
    sources = {entry.source for entry in model._stored.values()}
    paths = [arguments.input, *(source.path for source in sources), arguments.imatrix]
    for path in filter(None, paths):
        if os.path.exists(arguments.output) and os.path.samefile(path, arguments.output):
            raise ValueError(
                f"Writing {arguments.output!r} would destroy the input {path!r}, which is the same "
                "file. Choose another name."
            )


def _wanted_types(model: GGUFModel, arguments: argparse.Namespace) -> dict[str, int]:
    """The type id that is asked for each matrix that is to be quantized."""
    matrices = [name for name, entry in model._entries.items() if recipes.is_matrix(entry)]
    usual = [name for name in matrices if recipes.is_quantized(name, model.metadata)]
    if (mix := arguments.format.lower()) in recipes.MIXES and usual:
        formats = recipes.formats_of_mix(mix, model, model.metadata)
        wanted = {name: _type_named(formats[name]) for name in usual}
    else:
        wanted = dict.fromkeys(usual, _type_named(recipes.MIXES.get(mix, mix)))
    for pattern, format in map(_parse_rule, reversed(arguments.tensor_format)):
        type_id = _type_named(format)
        # `ffn_gate` means the weights, and not the router or the bias whose names have it too.
        named = [*filter(pattern.search, usual)] or [*filter(pattern.search, matrices)]
        if not named:
            raise ValueError(f"--tensor-format {pattern.pattern!r} matches no matrix.")
        wanted |= dict.fromkeys(named, type_id)
    if not wanted:
        raise ValueError(
            f"{arguments.input!r} has no matrix that llama.cpp would quantize. Name the tensors, "
            "as in --tensor-format 'lora_[ab]=q8_0'; `qjax inspect` lists them."
        )
    return wanted


def _type_named(name: str) -> int:
    if re.fullmatch(r"q\d_k_(s|m|l)|iq[23]_m|iq3_xs|mxfp4_moe", name.lower()):
        raise ValueError(
            f"{name} is one of llama.cpp's mixes of formats. --format takes "
            f"{' and '.join(recipes.MIXES)}; make others from one format, such as q4_k, and "
            "--tensor-format for the matrices that should differ."
        )
    return tensor_types.id_named(name)


def _parse_rule(rule: str) -> tuple[re.Pattern[str], str]:
    pattern, equals, name = rule.rpartition("=")
    if not equals:
        raise ValueError(f"--tensor-format takes REGEX=FORMAT, such as attn_v=q8_0, not {rule!r}.")
    try:
        return re.compile(pattern), name
    except re.error as error:
        raise ValueError(
            f"--tensor-format {pattern!r} is no regular expression: {error}."
        ) from None


def _with_scale(
    conversion: convert.Conversion, model: GGUFModel
) -> tuple[convert.Conversion, dict[str, save.Planned]]:
    """An NVFP4 matrix gets a scale, on top of any that it has, where llama.cpp applies one."""
    if tensor_types.name_of(conversion.type_id) != "nvfp4":
        return conversion, {}
    name = recipes.scale_name(conversion.entry.name, model.metadata)
    if name is None or name in model:  # One that is listed does not multiply this matrix.
        return convert.unscaled_nvfp4(conversion), {}
    factors, earlier = convert.nvfp4_scales(conversion.entry), model._stored.get(name)
    (tensor,) = save.plan_tensor(name, {name: factors * (scales.read(earlier) if earlier else 1)})
    return dataclasses.replace(conversion, scales=factors), {name: tensor}


def _write(
    conversion: convert.Conversion, progress: tqdm, alarms: list[str], file: BinaryIO
) -> None:
    error = convert.write(conversion, file, progress.update)
    name = conversion.entry.name
    old, new = map(tensor_types.name_of, (conversion.entry.type_id, conversion.type_id))
    progress.write(f"{printable(name):<32} {f'{old} -> {new}':<18} NMSE {error.nmse:.2e}")
    if excess := error.excess(conversion.type_id):
        alarms.append(
            f"Warning: the error of {name} is {excess:.3g} times {new}'s usual one. Give it "
            "more bits with --tensor-format."
        )


def _restamp(metadata: Mapping[str, object], format: str) -> dict[str, object]:
    """`metadata`, saying how the new file is quantized."""
    stamped = {**metadata, "general.quantization_version": gguf.GGML_QUANT_VERSION}
    stamped.pop("general.file_type", None)
    for pattern in "MOSTLY_{}", "MOSTLY_{}_S", "MOSTLY_{}_MOE", "ALL_{}":
        if (name := pattern.format(format.upper())) in gguf.LlamaFileType.__members__:
            return {**stamped, "general.file_type": gguf.LlamaFileType[name].value}
    return stamped
