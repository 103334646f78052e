"""How a tree is stored with no scheme. docs/saving.md has the layout.

Users keep these files, so what version 1 means never changes.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax._files.safetensors.header import json_object
from qjax._files.safetensors.writer import METADATA

VERSION = "1"
_VERSION, _LEAVES, _CHECKSUMS = "qjax.version", "qjax.leaves", "qjax.checksums"
# Python's own values, each with the type of its tensor. A bool is an int too, so it comes first.
SCALARS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
TEXT_ERRORS = "surrogatepass"

Record = dict[str, Any]  # What the metadata says of a leaf.


def encode_metadata(records: Mapping[str, Record], checksums: Mapping[str, int]) -> dict[str, str]:
    leaves = json.dumps(records, separators=(",", ":"))
    sums = {METADATA: zlib.crc32(leaves.encode()), **checksums}
    spelled = json.dumps({name: spell(crc) for name, crc in sums.items()}, separators=(",", ":"))
    return {_VERSION: VERSION, _LEAVES: leaves, _CHECKSUMS: spelled}


def is_ours(metadata: Any) -> bool:
    return isinstance(metadata, dict) and any(k in metadata for k in (_VERSION, _LEAVES))


def decode_metadata(
    metadata: Mapping[str, Any], example: str
) -> tuple[dict[str, Record], dict[str, Any]]:
    """The record of each leaf, and the checksum of each tensor. `example` is one's name."""

    def text(key: str) -> str:
        if not isinstance(value := metadata.get(key), str):
            raise ValueError(f"it is corrupt: its metadata has no {key!r}. Copy it again.")
        return value

    if (version := text(_VERSION)) != VERSION:
        raise ValueError(
            f"its leaves, such as {example!r}, are stored in version {version!r:.40} of qjax's "
            f"layout, but this qjax reads version {VERSION}. Upgrade qjax."
        )
    leaves, sums = (text(key).encode(errors=TEXT_ERRORS) for key in (_LEAVES, _CHECKSUMS))
    checksums = json_object(sums, f"its metadata's {_CHECKSUMS!r}")
    if checksums.pop(METADATA, None) != spell(zlib.crc32(leaves)):
        raise ValueError(
            f"it is corrupt: its metadata's {_LEAVES!r} does not match its checksum. Copy it again."
        )
    return json_object(leaves, f"its metadata's {_LEAVES!r}"), checksums


def spell(checksum: int) -> str:
    return f"{checksum:08x}"


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "float0" if dtype == jax.dtypes.float0 else dtype.name


def dtype_named(name: str) -> np.dtype[Any] | None:
    """One of JAX's types, which `dtype_name` calls so."""
    if name == "float0":  # Of the gradient of an integer.
        return jax.dtypes.float0
    kind = getattr(getattr(jnp, name, None), "dtype", None)
    return kind if isinstance(kind, np.dtype) and kind.name == name else None
