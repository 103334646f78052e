"""All that the compiler knows about a device: a few sizes and instructions."""

import dataclasses
from typing import NamedTuple

from qjax.pallas.mma import Mma


class AddressSpaces(NamedTuple):
    """LLVM's numbers for the kinds of memory."""

    operands: int = 0
    tables: int = 0
    stack: int = 0
    shared: int = 0


class Permute(NamedTuple):
    """An instruction that picks four bytes from the eight of the words `{low}` and `{high}`.

    Attributes:
      selector_bits: the bits of `{selectors}` that each pick takes. With 4, a selector's top bit
        asks for the picked byte's sign instead, in all eight bits.
    """

    call: str
    selector_bits: int


class Float8Pair(NamedTuple):
    """An instruction that converts two E4M3 bytes to a vector of two `element`s.

    It takes the i16 `{half}`, or else the i32 `{word}` and whether they are its `{upper}` half.
    """

    call: str
    element: str


class TensorCore(NamedTuple):
    """An instruction by which a subgroup multiplies bfloat16 matrices, 16 terms to a sum.

    A lane group brings one row of x and some rows of w, of which each lane holds its part, two
    terms to a word. A lane accumulates its group's rows of w with its part of all the rows of x.

    Attributes:
      call: takes the words `{x[0][i]}` and `{w[row][i]}`, and the floats `{acc[row][row of x]}`,
        which are the accumulators, and returns the new ones in that order.
      takes_vectors: `{x}`, `{w}` and `{acc}` are each one vector instead, and so is the result.
      x_rows, w_rows: the rows that a lane has accumulators for.
      group_lanes, spacing: how many lanes a lane group has, and the distance between them.
      replicated: each of them brings all 16 terms, and their rows of x take turns.
    """

    call: str
    subgroup_size: int
    x_rows: int
    w_rows: int
    group_lanes: int
    spacing: int
    takes_vectors: bool = False
    replicated: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """A family of devices. Where an instruction is None, portable code stands in for it.

    Attributes:
      features: what LLVM must report of a processor for it to belong.
      lanes: 32-bit lanes in a register, as one thread sees it.
      registers: how many such registers there are.
      register_class: their name in inline assembly.
      alignment: the bytes to which accesses may take a buffer's start to be aligned.
      has_stack: temporaries may be in memory. If not, no loop may index one.
      has_math_library: code can call C's `log`, `sin` and the like.
      converts_float16, converts_bfloat16: LLVM makes instructions of these, not library calls.
      mmas: a CPU's matrix instructions.

    These name an intrinsic on whole registers:
      quad_dot: adds to each int32 the dot product of four codes and four signed bytes.
      pair_dot: the int16 dot products of two unsigned bytes and two signed ones.
      pair_sum: the int32 dot products of two int16s and two others.
      pair_add: adds a `pair_sum` to each int32.
      byte_sign: negates each byte where another is negative.
      byte_lookup: replaces each byte by an entry of a 16-byte table.
      word_lookup: replaces each word by the one that its low bits name, of two registers.
      float_lookup: replaces each word by the one of 16 floats that its low four bits name.
      narrow_two: rounds two registers of floats, the second first, to one of bfloat16s.

    These spell out a call on scalars, with its operands in braces:
      word_dot: like `quad_dot`, for the words `{acc}`, `{codes}` and `{x}`.
      signed_codes: either of those two reads the codes as signed too.
      hidden_zero: gives 0, unknown to the assembler. Added to a constant, it keeps that in a
        register, into which it would otherwise be copied before every use.
      prefetch: fetches `{pointer}` into the second cache, if the i1 `{wanted}` holds.
    """

    name: str
    features: tuple[str, ...] = ()
    lanes: int = 4
    registers: int = 16
    register_class: str | None = None
    alignment: int = 1
    spaces: AddressSpaces = dataclasses.field(default_factory=AddressSpaces)
    has_stack: bool = True
    has_math_library: bool = True
    converts_float16: bool = False
    converts_bfloat16: bool = False
    quad_dot: str | None = None
    pair_dot: str | None = None
    pair_sum: str | None = None
    pair_add: str | None = None
    byte_sign: str | None = None
    byte_lookup: str | None = None
    word_lookup: str | None = None
    float_lookup: str | None = None
    narrow_two: str | None = None
    word_dot: str | None = None
    signed_codes: bool = False
    hidden_zero: str | None = None
    prefetch: str | None = None
    permute: Permute | None = None
    float8_pair: Float8Pair | None = None
    tensor_core: TensorCore | None = None
    mmas: tuple[Mma, ...] = ()
