"""`qjax inspect FILE`: what a GGUF file holds, from its header alone."""

import argparse
import collections
import math
import reprlib
from collections.abc import Sequence

from qjax._files.gguf import tensor_types
from qjax._files.gguf.header import Entry
from qjax._files.gguf.load import load_gguf
from qjax._tuning.table import format_table, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a GGUF file, or any shard of one")
    parser.add_argument("--metadata", action="store_true", help="list the metadata too")


def run(arguments: argparse.Namespace) -> None:
    model = load_gguf(arguments.file)
    if arguments.metadata:
        brief = reprlib.Repr()
        brief.maxstring = brief.maxother = 80
        for key, value in model.metadata.items():
            print(printable(f"{key} = {brief.repr(value)}"))
        print()

    entries = list(model._entries.values())
    by_format = collections.defaultdict(list)
    rows = []
    for entry in entries:
        format = tensor_types.name_of(entry.type_id)
        by_format[format].append(entry)
        rows.append((entry.name, format, str(list(entry.shape)), *_sizes([entry])[1:]))
    print(format_table(("tensor", "format", "shape", "bits/weight", "bytes"), rows, text_columns=3))

    print()
    rows = [
        (format, str(len(group)), *_sizes(group))
        for format, group in [*sorted(by_format.items()), ("total", entries)]
    ]
    print(
        format_table(("format", "tensors", "weights", "bits/weight", "bytes"), rows, text_columns=1)
    )
    for entry in entries:
        if entry.fault:
            print(printable(entry.describe(entry.fault)))


def _sizes(entries: Sequence[Entry]) -> tuple[str, str, str]:
    weights = sum(math.prod(entry.shape) for entry in entries)
    nbytes = sum(entry.nbytes for entry in entries)
    return f"{weights:,}", f"{8 * nbytes / weights:.2f}" if weights else "-", f"{nbytes:,}"
