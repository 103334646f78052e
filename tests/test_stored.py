"""What a release wrote must open in every later one.

The files in stored/ were written by release 0.1.0. Never write them again: for a new layout or file
version, add files beside them.
"""

import hashlib
import pathlib
import pickle

import jax
import numpy as np
import pytest

import qjax
from tests import oracle

STORED = pathlib.Path(__file__).with_name("stored")
ROW_BYTES = {"int8": lambda k: 4 + k, "int4": lambda k: 4 + (k + 1) // 2}
ROW_BYTES |= dict.fromkeys(["bf16", "f16"], lambda k: 2 * k)


def file_bytes(format):
    """Arbitrary rows that no release of NumPy can change, and their shape."""
    if format in ROW_BYTES:
        n, k, row_bytes = 17, 35, ROW_BYTES[format](35)
    else:
        n, k, row_bytes = 3, 2 * oracle.BLOCKS[format][0], 2 * oracle.BLOCKS[format][1]
    raw = np.frombuffer(hashlib.shake_128(format.encode()).digest(n * row_bytes), np.uint8)
    raw = raw.reshape(n, row_bytes).copy()
    if format == "int4":
        raw[:, -1] &= 15  # The nibble after the last weight.
    return raw, (n, k)


@pytest.mark.parametrize("format", [*oracle.BLOCKS, *ROW_BYTES])
def test_a_checkpoint_of_named_leaves_restores(format):
    raw, shape = file_bytes(format)
    target = qjax.from_bytes(np.zeros_like(raw), format, shape=shape)
    with np.load(STORED / "leaves-v1.npz") as leaves:
        w = jax.tree.map_with_path(lambda path, _: leaves[path[0].key], target)

    if format in ROW_BYTES:
        np.testing.assert_array_equal(qjax.to_bytes(w), raw)
    else:
        oracle.assert_same_bits(np.asarray(qjax.dequantize(w)), oracle.dequantize(raw, format))


def test_a_pickle_opens():
    w = pickle.loads((STORED / "q4_k-v1.pickle").read_bytes())
    np.testing.assert_array_equal(qjax.to_bytes(w), file_bytes("q4_k")[0])


def test_a_tuning_result_opens():
    [(key, search)] = qjax.TuningResult.load(STORED / "tuning-v1.json").searches.items()
    assert (key.format, key.m, key.n, key.k) == ("q4_0", 4, 256, 64)
    assert (search.best.backend, search.best.config) == ("xla", qjax.Config(block_n=48))
