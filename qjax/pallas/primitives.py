"""Operations that devices have instructions for, as primitives with a plain JAX definition.

The compiler has a rule for each, so it never has to recognize a pattern. Everywhere else, the
definition runs.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from qjax.formats.decode import Scales, gather
from qjax.formats.field import QUAD, float8_e4m3

SIGN_BITS = -0x7F7F7F80  # 0x80808080, as an int32.
FLOAT8_UNIT = 2.0**-8  # What an E4M3 one reads as, once its bits are in a float16.


def define(name: str, definition: Callable[..., jax.Array], result: Callable[..., Any]) -> Any:
    primitive = Primitive(name)
    primitive.def_impl(definition)
    primitive.def_abstract_eval(result)
    mlir.register_lowering(primitive, mlir.lower_fun(definition, multiple_results=False))
    return primitive


@dataclasses.dataclass(frozen=True)
class Table:
    """A constant array that can be a primitive's parameter."""

    data: bytes = dataclasses.field(repr=False)
    dtype: np.dtype[Any]

    @property
    def values(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype)


lookup_p = define(
    "qjax_lookup",
    lambda index, table: gather(table.values, index),
    lambda index, table: index.update(dtype=table.dtype, weak_type=False),
)


def lookup(table: np.ndarray, index: jax.Array) -> jax.Array:
    """`table[index]`, for int32 or float32 entries. Kernels cannot capture an array otherwise."""
    return lookup_p.bind(index, table=Table(table.tobytes(), table.dtype))


def _plain_lookup_bytes(words: jax.Array, *, table: tuple[int, ...]) -> jax.Array:
    entries = np.resize(np.asarray(table, np.int32), 16)
    found = [lookup(entries, (words >> shift) & 0xF) << shift for shift in range(0, 32, 8)]
    return functools.reduce(lax.bitwise_or, found)


lookup_bytes_p = define("qjax_lookup_bytes", _plain_lookup_bytes, lambda words, table: words)


def lookup_bytes(table: tuple[int, ...], words: jax.Array) -> jax.Array:
    """Replaces each byte of `words` by its entry in a table of at most 16 bytes."""
    return lookup_bytes_p.bind(words, table=table)


def _plain_lookup_nibbles(words: jax.Array, *, table: tuple[int, ...]) -> jax.Array:
    halves = jnp.stack([words, words >> 16], axis=-2)
    spread = [((halves >> (4 * place)) & 0xF) << (8 * place) for place in range(QUAD)]
    return _plain_lookup_bytes(functools.reduce(lax.bitwise_or, spread), table=table)


lookup_nibbles_p = define(
    "qjax_lookup_nibbles",
    _plain_lookup_nibbles,
    lambda words, table: words.update(shape=(*words.shape[:-1], 2, words.shape[-1])),
)


def lookup_nibbles(table: tuple[int, ...], words: jax.Array) -> jax.Array:
    """The table's bytes for the eight nibbles of `[..., rows]`, as words `[..., 2, rows]`."""
    return lookup_nibbles_p.bind(words, table=table)


