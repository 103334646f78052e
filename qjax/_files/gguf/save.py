"""save_gguf: a file is written a tensor at a time, and takes its name only when it is whole."""

import contextlib
import os
import shutil
import struct
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np

from qjax._files.gguf import tensor_types
from qjax._files.gguf.header import MAGIC, MAX_RANK, Entry, alignment_of
from qjax._files.gguf.load import Model, Tensor, is_shard, mapped
from qjax._files.gguf.values import encode_string, encode_value
from qjax.formats.qarray import QArray
from qjax.formats.qarray.convert import to_bytes

_VERSION = 3
_SHARD_KEYS = ("split.no", "split.count", "split.tensors.count")


class Planned(NamedTuple):
    """A tensor that is to be written. `write` is called when its turn comes."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    write: Callable[[BinaryIO], object]


def save_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes QArrays and plain arrays as one GGUF file. If that fails, `path` is left as it was.

    Metadata from `load_gguf` keeps its types. A Python int is written as uint32, a list of them as
    int32, and a float as float32, where they fit; NumPy scalars and arrays choose other types.
    A loaded model brings its own metadata, unless other is given.
    """
    if not hasattr(tensors, "keys"):
        raise TypeError(
            "save_gguf takes a path and then a dict from names to tensors, not a "
            f"{type(tensors).__name__}."
        )
    if isinstance(tensors, Model):
        plan = [plan_copy(entry) for entry in tensors._entries.values()]
        metadata = tensors.metadata if metadata is None else metadata
    else:
        plan = [_plan_tensor(name, tensors) for name in tensors]
    write_file(path, plan, metadata or {})


def plan_copy(entry: Entry) -> Planned:
    """A tensor of another file, byte for byte."""
    if entry.fault:
        raise entry.error(entry.fault)

    def write(file: BinaryIO) -> None:
        with mapped(entry) as raw:
            file.write(raw.data)

    return Planned(entry.name, entry.shape, entry.type_id, write)


def _plan_tensor(name: str, tensors: Mapping[str, Tensor]) -> Planned:
    tensor = tensors[name]
    if not isinstance(name, str) or not isinstance(tensor, Tensor | np.generic):
        raise TypeError(
            f"tensors must map names to arrays or QArrays, but it maps {name!r} to a "
            f"{type(tensor).__name__}. Flatten a nested tree first."
        )
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tensor)):
        raise TypeError("save_gguf writes on the host. Call it outside jit.")
    if tensor.ndim > MAX_RANK:
        raise ValueError(f"Tensor {name!r} has {tensor.ndim} axes; the limit is {MAX_RANK}.")
    kind = tensor.format if isinstance(tensor, QArray) else tensor.dtype
    type_id = tensor_types.id_of(name, kind)
    # The mapping may be lazy, so the tensor is fetched again and not kept.
    return Planned(name, tensor.shape, type_id, lambda file: write_tensor(file, tensors[name]))


def write_tensor(file: BinaryIO, tensor: Tensor) -> None:
    array = to_bytes(tensor) if isinstance(tensor, QArray) else np.asarray(tensor)
    file.write(array.ravel().view(np.uint8).data)


def write_file(
    path: str | os.PathLike[str], plan: Sequence[Planned], metadata: Mapping[str, Any]
) -> None:
    if is_shard(path):
        raise ValueError(
            f"Cannot write {os.fsdecode(path)!r}: it is a shard, and the others of its model could "
            "not be read without it. Choose another name, or delete the shards first."
        )
    alignment = alignment_of(metadata)
    if alignment.bit_count() != 1:
        raise ValueError(f"general.alignment is {alignment}. Other readers need a power of two.")
    sizes = [tensor_types.size_of(tensor.type_id, tensor.shape) for tensor in plan]
    keys = [_encode_item(key, value) for key, value in metadata.items() if key not in _SHARD_KEYS]
    header = [MAGIC, struct.pack("<IQQ", _VERSION, len(plan), len(keys)), *keys]
    offset = 0
    for (name, shape, type_id, _), size in zip(plan, sizes, strict=True):
        place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)
        header.append(encode_string(name) + place)
        offset += size + -size % alignment

    with _replacing(path) as file:
        file.writelines(header)
        file.write(bytes(-file.tell() % alignment))
        for tensor, size in zip(plan, sizes, strict=True):
            start = file.tell()
            tensor.write(file)
            if file.tell() - start != size:
                raise ValueError(f"Tensor {tensor.name!r} changed its size while it was saved.")
            file.write(bytes(-size % alignment))


def _encode_item(key: str, value: Any) -> bytes:
    try:
        if not isinstance(key, str):
            raise TypeError("A key must be a string.")
        return encode_string(key) + encode_value(value)
    except TypeError as error:
        raise TypeError(f"Cannot save the metadata key {key!r}. {error}") from None


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file beside `path`, which takes its place if the block ends well."""
    target = Path(path)
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {str(target)!r}: it exists, and is not a regular file.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(target)!r}: its folder does not exist.")
    partial = target.with_name(f".qjax-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
