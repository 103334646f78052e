"""What the readers of quantized layers work with."""

import collections
import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from qjax._files.safetensors.header import Entry
from qjax.formats.format import Format
from qjax.formats.qarray.streams import Contents

FLOATS = "F16 BF16 F32"
_LARGEST_GROUP = 256
_REQUIRED: Any = object()


class Layer(NamedTuple):
    """Weights whose tensors have the right types and shapes.

    Attributes:
      format: None if none can hold them. `read` then gives their values.
      transposed: the layer is the `.mT` of these, since its groups run along N.
    """

    format: Format | None
    shape: tuple[int, ...]
    read: Callable[[], Contents | np.ndarray]
    transposed: bool = False


class Parts:
    """The tensors that no layer has yet taken, as one layer sees them: by what follows its name."""

    def __init__(self, name: str, entries: dict[str, Entry]) -> None:
        self.name, self._entries = name, entries
        self.nbytes = 0

    def __contains__(self, suffix: str) -> bool:
        return self.name + suffix in self._entries

    def __getitem__(self, suffix: str) -> Entry:
        if suffix not in self:
            others = [name for name in self._entries if name.startswith(f"{self.name}.")]
            hint = f" If so, its {others!r:.300} are in a layout that qjax does not support."
            raise ValueError(
                f"its tensor {self.name + suffix!r} is missing. Check that the checkpoint is "
                f"whole, and that config.json is its own.{hint if others else ''}"
            )
        return self._entries[self.name + suffix]

    def first_of(self, *suffixes: str) -> str:
        """The first that the layer has, or if it has none, the first."""
        return next((suffix for suffix in suffixes if suffix in self), suffixes[0])

    def shape_of(self, suffix: str, least_rank: int = 2) -> tuple[int, ...]:
        if len(shape := self[suffix].shape) < least_rank or 0 in shape:
            raise ValueError(f"{self.name + suffix!r} has the shape {list(shape)}, not a matrix's.")
        return shape

    def take(self, suffix: str, types: str | None, *shapes: Sequence[int]) -> Entry:
        """A tensor, which must have one of the types and one of the shapes, where any are given."""
        entry = self[suffix]
        if (types and entry.type not in types.split()) or (shapes and entry.shape not in shapes):
            wanted = "/".join((types or entry.type).split()) + str(list((*shapes, entry.shape)[0]))
            raise ValueError(
                f"{entry.name!r} is {entry.type}{list(entry.shape)}, which contradicts the config: "
                f"by that and the other tensors, it is {wanted}. Check that config.json is the "
                "checkpoint's own."
            )
        self.nbytes += entry.nbytes
        return self._entries.pop(entry.name)


@dataclasses.dataclass(frozen=True)
class Settings:
    """An object in config.json, whose values are checked as they are read. Null means absent."""

    values: Mapping[str, Any]

    def __or__(self, overrides: "Settings") -> "Settings":
        return Settings(collections.ChainMap(overrides.values, self.values))  # type: ignore[arg-type]

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if (value := self.values.get(key)) is None and default is not _REQUIRED:
            return default
        if type(value) is not kind:
            raise ValueError(f"the config's {key!r} is {value!r:.80}, not of type {kind.__name__}.")
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}))

    def one_of(self, key: str, supported: Sequence[Any], default: Any = _REQUIRED) -> Any:
        value = self.get(key, type(supported[0]), default)
        if (value := value.lower() if isinstance(value, str) else value) not in supported:
            raise ValueError(
                f"{key} = {value!r:.80} is a layout that qjax does not support. It reads "
                f"{', '.join(map(repr, supported))}. Use a checkpoint of such a layout."
            )
        return value

    def size(self, key: str) -> int:
        if not 0 < (value := self.get(key, int)) < 2**31:
            raise ValueError(f"the config's {key!r} is {value}, not a size.")
        return value

    def block(self, key: str) -> tuple[int, int]:
        """Rows and columns, as [128, 128] or "128x128"."""
        value = self.values.get(key)
        if not (match := re.fullmatch(r"\[?([1-9]\d{0,8})(?:, |x)([1-9]\d{0,8})]?", str(value))):
            raise ValueError(f"the config's {key!r} is {value!r:.80}, not two sizes.")
        return int(match[1]), int(match[2])


class Scheme(NamedTuple):
    """A checkpoint's quantized layers, and what reads one."""

    layers: Sequence[str]
    read: Callable[[Parts], Layer]


def layers_with(entries: Mapping[str, Entry], *suffixes: str, weight_types: str = "") -> list[str]:
    """The layers that have any such tensor, or a `.weight` of such a type."""
    found = [name.removesuffix(end) for name in entries for end in suffixes if name.endswith(end)]
    typed = [name for name, entry in entries.items() if entry.type in weight_types.split()]
    found += [name.removesuffix(".weight") for name in typed if name.endswith(".weight")]
    return list(dict.fromkeys(found))


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Weights of `shape`, in which so many rows by so many columns share a scale."""

    shape: tuple[int, ...]
    rows: int
    columns: int

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape of the scales. The last blocks may be partial."""
        *leading, n, k = self.shape
        return (*leading, pl.cdiv(n, self.rows), pl.cdiv(k, self.columns))

    @property
    def scale_shapes(self) -> list[tuple[int, ...]]:
        """`grid`, and the shorter ways to write it if a matrix has one scale."""
        grid = self.grid
        return [grid, grid[:-1], grid[:-2]] if grid[-2:] == (1, 1) else [grid]

    @property
    def swapped(self) -> "Blocks":
        """Those of the transposed matrices."""
        *leading, n, k = self.shape
        return Blocks((*leading, k, n), self.columns, self.rows)

    @property
    def all_rows(self) -> int:
        return math.prod(self.shape[:-1])

    def group_size(self, smallest: int = 16) -> int | None:
        """The largest of a format that fits into a block. None stands for a row."""
        if self.columns >= self.shape[-1]:
            return None
        if (size := math.gcd(self.columns, _LARGEST_GROUP)) < smallest:
            raise ValueError(
                f"its groups of {self.columns} weights are not supported. qjax reads whole rows, "
                f"and multiples of {smallest}."
            )
        return size

    def by_group(self, values: np.ndarray) -> np.ndarray:
        """`[all rows, groups]` from a value for each block."""
        (*_, n, k), values = self.shape, values.reshape(self.grid)
        if (size := self.group_size(1)) and size < self.columns:
            values = values.take(np.arange(0, k, size) // self.columns, axis=-1)
        if self.rows > 1:
            values = values.take(np.arange(n) // self.rows, axis=-2)
        return values.reshape(self.all_rows, -1)

    def order_by(self, groups: Entry | None) -> np.ndarray | None:
        """The order of columns that makes each group contiguous. None if they are."""
        if groups is None:
            return None
        indices = groups.read()
        if (indices == -1).all():  # Left unset.
            return None
        order = np.argsort(indices, kind="stable")
        if (indices[order] != np.arange(len(order)) // self.columns).any():
            raise ValueError(
                f"{groups.name!r} does not put {self.columns} columns into each group, which "
                "contradicts the config. Check that config.json is the checkpoint's own."
            )
        return None if (order == np.arange(len(order))).all() else order
