"""Writes a safetensors file, whose tensors are made one after another, a few rows at a time."""

import contextlib
import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np

from qjax._files.safetensors.header import DTYPES, MAX_HEADER_BYTES, MAX_RANK
from qjax.formats.qarray import QArray
from qjax.formats.qarray.checks import check_extent
from qjax.formats.qarray.views import checked_words

METADATA = "__metadata__"
TYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}

Chunks = Iterator[tuple[str, np.ndarray]]  # Each is the next bytes of the tensor that it names.
Metadata = Callable[[Mapping[str, int]], Mapping[str, str]]


class Planned(NamedTuple):
    """The tensors that one leaf becomes. `chunks` is called when their turn comes."""

    leaf: str
    tensors: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]
    chunks: Callable[[], Chunks]


@contextlib.contextmanager
def saving(name: str) -> Iterator[None]:
    """Puts a leaf's name into the errors of saving it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Cannot save {name!r}: {error}") from None


def check_has_values(value: Any) -> None:
    for array in jax.tree.leaves(value):
        if isinstance(array, jax.core.Tracer):
            raise TypeError("it is traced, and files are written on the host. Save outside jit.")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise ValueError("it has been deleted, as by donation. Save that function's result.")
        if isinstance(array, jax.ShapeDtypeStruct):
            raise TypeError("it has a shape and no values. Save the arrays themselves.")
    if isinstance(value, QArray):
        jax.eval_shape(checked_words, value._matrices)


def bytes_of(array: np.ndarray) -> np.ndarray:
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    return array.ravel().view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def write(file: BinaryIO, plan: Sequence[Planned], metadata: Metadata) -> None:
    """`metadata` is given each tensor's CRC-32, on which its length must not depend."""
    table = _lay_out(plan)
    checksums = dict.fromkeys(table, 0)
    base = len(_header(table, metadata(checksums)))
    for planned in plan:
        places = {name: table[name]["data_offsets"][0] for name in planned.tensors}
        with saving(planned.leaf):
            for name, chunk in planned.chunks():
                raw = bytes_of(chunk)
                file.seek(base + places[name])
                places[name] += file.write(raw.data)
                checksums[name] = zlib.crc32(raw.data, checksums[name])
                del chunk, raw  # Or they would live on while the next ones are made.
            if any(place != table[name]["data_offsets"][1] for name, place in places.items()):
                raise ValueError("it changed its size while it was saved.")
    file.seek(0)
    file.write(header := _header(table, metadata(checksums)))
    assert len(header) == base


def _lay_out(plan: Sequence[Planned]) -> dict[str, dict[str, Any]]:
    owners: dict[str, str] = {}
    for planned in plan:
        for name, (_, shape) in planned.tensors.items():
            with saving(planned.leaf):
                _check_tensor(name, shape, owners.get(name))
            owners[name] = planned.leaf
    tensors = [item for planned in plan for item in planned.tensors.items()]
    table, end = {}, 0
    # No gaps are allowed, so only this order aligns each tensor, as readers that map files need.
    for name, (dtype, shape) in sorted(tensors, key=lambda item: -item[1][0].itemsize):
        offsets = [end, end := end + math.prod(shape) * dtype.itemsize]
        table[name] = {"dtype": TYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets}
    return table


def _check_tensor(name: str, shape: tuple[int, ...], owner: str | None) -> None:
    if owner is not None:
        raise ValueError(f"both it and {owner!r} need a tensor named {name!r}. Rename one.")
    if name == METADATA or name.encode(errors="replace").decode() != name:
        raise ValueError("safetensors allows no tensor of that name. Rename it.")
    if len(shape) > MAX_RANK:
        raise ValueError(f"it is stored with {len(shape)} axes; the limit is {MAX_RANK}.")
    check_extent(shape)


def _header(table: Mapping[str, Any], metadata: Mapping[str, str]) -> bytes:
    text = json.dumps({METADATA: metadata, **table}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"Cannot save {len(table):,} tensors: their header has {len(text):,} bytes, and the "
            f"limit is {MAX_HEADER_BYTES:,}. Stack the leaves that are alike, or use several files."
        )
    return len(text).to_bytes(8, "little") + text
