"""`qjax quantize IN OUT --format q4_k`: a GGUF file with its matrices in another format."""

import argparse
import math
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from qjax._files.gguf import save, tensor_types
from qjax._files.gguf.header import Entry
from qjax._files.gguf.importance import read_importance
from qjax._files.gguf.load import load_gguf, mapped
from qjax._ops.quantize import quantize
from qjax._tuning.table import printable
from qjax.formats import registry
from qjax.formats.format import Format
from qjax.formats.qarray import layout
from qjax.formats.qarray.convert import dequantize, from_bytes

# What llama.cpp uses for rows that are not whole blocks. Its last resort is f16.
_FALLBACKS = {
    **{"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "tq1_0": "q4_0", "tq2_0": "q4_0"},
    **dict.fromkeys(["q2_k", "q3_k", "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s"], "iq4_nl"),
    **dict.fromkeys(["iq3_xxs", "iq3_s", "iq4_xs"], "iq4_nl"),
}
# Weights that llama.cpp leaves alone, because they are small and sensitive or are not multiplied.
_KEPT = re.compile(
    r"_norm\.weight|ffn_gate_inp|position_embd|token_types|conv1d|shortconv\.conv|altup|laurel"
    r"|per_layer_model_proj|time_mix_(first|[wavg][0-2]|decay_w[12]|lerp_fused)\.|attn_rel_b"
    r"|patch_embd|patch_merger|\.rel_pos|pos_embd"
)
_INTEGER_TYPES = {id for id, dtype in tensor_types.DTYPES.items() if dtype.kind == "i"}
_PIECE_WEIGHTS = 1 << 24  # Held as float32 at once, however large the tensor.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help="a GGUF file, or any shard of one")
    parser.add_argument("output", help="the file to write")
    parser.add_argument("--format", required=True, help="one of ggml's formats, such as q4_k")
    parser.add_argument(
        "--tensor-format",
        action="append",
        default=[],
        metavar="REGEX=FORMAT",
        help="another format for the matrices whose names match; the first match counts",
    )
    parser.add_argument(
        "--imatrix",
        metavar="FILE",
        help="a GGUF file from llama-imatrix, which says how much each column's error counts",
    )


def run(arguments: argparse.Namespace) -> None:
    default = _gguf_format(arguments.format)
    rules = [_parse_rule(rule) for rule in arguments.tensor_format]
    model = load_gguf(arguments.input)
    matrices = [entry for entry in model._entries.values() if _is_matrix(entry)]
    if not matrices:
        raise ValueError(f"{arguments.input!r} has no matrix whose name ends in 'weight'.")
    for pattern, _ in rules:
        if not any(pattern.search(entry.name) for entry in matrices):
            raise ValueError(f"--tensor-format {pattern.pattern!r} matches no matrix.")
    importance = {} if arguments.imatrix is None else _importance_of(matrices, arguments.imatrix)

    plan = {name: save.plan_copy(entry) for name, entry in model._entries.items()}
    targets = {}
    for entry in matrices:
        wanted = next((format for pattern, format in rules if pattern.search(entry.name)), default)
        format = _fitting(wanted, entry.shape[-1])
        if format.ggml_type != entry.type_id:
            targets[entry.name] = format

    total = sum(math.prod(plan[name].shape) for name in targets)
    with tqdm(total=total, unit=" weights", unit_scale=True, disable=None) as progress:
        for name, format in targets.items():
            plan[name] = _plan_quantized(
                model._entries[name], format, importance.get(name), progress
            )
        save.write_file(arguments.output, list(plan.values()), _restamp(model.metadata, default))
    print(f"Quantized {len(targets)} tensors and copied {len(plan) - len(targets)}.")
    if importance and (lacking := [name for name in targets if name not in importance]):
        print(printable(f"The importance matrix has nothing for {', '.join(lacking)}."))


def _gguf_format(name: str) -> Format:
    if mix := re.fullmatch(r"(q\d_k)_(s|m|l)", name.lower()):
        raise ValueError(
            f"{name} is one of llama.cpp's mixes of formats. Use {mix[1]}, and --tensor-format for "
            "the matrices that should differ."
        )
    format = registry.get(name)
    if format.ggml_type is None:
        raise ValueError(f"GGUF has no type for {format.name}. Use one of ggml's, such as q4_k.")
    return format


def _parse_rule(rule: str) -> tuple[re.Pattern[str], Format]:
    pattern, equals, name = rule.rpartition("=")
    if not equals:
        raise ValueError(f"--tensor-format takes REGEX=FORMAT, such as attn_v=q8_0, not {rule!r}.")
    try:
        return re.compile(pattern), _gguf_format(name)
    except re.error as error:
        raise ValueError(
            f"--tensor-format {pattern!r} is no regular expression: {error}."
        ) from None


def _is_matrix(entry: Entry) -> bool:
    return (
        entry.name.endswith("weight")
        and not _KEPT.search(entry.name)
        and entry.type_id not in _INTEGER_TYPES
        and math.prod(entry.shape[:-1]) > 1
        and entry.shape[-1] > 0
    )


def _importance_of(matrices: Sequence[Entry], path: str) -> dict[str, np.ndarray]:
    """An importance matrix, checked against the model before any work is done."""
    importance = read_importance(path)
    covered = [entry for entry in matrices if entry.name in importance]
    mend = "Make one from this model with llama-imatrix."
    if not covered:
        raise ValueError(f"{path!r} names none of the model's matrices. {mend}")
    for entry in covered:
        shape = importance[entry.name].shape
        if shape[1] != entry.shape[-1] or shape[0] not in (1, math.prod(entry.shape[:-2])):
            raise ValueError(
                f"{path!r} has values of shape {shape} for {entry.name!r}, whose shape is "
                f"{entry.shape}. {mend}"
            )
    return importance


def _fitting(format: Format, k: int) -> Format:
    choices = map(registry.get, (format.name, _FALLBACKS.get(format.name, "f16"), "f16"))
    return next(choice for choice in choices if choice.fits(k))


def _restamp(metadata: dict[str, object], format: Format) -> dict[str, object]:
    """`metadata`, saying how the new file is quantized."""
    stamped = {**metadata, "general.quantization_version": gguf.GGML_QUANT_VERSION}
    stamped.pop("general.file_type", None)
    for suffix in "", "_S", "_MOE":
        if (name := f"MOSTLY_{format.name.upper()}{suffix}") in gguf.LlamaFileType.__members__:
            return {**stamped, "general.file_type": gguf.LlamaFileType[name].value}
    return stamped


def _pieces(
    entry: Entry, importance: np.ndarray | None
) -> Iterator[tuple[slice, np.ndarray | None]]:
    """Runs of a tensor's rows, each with the one importance that holds for all of it."""
    parts = [None] if importance is None else list(importance)
    rows = math.prod(entry.shape[:-1]) // len(parts)
    at_once = max(1, _PIECE_WEIGHTS // (entry.shape[-1] * layout.TILE)) * layout.TILE
    for number, part in enumerate(parts):
        end = (number + 1) * rows
        for start in range(number * rows, end, at_once):
            yield slice(start, min(start + at_once, end)), part


def _plan_quantized(
    entry: Entry, format: Format, importance: np.ndarray | None, progress: tqdm
) -> save.Planned:
    """A tensor that is quantized as it is written, a few rows at a time."""

    def write(file: BinaryIO) -> None:
        sums = np.zeros(2)
        with mapped(entry) as raw:
            for rows, emphasis in _pieces(entry, importance):
                weights = _read_rows(entry, raw.reshape(math.prod(entry.shape[:-1]), -1)[rows])
                try:
                    quantized = quantize(weights, format, importance=emphasis)
                except ValueError as error:
                    place = f" from row {rows.start} on" if rows.start else ""
                    raise ValueError(f"In tensor {entry.name!r}{place}: {error}") from None
                save.write_tensor(file, quantized)
                sums += np.asarray(_squares(weights, dequantize(quantized)))
                progress.update(weights.size)
        change = f"{tensor_types.name_of(entry.type_id)} -> {format.name}"
        nmse = sums[0] / sums[1] if sums[1] else 0
        progress.write(f"{printable(entry.name):<32} {change:<18} NMSE {nmse:.2e}")

    assert format.ggml_type is not None
    return save.Planned(entry.name, entry.shape, format.ggml_type, write)


def _read_rows(entry: Entry, raw: np.ndarray) -> jax.Array:
    if format := tensor_types.format_of(entry.type_id):
        return dequantize(from_bytes(raw, format, shape=(len(raw), entry.shape[-1])))
    return jnp.asarray(raw.view(tensor_types.DTYPES[entry.type_id]).astype(np.float32))


@jax.jit
def _squares(weights: jax.Array, rounded: jax.Array) -> jax.Array:
    return jnp.stack([jnp.square(rounded - weights).sum(), jnp.square(weights).sum()])
