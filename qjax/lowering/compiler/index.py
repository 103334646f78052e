"""Indices as affine forms with known bounds.

Their constant parts end up as address offsets, and their bounds make most clamps unnecessary.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from qjax.lowering.compiler.ir import Builder


class Unknown(NamedTuple):
    """An i64 SSA value in [low, high]."""

    name: str
    low: int
    high: int


@dataclasses.dataclass(frozen=True)
class Affine:
    """`constant + sum(factor * unknown)`."""

    terms: tuple[tuple[Unknown, int], ...]
    constant: int = 0

    def __add__(self, other: "Index") -> "Index":
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other)
        factors = dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        return _affine(list(factors.items()), self.constant + other.constant)

    def __mul__(self, scale: int) -> "Index":
        return _affine(
            [(term, factor * scale) for term, factor in self.terms], self.constant * scale
        )

    __radd__ = __add__
    __rmul__ = __mul__


Index = int | Affine


def _affine(terms: Sequence[tuple[Unknown, int]], constant: int) -> Index:
    kept = tuple((term, factor) for term, factor in terms if factor)
    return Affine(kept, constant) if kept else constant


def unknown(name: str, low: int, high: int) -> Index:
    return low if low == high else Affine(((Unknown(name, low, high), 1),))


def bounds(index: Index) -> tuple[int, int]:
    if isinstance(index, int):
        return index, index
    ends = [sorted((term.low * factor, term.high * factor)) for term, factor in index.terms]
    return index.constant + sum(e[0] for e in ends), index.constant + sum(e[1] for e in ends)


def split_constant(index: Index) -> tuple[Index, int]:
    return (0, index) if isinstance(index, int) else (Affine(index.terms), index.constant)


def common_factor(index: Index) -> int:
    """The largest number that is known to divide the index; 0 if the index is 0."""
    if isinstance(index, int):
        return abs(index)
    return math.gcd(index.constant, *(factor for _, factor in index.terms))


def factor_of(index: Index, name: str) -> int:
    """By how much the index grows with the unknown of that name."""
    terms = () if isinstance(index, int) else index.terms
    return sum(factor for term, factor in terms if term.name == name)


def weighted_sum(indices: Sequence[Index], factors: Sequence[int]) -> Index:
    total: Index = 0
    for index, factor in zip(indices, factors, strict=True):
        total += index * factor
    return total


def emit(b: Builder, index: Index) -> str:
    """The index as an i64."""
    if isinstance(index, int):
        return str(index)
    total = None
    # Oldest first, so that the part which an inner loop does not change can be hoisted.
    for term, factor in sorted(index.terms, key=lambda item: (len(item[0].name), item[0].name)):
        scaled = term.name if factor == 1 else b.pure(f"mul i64 {term.name}, {factor}")
        total = scaled if total is None else b.pure(f"add i64 {total}, {scaled}")
    return b.pure(f"add i64 {total}, {index.constant}") if index.constant else str(total)


def clamp(b: Builder, index: Index, low: int, high: int) -> Index:
    least, most = bounds(index)
    if low <= least and most <= high:
        return index
    name = emit(b, index)
    for predicate, limit in ("slt", low), ("sgt", high):
        beyond = b.pure(f"icmp {predicate} i64 {name}, {limit}")
        name = b.pure(f"select i1 {beyond}, i64 {limit}, i64 {name}")
    return unknown(name, min(max(least, low), high), min(max(most, low), high))


def within(b: Builder, index: Index, size: int, last: int) -> Index:
    """As `dynamic_slice` treats a start: counted from the end if negative, then clamped."""
    low, high = bounds(index)
    if high < 0:
        index += size
    elif low < 0:
        name = emit(b, index)
        lift = b.pure(f"and i64 {b.pure(f'ashr i64 {name}, 63')}, {size}")
        index = unknown(b.pure(f"add i64 {name}, {lift}"), min(0, low + size), max(high, size))
    return clamp(b, index, 0, last)


def divide(b: Builder, index: Index, divisor: int) -> tuple[Index, Index]:
    """Quotient and remainder of an index that is not negative."""
    if isinstance(index, int):
        return divmod(index, divisor)
    whole = _affine(
        [(term, factor // divisor) for term, factor in index.terms], index.constant // divisor
    )
    parts = [(term, factor % divisor) for term, factor in index.terms]
    low, high = bounds(_affine(parts, index.constant % divisor))
    if low >= 0 and high < divisor:
        return whole, _affine(parts, index.constant % divisor)
    # Dividing out the common factor keeps the knowledge that the remainder is aligned.
    unit = math.gcd(divisor, *(factor for _, factor in index.terms))
    units = _affine(
        [(term, factor // unit) for term, factor in index.terms], index.constant // unit
    )
    name, count = emit(b, units), divisor // unit
    quotient = unknown(b.pure(f"udiv i64 {name}, {count}"), 0, bounds(index)[1] // divisor)
    remainder = unknown(b.pure(f"urem i64 {name}, {count}"), 0, count - 1)
    return quotient, remainder * unit + index.constant % unit


def unravel(b: Builder, flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The position of element number `flat` in a row-major array."""
    position = []
    for size in reversed(shape[1:]):
        flat, remainder = divide(b, flat, size)
        position.append(remainder)
    return (flat, *reversed(position)) if shape else ()
