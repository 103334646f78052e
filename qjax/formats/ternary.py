"""ggml's ternary formats, and BitNet's: each weight is -d, 0 or d."""

import numpy as np

from qjax.formats.field import Field, bits_from, float16, float32, packed
from qjax.formats.format import FLOAT32_MIN_PEAK, Format, Terms, Transcoding
from qjax.formats.quantizers.alphabets import Integers
from qjax.formats.quantizers.floats import TernaryRows
from qjax.formats.quantizers.scales import Float16
from qjax.formats.quantizers.search import Search

# A TQ1_0 byte is a fraction of 256 whose leading base-3 digits are codes. Its block has three
# runs of such bytes, as (bytes, digits in each); a run holds all its first digits, then its second.
_RUNS = ((32, 5), (16, 5), (4, 4))
# For each 4-byte word of the block, the quads of weights that its digits are the codes of.
_QUADS = [
    [first + digit * size // 4 + word for digit in range(digits)]
    for first, (size, digits) in zip((0, 40, 60), _RUNS, strict=True)
    for word in range(size // 4)
]


def _expand_digits(blocks: np.ndarray) -> np.ndarray:
    """TQ1_0 blocks with 2-bit codes, four quads to a word."""
    # The same word of every block goes into one long row, where NumPy is fastest.
    fractions = blocks[:, :52].view("<u4").T.copy().view(np.uint8)
    fractions += (fractions == 0).view(np.uint8)  # 1 has the same digits, and cannot underflow.
    words = np.zeros((16, len(blocks)), "<u4")
    digits = np.empty_like(fractions[0])
    codes = digits.view("<u4")
    for fraction, quads in zip(fractions, _QUADS, strict=True):
        for quad in quads:
            if quad != quads[0]:
                fraction *= 3  # Wraps around, which drops the digit just read.
            np.subtract(fraction, 1, out=digits)
            digits //= 85
            if quad % 4:
                codes <<= quad % 4 * 2
            words[quad // 4] |= codes
    return _with_scales(words, blocks)


def _contract_digits(blocks: np.ndarray) -> np.ndarray:
    words = blocks[:, :64].view("<u4").T.copy().view(np.uint8)
    fractions = np.empty((len(_QUADS), words.shape[1]), np.uint8)
    for fraction, quads in zip(fractions, _QUADS, strict=True):
        number = np.zeros(len(fraction), np.uint8)
        for digit, quad in enumerate(quads):
            number += ((words[quad // 4] >> (quad % 4 * 2)) & 3) * 3 ** (4 - digit)
        fraction[:] = (number.astype(np.uint16) * 256 + 242) // 243
    return _with_scales(fractions.view("<u4"), blocks)


def _with_scales(words: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """New blocks of `words`, `[words, blocks]`, followed by the scale that ends each old one."""
    result = np.empty((len(blocks), 4 * len(words) + 2), np.uint8)
    result[:, :-2].view("<u4")[...] = words.T
    result[:, -2:].view("<u2")[...] = blocks[:, -2:].view("<u2")
    return result


_D = Field("d", packed(byte=64, bits=16), dtype=np.float16)
_SEARCH = Search(
    group_size=256,
    alphabet=Integers(-1, 1),
    scales=Float16(),
    peaks=(2, 3.3),
    signed=False,
    refinements=0,  # One more would lower the error by under 1%, for a fifth more time.
)

TQ1_0 = Format(
    name="tq1_0",
    ggml_type=34,
    block_size=256,
    fields=(Field("codes", packed(byte=0, count=256, bits=2, run=4)), _D),
    decode=lambda f: Terms(f.codes, float16(f.d)),
    max_code=2,
    zero=1,
    transcoding=Transcoding(54, _expand_digits, _contract_digits),
    quantize=_SEARCH,
)

TQ2_0 = Format(
    name="tq2_0",
    ggml_type=35,
    block_size=256,
    fields=(Field("codes", packed(byte=0, count=256, bits=2, run=32)), _D),
    decode=lambda f: Terms(f.codes, float16(f.d)),
    max_code=3,
    zero=1,
    quantize=_SEARCH,
)

FORMATS = (TQ1_0, TQ2_0)

# A file has one scale for the whole tensor. Each run of 32 codes takes two bits of the same 32
# bytes, from the highest down.
I2_S = Format(
    name="i2_s",
    block_size=128,
    fields=(
        Field("scale", packed(byte=0, bits=32), per_row=True, dtype=np.float32),
        Field("codes", bits_from(np.add.outer([6, 4, 2, 0], 8 * np.arange(32)), 2)),
    ),
    decode=lambda f: Terms(f.codes, float32(f.scale)),
    max_code=3,
    zero=1,
    padded=True,
    quantize=TernaryRows(),
    min_peak=FLOAT32_MIN_PEAK,
)
