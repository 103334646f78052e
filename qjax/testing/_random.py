"""Random weights in any format, made as a file's bytes."""

import math
from collections.abc import Sequence

import numpy as np
from jax.experimental import pallas as pl

from qjax.formats import registry
from qjax.formats.field import Field
from qjax.formats.format import Format
from qjax.formats.qarray import QArray
from qjax.formats.qarray.convert import from_bytes
from qjax.testing._survey import Choices, survey

_DISTINCT_BLOCKS = 1024  # A larger matrix repeats them in random order, which is much quicker.


def random_qarray(format: str | Format, shape: Sequence[int], *, seed: int = 0) -> QArray:
    """Weights `[..., N, K]` with random codes and scales of either sign: finite, and about 1.

    The format needs no quantizer, and the weights reach codes that a quantizer seldom picks.
    """
    format = registry.find(format)
    if len(shape) < 2 or min(shape) < 0:
        raise ValueError(f"shape must be [..., N, K], not {tuple(shape)}. A single row is (1, K).")
    registry.check_row_length(format, shape[-1])
    rng = np.random.default_rng(seed)
    raw = random_rows(format, survey(format).choices(), math.prod(shape[:-1]), shape[-1], rng)
    return from_bytes(raw, format, shape=shape)


def random_rows(
    format: Format, choices: Choices, rows: int, k: int, rng: np.random.Generator
) -> np.ndarray:
    """uint8 `[rows, row bytes]`, each value of each field being one of its `choices`."""
    blocks = pl.cdiv(k, format.block_size)
    pool = _random_records(format.block_fields, choices, min(rows * blocks, _DISTINCT_BLOCKS), rng)
    if format.transcoding and len(pool):
        pool = format.transcoding.contract(pool)
    if len(pool) < rows * blocks:
        pool = pool[rng.integers(len(pool), size=rows * blocks)]
    raw = pool.reshape(rows, blocks * format.block_bytes)
    if format.row_fields:
        raw = np.hstack([_random_records(format.row_fields, choices, rows, rng), raw])
    return raw[:, : format.row_bytes(k)]


def _random_records(
    fields: Sequence[Field], choices: Choices, count: int, rng: np.random.Generator
) -> np.ndarray:
    """uint8 `[count, bytes]`: the blocks, or the row headers, that `fields` make up."""
    bits = np.empty((sum(field.source.size for field in fields), count), np.uint8)
    for field in fields:
        positions = field.source.reshape(-1, field.width)  # Of the values that the file keeps.
        values = rng.choice(choices[field.name], (len(positions), count))
        if field.signed:
            values ^= 1 << (field.width - 1)
        for bit in range(field.width):
            bits[positions[:, bit]] = (values >> bit) & 1
    return np.ascontiguousarray(np.packbits(bits, axis=0, bitorder="little").T)
