"""What the commands that run kernels have in common."""

import argparse
import collections

import jax

from qjax._files.gguf import tensor_types
from qjax._files.gguf.header import Entry
from qjax._files.gguf.load import Model
from qjax._ops.explain import describe_device, describe_target, where_jit_runs
from qjax.formats.format import Format
from qjax.lowering import tuned

Kind = tuple[Format, tuple[int, ...]]

ACTIVATIONS = ("float", "int8")


def machine() -> str:
    device = describe_device(where_jit_runs(()))
    return f"{tuned.device_name(device)}{describe_target(device)}; jax {jax.__version__}"


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def add_activations(parser: argparse.ArgumentParser, rows: list[int]) -> None:
    """Adds the arguments that describe x."""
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
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="the type of x (default: %(default)s)",
    )


def by_kind(model: Model, path: str) -> dict[Kind, list[Entry]]:
    """The tensors that a model multiplies by, grouped by format and shape."""
    kinds = collections.defaultdict(list)
    for entry in model._entries.values():
        format = tensor_types.format_of(entry.type_id)
        only_looked_up = entry.name == "token_embd.weight" and "output.weight" in model
        is_matrix = len(entry.shape) >= 2 and 0 not in entry.shape and not entry.fault
        if format and is_matrix and not only_looked_up:
            kinds[format, entry.shape].append(entry)
    if not kinds:
        raise ValueError(
            f"{path!r} holds no quantized matrix that qjax can read. `qjax inspect` lists its "
            "tensors, and `qjax quantize` quantizes them."
        )
    return dict(kinds)
