"""A kernel's values while it is compiled.

An `Array` is a lazy value: asked for a vector at some position, it emits the code for that vector
and no more. So elementwise chains fuse, and reshapes and broadcasts cost nothing. Only stores,
reductions, dots and loop carries walk over a value, unrolled if it is small and in loops if not.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from qjax.lowering.compiler import index as indices
from qjax.lowering.compiler import numbers
from qjax.lowering.compiler.index import Index
from qjax.lowering.compiler.ir import CACHE_LINE, Builder, Vector, splat
from qjax.lowering.compiler.loops import machine_loop_nest, machine_loop_over_pieces
from qjax.lowering.compiler.numbers import DType
from qjax.lowering.compiler.target import Target

Position = tuple[Index, ...]
Shape = tuple[int, ...]

_LOOP_BODY = 4  # Vectors in one iteration of a loop over a large value.
_LONGEST_CODE = 1024  # Vectors that are unrolled on request.


@dataclasses.dataclass(frozen=True)
class Context:
    """What the rules work with.

    Attributes:
      unroll: values of up to this many vectors become straight-line code.
      program_ids: the position in the grid.
      lane: the thread's place in its subgroup, where threads have one.
      costs: of each value, as `fusion` counts them.
    """

    builder: Builder
    unroll: int
    program_ids: Position = ()
    lane: Index = 0
    costs: dict["Array", Any] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def target(self) -> Target:
        return self.builder.target

    def unroll_for(self, vectors: int) -> int:
        return max(1, vectors) if vectors <= self.unroll else _LOOP_BODY

    def pin(self, vector: Vector) -> Vector:
        """`vector`, computed at this point in the code.

        Left alone, LLVM regroups a long sum and starts many of its terms early, and then has to
        spill the registers that the tile was sized to fit.
        """
        bits = {"i16": 16, "i32": 32, "float": 32}.get(vector.element, 0) * vector.width
        if not self.target.register_class or bits != 32 * self.target.lanes:
            return vector
        constraint = f"={self.target.register_class},0"
        text = f'call {vector.type} asm sideeffect "", "{constraint}"({vector})'
        return vector._replace(name=self.builder.ordered(text))

    def hide(self, register: Vector) -> Vector:
        """`register`, of an origin unknown to LLVM, which merges shuffles into costlier ones."""
        if not self.target.register_class:
            return register
        constraint = f"={self.target.register_class},0"
        text = f'call {register.type} asm "", "{constraint}"({register}) memory(none)'
        return register._replace(name=self.builder.pure(text))

    def unrolls(self, value: "Array") -> bool:
        return self.vectors_in(value.shape) <= (_LONGEST_CODE if value.unrolled else self.unroll)

    def vectors_in(self, shape: Shape) -> int:
        return math.prod(shape[:-1]) * pl.cdiv(math.prod(shape[-1:]), self.target.lanes)

    def machine_loop_over_vectors(
        self, shape: Shape, lanes: int | None = None
    ) -> Iterator[tuple[Position, int]]:
        """Over each vector of a shape, as (position, width)."""
        if not shape:
            yield (), 1
            return
        lanes = lanes or self.target.lanes
        unroll = self.unroll_for(self.vectors_in(shape))
        in_row = max(1, pl.cdiv(shape[-1], lanes))
        for row in machine_loop_nest(self.builder, shape[:-1], max(1, unroll // in_row)):
            for start, width in machine_loop_over_pieces(self.builder, shape[-1], lanes, unroll):
                yield (*row, start), width


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """An immutable value.

    Attributes:
      emit: see `at`.
      in_memory: a vector costs only a load.
      index: the value of an integer scalar, where its form or bounds are known.
      unrolled: however large it is, it is best computed by straight-line code.
      pointwise: it asks its operands only for the position that it is asked for.
      source: the memory whose contents it is.
      write: stores all of it in a buffer, or with True adds it there, if it has its own way to.
    """

    ctx: Context
    shape: Shape
    dtype: DType
    emit: Callable[[Position, int, int], Vector]
    in_memory: bool = False
    index: Index | None = None
    unrolled: bool = False
    pointwise: bool = False
    source: "Buffer | None" = None
    write: Callable[["Buffer", bool], None] | None = None

    def at(self, position: Position, width: int = 1, axis: int = -1) -> Vector:
        """The `width` elements along `axis` from `position` on."""
        axis = axis % len(self.shape) if width > 1 else -1
        key = (self, position, axis, width)
        if (vector := self.ctx.builder.known.get(key)) is None:
            vector = self.ctx.builder.known[key] = self.emit(position, width, axis)
        return vector

    def as_index(self, position: Position = ()) -> Index:
        """An integer element, as an index."""
        if self.index is not None:
            return self.index
        b, limits = self.ctx.builder, np.iinfo(self.dtype)
        wide = numbers.resize_integer(b, self.at(position), "i64", signed=limits.min < 0)
        # Memory that a kernel never wrote is undefined, and must still give one definite index.
        name = b.pure(f"freeze i64 {b.scalar(wide)}")
        low, high = (-(2**63), 2**63 - 1) if limits.bits == 64 else (limits.min, limits.max)
        return indices.unknown(name, int(low), int(high))

    def stored(self) -> "Array":
        """The same value, computed here and now."""
        return Buffer.holding(self).read()


def moved(position: Position, axis: int, distance: Index) -> Position:
    return (*position[:axis], position[axis] + distance, *position[axis + 1 :])


def lane_by_lane(
    b: Builder, emit: Callable[[Position], Vector], position: Position, width: int, axis: int
) -> Vector:
    """A vector whose elements do not lie side by side."""
    if width == 1:
        return emit(position)
    scalars = [emit(moved(position, axis, lane)) for lane in range(width)]
    return b.assemble([b.scalar(scalar) for scalar in scalars], scalars[0].element)


def full(ctx: Context, shape: Shape, dtype: DType, value: Any) -> Array:
    def emit(position: Position, width: int, axis: int) -> Vector:
        return splat(value, numbers.element(dtype), width)

    index = int(value) if not shape and dtype.kind in "iu" else None
    return Array(ctx, shape, dtype, emit, in_memory=True, index=index)


def from_index(ctx: Context, index: Index, dtype: DType) -> Array:
    """An integer scalar. The index must fit `dtype`."""
    if isinstance(index, int):
        return full(ctx, (), dtype, index)

    def emit(position: Position, width: int, axis: int) -> Vector:
        wide = ctx.builder.assemble([indices.emit(ctx.builder, index)], "i64")
        return numbers.resize_integer(ctx.builder, wide, numbers.element(dtype), signed=True)

    return Array(ctx, (), dtype, emit, index=index)


def row_major_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Stream(NamedTuple):
    """How memory is going to be used, so that it can be fetched early. All in bytes.

    Attributes:
      ahead: how far before each access to fetch.
      run, gap: after each run of this length, reading goes on beyond a gap.
      far: it is fetched into the second cache, and not the first.
    """

    ahead: int
    run: int = 0
    gap: int = 0
    far: bool = False


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A strided view of memory: a Pallas ref, or a temporary.

    Attributes:
      pointer: the start of the whole allocation, which all its views share.
      offset, strides: in elements.
      stream: if accesses are to prefetch.
      piece: if the memory never changes, the most bytes that loads of its words fetch together.
        It divides the allocation's size and alignment.
      looks_ahead: such a load in a loop prefetches the piece of the next iteration.
    """

    ctx: Context
    pointer: str
    shape: Shape
    dtype: DType
    strides: Shape
    offset: Index = 0
    stream: Stream | None = None
    piece: int = 0
    looks_ahead: bool = False

    @classmethod
    def allocate(cls, ctx: Context, shape: Shape, dtype: DType) -> "Buffer":
        pointer = ctx.builder.allocate(math.prod(shape) * dtype.itemsize)
        return cls(ctx, pointer, shape, dtype, row_major_strides(shape))

    @classmethod
    def holding(cls, value: Array) -> "Buffer":
        buffer = cls.allocate(value.ctx, value.shape, value.dtype)
        buffer.assign(value)
        return buffer

    def _bytes_to(self, position: Position) -> Index:
        return (self.offset + indices.weighted_sum(position, self.strides)) * self.dtype.itemsize

    def _address(self, offset: Index) -> str:
        b = self.ctx.builder
        varying, fixed = indices.split_constant(offset)
        base = b.offset(self.pointer, indices.emit(b, varying)) if varying else self.pointer
        return b.offset(base, fixed)

    def address_of(self, position: Position) -> str:
        return self._address(self._bytes_to(position))

    def _alignment(self, offset: Index) -> int:
        return math.gcd(self.ctx.target.alignment, indices.common_factor(offset))

    def _from_piece(self, offset: Index, size: int) -> Vector | None:
        """The `size` bytes at `offset` as an integer, if they lie in one word of a known piece."""
        b, (varying, fixed) = self.ctx.builder, indices.split_constant(offset)
        piece = self.piece and math.gcd(self.piece, indices.common_factor(varying))
        if piece < 4 or fixed % 4 + size > 4:
            return None
        start = self._address(varying + (fixed - fixed % piece))
        self._look_ahead(start, varying)
        name = b.pure(f"load <{piece // 4} x i32>, {b.typed(start)}, align {piece}")
        words = Vector(name, "i32", piece // 4)
        word = b.binary("lshr", b.shuffle(words, [fixed % piece // 4]), 8 * (fixed % 4))
        return numbers.resize_integer(b, word, f"i{8 * size}", signed=False)

    def _look_ahead(self, pointer: str, offset: Index) -> None:
        b, call = self.ctx.builder, self.ctx.target.prefetch
        if not (call and self.looks_ahead and b.loops):
            return
        counter, stop = b.loops[-1]
        if stride := indices.factor_of(offset, counter):
            goes_on = b.pure(f"icmp ne i64 {b.pure(f'add i64 {counter}, 1')}, {stop}")
            b.once(
                f"call {call.format(wanted=goes_on, pointer=b.typed(b.offset(pointer, stride)))}"
            )

    def _prefetch(self, offset: Index) -> None:
        b, (varying, fixed) = self.ctx.builder, indices.split_constant(offset)
        if not (stream := self.stream) or fixed % CACHE_LINE:
            return
        base = self._address(varying)
        if stream.gap:
            place = indices.emit(b, indices.divide(b, varying, stream.run)[1])
            crosses = b.pure(f"icmp sge i64 {place}, {stream.run - stream.ahead}")
            base = b.offset(base, b.pure(f"select i1 {crosses}, i64 {stream.gap}, i64 0"))
        b.prefetch(b.offset(base, fixed + stream.ahead), stream.far)

    def load(self, position: Position, width: int = 1, axis: int = -1) -> Vector:
        b = self.ctx.builder
        if width > 1 and self.strides[axis] != 1:
            return lane_by_lane(b, self.load, position, width, axis % len(position))
        offset, element = self._bytes_to(position), numbers.stored_element(self.dtype)
        if bits := self._from_piece(offset, width * self.dtype.itemsize):
            stored = b.cast("bitcast", bits, element, width)
            return numbers.from_memory(b, self.ctx.target, stored, self.dtype)
        pointer = self._address(offset)
        self._prefetch(offset)
        stored = b.load(pointer, element, width, self._alignment(offset))
        return numbers.from_memory(b, self.ctx.target, stored, self.dtype)

    def store(self, position: Position, value: Vector) -> None:
        """Writes a vector along the last axis."""
        b = self.ctx.builder
        if value.width > 1 and self.strides[-1] != 1:
            for lane in range(value.width):
                self.store(moved(position, len(position) - 1, lane), b.shuffle(value, [lane]))
        else:
            stored = numbers.to_memory(b, self.ctx.target, value, self.dtype)
            offset = self._bytes_to(position)
            self._prefetch(offset)
            b.store(self._address(offset), stored, self._alignment(offset))

    def read(self) -> Array:
        """The contents, which must not change while the result is in use."""
        return Array(self.ctx, self.shape, self.dtype, self.load, in_memory=True, source=self)

    def assign(self, value: Array) -> None:
        if value.write:
            value.write(self, False)
            return
        ctx = dataclasses.replace(self.ctx, unroll=_LONGEST_CODE) if value.unrolled else self.ctx
        for position, width in ctx.machine_loop_over_vectors(self.shape):
            self.store(position, value.at(position, width))
