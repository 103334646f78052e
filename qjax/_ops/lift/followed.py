"""Weights that are followed through a jaxpr, in place of the array that it was traced with."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.typing import DTypeLike


class Use(NamedTuple):
    """An operation that needs the values of some weights.

    Attributes:
      what: its primitive's name.
      where: the user's line.
      obstacle: why it could not be done packed, if it is of a kind that can.
    """

    what: str
    where: str
    obstacle: str = ""


class Followed(abc.ABC):
    """What can be done to weights without their values. Subclasses are pytrees.

    A method raises ValueError if it cannot be done. The weights are then given up, by `dense`.
    """

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def is_lookup(self) -> bool:
        """Whether these are some rows of a table, whose values are no loss."""

    @abc.abstractmethod
    def transpose(self, axes: Sequence[int]) -> Self: ...

    @abc.abstractmethod
    def reshape(self, shape: Sequence[int]) -> Self: ...

    @abc.abstractmethod
    def astype(self, dtype: DTypeLike) -> Self: ...

    @abc.abstractmethod
    def window(self, axis: int, index: Any) -> Self:
        """A part of one axis, by a slice, or by a `jax.ds` that is in range."""

    @abc.abstractmethod
    def pick(self, indices: jax.Array) -> "Self | jax.Array":
        """`self[indices]`, for indices in range. Rows of a table come as an array."""

    @abc.abstractmethod
    def join(self, others: Sequence[Self], axis: int) -> Self:
        """These weights and `others`, concatenated."""

    @abc.abstractmethod
    def multiply(self, x: jax.Array, on_left: bool, **dot_general: Any) -> jax.Array:
        """`lax.dot_general` of these weights and x."""

    @abc.abstractmethod
    def values(self) -> jax.Array:
        """The array that the weights stand for."""

    @abc.abstractmethod
    def dense(self, use: Use) -> jax.Array:
        """`values`, because `use` needs them."""

    @abc.abstractmethod
    def stackable(self, use: Use) -> "Self | jax.Array":
        """The weights in a form that `lax.scan` can stack."""


def is_followed(value: Any) -> bool:
    return isinstance(value, Followed)


def is_table(shape: Sequence[int], axis: int) -> bool:
    """Whether `axis` is the first of a matrix, if axes of size 1 are left aside."""
    long = [place for place, size in enumerate(shape) if size != 1]
    return len(long) == 2 and long[0] == axis
