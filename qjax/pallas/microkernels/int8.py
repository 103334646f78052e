"""The microkernel that multiplies int8 x by the codes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from qjax.formats.decode import Scales
from qjax.formats.field import QUAD
from qjax.formats.format import Format
from qjax.pallas import primitives
from qjax.pallas.activations import INT8_MAX, as_int32, int8_codes, int8_scale, peak_of
from qjax.pallas.microkernels import Features
from qjax.pallas.microkernels.levels import ByteLevels, by_group, in_nibble_order
from qjax.pallas.mma import Mma, shuffled
from qjax.pallas.primitives import over_groups
from qjax.pallas.problem import Problem

_MANY_ROWS = 4


class _Activations(NamedTuple):
    codes: jax.Array  # int8 [m, block_size]
    scale: jax.Array  # [m, 1]
    offsets: jax.Array | None  # [m, runs, 2 or 1], as `byte_dot` defines them
    sums: jax.Array | None  # [m, groups]: what x stands for, summed over each group


class _Weights(NamedTuple):
    codes: jax.Array  # [groups, quads, rows]
    sub: jax.Array | None  # [groups, rows]
    scale: jax.Array | None  # [groups or 1, rows]
    minimum: jax.Array | None  # [groups or 1, rows]


@dataclasses.dataclass(frozen=True)
class Int8Microkernel:
    """Rounds x to int8, and multiplies integers. Floats come in once for each scale.

    Attributes:
      by_nibbles: as in `look_up`. It takes a table, and groups of two quads or more.
      in_words: as in `Features`, so a group's offsets are added up beforehand.
      mma: as in `Features`. Then w is signed, and packed for it when decoded.
    """

    format: Format
    levels: ByteLevels
    by_nibbles: bool = False
    in_words: bool = False
    mma: Mma | None = None

    _LARGEST_X: ClassVar[int] = INT8_MAX

    @classmethod
    def of(cls, problem: Problem, features: Features, rows: int | None) -> Self | None:
        format, levels = problem.format, ByteLevels.of(problem.format)
        if not (levels and problem.int8):
            return None
        by_nibbles = features.by_nibbles and bool(levels.table) and format.group_size > QUAD
        return cls(format, levels, by_nibbles, features.in_words, features.mma)

    @property
    def _groups(self) -> int:
        return self.format.block_size // self.format.group_size

    @property
    def _run_length(self) -> int:
        """The most quads, up to a group's, whose products still sum within int16."""
        reach = self.levels.reach // 16 if self.levels.wide else self.levels.reach
        most = (2**15 - 1) // (2 * reach * self._LARGEST_X)
        return min(self.format.group_size // QUAD, 1 << (most.bit_length() - 1))

    def prepare(self, x: jax.Array) -> _Activations:
        return self._activations(*int8_codes(in_nibble_order(x) if self.by_nibbles else x))

    def _activations(self, whole: jax.Array, scale: jax.Array) -> _Activations:
        m = len(whole)
        codes = as_int32(whole)
        offsets = sums = None
        zero = 0 if self.mma else self.levels.zero // (16 if self.levels.wide else 1)
        if zero and self.in_words:
            offsets = codes.reshape(m, self._groups, 1, -1).sum(3, dtype=jnp.int32) * -zero
        elif zero:
            run = QUAD * self._run_length
            runs = self.format.block_size // run
            folded = codes.reshape(m, runs, -1, min(run, 8)).sum(2, dtype=jnp.int32)
            halves = folded.reshape(m, runs, -1, 2, 2).sum((2, 4), dtype=jnp.int32)
            offsets = (halves * -zero).astype(jnp.int16)
        if self.format.has_minimum:
            sums = whole.reshape(m, self._groups, -1).sum(2) * scale
        return _Activations(codes.astype(jnp.int8), scale, offsets, sums)

    def decode(self, words: Mapping[str, jax.Array]) -> _Weights:
        codes, terms = by_group(self.format, words)
        is_signed = self.levels.wide or self.mma
        bytes_of = self.levels.signed_bytes_of if is_signed else self.levels.bytes_of
        codes = bytes_of(codes, self.by_nibbles)
        if self.mma:
            together = self.mma.interleave, codes.shape[-1]
            by_rows = shuffled(codes.reshape(-1, math.prod(together)), together, (1, 0))
            codes = by_rows.reshape(codes.shape)
        sub = terms.sub
        sub = None if sub is None else jnp.broadcast_to(sub, (self._groups, codes.shape[-1]))
        return _Weights(primitives.unrolled(codes), sub, terms.scale, Scales.of(terms).minimum)

    def _dots(self, x: _Activations, w: _Weights) -> jax.Array:
        m, rows = len(x.codes), w.codes.shape[-1]
        scales = 1 if w.scale is None else len(w.scale)
        groups = (scales, self._groups // scales)
        return primitives.byte_dot(
            w.codes.reshape(*groups, -1, rows),
            x.codes.reshape(m, *groups, -1, self.format.group_size if self.mma else QUAD),
            None if x.offsets is None else x.offsets.reshape(m, *groups, -1, x.offsets.shape[-1]),
            None if w.sub is None else w.sub.reshape(*groups, rows),
            None if w.scale is None else jnp.broadcast_to(w.scale, (scales, rows)),
            run_length=self._run_length,
            wide=self.levels.wide,
            short=self.format.group_size * self.levels.reach * self._LARGEST_X < 2**15,
            full=self._LARGEST_X > INT8_MAX,
            may_loop=self.format.codebook is None,
            mma=self.mma,
        )

    def accumulate(self, acc: jax.Array, x: _Activations, w: _Weights) -> jax.Array:
        acc += self._dots(x, w) * x.scale
        # As a matrix product, a large tile's sums stay in registers.
        is_large = w.minimum is not None and len(w.minimum) > 1 and len(acc) >= _MANY_ROWS
        times = _over_groups_by_dot if is_large else over_groups
        return Scales(minimum=w.minimum).apply(acc, ones=x.sums, times=times)


class SimtInt8Microkernel(Int8Microkernel):
    """The same where XLA prepares x, which would take a launch for whatever follows a reduction."""

    @classmethod
    def of(cls, problem: Problem, features: Features, rows: int | None) -> Self | None:
        return super().of(problem, features, rows) if features.simt else None

    def prepare(self, x: jax.Array) -> Any:
        peak = peak_of(x)
        codes = as_int32(int8_codes(in_nibble_order(x) if self.by_nibbles else x, peak)[0])
        totals = codes.reshape(len(x), self._groups, -1).sum(2, dtype=jnp.int32)
        needs_totals = self.levels.zero or self.format.has_minimum
        return codes.astype(jnp.int8), peak, totals if needs_totals else None

    def accumulate(self, acc: jax.Array, x: Any, w: _Weights) -> jax.Array:
        codes, peak, totals = x
        scale, zero = int8_scale(peak), self.levels.zero // (16 if self.levels.wide else 1)
        offsets = totals[..., jnp.newaxis] * -zero if zero else None
        sums = totals.astype(jnp.float32) * scale if self.format.has_minimum else None
        return super().accumulate(acc, _Activations(codes, scale, offsets, sums), w)


def _over_groups_by_dot(term: jax.Array, sums: jax.Array) -> jax.Array:
    return lax.dot(sums, term, precision=lax.Precision.HIGHEST)