def _plain_permute_bytes(low: jax.Array, high: jax.Array, *, order: tuple[int, ...]) -> jax.Array:
    picks = [((low, high)[byte // 4] >> (8 * (byte % 4))) & 0xFF for byte in order]
    return functools.reduce(lax.bitwise_or, [pick << (8 * at) for at, pick in enumerate(picks)])


permute_bytes_p = define("qjax_permute_bytes", _plain_permute_bytes, lambda low, high, order: low)


def permute_bytes(low: jax.Array, high: jax.Array | int, order: tuple[int, ...]) -> jax.Array:
    """Words of the four bytes that `order` names: 0 to 3 are those of `low`, 4 to 7 of `high`."""
    return permute_bytes_p.bind(low, jnp.asarray(high, jnp.int32), order=order)


def _plain_bfloat16_pair(low: jax.Array, high: jax.Array) -> jax.Array:
    low, high = (
        lax.bitcast_convert_type(half.astype(jnp.bfloat16), jnp.uint16).astype(jnp.int32)
        for half in (low, high)
    )
    return low | (high << 16)


bfloat16_pair_p = define(
    "qjax_bfloat16_pair", _plain_bfloat16_pair, lambda low, high: low.update(dtype=jnp.int32)
)


def bfloat16_pair(low: jax.Array, high: jax.Array) -> jax.Array:
    """Words that hold two float32s, rounded to bfloat16."""
    return bfloat16_pair_p.bind(low, high)


def _each_byte(words: jax.Array) -> jax.Array:
    """The bytes of `[..., rows]`, as `[..., 4, rows]`."""
    places = lax.broadcasted_iota(jnp.int32, (1,) * (words.ndim - 1) + (QUAD, 1), words.ndim - 1)
    return (lax.expand_dims(words, [-2]) >> (8 * places)) & 0xFF


def _for_each_byte(dtype: Any) -> Callable[..., Any]:
    return lambda words, **_: words.update(
        shape=(*words.shape[:-1], QUAD, words.shape[-1]), dtype=np.dtype(dtype), weak_type=False
    )


top_bytes_p = define(
    "qjax_top_bytes", lambda words, zero: (_each_byte(words) - zero) << 24, _for_each_byte(np.int32)
)


def top_bytes(words: jax.Array, zero: int) -> jax.Array:
    """`(byte - zero) << 24` for the bytes of `[..., rows]`, as `[..., 4, rows]`.

    One shuffle puts a byte at the top of a word, where it keeps its sign.
    """
    return top_bytes_p.bind(words, zero=zero)


def plain_lookup_floats(words: jax.Array, *, table: Table) -> jax.Array:
    return lookup(table.values, _each_byte(words))


lookup_floats_p = define("qjax_lookup_floats", plain_lookup_floats, _for_each_byte(np.float32))


def lookup_floats(table: Sequence[float], words: jax.Array) -> jax.Array:
    """The entries for the bytes of `[..., rows]`, as `[..., 4, rows]`.

    There are at most 16, or as many as the device looks among at once.
    """
    values = np.asarray(table, np.float32)
    return lookup_floats_p.bind(words, table=Table(values.tobytes(), values.dtype))


def plain_float8_bytes(words: jax.Array, *, unit: float) -> jax.Array:
    return float8_e4m3(_each_byte(words)) * unit


float8_bytes_p = define("qjax_float8_bytes", plain_float8_bytes, _for_each_byte(np.float32))


def float8_bytes(words: jax.Array, unit: float = 1) -> jax.Array:
    """The bytes of `[..., rows]` read as E4M3, times `unit`, as `[..., 4, rows]`.

    On a CPU, `FLOAT8_UNIT` costs the least.
    """
    return float8_bytes_p.bind(words, unit=unit)


unrolled_p = define("qjax_unrolled", lambda x: x, lambda x: x)


def unrolled(x: jax.Array) -> jax.Array:
    """`x`, computed by straight-line code, in which its shifts and masks are constants."""
    return unrolled_p.bind(x)


def _plain_byte_dot(
    *arrays: jax.Array, names: tuple[str, ...], wide: bool, mma: Any, **_: Any
) -> jax.Array:
    operands = {name: array.astype(jnp.int32) for name, array in zip(names, arrays, strict=True)}
    shifts, words = 8 * lax.broadcasted_iota(jnp.int32, (1, 1, 1, QUAD, 1), 3), operands["codes"]
    if mma:
        words = words.reshape(-1, words.shape[-1], mma.interleave).mT.reshape(words.shape)
        codes = (lax.expand_dims(words, [3]) << (24 - shifts)) >> 24
    else:
        codes = (lax.expand_dims(words ^ SIGN_BITS if wide else words, [3]) >> shifts) & 0xFF
    sums = jnp.einsum("msgqb,sgqbl->msgl", operands["x"].reshape(-1, *codes.shape[:-1]), codes)
    if "offsets" in operands:
        offsets = jnp.sum(operands["offsets"], axis=(3, 4), dtype=jnp.int32)
        sums += lax.expand_dims(offsets, [3]) * (16 if wide else 1)
    if "sub" in operands:
        sums *= lax.expand_dims(operands["sub"], [0])
    dots = jnp.sum(sums, axis=2, dtype=jnp.int32).astype(jnp.float32)
    return over_groups(arrays[-1], dots) if "scale" in operands else dots[:, 0]


byte_dot_p = define(
    "qjax_byte_dot",
    _plain_byte_dot,
    lambda codes, x, *_, **__: codes.update(
        shape=(x.shape[0], codes.shape[-1]), dtype=np.dtype(np.float32)
    ),
)


def byte_dot(
    codes: jax.Array,
    x: jax.Array,
    offsets: jax.Array | None,
    sub: jax.Array | None,
    scale: jax.Array | None,
    *,
    run_length: int,
    wide: bool,
    short: bool,
    full: bool,
    may_loop: bool,
    mma: Any = None,
) -> jax.Array:
    """`scale * sub * ((codes - zero) . x)`, summed over all groups, as float32 `[m, rows]`.

    Args:
      codes: words of four unsigned bytes, `[scales, groups, quads, rows]`.
      x: int8 `[m, scales, groups, quads, 4]`, none of them -128 unless `full`.
      offsets: int16 `[m, scales, groups, runs, 2]`: `-zero` times the sum of x over each run of
        quads, apart for their first and their last two places. None if zero is 0. Where a word
        is multiplied at a time, int32 `[m, scales, groups, 1, 1]` instead: the sum of those.
      sub: int32 `[scales, groups, rows]`, or None for ones.
      scale: float32 `[scales, rows]`, or None for a single one.
      run_length: quads in a run; few enough that its two sums of products each fit an int16.
      wide: zero is 128, and the bytes are the signed `codes - zero`. Offsets are in units of 16.
      short: a group's dot fits an int16.
      may_loop: the codes take no longer to decode by groups than all at once.
      mma: the `Mma` that multiplies. Then the codes are signed and interleaved as it takes them,
        and x ends in `[1, a group's weights]`.
    """
    given = {"codes": codes, "x": x, "offsets": offsets, "sub": sub, "scale": scale}
    operands = {name: array for name, array in given.items() if array is not None}
    return byte_dot_p.bind(
        *operands.values(),
        names=(*operands,),
        run_length=run_length,
        wide=wide,
        short=short,
        full=full,
        may_loop=may_loop,
        mma=mma,
    )


def over_groups(term: jax.Array, dots: jax.Array) -> jax.Array:
    """The sum over groups of `[groups, rows]` times `[m, groups, rows]` or `[m, groups]`."""
    dots = dots if dots.ndim == 3 else dots[..., jnp.newaxis]
    return (dots * term[jnp.newaxis]).sum(1)


def factor_of_sums(bias: int) -> int:
    """What `matrix_dot`'s sums are multiplied by, so that a dot can start from them."""
    return -bias or 1


def _plain_matrix_dot(*operands: jax.Array, structure: Any, bias: int) -> jax.Array:
    acc, pairs, x, first_row, share, (sums, scales) = structure.unflatten(operands)

    def floats(words: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(jnp.stack([words << 16, words & ~0xFFFF]), jnp.float32)

    einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    rows = first_row + share * len(acc) + jnp.arange(len(acc), dtype=jnp.int32)
    x = floats(x.at[rows].get(mode="clip"))
    sums = x.sum((0, 3, 4, 5)) if sums is None else sums / factor_of_sums(bias)
    dots = lax.expand_dims(sums * -bias, [2]) if bias else 0
    for number, words in enumerate(pairs):
        dots += einsum("hmgsq,hgsql->mgl", x[..., number % 2], floats(words))
    return scales.apply(dots, ones=sums, onto=acc, times=over_groups)


matrix_dot_p = define("qjax_matrix_dot", _plain_matrix_dot, lambda acc, *_, **__: acc)


class GroupTerms(NamedTuple):
    """Each group of a `matrix_dot` gives `scales.apply((levels - bias) . x, ones=sum(x))`.

    Attributes:
      sums: `[kept, groups]`, times `factor_of_sums`. If None, the tensor core makes them.
      scales: `[groups, rows]`.
    """

    sums: Any
    scales: Scales


def matrix_dot(
    acc: jax.Array,
    pairs: Sequence[jax.Array],
    x: jax.Array,
    first_row: jax.Array,
    share: Any,
    terms: GroupTerms,
    *,
    bias: int,
) -> jax.Array:
    """Adds to float32 `acc`, `[kept, rows]`, what `GroupTerms` defines for each group.

    The threads of a subgroup do this together. Those with the same place in their lane groups must
    have the same x, and so must all if there are several lanes.

    Args:
      pairs: the bfloat16 levels, two to a word, each `[groups, lanes, quads, rows]`: the first
        and the second pair of each quad. With more such twos, a level is the sum of its parts.
      x: the same of x, `[m, groups, lanes, quads, 2]`. Rows past its end are its last again.
      share: which `kept` rows of x this thread wants, counted from `first_row`: its place among
        the neighbours that have the same weights, each of which evaluates only its part of `pairs`.
    """
    share = jnp.asarray(share, jnp.int32)
    operands, structure = jax.tree.flatten((acc, pairs, x, first_row, share, terms))
    return matrix_dot_p.bind(*operands, structure=structure, bias=bias)
