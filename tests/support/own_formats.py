"""Users' formats, each with its weights by NumPy, for what follows from a declaration alone."""

import numpy as np

import qjax
from qjax.formats import Field, Format, Terms, packed

_HALVES = np.arange(16) - 7.5
_UNEVEN = np.float32([-3, -1.25, 0.25, 40])

# The bits of a code, the declaration's options, and the weights from the codes and their byte.
_KINDS = {
    "half_steps": (
        4,
        {"levels": _HALVES, "decode": lambda f: Terms(f.codes, sub=f.byte, zero_point=f.byte & 3)},
        lambda codes, byte: (_HALVES[codes] - (byte & 3)) * byte,
    ),
    "uneven": (
        2,
        {"levels": _UNEVEN, "decode": lambda f: Terms(f.codes, submin=f.byte)},
        lambda codes, byte: _UNEVEN[codes] - byte,
    ),
    "flipped": (
        4,
        {"zero": 5, "decode": lambda f: Terms(f.codes ^ 0x09090909)},
        lambda codes, byte: (codes ^ 9) - 5,
    ),
}
NAMES = tuple(_KINDS)


def weights(name, rows, columns):
    """A QArray and its values. A block is 128 codes, and then a byte for each 64."""
    bits, options, values_of = _KINDS[name]
    fields = [
        Field("codes", packed(byte=0, count=128, bits=bits)),
        Field("byte", packed(byte=16 * bits, count=2, bits=8)),
    ]
    format = Format(name=name, block_size=128, fields=fields, max_code=2**bits - 1, **options)
    shape = rows, columns // 128, 16 * bits + 2
    raw = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    codes = np.unpackbits(raw[..., :-2], bitorder="little").reshape(-1, 64, bits)
    values = values_of(codes @ (1 << np.arange(bits)), raw[..., -2:].reshape(-1, 1).astype(int))
    w = qjax.from_bytes(raw.reshape(rows, -1), format, shape=(rows, columns))
    return w, values.reshape(rows, columns).astype(np.float32)
