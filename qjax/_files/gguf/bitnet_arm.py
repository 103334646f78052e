"""I2_S tensors from BitNet's quantizer for Arm, which orders the codes otherwise under the same id.

No header says so, but a trained model's weights do. A neuron with many zeros among the weights into
it tends to have many among those out of it, and only the right order of columns shows that.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from qjax._files.gguf import bitnet
from qjax._files.gguf.header import Entry
from qjax.formats.ternary import I2_S

_FAULT = (
    "its weights are in the order that BitNet's quantizer for Arm writes, which qjax does not "
    "read. Quantize the model on x86, or with BitNet's convert-hf-to-gguf-bitnet.py"
)
_ARM_BLOCK_SIZE = 64
_UP, _DOWN = "ffn_up.weight", "ffn_down.weight"
_SAMPLED_LAYERS, _SAMPLED_WEIGHTS = 4, 1 << 22
_DECISIVE = 50  # By chance, each layer's evidence has a mean of 1.


def misordered(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """All I2_S tensors, with a fault, if the weights show Arm's order, and otherwise none."""
    ternary = {n: e for n, e in entries.items() if e.type_id == bitnet.TYPE and not e.fault}
    layers = [
        (up, down)
        for name, up in ternary.items()
        if name.endswith(_UP) and (down := ternary.get(name.removesuffix(_UP) + _DOWN))
        if len(up.shape) == 2 and up.shape == down.shape[::-1]
    ]
    sampled = layers[:: max(1, math.ceil(len(layers) / _SAMPLED_LAYERS))]
    x86, arm = (
        sum(_evidence(up, down, block_size) for up, down in sampled)
        for block_size in (I2_S.block_size, _ARM_BLOCK_SIZE)
    )
    if arm <= 2 * x86 + _DECISIVE:
        return {}
    return {name: dataclasses.replace(entry, fault=_FAULT) for name, entry in ternary.items()}


def _evidence(up: Entry, down: Entry, block_size: int) -> float:
    """The squared z-score of the correlation between the neurons' zeros in `up` and in `down`."""
    into, out_of = _zeros(up, block_size).sum(1), _zeros(down, block_size).sum(0)
    counts = np.stack([into, out_of[: len(into)]])
    varies = (counts != counts[:, :1]).any(1).all()
    return len(into) * np.corrcoef(counts)[0, 1] ** 2 if varies else 0.0


def _zeros(entry: Entry, block_size: int) -> np.ndarray:
    """Which weights of the first rows are zero."""
    n, k = entry.shape
    rows = min(n, _SAMPLED_WEIGHTS // k)
    blocks = math.ceil(rows * k / I2_S.block_size)
    data = entry.source.read(entry.start, blocks * I2_S.block_bytes)
    return bitnet.unpacked(data, block_size).ravel()[: rows * k].reshape(rows, k) == I2_S.zero
