"""An open model, whichever kind of file holds it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax._files import leaves, restore
from qjax._ops.trees import LazyTensors, Tensor, map_tensors
from qjax.formats.format import Format
from qjax.formats.qarray import QArray


class Listing(NamedTuple):
    """What the headers say of a tensor.

    Attributes:
      kind: the name of its format or type.
      format: None unless it is quantized.
      nbytes: in the file.
      fault: the error that reading it would give.
      matrices: the shape as `[..., N, K]`, where `shape` may have other axes.
    """

    name: str
    kind: str
    format: Format | None
    shape: tuple[int, ...]
    nbytes: int
    fault: str | None = None
    matrices: tuple[int, ...] | None = None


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

    def restore(self, like: Any) -> Any:
        """The tree that `like` is, with each leaf read from the tensor that its path names.

        `like` gives the structure, the shapes and the devices. It may be dense, or come from
        `jax.eval_shape`: formats and types are the file's. Its functions are kept.

        Raises:
          ValueError: before anything is read, if a name is missing or left over, or a shape
            differs.
        """
        restore.check_fits(like, {entry.name: entry.shape for entry in self._listings()})
        first_of_tie: dict[str, Any] = {}

        def read(path: jax.tree_util.KeyPath, target: Any) -> Any:
            if leaves.is_static(target):
                return target
            tie = self._tie(name := leaves.name_of(path))
            if tie in first_of_tie:
                leaf = self._tied(name, first_of_tie[tie])
            else:
                leaf = leaves.read_next(self, name)
            leaf = restore.placed_like(name, leaf, target)
            if tie is not None:
                first_of_tie.setdefault(tie, leaf)
            return leaf

        return map_tensors(read, like)

    def _tie(self, name: str) -> str | None:
        """If several names share this one's data, something that is equal for just those."""
        return None

    def _tied(self, name: str, other: Any) -> Any:
        """The tensor of this name, made of another with the same `_tie`."""
        raise NotImplementedError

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
