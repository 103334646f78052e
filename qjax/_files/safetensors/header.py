"""One safetensors file, and where its tensors lie."""

import dataclasses
import itertools
import json
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from qjax._files.source import Source, reading, refuse_pickle, refuse_stand_ins
from qjax.formats.qarray.checks import MAX_ELEMENTS
from qjax.formats.qarray.repack import RowReader

MAX_HEADER_BYTES = 100_000_000
MAX_RANK = 16
DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": jnp.bfloat16,
    "C64": np.complex64,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor in a file.

    Attributes:
      type: as the file spells it, such as "BF16".
      metadata: its file's `__metadata__`.
    """

    name: str
    type: str
    shape: tuple[int, ...]
    source: Source
    start: int
    metadata: Any = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(DTYPES[self.type])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        return self.source.read_array(self.start, self.shape, self.dtype)

    def rows(self, count: int) -> RowReader:
        """Reads its bytes as so many rows."""
        return self.source.rows(self.start, self.nbytes // count)


def read_header(path: str) -> dict[str, Entry]:
    """Opens a file, and returns its tensors."""
    with reading(repr(path)):
        return _parse(Source(path))


def json_object(text: bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not JSON ({error}). Download it again.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object. Download it again.")
    return value


def is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _check_start(start: bytes) -> None:
    refuse_stand_ins(start)
    if start.startswith(b"GGUF"):
        raise ValueError("it is a GGUF file, not safetensors. Open it with qjax.load_gguf.")
    if start[7:9] == b"\0{":
        return
    refuse_pickle(start)
    raise ValueError(f"it is not a safetensors file: it starts with {start[:9]!r}.")


def _parse(source: Source) -> dict[str, Entry]:
    _check_start(start := source.read(0, min(32, source.size)).tobytes())
    if (size := int.from_bytes(start[:8], "little")) > MAX_HEADER_BYTES:
        raise ValueError(f"its header has {size:,} bytes; the limit is {MAX_HEADER_BYTES:,}.")
    _check_holds(source, "its header", 8 + size)
    header = json_object(source.read(8, size).tobytes(), "its header")
    metadata = header.pop("__metadata__", None)
    entries = {n: _entry(n, about, source, 8 + size, metadata) for n, about in header.items()}

    # No gap is allowed either: a name that occurs twice would leave one.
    end = 8 + size
    filled = sorted((entry for entry in entries.values() if entry.nbytes), key=lambda e: e.start)
    for entry in filled:
        if entry.start != end:
            raise ValueError(
                f"it is corrupt: tensor {entry.name!r} starts at byte {entry.start:,}, but what "
                f"comes before it ends at {end:,}. Download it again."
            )
        _check_holds(source, f"tensor {entry.name!r}", end := end + entry.nbytes)
    return entries


def _check_holds(source: Source, what: str, end: int) -> None:
    if end > source.size:
        raise ValueError(
            f"it is cut short: {what} ends at byte {end:,}, and the file at {source.size:,}. "
            "Download it again."
        )


def _entry(name: str, about: Any, source: Source, base: int, metadata: Any) -> Entry:
    match about:
        case {"dtype": str(type), "shape": list(shape), "data_offsets": [start, end]} if all(
            map(is_size, itertools.chain(shape, (start, end)))
        ):
            entry = Entry(name, type, tuple(shape), source, base + start, metadata)
        case _:
            raise ValueError(f"it is corrupt: tensor {name!r} is described as {about!r:.200}.")
    if type not in DTYPES:
        raise ValueError(f"tensor {name!r} has the type {type!r:.40}, not one of {list(DTYPES)}.")
    if len(shape) > MAX_RANK:
        raise ValueError(f"tensor {name!r} has {len(shape):,} axes; the limit is {MAX_RANK}.")
    if entry.nbytes != end - start:
        raise ValueError(
            f"it is corrupt: tensor {name!r} is {type}{shape}, which takes {entry.nbytes:,} bytes, "
            f"but its offsets give it {end - start:,}. Download it again."
        )
    # The file's size bounds no empty tensor's axes, and XLA aborts if their product overflows.
    if math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ValueError(
            f"it is corrupt: tensor {name!r} has the shape {shape}; the limit is "
            f"{MAX_ELEMENTS:,} elements, with empty axes left out. Download it again."
        )
    return entry
