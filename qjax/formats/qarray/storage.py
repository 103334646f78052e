"""What a QArray holds, without its operators. The modules that read words know only this."""

import dataclasses
import math
from typing import Any, Self, TypeVar

import jax
import numpy as np

from qjax.formats.format import Format
from qjax.formats.qarray.layout import TILE, Words, tiles_for
from qjax.formats.qarray.structure import AS_STORED, Arrangement, Structure

ViewIndex = jax.Array | np.ndarray
Weights = TypeVar("Weights", bound="Storage")  # So that a function of a QArray returns a QArray.


class Storage:
    """The leaves of matrices `[*stack, N, K]`, and the shape that they make.

    A transpose or reshape has no leaves of its own, so code that reads any starts from `_matrices`.
    """

    __slots__ = ("_index", "_leaves", "_permutation", "_structure", "_words")

    _structure: Structure
    # Each field as [*index.shape, *indexed axes, *visible axes, tiles, words along K, TILE].
    # Any float leaves come last.
    _words: dict[str, jax.Array]
    # Only in a view: the position along the indexed axes, flattened, and within their range.
    _index: ViewIndex | None
    # Only if the structure is `permuted`: which column each stored one is, as int32 [..., K].
    _permutation: jax.Array | None

    def __init__(
        self,
        structure: Structure,
        words: Words,
        index: ViewIndex | None = None,
        permutation: jax.Array | None = None,
    ) -> None:
        self._structure = structure
        self._words = {field.name: words[field.name] for field in structure.leaf_format.fields}
        self._index = index
        self._permutation = permutation if structure.permuted else None
        optional = [index] * bool(structure.indexed_axes) + [permutation] * structure.permuted
        self._leaves = (*self._words.values(), *optional)

    def _with(
        self,
        words: Words,
        index: ViewIndex | None = None,
        permutation: jax.Array | None = None,
        **structure: Any,
    ) -> Self:
        """Matrices of other words. Their permutation and structure are these, unless named."""
        permutation = self._permutation if permutation is None else permutation
        changed = dataclasses.replace(self._structure, **structure)
        return type(self)(changed, words, index, permutation)

    def _arranged(self, arrangement: Arrangement) -> Self:
        """These matrices, in the pytree node that gives them those axes."""
        raise NotImplementedError

    @property
    def _matrices(self) -> Self:
        return self

    @property
    def _arrangement(self) -> Arrangement:
        return AS_STORED

    @property
    def shape(self) -> tuple[int, ...]:
        structure = self._structure
        field = self.format.block_fields[0]
        stored: Any = getattr(self._words[field.name], "shape", ())
        outer = 0 if self._index is None else np.ndim(self._index)
        segment_tiles = max(1, tiles_for(structure.segment_rows))
        if (
            len(stored) < outer + structure.indexed_axes + 3
            or stored[-1] != TILE
            or stored[-2] % field.words
            or stored[-3] % segment_tiles
        ):
            raise ValueError(
                f"This {self.format.name} QArray's leaves were cut within a matrix (to {stored}), "
                "as by vmap or scan over its rows. Map over the leading axis of a qjax.stack, "
                "select rows with qjax.take, or split a matrix with qjax.shard."
            )
        n = stored[-3] // segment_tiles * structure.segment_rows
        k = stored[-2] // field.words * self.format.block_size - structure.k_padding
        return (*stored[:outer], *stored[outer + structure.indexed_axes : -3], n, k)

    @property
    def format(self) -> Format:
        return self._matrices._structure.format

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type that the weights stand for, and decode to unless another is asked for."""
        return np.dtype(self._matrices._structure.dtype)

    def __len__(self) -> int:
        return self.shape[0]
