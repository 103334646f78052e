"""The quantized matrices of a GGUF file, for the commands that time them."""

import collections

from qjax._gguf import tensor_types
from qjax._gguf.header import Entry
from qjax._gguf.load import Model
from qjax.formats.format import Format

Kind = tuple[Format, tuple[int, ...]]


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
