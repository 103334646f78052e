"""A bit field of a block: where its values lie in a file, and where in the stored words."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax
from jax.typing import DTypeLike

QUAD = 4  # Weights whose codes share a word: one operand of a byte dot product.
EACH_BYTE = 0x01010101


def bits_from(starts: npt.ArrayLike, bits: int) -> np.ndarray:
    """The source of values that take `bits` consecutive bits from each position in `starts`."""
    return np.reshape(starts, (-1, 1)) + np.arange(bits)


def packed(*, byte: int, count: int = 1, bits: int, run: int = 1) -> np.ndarray:
    """The source of `count` values of `bits` bits each, from `byte` on, lowest bits first.

    With `run`, the first `run` values take the lowest bits of `run` consecutive bytes, the next
    `run` values the next bits of the same bytes, and so on until those bytes are full.
    """
    index = np.arange(count)
    if run == 1:
        return bits_from(8 * byte + bits * index, bits)
    chunk, slot, place = np.unravel_index(index, (count, 8 // bits, run))
    return bits_from(8 * (byte + chunk * run + place) + bits * slot, bits)


def float16(bits: jax.Array) -> jax.Array:
    """The float32 value of a field that holds a float16."""
    return lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def bfloat16(bits: jax.Array) -> jax.Array:
    """The float32 value of a field that holds a bfloat16."""
    return float32(bits << 16)


def float32(bits: jax.Array) -> jax.Array:
    """The value of a field that holds a float32."""
    return lax.bitcast_convert_type(bits, jnp.float32)


def float8_e4m3(bits: jax.Array) -> jax.Array:
    """The float32 value of a field that holds a `float8_e4m3fn`, which not every device has."""
    # Under a float16's sign, the other bits read as 2 ** -8 times their value. The sign's second
    # copy gives way to the carry out of seven ones, and so those become a NaN.
    signed = (bits << 24) >> 17
    return float16(signed ^ ((signed + 0x80) & 0x4000)) * 256


def bits_of(values: jax.Array) -> jax.Array:
    """The field that holds these floats, as int32."""
    return lax.bitcast_convert_type(values, f"uint{8 * values.dtype.itemsize}").astype(jnp.int32)


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Field:
    """Values of one width, spread evenly over the weights of a block.

    Attributes:
      name: the attribute under which `decode` finds it.
      source: `[count, width]`: for each value, the position of each of its bits in the file's
        block, lowest bit first. `packed` and `bits_from` make these.
      signed: the file holds two's complement. Codes are unsigned, so the values are stored, and
        reach `decode`, with half their range added.
      per_row: the field occurs once, at the start of a row, and `source` counts from there.
      float_dtype: the argument `dtype`: the float whose bits each value is, if it is one.
        `to_fields` gives it as that float, and `decode` still sees the bits.
    """

    name: str
    source: np.ndarray
    signed: bool
    per_row: bool
    float_dtype: np.dtype[Any] | None = dataclasses.field(init=False)

    def __init__(
        self,
        name: str,
        source: np.ndarray,
        *,
        signed: bool = False,
        per_row: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        if getattr(source, "ndim", None) != 2:
            raise TypeError(
                f"Field {name!r} needs an array [count, width] of bit positions. Make it with "
                "`packed` or `bits_from`, such as packed(byte=2, count=32, bits=4)."
            )
        dtype = None if dtype is None else np.dtype(dtype)
        vars(self).update(name=name, source=source, signed=signed, per_row=per_row)
        vars(self).update(float_dtype=dtype)
        if dtype is not None and (
            signed or not jnp.issubdtype(dtype, jnp.floating) or 8 * dtype.itemsize != self.width
        ):
            raise TypeError(
                f"Field {name!r} has {self.width} bits a value, so its dtype must be a float of "
                f"that size, without signed=True, and not {dtype}. For integers, give no dtype."
            )

    @property
    def dtype(self) -> np.dtype[Any]:
        """The declared float, or else the type of the stored words."""
        return self.word_dtype if self.float_dtype is None else self.float_dtype

    @property
    def count(self) -> int:
        return self.source.shape[0]

    @property
    def width(self) -> int:
        """The bits of a value in the file."""
        return self.source.shape[1]

    @property
    def bits(self) -> int:
        """The stored width: a power of two, so that unpacking is a shift and a mask."""
        return 1 << (self.width - 1).bit_length()

    @property
    def word_dtype(self) -> np.dtype[Any]:
        """The type of the stored words: int32, unless a whole block needs less."""
        total = self.count * self.bits
        return np.dtype(np.int32 if total >= 32 else np.uint16 if total == 16 else np.uint8)

    @property
    def words(self) -> int:
        """Stored words for each block."""
        return max(1, self.count * self.bits // 32)

    def span(self, block_size: int) -> int:
        """How many weights one unpacked item covers. Per-weight values unpack a quad at once."""
        return max(QUAD, block_size // self.count)

    def quads_per_item(self, block_size: int) -> int:
        return self.span(block_size) // QUAD

    def quads_per_word(self, block_size: int) -> int:
        return block_size // QUAD // self.words

    def extract(
        self, word: jax.Array, slot: jax.Array | np.ndarray | int, block_size: int
    ) -> jax.Array:
        """Item number `slot` of each stored `word`, as `decode` sees it. Elementwise."""
        word = word.astype(jnp.int32)
        if self.quads_per_word(block_size) == self.quads_per_item(block_size):
            return word
        mask = (2**self.bits - 1) * (EACH_BYTE if self.count == block_size else 1)
        return (word >> (slot * self.bits)) & mask

    def shifts(self, block_size: int) -> np.ndarray:
        """Where in its word each of the word's values starts."""
        index = np.arange(self.count // self.words)
        if self.count == block_size:
            return index % QUAD * 8 + index // QUAD * self.bits
        return index * self.bits

    def stored_bits(self, block_size: int) -> np.ndarray:
        """`[count, width]`: the position of each bit in a block's stored words, 32 to a word."""
        words = np.arange(self.words)[:, np.newaxis]
        return bits_from(32 * words + self.shifts(block_size), self.width)

    def copies(self, block_size: int) -> np.ndarray:
        """`[2, bits]`: the position of each bit in the file's block, and in the stored words."""
        return np.stack([self.source, self.stored_bits(block_size)]).reshape(2, -1)

    def parities(self, block_size: int) -> np.ndarray:
        """Like `copies`, for stored bits that the file lacks: each is the XOR of several."""
        return np.empty((2, 0), int)

    def check_fits(self, block_size: int) -> None:
        per_weight = self.count == block_size
        if block_size % self.count or (not per_weight and self.count > block_size // QUAD):
            raise ValueError(
                f"Field {self.name!r} has {self.count} values in a block of {block_size}. It needs "
                "one for each weight, or one for each 4, 8, 16, ... weights."
            )
        if self.bits > (widest := 8 if per_weight else 32):
            raise ValueError(
                f"Field {self.name!r} has {self.width} bits a value; the limit is "
                f"{widest}. Split it into several fields."
            )


class UpperBits(Field):
    """More bits for the values of the field before it, with which `to_fields` joins them.

    Stored widths are powers of two, so this is how a value of any other width wastes nothing.
    """


class RawFloat(Field):
    """A float that can be trained, but that `to_fields` gives as its bits.

    It is for one that a file reads only much as `dtype` does: without a sign, or with no NaN.
    """


class EvenSigns(Field):
    """A sign for each weight. The file has seven of each eight; the last makes their number even.

    So `source` is `[count / 8, 7]`. The eighth are stored too, which spares the kernels the count.
    """

    @property
    def count(self) -> int:
        return 8 * len(self.source)

    @property
    def width(self) -> int:
        return 1

    def copies(self, block_size: int) -> np.ndarray:
        sevens = self.stored_bits(block_size).reshape(-1, 8)[:, :7]
        return np.stack([self.source, sevens]).reshape(2, -1)

    def parities(self, block_size: int) -> np.ndarray:
        eighths = self.stored_bits(block_size).reshape(-1, 8)[:, 7]
        return np.stack([self.source.ravel(), eighths.repeat(7)])
