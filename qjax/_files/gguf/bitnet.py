"""BitNet's I2_S: blocks of ternary codes that run on across rows, and then one scale."""

import math

import numpy as np

from qjax._files.source import Source
from qjax.formats.qarray import QArray
from qjax.formats.qarray.convert import to_bytes
from qjax.formats.qarray.repack import RowReader
from qjax.formats.ternary import I2_S

TYPE = 36  # It once was one of ggml's, whose tensors are larger.
_TAIL_BYTES, _SCALE_BYTES = 32, 4
_SHIFTS = np.array([[6], [4], [2], [0]], np.uint8)


def size_of(shape: tuple[int, ...]) -> int:
    blocks, rest = divmod(weights := math.prod(shape), I2_S.block_size)
    if rest or not weights:
        raise ValueError(f"its {weights} weights are not whole blocks of {I2_S.block_size}")
    return blocks * I2_S.block_bytes + _TAIL_BYTES


def rows(source: Source, start: int, shape: tuple[int, ...], k: int) -> RowReader:
    """Reads the tensor as rows of `k` weights, each in the bytes of the format."""
    size = I2_S.block_size
    scale = source.read(start + size_of(shape) - _TAIL_BYTES, _SCALE_BYTES)
    blocks = source.rows(start, I2_S.block_bytes)

    def read(first: int, count: int) -> np.ndarray:
        block, skipped = divmod(first * k, size)
        data = blocks(block, -(-(skipped + count * k) // size))
        if k % size:
            codes = unpacked(data).ravel()[skipped : skipped + count * k].reshape(count, k)
            data = _packed(np.pad(codes, ((0, 0), (0, -k % size))))
        return np.hstack([np.tile(scale, (count, 1)), data.reshape(count, -1)])

    return read


def tensor_bytes(name: str, w: QArray) -> np.ndarray:
    """The inverse of `rows`."""
    heads, data = np.split(to_bytes(w).reshape(math.prod(w.shape[:-1]), -1), [_SCALE_BYTES], axis=1)
    if (heads != heads[:1]).any():
        raise ValueError(
            f"Cannot save tensor {name!r}: its rows have different scales, and I2_S has one for a "
            "tensor. Requantize it to tq2_0, or to another of ggml's formats."
        )
    if w.shape[-1] % I2_S.block_size:
        data = _packed(unpacked(data).reshape(len(data), -1)[:, : w.shape[-1]])
    return np.concatenate([data.ravel(), np.pad(heads[0], (0, _TAIL_BYTES - _SCALE_BYTES))])


def unpacked(data: np.ndarray, block_size: int = I2_S.block_size) -> np.ndarray:
    return data.reshape(-1, 1, block_size // len(_SHIFTS)) >> _SHIFTS & 3


def _packed(codes: np.ndarray) -> np.ndarray:
    return (codes.reshape(-1, len(_SHIFTS), I2_S.block_bytes) << _SHIFTS).sum(1, dtype=np.uint8)
