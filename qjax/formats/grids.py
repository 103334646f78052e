"""ggml's IQ1, IQ2 and IQ3 formats: an index picks a point of a grid, for 4 or 8 weights at once.

A codebook word holds a point as 4-bit numbers of its magnitudes: the first four weights' in the
low halves of its bytes, the next four's in the high halves. A sign is then bit 3 of a code.
"""

from typing import Any

import jax
import numpy as np
from gguf import quants

from qjax.formats.field import EACH_BYTE, EvenSigns, Field, bits_from, float16, packed
from qjax.formats.format import Fields, Format, Terms
from qjax.formats.quantizers.grid import Grid, ShiftedGrid, SignedGrid
from qjax.formats.quantizers.scales import SubScales
from qjax.formats.quantizers.search import Search, spread


def _points(grid: Any) -> np.ndarray:
    """`[points, 4 or 8]`: one of the gguf package's grids."""
    grid.init_grid()
    return grid.grid[0, 0]


def _codebook(grid: Any) -> np.ndarray:
    points = np.searchsorted(grid.grid_map, _points(grid))
    place = np.arange(points.shape[-1])
    return (points << (place % 4 * 8 + place // 4 * 4)).sum(axis=1).astype(np.int32)


def _search(
    alphabet: SignedGrid | ShiftedGrid,
    group_size: int,
    scales: SubScales,
    peaks: tuple[float, float],
) -> Search:
    return Search(
        group_size=group_size,
        alphabet=alphabet,
        scales=scales,
        peaks=spread(*peaks, 6),
        signed=False,
        refinements=1,
    )


def _signed_levels(magnitudes: tuple[float, ...]) -> tuple[float, ...]:
    padded = magnitudes + magnitudes[-1:] * (8 - len(magnitudes))
    return padded + tuple(-magnitude for magnitude in padded)


def _point_of_eight(f: Fields, index: jax.Array) -> jax.Array:
    return (f.lookup(index) >> ((f.quad & 1) * 4)) & (0x0F * EACH_BYTE)


_D = Field("d", packed(byte=0, bits=16), dtype=np.float16)
_GROUP = np.arange(8)[:, np.newaxis]  # Of 32 weights.
_EIGHT = np.arange(4)  # Within a group.

_IQ2_LEVELS = _signed_levels(quants.IQ2_XXS.grid_map)


def _decode_iq2(f: Fields, index: jax.Array) -> Terms:
    return Terms(_point_of_eight(f, index) | (f.signs << 3), float16(f.d) * 0.125, 2 * f.sub + 1)


IQ2_XXS = Format(
    name="iq2_xxs",
    ggml_type=16,
    block_size=256,
    fields=(
        _D,
        Field("index", bits_from(16 + 64 * _GROUP + 8 * _EIGHT, 8)),
        EvenSigns("signs", bits_from(48 + 64 * _GROUP + 7 * _EIGHT, 7)),
        Field("sub", bits_from(76 + 64 * _GROUP, 4)),
    ),
    decode=lambda f: _decode_iq2(f, f.index),
    max_code=15,
    levels=_IQ2_LEVELS,
    codebook=_codebook(quants.IQ2_XXS),
    quantize=_search(
        SignedGrid(Grid(_points(quants.IQ2_XXS)), even=True),
        32,
        SubScales(range(1, 32, 2), unit=0.125),
        peaks=(32, 62),
    ),
)

_IQ2_XS_ENTRIES = packed(byte=2, count=32, bits=16)
IQ2_XS = Format(
    name="iq2_xs",
    ggml_type=17,
    block_size=256,
    fields=(
        _D,
        Field("index", _IQ2_XS_ENTRIES[:, :8]),
        Field("index_high", _IQ2_XS_ENTRIES[:, 8:9]),
        EvenSigns("signs", _IQ2_XS_ENTRIES[:, 9:]),
        Field("sub", packed(byte=66, count=16, bits=4)),
    ),
    decode=lambda f: _decode_iq2(f, f.index | (f.index_high << 8)),
    max_code=15,
    levels=_IQ2_LEVELS,
    codebook=_codebook(quants.IQ2_XS),
    quantize=_search(
        SignedGrid(Grid(_points(quants.IQ2_XS)), even=True),
        16,
        SubScales(range(1, 32, 2), unit=0.125),
        peaks=(28, 56),
    ),
)

IQ2_S = Format(
    name="iq2_s",
    ggml_type=22,
    block_size=256,
    fields=(
        _D,
        Field("index", packed(byte=2, count=32, bits=8)),
        Field("signs", packed(byte=34, count=256, bits=1)),
        Field("index_high", packed(byte=66, count=32, bits=2)),
        Field("sub", packed(byte=74, count=16, bits=4)),
    ),
    decode=lambda f: _decode_iq2(f, f.index | (f.index_high << 8)),
    max_code=15,
    levels=_IQ2_LEVELS,
    codebook=_codebook(quants.IQ2_S),
    quantize=_search(
        SignedGrid(Grid(_points(quants.IQ2_S))),
        16,
        SubScales(range(1, 32, 2), unit=0.125),
        peaks=(28, 56),
    ),
)

IQ3_XXS = Format(
    name="iq3_xxs",
    ggml_type=18,
    block_size=256,
    fields=(
        _D,
        Field("index", packed(byte=2, count=64, bits=8)),
        EvenSigns("signs", bits_from(528 + 32 * _GROUP + 7 * _EIGHT, 7)),
        Field("sub", bits_from(556 + 32 * _GROUP, 4)),
    ),
    decode=lambda f: Terms(f.lookup(f.index) | (f.signs << 3), float16(f.d) * 0.25, 2 * f.sub + 1),
    max_code=15,
    levels=_signed_levels(quants.IQ3_XXS.grid_map),
    codebook=_codebook(quants.IQ3_XXS),
    quantize=_search(
        SignedGrid(Grid(_points(quants.IQ3_XXS)), even=True),
        32,
        SubScales(range(1, 32, 2), unit=0.25),
        peaks=(46, 72),
    ),
)

IQ3_S = Format(
    name="iq3_s",
    ggml_type=21,
    block_size=256,
    fields=(
        _D,
        Field("index", packed(byte=2, count=64, bits=8)),
        Field("index_high", packed(byte=66, count=64, bits=1)),
        Field("signs", packed(byte=74, count=256, bits=1)),
        Field("sub", packed(byte=106, count=8, bits=4)),
    ),
    decode=lambda f: Terms(
        f.lookup(f.index | (f.index_high << 8)) | (f.signs << 3), float16(f.d), 2 * f.sub + 1
    ),
    max_code=15,
    levels=_signed_levels(quants.IQ3_S.grid_map),
    codebook=_codebook(quants.IQ3_S),
    quantize=_search(
        SignedGrid(Grid(_points(quants.IQ3_S))), 32, SubScales(range(1, 32, 2)), peaks=(11.5, 17.5)
    ),
)


def _decode_iq1(f: Fields) -> Terms:
    """Points of -1, 0 and 1, all moved up or down by an eighth: counted here in eighths."""
    point = _point_of_eight(f, f.index | (f.index_high << 8))
    up = (f.down - 1) & (2 * EACH_BYTE)
    return Terms((point << 3) | up, float16(f.d) * 0.125, 2 * f.sub + 1)


_IQ1_CODEBOOK = _codebook(quants.IQ1_S)

_IQ1_S_ENTRIES = packed(byte=34, count=8, bits=16)
IQ1_S = Format(
    name="iq1_s",
    ggml_type=19,
    block_size=256,
    fields=(
        _D,
        Field("index", packed(byte=2, count=32, bits=8)),
        Field("index_high", _IQ1_S_ENTRIES[:, :12].reshape(32, 3)),
        Field("sub", _IQ1_S_ENTRIES[:, 12:15]),
        Field("down", _IQ1_S_ENTRIES[:, 15:]),
    ),
    decode=_decode_iq1,
    max_code=18,
    zero=9,
    codebook=_IQ1_CODEBOOK,
    quantize=_search(
        ShiftedGrid(Grid(_points(quants.IQ1_S)), shift=0.125, span=32),
        32,
        SubScales(range(1, 16, 2)),
        peaks=(1, 2.5),
    ),
)

_IQ1_M_NIBBLES = packed(byte=32, count=32, bits=4)
_IQ1_M_SCALES = packed(byte=48, count=4, bits=16)
IQ1_M = Format(
    name="iq1_m",
    ggml_type=29,
    block_size=256,
    fields=(
        Field("index", packed(byte=0, count=32, bits=8)),
        Field("index_high", _IQ1_M_NIBBLES[:, :3]),
        Field("down", _IQ1_M_NIBBLES[:, 3:]),
        Field("sub", _IQ1_M_SCALES[:, :12].reshape(16, 3)),
        Field("d", _IQ1_M_SCALES[:, 12:].reshape(1, 16), dtype=np.float16),
    ),
    decode=_decode_iq1,
    max_code=18,
    zero=9,
    codebook=_IQ1_CODEBOOK,
    quantize=_search(
        ShiftedGrid(Grid(_points(quants.IQ1_S)), shift=0.125, span=8),
        16,
        SubScales(range(1, 16, 2)),
        peaks=(0.9, 2.2),
    ),
)

FORMATS = (IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S)
