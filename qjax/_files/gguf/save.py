"""save_gguf: a file is written a tensor at a time, and takes its name only when it is whole."""

import os
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np

from qjax._files.gguf import bitnet, rotations, scales, tensor_types
from qjax._files.gguf.header import MAGIC, MAX_RANK, Entry, alignment_of
from qjax._files.gguf.load import GGUFModel, Tensor, is_shard
from qjax._files.gguf.values import encode_string, encode_value, is_nested
from qjax._files.replace import replacing
from qjax.formats.qarray import QArray
from qjax.formats.qarray.checks import check_extent
from qjax.formats.qarray.convert import check_has_bytes, to_bytes
from qjax.formats.ternary import I2_S

_VERSION = 3
_COPY_BYTES = 1 << 22
_GGML_NAME_BYTES, _GGML_RANK = 63, 4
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
    A loaded model brings its own metadata, unless other is given. Weights that loaded with a
    `.scale` tensor get it back.
    """
    if not hasattr(tensors, "keys"):
        raise TypeError(
            "save_gguf takes a path and then a dict from names to tensors, not a "
            f"{type(tensors).__name__}."
        )
    if isinstance(tensors, GGUFModel):
        plan = [plan_copy(entry) for entry in tensors._stored.values()]
        metadata = tensors.metadata if metadata is None else metadata
        is_rotated = any(entry.fault == rotations.FAULT for entry in tensors._entries.values())
        if is_rotated and not rotations.is_declared(metadata):
            raise ValueError(
                "This model's weights are stored rotated, which the given metadata does not say. "
                "Pass model.metadata with your changes merged in."
            )
    else:
        plan = [planned for name in tensors for planned in plan_tensor(name, tensors)]
    write_file(path, plan, metadata or {})


def plan_copy(entry: Entry) -> Planned:
    """A tensor of another file, byte for byte."""
    entry.check()

    def write(file: BinaryIO) -> None:
        for done in range(0, entry.nbytes, _COPY_BYTES):
            size = min(_COPY_BYTES, entry.nbytes - done)
            file.write(entry.source.read(entry.start + done, size).data)

    return Planned(entry.name, entry.shape, entry.type_id, write)


def plan_tensor(name: str, tensors: Mapping[str, Tensor]) -> list[Planned]:
    """The tensor of this name, and its scale if it needs one."""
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
    try:
        check_extent(tensor.shape)
        if isinstance(tensor, QArray):
            check_has_bytes(tensor)
    except ValueError as error:
        raise ValueError(f"Cannot save tensor {name!r}. {error}") from None
    if isinstance(tensor, QArray) and (under := scales.type_under(tensor.format)) is not None:
        return _plan_with_scale(name, tensors, tensor, under)
    if isinstance(tensor, QArray) and tensor.format is I2_S:
        return [_plan_bitnet(name, tensors, tensor)]
    kind = tensor.format if isinstance(tensor, QArray) else tensor.dtype
    type_id = tensor_types.id_of(name, kind)
    # The mapping may be lazy, so the tensor is fetched again and not kept.
    return [Planned(name, tensor.shape, type_id, lambda file: write_tensor(file, tensors[name]))]


def _plan_bitnet(name: str, tensors: Mapping[str, Any], w: QArray) -> Planned:
    if w.size % I2_S.block_size or not w.size:
        raise ValueError(
            f"Cannot save tensor {name!r}: its {w.size} weights are not whole blocks of I2_S. "
            "Requantize it to one of ggml's formats."
        )

    def write(file: BinaryIO) -> None:
        file.write(bitnet.tensor_bytes(name, tensors[name]).data)

    return Planned(name, w.shape, bitnet.TYPE, write)


def _plan_with_scale(
    name: str, tensors: Mapping[str, Any], w: QArray, type_id: int
) -> list[Planned]:
    _, factors = scales.split(name, w)
    if (scale_name := scales.name_for(name)) is None:
        raise ValueError(
            f"Cannot save tensor {name!r}: it is {w.format.name}, and GGUF has a scale only for a "
            "name that ends in '.weight'. Rename it."
        )
    if scale_name in tensors:
        raise ValueError(
            f"Cannot save tensor {scale_name!r}: {name!r} is {w.format.name}, whose own scale "
            "takes that name. Leave it out."
        )

    def write(file: BinaryIO) -> None:
        write_tensor(file, scales.split(name, tensors[name])[0])

    return [Planned(name, w.shape, type_id, write), *plan_tensor(scale_name, {scale_name: factors})]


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
    values = {
        key: _encoded(key, value) for key, value in metadata.items() if key not in _SHARD_KEYS
    }
    if reason := next(_unsupported_by_ggml(plan, values), None):
        warnings.warn(
            f"qjax can open {os.fsdecode(path)!r}, but ggml and llama.cpp cannot: {reason}.",
            stacklevel=3,
        )
    keys = [encode_string(key) + value for key, value in values.items()]
    header = [MAGIC, struct.pack("<IQQ", _VERSION, len(plan), len(keys)), *keys]
    offset = 0
    for (name, shape, type_id, _), size in zip(plan, sizes, strict=True):
        place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, offset)
        header.append(encode_string(name) + place)
        offset += size + -size % alignment

    with replacing(path) as file:
        file.writelines(header)
        file.write(bytes(-file.tell() % alignment))
        for tensor, size in zip(plan, sizes, strict=True):
            start = file.tell()
            tensor.write(file)
            if file.tell() - start != size:
                raise ValueError(f"Tensor {tensor.name!r} changed its size while it was saved.")
            file.write(bytes(-size % alignment))


def _encoded(key: str, value: Any) -> bytes:
    try:
        if not isinstance(key, str):
            raise TypeError("A key must be a string.")
        return encode_value(value)
    except TypeError as error:
        raise TypeError(f"Cannot save the metadata key {key!r}. {error}") from None


def _unsupported_by_ggml(plan: Sequence[Planned], values: Mapping[str, bytes]) -> Iterator[str]:
    """What GGUF allows and ggml's own reader does not."""
    for name, shape, type_id, _ in plan:
        if len(encode_string(name)) - len(encode_string("")) > _GGML_NAME_BYTES:
            yield f"the name {name!r} has more than {_GGML_NAME_BYTES} bytes; shorten it"
        if len(shape) > _GGML_RANK:
            yield f"{name!r} has more than {_GGML_RANK} axes; merge some"
        if not tensor_types.is_ggmls(type_id):
            yield f"{name!r} is {tensor_types.name_of(type_id)}; quantize it to a format of ggml's"
    for key, value in values.items():
        if not key:
            yield "a metadata key is empty; name it"
        if is_nested(value):
            yield f"the metadata key {key!r} is an array of arrays; flatten it"
        if key == "general.alignment" and value[:4] != encode_value(32)[:4]:
            yield "general.alignment is no uint32; give a Python int"
