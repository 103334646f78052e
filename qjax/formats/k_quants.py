"""ggml's K formats: blocks of 256, with an integer sub-scale for each 16 or 32 weights."""

import numpy as np

from qjax.formats.field import Field, float16, packed
from qjax.formats.format import Format, Terms
from qjax.formats.quantizers.alphabets import Integers
from qjax.formats.quantizers.scales import SubScales
from qjax.formats.quantizers.search import Search, spread


def _six_bit_values(byte: int, nibble: int) -> np.ndarray:
    """Eight sub-scales or minimums. The last four lend their top bits to the first four's bytes."""
    first = packed(byte=byte, count=4, bits=8)
    last = packed(byte=12, count=4, bits=8)[:, 4 * nibble : 4 * nibble + 4]
    return np.block([[first[:, :6]], [last, first[:, 6:]]])


_SCALES_AND_MINIMUMS = (
    Field("d", packed(byte=0, bits=16), dtype=np.float16),
    Field("dmin", packed(byte=2, bits=16), dtype=np.float16),
    Field("sub", _six_bit_values(byte=4, nibble=0)),
    Field("submin", _six_bit_values(byte=8, nibble=1)),
)

Q2_K = Format(
    name="q2_k",
    ggml_type=10,
    block_size=256,
    fields=(
        Field("sub", packed(byte=0, count=16, bits=8)[:, :4]),
        Field("submin", packed(byte=0, count=16, bits=8)[:, 4:]),
        Field("codes", packed(byte=16, count=256, bits=2, run=32)),
        Field("d", packed(byte=80, bits=16), dtype=np.float16),
        Field("dmin", packed(byte=82, bits=16), dtype=np.float16),
    ),
    decode=lambda f: Terms(f.codes, float16(f.d), f.sub, float16(f.dmin), f.submin),
    max_code=3,
    quantize=Search(
        group_size=16,
        alphabet=Integers(0, 3),
        scales=SubScales(range(16)),
        peaks=spread(2.7, 3.8, 4),
        troughs=spread(-0.8, 0.3, 4),
    ),
)

Q3_K = Format(
    name="q3_k",
    ggml_type=11,
    block_size=256,
    fields=(
        Field("high", packed(byte=0, count=256, bits=1, run=32)),
        Field("codes", packed(byte=32, count=256, bits=2, run=32)),
        Field("sub", packed(byte=96, count=16, bits=4, run=8)),
        Field("sub_high", packed(byte=104, count=16, bits=2, run=4)),
        Field("d", packed(byte=108, bits=16), dtype=np.float16),
    ),
    decode=lambda f: Terms(f.codes | (f.high << 2), float16(f.d), (f.sub | (f.sub_high << 4)) - 32),
    max_code=7,
    zero=4,
    quantize=Search(
        group_size=16,
        alphabet=Integers(-4, 3, split_at=2),
        scales=SubScales(range(-32, 32), split_at=4),
        # The first two clip hard, to give a small weight of great importance a level other than 0.
        peaks=(-8, -6, *spread(-4.8, -3, 7), *spread(2.6, 3.6, 3)),
    ),
)

Q4_K = Format(
    name="q4_k",
    ggml_type=12,
    block_size=256,
    fields=(*_SCALES_AND_MINIMUMS, Field("codes", packed(byte=16, count=256, bits=4, run=32))),
    decode=lambda f: Terms(f.codes, float16(f.d), f.sub, float16(f.dmin), f.submin),
    max_code=15,
    quantize=Search(
        group_size=32,
        alphabet=Integers(0, 15),
        scales=SubScales(range(64)),
        peaks=spread(14.4, 15.8, 5),
        troughs=spread(-0.8, 0.6, 5),
    ),
)

Q5_K = Format(
    name="q5_k",
    ggml_type=13,
    block_size=256,
    fields=(
        *_SCALES_AND_MINIMUMS,
        Field("high", packed(byte=16, count=256, bits=1, run=32)),
        Field("codes", packed(byte=48, count=256, bits=4, run=32)),
    ),
    decode=lambda f: Terms(f.codes | (f.high << 4), float16(f.d), f.sub, float16(f.dmin), f.submin),
    max_code=31,
    quantize=Search(
        group_size=32,
        alphabet=Integers(0, 31, split_at=4),
        scales=SubScales(range(64)),
        peaks=spread(30.4, 31.8, 5),
        troughs=spread(-0.8, 0.6, 5),
    ),
)

Q6_K = Format(
    name="q6_k",
    ggml_type=14,
    block_size=256,
    fields=(
        Field("codes", packed(byte=0, count=256, bits=4, run=64)),
        Field("high", packed(byte=128, count=256, bits=2, run=32)),
        Field("sub", packed(byte=192, count=16, bits=8), signed=True),
        Field("d", packed(byte=208, bits=16), dtype=np.float16),
    ),
    decode=lambda f: Terms(f.codes | (f.high << 4), float16(f.d), f.sub - 128),
    max_code=63,
    zero=32,
    quantize=Search(
        group_size=16,
        alphabet=Integers(-32, 31, split_at=4),
        scales=SubScales(range(-128, 128)),
        peaks=spread(-32.6, -27, 18),
    ),
)

FORMATS = (Q2_K, Q3_K, Q4_K, Q5_K, Q6_K)
