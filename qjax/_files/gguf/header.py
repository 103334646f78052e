"""One GGUF file: its metadata, and where its tensors lie."""

import bisect
import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

from qjax._files.gguf import bitnet, tensor_types
from qjax._files.gguf.values import Cursor
from qjax._files.source import Source, reading, refuse_pickle, refuse_stand_ins
from qjax.formats.qarray.checks import check_extent

MAGIC = b"GGUF"
MAX_RANK = 16

# A fork of ggml gives id 42 to blocks of 128 weights in 34 bytes: (id, weights, bytes).
_FORK_TYPE, _FORK_WEIGHTS, _FORK_BYTES = 42, 128, 34


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor in a file.

    Attributes:
      shape: in NumPy's order, which is the reverse of the file's.
      start: its position in the file.
      nbytes: its size or, if it has a fault, the room that the file leaves for it.
      fault: why it cannot be read.
    """

    name: str
    shape: tuple[int, ...]
    type_id: int
    source: Source
    start: int
    nbytes: int = 0
    fault: str | None = None

    def check(self) -> None:
        """Raises if the tensor has a fault."""
        if self.fault:
            raise ValueError(self.describe(self.fault))

    def describe(self, cause: str) -> str:
        return (
            f"Cannot read tensor {self.name!r} (type id {self.type_id}) of {self.source.path!r}: "
            f"{cause}."
        )


def read_header(path: str) -> tuple[dict[str, Any], list[Entry]]:
    """Opens a file, and returns its metadata and its tensors."""
    with reading(repr(path)):
        return _parse(Source(path))


def alignment_of(metadata: Mapping[str, Any]) -> int:
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, numbers.Integral) or not 0 < int(alignment) <= (1 << 24):
        raise ValueError(f"general.alignment is {alignment!r:.60}, not an integer from 1 to 2**24.")
    return int(alignment)


def _check_start(start: bytes) -> None:
    refuse_stand_ins(start)
    if MAGIC.startswith(start[:4]):
        return
    if start[8:9] == b"{":
        raise ValueError("it is a safetensors file, not GGUF. Open it with qjax.load_safetensors.")
    refuse_pickle(start)
    raise ValueError(f"it is not a GGUF file: it starts with {start[:8]!r}, not {MAGIC!r}.")


def _check_version(version: int) -> None:
    if version and not version & 0xFFFF:
        raise ValueError(
            "it is big-endian, which leaves the byte order of its block scales ambiguous. Use a "
            "little-endian file."
        )
    if version not in (2, 3):
        raise ValueError(f"it is GGUF version {version}. Use a file of version 2 or 3.")


def _parse(source: Source) -> tuple[dict[str, Any], list[Entry]]:
    _check_start(source.read(0, min(32, source.size)).tobytes())
    cursor = Cursor(source)
    cursor.take(len(MAGIC))
    _check_version(cursor.integer(4))
    tensor_count, key_count = cursor.integer(8), cursor.integer(8)
    cursor.expect(tensor_count, 24, "tensors")
    cursor.expect(key_count, 13, "metadata keys")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.string()) in metadata:
            raise ValueError(f"it is corrupt: the metadata key {key!r} occurs twice.")
        metadata[key] = cursor.value()

    listed = []
    for _ in range(tensor_count):
        name, rank = cursor.string(), cursor.integer(4)
        if rank > MAX_RANK:
            raise ValueError(f"tensor {name!r} has {rank:,} axes; the limit is {MAX_RANK}.")
        shape = tuple(cursor.integer(8) for _ in range(rank))[::-1]
        try:
            check_extent(shape)
        except ValueError as error:
            raise ValueError(f"tensor {name!r} is corrupt. {error}") from None
        listed.append((name, shape, cursor.integer(4), cursor.integer(8)))

    alignment = alignment_of(metadata)
    base = cursor.position + -cursor.position % alignment
    entries = [
        Entry(name, shape, type_id, source, base + offset)
        for name, shape, type_id, offset in listed
    ]
    starts = sorted({entry.start for entry in entries})
    return metadata, [_measure(entry, starts, alignment) for entry in entries]


def _measure(entry: Entry, starts: list[int], alignment: int) -> Entry:
    """`entry` with its size, checked against the room before the next tensor."""
    following = bisect.bisect_right(starts, entry.start)
    is_last = following == len(starts)
    room = (entry.source.size if is_last else starts[following]) - entry.start
    try:
        size, fault = tensor_types.size_of(entry.type_id, entry.shape), None
    except ValueError as error:
        size, fault = max(room, 1), str(error)

    # Anything may follow the last tensor, unless only its size tells which of two types it has.
    spare = math.inf if is_last and entry.type_id != bitnet.TYPE else alignment
    if size and not 0 <= room - size < spare and not fault:
        fault = f"its type and shape take {size:,} bytes, but the file's offsets give it {room:,}"
        fork_size = math.prod(entry.shape) // _FORK_WEIGHTS * _FORK_BYTES
        if entry.type_id == _FORK_TYPE and 0 <= room - fork_size < alignment:
            fault += f", as in a fork of ggml whose blocks of this id hold {_FORK_WEIGHTS} weights"
            size = room
        if entry.type_id == bitnet.TYPE:
            fault += ", so it is not BitNet's I2_S. ggml has removed its own type of this id"
    if is_last and size > max(room, 0):
        raise ValueError(
            f"it is cut short: tensor {entry.name!r} (type id {entry.type_id}) ends at byte "
            f"{entry.start + size:,}, and the file at {entry.source.size:,}. Download it again."
        )
    return dataclasses.replace(entry, nbytes=room if fault else size, fault=fault)
