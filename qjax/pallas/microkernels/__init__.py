"""Microkernels: how one block of x meets one block of some weight rows.

Each has three parts, so that a kernel can share the first among all weight rows and the second
among all rows of x. `select.py` lists them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import jax

from qjax.formats.format import Format
from qjax.pallas.mma import Mma
from qjax.pallas.problem import Problem


class Features(NamedTuple):
    """What a device has instructions for, as far as that decides among the microkernels.

    Attributes:
      in_words: it sums the products of bytes in int32 alone.
      float_table: how many floats it looks among at once, which beats converting a code.
      mma: multiplies two rows of int8 x by two of w.
      simt: each lane is a thread.
      group_lanes: the lanes among which its tensor cores split a sum, or 0 if it has none.
      lane_rows: the rows of x that one of those lanes can multiply by weights of its own at once.
      by_nibbles: it looks up nibbles, as `levels.look_up` explains.
    """

    in_words: bool = False
    float_table: int = 0
    mma: Mma | None = None
    simt: bool = False
    group_lanes: int = 0
    lane_rows: int = 0
    by_nibbles: bool = False


NO_FEATURES = Features()


class Microkernel(Protocol):
    @property
    def format(self) -> Format: ...

    @classmethod
    def of(cls, problem: Problem, features: Features, rows: int | None) -> Self | None:
        """None if it is not for this problem. With `rows`, each decoded weight meets only those."""

    def prepare(self, x: jax.Array) -> Any:
        """What the microkernel needs of float32 x, `[m, block_size]`."""

    def decode(self, words: Mapping[str, jax.Array]) -> Any:
        """What the microkernel needs of each field's words, `[field.words, rows]`."""

    def accumulate(self, acc: jax.Array, x: Any, w: Any) -> jax.Array:
        """Adds the product of the two to float32 `[m, rows]`."""
