"""The microkernel for tensor cores: bfloat16 x by the bare levels, and then each group's scale.

Whole levels are exact in bfloat16, so x is all that is rounded. A word holds two bfloat16s: a pair.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats import decode
from qjax.formats.decode import Scales
from qjax.formats.field import EACH_BYTE, QUAD, bfloat16, float8_e4m3
from qjax.formats.format import Format, Terms
from qjax.pallas import primitives
from qjax.pallas.activations import int8_codes
from qjax.pallas.microkernels import Features
from qjax.pallas.microkernels.levels import ByteLevels, by_group, look_up
from qjax.pallas.problem import Problem

TERMS = 16  # Of a sum, in one instruction.
FEW_ROWS = 4  # Of x: the most in a tile that one lane has to itself.
_FLOAT_ROWS = 2  # Up to here, floats cost less than a lane group's tile that is mostly padding.
MOST_ROWS = 32  # In a tile that a lane group shares.

# Under this high byte, a low byte of at most 128 is the bfloat16 `128 + byte`, with no conversion.
_PLUS_128 = 0x43 * EACH_BYTE
_LARGEST_EXACT = 256  # Up to here, bfloat16 has every whole number.


class Tile(NamedTuple):
    """One block of x, for one lane.

    Attributes:
      pairs: `[m, block_size / 2]`, of all of x.
      first_row, share: where the tile starts, and which part of its rows this lane keeps.
      sums: the tile's, from `prepare`.
    """

    pairs: jax.Array
    first_row: jax.Array
    share: jax.Array | int
    sums: jax.Array | None


class _Weights(NamedTuple):
    pairs: list[jax.Array]  # Each [groups, quads, rows]; see `matrix_dot`.
    scales: Scales  # [groups, rows]


def _pairs_of(low_bytes: Any, high_bytes: Any) -> list[jax.Array]:
    """The first and the second pair of each quad."""
    orders = (0, 4, 1, 5), (2, 6, 3, 7)
    return [primitives.permute_bytes(low_bytes, high_bytes, order) for order in orders]


def _pairs_in_nibble_order(low_bytes: jax.Array, high_bytes: Any) -> list[jax.Array]:
    """The same, of words in which the weights of each two quads take turns."""
    shape, orders = low_bytes.shape, ((0, 4, 2, 6), (1, 5, 3, 7))
    low, high = (
        jnp.broadcast_to(words, shape).reshape(-1, 2, shape[-1])
        for words in (low_bytes, jnp.int32(high_bytes))
    )
    is_first = lax.broadcasted_iota(jnp.int32, low.shape, 1) == 0

    def pairs(low: jax.Array, high: jax.Array) -> jax.Array:
        first, second = (primitives.permute_bytes(low, high, order) for order in orders)
        return jnp.where(is_first, first, second)

    return [pairs(low[:, i : i + 1], high[:, i : i + 1]).reshape(shape) for i in range(2)]


def _small_table(format: Format) -> np.ndarray | None:
    """The levels in bfloat16, if a byte lookup can give them."""
    if not isinstance(format.levels, Sequence) or len(format.levels) > 16:
        return None
    table = np.asarray(format.levels, jnp.bfloat16)
    return table if all(map(math.isfinite, table.tolist())) else None


def _has_finite_levels(format: Format) -> bool:
    """Whether every level is known to be finite, so that a product with zero is zero."""
    return format.levels is None or _small_table(format) is not None


def suits(problem: Problem) -> bool:
    """Whether tensor cores can give this product as exactly as promised."""
    format = problem.format
    return not problem.precise and format.group_size >= TERMS and _keeps_accuracy(format)


def _keeps_accuracy(format: Format) -> bool:
    """False if levels would be rounded before a minimum is taken off, which may nearly cancel."""
    if not format.has_minimum or format.levels is bfloat16:
        return True
    if format.levels is None:
        return max(abs(format.zero), abs(format.max_code - format.zero)) <= _LARGEST_EXACT
    return isinstance(format.levels, Sequence) and np.array_equal(
        np.asarray(format.levels, jnp.bfloat16), format.levels
    )


@dataclasses.dataclass(frozen=True)
class TensorCoreMicrokernel:
    """Multiplies pairs by `matrix_dot`.

    Attributes:
      group_lanes: the lanes that share a tile. Each decodes its part of every group, and keeps the
        accumulators of its part of the rows of x.
      int8: x is rounded to int8 first.
      by_nibbles: as in `levels.look_up`.
      sums_first: each group of x is summed beforehand. That takes a launch, and spares the tensor
        cores a third of their work in every pass over the weights.
    """

    format: Format
    group_lanes: int
    int8: bool = False
    by_nibbles: bool = False
    sums_first: bool = False

    @classmethod
    def of(cls, problem: Problem, features: Features, rows: int | None) -> Self | None:
        format, rows = problem.format, rows or MOST_ROWS
        is_better_in_integers = rows <= FEW_ROWS and problem.int8 and ByteLevels.of(format)
        is_better_in_floats = rows <= _FLOAT_ROWS and not features.lane_rows
        if (
            not (features.group_lanes and suits(problem))
            or is_better_in_integers
            or is_better_in_floats
        ):
            return None
        # With few rows the tensor core has room to spare, and no lane need repeat another's scales.
        are_few = rows <= features.lane_rows
        lanes = 1 if are_few and _has_finite_levels(format) else features.group_lanes
        by_nibbles = features.by_nibbles and format.group_size >= 2 * QUAD * lanes
        # With the shortest groups their scales take the time, and the tensor cores have some left.
        sums_first = problem.m > MOST_ROWS and format.group_size > TERMS
        return cls(format, lanes, problem.int8, by_nibbles, sums_first)

    @functools.cached_property
    def _bytes(self) -> ByteLevels | None:
        """The levels, unless they are better looked up or computed as floats."""
        levels = ByteLevels.of(self.format)
        return None if levels and levels.table and levels.wide else levels

    @property
    def _bias(self) -> int:
        """What `_levels` adds to each level."""
        return (256 if self._bytes.wide else 128) + self._bytes.zero if self._bytes else 0

    @property
    def _groups(self) -> int:
        return self.format.block_size // self.format.group_size

    def rounded(self, x: jax.Array) -> jax.Array:
        """Float32 blocks, `[..., block_size]`, in bfloat16."""
        x = jnp.multiply(*int8_codes(x)) if self.int8 else x
        # XLA may skip a cast on the way to the sums.
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7).astype(jnp.bfloat16)

    def prepare(self, x: jax.Array) -> jax.Array | None:
        """Of x that is `rounded`: the sums that `matrix_dot` takes, `[m, groups]`, if any."""
        if not (self.sums_first and (self._bias or self.format.has_minimum)):
            return None
        groups = x.reshape(len(x), self._groups, -1)
        return (groups * primitives.factor_of_sums(self._bias)).sum(2)

    def decode(self, words: Mapping[str, jax.Array]) -> _Weights:
        codes, terms = by_group(self.format, words)
        pairs, (delta, minimum) = self._levels(codes), Scales.of(terms)
        scales = Scales(jnp.float32(1) if delta is None else delta, minimum)
        shape = self._groups, pairs[0].shape[-1]
        return _Weights(pairs, jax.tree.map(lambda term: jnp.broadcast_to(term, shape), scales))

    def _levels(self, codes: Any) -> list[jax.Array]:
        if self._bytes and self._bytes.wide:
            # Eight bits are one too many, so they go in two parts.
            parts = codes & ~primitives.SIGN_BITS, codes & primitives.SIGN_BITS
            return [pair for part in parts for pair in _pairs_of(part, _PLUS_128)]
        pairs_of = _pairs_in_nibble_order if self.by_nibbles else _pairs_of
        if self._bytes and self._bytes.table:
            return pairs_of(self._bytes.bytes_of(codes, self.by_nibbles), _PLUS_128)
        if self._bytes:
            return _pairs_of(codes, _PLUS_128)
        if (floats := _small_table(self.format)) is not None:
            tables = floats.view(np.uint8).reshape(-1, 2).T.tolist()
            return pairs_of(*(look_up(tuple(table), codes, self.by_nibbles) for table in tables))
        if self.format.levels is float8_e4m3 and not isinstance(codes, tuple):
            a, b, c, d = jnp.unstack(primitives.float8_bytes(codes), axis=-2)
            return [primitives.bfloat16_pair(a, b), primitives.bfloat16_pair(c, d)]
        if isinstance(codes, tuple) and len(codes) == 2:
            pairs = _pairs_of(*codes)
            if self.format.levels is bfloat16:
                return pairs
            quad = [(pair >> shift) & 0xFFFF for pair in pairs for shift in (0, 16)]
        else:
            quad = [decode.code_at(Terms(codes), place) for place in range(QUAD)]
        a, b, c, d = (decode.level_of(self.format, code, primitives.lookup) for code in quad)
        return [primitives.bfloat16_pair(a, b), primitives.bfloat16_pair(c, d)]

    def accumulate(self, acc: jax.Array, x: Tile, w: _Weights) -> jax.Array:
        """`acc` has the rows of x that this lane keeps."""
        (kept, rows), parts = acc.shape, (self._groups, self.group_lanes, -1)
        if (sums := x.sums) is not None:
            first = x.share * kept
            sums = lax.dynamic_slice_in_dim(sums, first, kept, allow_negative_indices=False)
        return primitives.matrix_dot(
            acc,
            [words.reshape(*parts, rows) for words in w.pairs],
            x.pairs.reshape(len(x.pairs), *parts, 2),
            x.first_row,
            x.share,
            primitives.GroupTerms(sums, w.scales),
            bias=self._bias,
        )
