"""ggml's ternary formats: each weight is -d, 0 or d."""

import numpy as np

from qjax.formats.field import Field, float16, packed
from qjax.formats.format import Format, Terms, Transcoding

# A TQ1_0 byte is a fraction of 256 whose leading base-3 digits are codes. Its block has three
# runs of such bytes, as (bytes, digits in each); a run holds all its first digits, then its second.
_RUNS = ((32, 5), (16, 5), (4, 4))
_POWERS = 3 ** np.arange(5, dtype=np.uint8)


def _expand_digits(blocks: np.ndarray) -> np.ndarray:
    """TQ1_0 blocks as TQ2_0 blocks."""
    *runs, scale = np.split(blocks, np.cumsum([size for size, _ in _RUNS]), axis=1)
    fractions = np.hstack(
        [
            run * power  # Wraps around, which drops the digits before this one.
            for run, (_, digits) in zip(runs, _RUNS, strict=True)
            for power in _POWERS[:digits]
        ]
    )
    codes = (fractions > 85).view(np.uint8) + (fractions > 170).view(np.uint8)
    slots = codes.view(np.uint64).reshape(-1, 2, 4, 4)
    merged = slots[:, :, 0] | slots[:, :, 1] << 2 | slots[:, :, 2] << 4 | slots[:, :, 3] << 6
    return np.hstack([merged.reshape(-1, 8).view(np.uint8), scale])


def _contract_digits(blocks: np.ndarray) -> np.ndarray:
    shifts = np.arange(0, 8, 2, dtype=np.uint8).reshape(4, 1)
    codes = (blocks[:, :64].reshape(-1, 2, 1, 32) >> shifts & 3).reshape(-1, 256)
    ends = np.cumsum([size * digits for size, digits in _RUNS])
    runs = []
    for run, (size, digits) in zip(np.split(codes, ends[:-1], axis=1), _RUNS, strict=True):
        places = _POWERS[::-1][:digits, np.newaxis]
        number = (run.reshape(-1, digits, size) * places).sum(axis=1, dtype=np.uint16)
        runs.append(((number * 256 + 242) // 243).astype(np.uint8))
    return np.hstack([*runs, blocks[:, 64:]])


_FIELDS = (
    Field("codes", packed(byte=0, count=256, bits=2, run=32)),
    Field("d", packed(byte=64, bits=16)),
)

TQ1_0 = Format(
    name="tq1_0",
    ggml_type=34,
    block_size=256,
    fields=_FIELDS,
    decode=lambda f: Terms(f.codes, float16(f.d)),
    max_code=2,
    zero=1,
    transcoding=Transcoding(54, _expand_digits, _contract_digits),
)

TQ2_0 = Format(
    name="tq2_0",
    ggml_type=35,
    block_size=256,
    fields=_FIELDS,
    decode=lambda f: Terms(f.codes, float16(f.d)),
    max_code=3,
    zero=1,
)

FORMATS = (TQ1_0, TQ2_0)
