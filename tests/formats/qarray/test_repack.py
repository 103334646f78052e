"""The repacking of a file's bytes, against a reading of each field one bit at a time."""

import numpy as np
import pytest

import qjax
from qjax.formats import registry
from qjax.formats.field import EvenSigns
from qjax.formats.qarray import layout, repack


def unpack(format, raw, k):
    rows = raw.reshape(-1, raw.shape[-1])
    return repack.unpack_bytes(format, lambda at, count: rows[at:][:count], (*raw.shape[:2], k))


@pytest.mark.parametrize("name", qjax.formats.names())
def test_each_bit_goes_where_its_field_says_across_chunks(name, monkeypatch):
    monkeypatch.setattr(repack, "_CHUNK_BYTES", 1)
    format = registry.find(name)
    n, k = 2 * layout.TILE + 5, 3 * format.block_size
    raw = np.random.default_rng(0).integers(0, 256, (2, n, format.row_bytes(k)), np.uint8)
    stored = unpack(format, raw, k)

    header, body = np.split(raw, [format.header_bytes], axis=-1)
    blocks = body.reshape(-1, format.block_bytes)
    if format.transcoding:
        blocks = format.transcoding.expand(blocks)
    for field in format.fields:
        source = header.reshape(2 * n, -1) if field.per_row else blocks
        bits = np.unpackbits(source, axis=1, bitorder="little")[:, field.source].astype(np.int64)
        if isinstance(field, EvenSigns):
            bits = np.dstack([bits, bits.sum(-1) % 2]).reshape(len(source), -1, 1)
        bits[..., -1] ^= field.signed
        values = (bits << np.arange(bits.shape[-1])).sum(-1).reshape(len(source), field.words, -1)
        expected = (values << field.shifts(format.block_size)).sum(-1).astype(field.word_dtype)
        rows = stored[field.name].swapaxes(-1, -2).reshape(2, 3 * layout.TILE, -1)
        np.testing.assert_array_equal(rows[:, :n], expected.reshape(2, n, -1))

    again = unpack(format, repack.pack_bytes(format, stored, n, k), k)
    for field in format.fields:
        np.testing.assert_array_equal(again[field.name], stored[field.name])
