"""A block's codes, as the bytes or floats that microkernels multiply."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax.formats import decode
from qjax.formats.field import EACH_BYTE, QUAD, float8_e4m3
from qjax.formats.format import Format, Terms
from qjax.pallas import primitives
from qjax.pallas.microkernels import Features


def look_up(table: tuple[int, ...], codes: jax.Array, by_nibbles: bool) -> jax.Array:
    """Replaces each byte of `[..., quads, rows]` by its entry in a table of at most 16 bytes.

    Some devices look up nibbles. There it saves half the work to take two quads as the one word
    that they are stored in, and to leave their weights `in_nibble_order`.
    """
    if not by_nibbles:
        return primitives.lookup_bytes(table, codes)
    twos = codes.reshape(-1, 2, codes.shape[-1])
    return primitives.lookup_nibbles(table, twos[:, 0] | (twos[:, 1] << 4)).reshape(codes.shape)


def in_nibble_order(x: jax.Array) -> jax.Array:
    """x, with the values of each two quads taking turns."""
    return x.reshape(-1, 2, QUAD).swapaxes(1, 2).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class ByteLevels:
    """A format's levels as `byte - zero`, for an unsigned byte of at most `largest`.

    Attributes:
      table: the byte of each code, unless that is the code itself.
    """

    zero: int
    largest: int
    table: tuple[int, ...] | None = None

    @classmethod
    def of(cls, format: Format) -> "ByteLevels | None":
        """None if the levels are not such small integers."""
        levels = format.levels
        if levels is None:
            result = cls(format.zero, format.max_code)
        elif isinstance(levels, Sequence) and len(levels) <= 16 and all(v % 1 == 0 for v in levels):
            zero = 128 if max(map(abs, levels)) > 63 else max(0, -int(min(levels)))
            table = tuple(int(level) + zero for level in levels)
            result = cls(zero, max(table), table)
        else:
            return None
        fits = min(result.table or [0]) >= 0 and result.largest <= 255 and result.zero >= 0
        return result if fits and (result.zero == 128 or not result.wide) else None

    @property
    def reach(self) -> int:
        """The largest magnitude of a level."""
        return max(self.zero, self.largest - self.zero, 1)

    @property
    def wide(self) -> bool:
        return self.largest > 127 or self.zero > 127

    def bytes_of(self, codes: Any, by_nibbles: bool = False) -> jax.Array:
        return look_up(self.table, codes, by_nibbles) if self.table else codes

    def signed_bytes_of(self, codes: Any, by_nibbles: bool = False) -> jax.Array:
        """The levels themselves."""
        if not self.table and not self.wide:
            raised = (128 - self.zero) * EACH_BYTE  # No byte borrows from its neighbour.
            return (codes + raised) ^ primitives.SIGN_BITS if self.zero else codes
        if not self.table or by_nibbles:  # There, the dot product takes the flip back.
            return self.bytes_of(codes, by_nibbles) ^ primitives.SIGN_BITS
        signed = tuple((byte - self.zero) & 0xFF for byte in self.table)
        return primitives.lookup_bytes(signed, codes)


@dataclasses.dataclass(frozen=True)
class FloatLevels:
    """A format's levels as floats that a register of codes can be turned into at once.

    Attributes:
      table: the level of each code, or None if the codes are E4M3.
    """

    table: tuple[float, ...] | None

    @classmethod
    def of(cls, format: Format) -> "FloatLevels | None":
        """None for any other levels, and for those that must meet their scale before x does.

        That is if they are far from 1, or if a minimum might cancel them.
        """
        levels = None if format.has_minimum else format.levels
        if isinstance(levels, Sequence) and len(levels) <= 16:
            return cls(tuple(levels)) if 0.5 <= max(map(abs, levels)) <= 256 else None
        return cls(None) if levels is float8_e4m3 else None

    @classmethod
    def preferred(cls, format: Format, features: Features) -> "FloatLevels | None":
        """None where the levels are better converted from bytes, too."""
        if not (levels := ByteLevels.of(format)):
            return cls.of(format)
        each_byte = levels.table or range(format.max_code + 1)
        fits = len(each_byte) <= features.float_table
        return cls(tuple(byte - levels.zero for byte in each_byte)) if fits else None

    @property
    def unit(self) -> float:
        """What `floats_of` makes of a level of 1."""
        return 1 if self.table else primitives.FLOAT8_UNIT

    def floats_of(self, codes: Any) -> jax.Array:
        """`[..., 4, rows]` from `[..., rows]`."""
        if self.table:
            return primitives.lookup_floats(self.table, codes)
        return primitives.float8_bytes(codes, self.unit)


def by_group(format: Format, words: Mapping[str, jax.Array]) -> tuple[Any, Terms]:
    """A block's codes `[groups, quads, rows]`, and its other terms as `[groups or 1, rows]`."""
    terms = decode.decode_blocks(format, words, primitives.lookup)
    rows = next(iter(words.values())).shape[-1]
    shape = format.block_size // format.group_size, format.group_size // QUAD, rows
    others = jax.tree.map(lambda term: term[:, 0], terms._replace(codes=()))
    return jax.tree.map(lambda codes: jnp.broadcast_to(codes, shape), terms.codes), others
