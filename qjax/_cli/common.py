"""What the commands that run kernels have in common."""

import argparse
import collections
import os

import jax

import qjax
from qjax._files.model import Listing, Model
from qjax._ops.explain import describe_device, describe_target, where_jit_runs
from qjax.formats.format import Format
from qjax.lowering import tuned

Kind = tuple[Format, tuple[int, ...]]

ACTIVATIONS = ("float", "int8")
DTYPES = ("float32", "bfloat16", "float16")
MODEL = "a GGUF file, or a safetensors checkpoint's folder or file"
_EMBEDDINGS = {"token_embd.weight": "output.weight", "model.embed_tokens.weight": "lm_head.weight"}


def machine() -> str:
    device = describe_device(where_jit_runs(()))
    return f"{tuned.device_name(device)}{describe_target(device)}; jax {jax.__version__}"


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def add_activations(parser: argparse.ArgumentParser, rows: list[int]) -> None:
    """Adds the arguments for the rows and the rounding of x."""
    parser.add_argument(
        "--m", type=positive, nargs="+", default=rows, help="rows of x (default: %(default)s)"
    )
    parser.add_argument(
        "--activations",
        choices=ACTIVATIONS,
        nargs="+",
        default=list(ACTIVATIONS),
        help="(default: both)",
    )


def is_safetensors(path: str) -> bool:
    return os.path.isdir(path) or path.endswith((".safetensors", ".index.json"))


def open_model(path: str) -> Model:
    return qjax.load_safetensors(path) if is_safetensors(path) else qjax.load_gguf(path)


def by_kind(model: Model, path: str) -> dict[Kind, list[Listing]]:
    """The tensors that a model multiplies by, grouped by format and shape."""
    kinds = collections.defaultdict(list)
    only_looked_up = {table for table, output in _EMBEDDINGS.items() if output in model}
    for entry in model._listings():
        entry = entry._replace(shape=entry.matrices or entry.shape)
        is_matrix = len(entry.shape) >= 2 and 0 not in entry.shape and not entry.fault
        if entry.format and is_matrix and entry.name not in only_looked_up:
            kinds[entry.format, entry.shape].append(entry)
    if not kinds:
        raise ValueError(
            f"{path!r} holds no quantized matrix that qjax can read. `qjax inspect` lists its "
            "tensors, and `qjax quantize` quantizes them."
        )
    return dict(kinds)
