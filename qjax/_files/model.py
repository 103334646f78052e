"""An open model, whichever kind of file holds it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax._ops.trees import LazyTensors, Tensor
from qjax.formats.format import Format
from qjax.formats.qarray import QArray


class Listing(NamedTuple):
    """What the headers say of a tensor.

    Attributes:
      kind: the name of its format or type.
      format: None unless it is quantized.
      nbytes: in the file.
      fault: the error that reading it would give.
    """

    name: str
    kind: str
    format: Format | None
    shape: tuple[int, ...]
    nbytes: int
    fault: str | None = None


class Model(LazyTensors):
    """The tensors of a model, by name. Each lookup reads the file anew, so keep the result.

    Attributes:
      metadata: a GGUF file's keys and values, or a folder's config.json.
    """

    def __init__(self, metadata: dict[str, Any], entries: Mapping[str, Any]) -> None:
        self.metadata = metadata
        self._entries = entries

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise KeyError(name)
        with jax.ensure_compile_time_eval():
            return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _read(self, name: str) -> Tensor:
        raise NotImplementedError

    def _listings(self) -> list[Listing]:
        raise NotImplementedError

    def _first_rows(self, name: str, count: int) -> QArray:
        """Of the first matrix of a quantized tensor."""
        raise NotImplementedError


def on_device(array: np.ndarray) -> Tensor:
    """A JAX array, unless that would narrow its type."""
    is_narrowed = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
    return array if is_narrowed else jax.device_put(array)
