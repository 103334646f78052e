"""A format's terms as MLX takes them: unsigned codes, which share a scale and a bias in groups."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.decode import Scales, decode
from qjax.formats.field import Field
from qjax.formats.format import Format
from qjax.formats.qarray.layout import Words, stored_shape
from qjax.lowering.xla.products import terms_by_rows

GROUP_SIZES = (128, 64, 32)  # MLX has kernels for no others.


class Levels(NamedTuple):
    """Levels as `step * (code - zero)`, with the format's codes or their entries in `table`."""

    zero: int
    max_code: int
    step: float = 1.0
    table: tuple[int, ...] | None = None


class Affine(NamedTuple):
    """Weights as `scale * (code - zero) - minimum`.

    Attributes:
      codes: uint8 `[rows, columns]`, before `Levels.table`.
      scale: float32 `[rows, groups]`, like the two below.
      zero: whole numbers, or one for all.
    """

    codes: jax.Array
    scale: jax.Array
    zero: jax.Array | int
    minimum: jax.Array | None

    def centred(self, max_code: int) -> "Affine":
        """With the minimum's whole steps in `zero`, so that a sum over each part cancels less."""
        if self.minimum is None:
            return self
        steps = jnp.clip(jnp.round(jnp.nan_to_num(self.minimum / self.scale)), 0, max_code)
        return self._replace(zero=self.zero + steps, minimum=self.minimum - self.scale * steps)


def unsupported_reason(format: Format) -> str | None:
    if callable(format.levels):
        return f"{format.name}'s levels are a function of its codes, and not a table of integers"
    if format.max_code > 255:
        return f"{format.name}'s codes have more than 8 bits"
    if not np.isfinite(format.levels or 0).all() or levels_of(format).max_code > 255:
        return f"{format.name}'s levels are not among 256 evenly spaced ones"
    if format.group_size < min(GROUP_SIZES):
        return (
            f"{format.name} has a scale for each {format.group_size} weights, and MLX needs "
            f"{min(GROUP_SIZES)} or more to share one"
        )
    return None


@functools.cache
def levels_of(format: Format) -> Levels:
    if not isinstance(format.levels, Sequence):
        return Levels(format.zero, format.max_code)
    # A float's denominator is a power of two, so the largest is a multiple of the rest.
    exact = [Fraction(float(np.float32(level))) for level in format.levels]
    denominator = max(level.denominator for level in exact)
    whole = [int(level * denominator) for level in exact]
    table = tuple(level - min(whole) for level in whole)
    return Levels(-min(whole), max(table), 1 / denominator, table)


def group_sizes(format: Format, columns: int) -> list[int]:
    """Those in which rows of so many columns can be handed over, the largest first."""
    shared = columns if _has_row_scales(format) else format.group_size
    return [size for size in GROUP_SIZES if shared % size == 0]


def _has_row_scales(format: Format) -> bool:
    only_codes = all(field.count == format.block_size for field in format.block_fields)
    return only_codes and format.group_size == format.block_size


@functools.cache
def nibble_field(format: Format) -> Field | None:
    """The field of 4-bit values that the decode passes on as its codes, if there is one."""
    found: list[Field] = []

    def trace(values: dict[str, jax.Array], quad: jax.Array) -> None:
        codes = decode(format, values, quad).codes
        found.extend(field for field in format.fields if values[field.name] is codes)

    word = jax.ShapeDtypeStruct((1,), jnp.int32)
    jax.eval_shape(trace, {field.name: word for field in format.fields}, word)
    return next((f for f in found if (f.count, f.bits) == (format.block_size, 4)), None)


def affine_of(format: Format, words: Words, group_size: int) -> Affine:
    """Of the words `[tiles, words along K, TILE]`."""
    terms, levels = terms_by_rows(format, words), levels_of(format)
    rows, columns = stored_shape(format, words)
    low = jax.tree.leaves(terms.codes)[0].astype(jnp.int32)
    codes = lax.bitcast_convert_type(low, jnp.uint8).reshape(rows, columns)

    def by_group(term: jax.Array) -> jax.Array:
        """A term has size 1 along each axis of quads that it does not vary along."""
        term = lax.broadcast_to_rank(term.astype(jnp.float32), low.ndim)
        blocks = 1 if _has_row_scales(format) else columns // format.block_size
        values, groups = blocks * math.prod(term.shape[2:]), columns // group_size
        term = jnp.broadcast_to(term, (rows, blocks, *term.shape[2:])).reshape(rows, values, 1)
        return jnp.broadcast_to(term, (rows, values, groups // values)).reshape(rows, groups)

    delta, minimum = Scales.of(terms._replace(zero_point=None))
    scale = jnp.float32(1) if delta is None else delta
    zero: jax.Array | int = levels.zero
    if terms.zero_point is not None:
        zero = by_group(terms.zero_point * round(1 / levels.step) + zero)
    scale = by_group(scale if levels.step == 1 else scale * levels.step)
    return Affine(codes, scale, zero, None if minimum is None else by_group(minimum))


def look_up(table: np.ndarray, codes: jax.Array) -> jax.Array:
    """`table[codes]`. jax.numpy would first widen the codes, in a pass over memory."""
    numbers = lax.GatherDimensionNumbers((), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(table, codes[..., np.newaxis], numbers, (1,), mode="promise_in_bounds")
