"""What a kernel is asked to compute, and the sizes with which it does so."""

import dataclasses
import enum
from typing import Any

import numpy as np

from qjax.formats.format import Format


class Activations(enum.StrEnum):
    """How x is rounded, as `activations=` names it."""

    FLOAT = "float"
    INT8 = "int8"  # By the kernel, as `activations.round_to_int8` defines.
    INT8_ROW = "int8_row"
    UINT8_TENSOR = "uint8_tensor"


ZERO_POINT = Activations.INT8_ROW, Activations.UINT8_TENSOR  # x comes rounded already.


class Precision(enum.StrEnum):
    """What `precision=` comes to."""

    DEFAULT = "default"
    THREE_PASSES = "BF16_BF16_F32_X3"  # Three bfloat16 products may stand for one in float32.
    HIGHEST = "highest"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """One grouped product: `y[g] = x[g] @ w[ids[g]].T`, in float32.

    A plain matmul is one group. A view of a stack, a batch of weights and a mixture of experts
    differ only in their ids, so no weight is ever sliced or copied.

    The operands are x `[groups, m, k]`, int32 ids `[groups]`, and each field's words
    `[matrices, n / TILE, words along K, TILE]`; y is `[groups, m, n]`. No size is zero. Ids past
    the end are clamped. A negative id marks a group whose result is unused and may be anything.

    Attributes:
      n: stored rows, a whole number of tiles.
      k: stored columns, a whole number of blocks.
      dtype: the type of x.
      narrow: y is about to be rounded to x's type, so a backend may return it in that.
      transposed: the backward product instead, `y[g] = x[g] @ w[ids[g]]`, from n columns to k.
      load: with a `Routing`, the rows of x that a matrix gets on average.
    """

    format: Format
    matrices: int
    groups: int
    m: int
    n: int
    k: int
    dtype: np.dtype[Any]
    activations: Activations = Activations.FLOAT
    precision: Precision = Precision.DEFAULT
    narrow: bool = False
    transposed: bool = False
    load: int | None = None

    @property
    def int8(self) -> bool:
        return self.activations == Activations.INT8

    @property
    def zero_point(self) -> bool:
        """Whether a row of x is whole multiples of a power of two, which with 0 span 255 of it."""
        return self.activations in ZERO_POINT

    @property
    def precise(self) -> bool:
        return self.precision != Precision.DEFAULT

    @property
    def result_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.narrow else np.dtype(np.float32)

    @property
    def blocks(self) -> int:
        """Blocks in a row."""
        return self.k // self.format.block_size


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Config:
    """How a kernel divides its work. A field left as None gets the backend's default.

    A backend refuses a field that it has no use for.

    Attributes:
      algorithm: the kernel, by name. The other fields size it.
      block_m: rows of x in one program.
      block_n: rows of w in one program.
      block_k: columns that are decoded at once.
      subgroup_size: lanes that work in lockstep: a CPU's vector, a GPU's warp.
      tile_m: rows of x whose accumulators are in registers together.
      split_k: programs that share one sum over K.
      num_warps: subgroups in one program.
      num_stages: depth of the pipeline of loads.
      num_threads: the most threads to use.
      group_size: weights that share a scale and a bias in MLX's fused product.
    """

    algorithm: str | None = None
    block_m: int | None = None
    block_n: int | None = None
    block_k: int | None = None
    subgroup_size: int | None = None
    tile_m: int | None = None
    split_k: int | None = None
    num_warps: int | None = None
    num_stages: int | None = None
    num_threads: int | None = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.algorithm, str | None):
            raise ValueError(f"Config's algorithm must be a name or None, not {self.algorithm!r}.")
        for name, value in given(self).items():
            if name != "algorithm" and (type(value) is not int or value < 1):
                raise ValueError(f"Config's {name} must be a positive int or None, not {value!r}.")

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in given(self).items())})"


def given(config: Config) -> dict[str, Any]:
    """The fields of `config` that are set."""
    return {name: value for name, value in vars(config).items() if value is not None}
