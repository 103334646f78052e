"""ggml's simplest formats: a float16 scale, and perhaps a minimum, for each block."""

import numpy as np

from qjax.formats.field import Field, float16, packed
from qjax.formats.format import Format, Terms
from qjax.formats.quantizers.alphabets import Integers, Table
from qjax.formats.quantizers.rounding import Legacy, signed_bytes
from qjax.formats.quantizers.scales import Float16
from qjax.formats.quantizers.search import Search

_D = Field("d", packed(byte=0, bits=16), dtype=np.float16)
_M = Field("m", packed(byte=2, bits=16), dtype=np.float16)


def _nibbles(byte: int) -> Field:
    return Field("codes", packed(byte=byte, count=32, bits=4, run=16))


Q4_0 = Format(
    name="q4_0",
    ggml_type=2,
    block_size=32,
    fields=(_D, _nibbles(2)),
    decode=lambda f: Terms(f.codes, float16(f.d)),
    max_code=15,
    zero=8,
    quantize=Legacy(Integers(-8, 7)),
)

Q4_1 = Format(
    name="q4_1",
    ggml_type=3,
    block_size=32,
    fields=(_D, _M, _nibbles(4)),
    decode=lambda f: Terms(f.codes, float16(f.d), min_scale=-float16(f.m)),
    max_code=15,
    quantize=Legacy(Integers(0, 15)),
)

Q5_0 = Format(
    name="q5_0",
    ggml_type=6,
    block_size=32,
    fields=(_D, Field("high", packed(byte=2, count=32, bits=1)), _nibbles(6)),
    decode=lambda f: Terms(f.codes | (f.high << 4), float16(f.d)),
    max_code=31,
    zero=16,
    quantize=Legacy(Integers(-16, 15, split_at=4)),
)

Q5_1 = Format(
    name="q5_1",
    ggml_type=7,
    block_size=32,
    fields=(_D, _M, Field("high", packed(byte=4, count=32, bits=1)), _nibbles(8)),
    decode=lambda f: Terms(f.codes | (f.high << 4), float16(f.d), min_scale=-float16(f.m)),
    max_code=31,
    quantize=Legacy(Integers(0, 31, split_at=4)),
)

Q8_0 = Format(
    name="q8_0",
    ggml_type=8,
    block_size=32,
    fields=(_D, Field("codes", packed(byte=2, count=32, bits=8), signed=True)),
    decode=lambda f: Terms(f.codes, float16(f.d)),
    max_code=255,
    zero=128,
    quantize=signed_bytes,
)

Q1_0 = Format(
    name="q1_0",
    ggml_type=41,
    block_size=128,
    fields=(_D, Field("codes", packed(byte=2, count=128, bits=1))),
    decode=lambda f: Terms(f.codes << 1, float16(f.d)),
    max_code=2,
    zero=1,
    quantize=Search(
        group_size=128,
        alphabet=Table((-1, 1)),
        scales=Float16(),
        peaks=(1,),
        signed=False,
        refinements=0,
    ),
)

Q2_0 = Format(
    name="q2_0",
    ggml_type=42,
    block_size=64,
    fields=(_D, Field("codes", packed(byte=2, count=64, bits=2))),
    decode=lambda f: Terms(f.codes, float16(f.d)),
    max_code=3,
    zero=1,
    quantize=Search(
        group_size=64,
        alphabet=Integers(-1, 2),
        scales=Float16(),
        peaks=(1, 2.25, -2.25),
        refinements=1,
    ),
)

FORMATS = (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q1_0, Q2_0)
