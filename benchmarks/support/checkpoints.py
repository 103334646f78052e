"""Quantized safetensors checkpoints of random codes, written and decoded in NumPy alone.

Each maker returns a `Made` with one layer, `LAYER`.
"""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np

LAYER = "model.layers.0.mlp.down_proj"
WEIGHT = f"{LAYER}.weight"

BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
_E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_TYPES = {
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}


def file_bytes(tensors):
    header, end = {}, 0
    for name, a in tensors.items():
        type = _TYPES.get(a.dtype.name, f"{a.dtype.kind.upper()}{8 * a.itemsize}")
        header[name] = {"dtype": type, "shape": a.shape, "data_offsets": [end, end + a.nbytes]}
        end += a.nbytes
    return with_header(header, b"".join(a.tobytes() for a in tensors.values()))


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


class Made(NamedTuple):
    """Attributes: `tensors` by what follows the layer's name; `decode` gives float32 weights."""

    settings: dict
    tensors: dict
    decode: object

    def but(self, tensors=None, **settings):
        """With other settings and tensors. A tensor of None is left out."""
        tensors = {k: a for k, a in (self.tensors | (tensors or {})).items() if a is not None}
        return Made(self.settings | settings, tensors, self.decode)

    def named(self, layer=LAYER):
        return {layer + suffix: a for suffix, a in self.tensors.items()}

    def save(self, folder, layers=(LAYER,)):
        key = "quantization_config" if "quant_method" in self.settings else "quantization"
        tensors = {name: a for layer in layers for name, a in self.named(layer).items()}
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({key: self.settings}))
        (folder / "model.safetensors").write_bytes(file_bytes(tensors))
        return folder


def _integers(bits, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 2**bits, shape, np.uint8)


def _scales(dtype, *shape, seed=0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) / 64).astype(dtype)


def _spread(values, shape, rows, columns):
    """A float32 value for each weight, from one for each block."""
    values = np.float32(values).repeat(rows, -2).repeat(columns, -1)
    return values[..., : shape[-2], : shape[-1]]


def stream(values, bits, padded=False):
    """int32 words along the last axis. If `padded`, no value straddles two."""
    digits = np.unpackbits(values[..., None], -1, bits, "little").reshape(*values.shape[:-1], -1)
    used, outer = 32 // bits * bits if padded else 32, [(0, 0)] * (values.ndim - 1)
    digits = np.pad(digits, [*outer, (0, -digits.shape[-1] % used)])
    digits = np.pad(digits.reshape(*values.shape[:-1], -1, used), [*outer, (0, 0), (0, 32 - used)])
    return np.ascontiguousarray(np.packbits(digits, -1, "little")).view("<i4")[..., 0]


def _groups(k, size, scattered):
    groups = np.arange(k, dtype=np.int32) // (k if size == -1 else size)
    return np.random.default_rng(k).permutation(groups) if scattered else groups


def gptq(n=40, k=160, bits=4, group=32, v2=False, desc_act=False, dtype=np.float16):
    groups = _groups(k, group, desc_act)
    codes, zeros = _integers(bits, n, k), _integers(bits, groups.max() + 1, n, seed=1)
    scales = _scales(dtype, *zeros.shape)
    if v2:
        words = stream(zeros, bits)
    elif 32 % bits:
        words = stream((zeros + 2**bits - 1) % 2**bits, bits)
    else:
        words = stream(zeros, bits) - stream(np.ones(32 // bits, np.uint8), bits)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act}
    return Made(
        settings | ({"checkpoint_format": "gptq_v2"} if v2 else {}),
        {".qweight": stream(codes, bits).T, ".qzeros": words, ".scales": scales, ".g_idx": groups},
        lambda: np.float32(scales[groups].T) * (np.float32(codes) - zeros[groups].T),
    )


def awq(n=40, k=160, group=32):
    groups = _groups(k, group, False)
    codes, zeros = _integers(4, k, n), _integers(4, groups.max() + 1, n, seed=1)
    scales = _scales(np.float16, *zeros.shape)

    def pack(values):
        eights = values.reshape(len(values), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return stream(eights.reshape(values.shape), 4)

    return Made(
        {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": group},
        {".qweight": pack(codes), ".qzeros": pack(zeros), ".scales": scales},
        lambda: (np.float32(scales[groups]) * (np.float32(codes) - zeros[groups])).T,
    )


def _compressed(format, version="0.21.0", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    about = {"format": format, "version": version, "config_groups": groups}
    return {"quant_method": "compressed-tensors"} | about


def packed(n=37, k=160, bits=4, group=32, symmetric=False, scattered=False, version="0.21.0"):
    groups, padded = _groups(k, group, scattered), version < "0.21"
    codes, zeros = _integers(bits, n, k), _integers(bits, n, groups.max() + 1, seed=1)
    zeros, scales = (
        zeros * (not symmetric) + 2 ** (bits - 1) * symmetric,
        _scales(BF16, *zeros.shape),
    )
    weights = {"num_bits": bits, "symmetric": symmetric, "actorder": "group" if scattered else None}
    weights |= (
        {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    )
    tensors = {
        ".weight_packed": stream(codes, bits, padded),
        ".weight_shape": np.int64([n, k]),
        ".weight_scale": scales,
        ".weight_zero_point": None if symmetric else stream(zeros.T, bits, padded).T,
        ".weight_g_idx": groups if scattered else None,
    }
    return Made(
        _compressed("pack-quantized", version, **weights),
        {},
        lambda: np.float32(scales[:, groups]) * (np.float32(codes) - zeros[:, groups]),
    ).but(tensors)


def _bytes_of(type, shape):
    codes = _integers(8, *shape)
    return (
        codes.view(np.int8) if type == "int" else np.where(codes | 128 == 255, 0, codes).view(E4M3)
    )


def unpacked(n=37, k=160, type="int", strategy="channel", symmetric=True, dtype=BF16):
    block = {"tensor": (n, k), "channel": (1, k), "group": (1, 32), "block": (16, 64)}[strategy]
    codes, scales = _bytes_of(type, (n, k)), _scales(dtype, -(-n // block[0]), -(-k // block[1]))
    zeros = _integers(8, *scales.shape, seed=1).view(np.int8) * (not symmetric)
    weights = {"num_bits": 8, "type": type, "strategy": strategy, "symmetric": symmetric}
    weights |= {"group": {"group_size": 32}, "block": {"block_structure": block}}.get(strategy, {})
    tensors = {".weight": codes, ".weight_scale": scales[0] if strategy == "tensor" else scales}
    return Made(
        _compressed(f"{type}-quantized", **weights),
        tensors | ({} if symmetric else {".weight_zero_point": zeros}),
        lambda: (
            (np.float32(codes) - _spread(zeros, (n, k), *block)) * _spread(scales, (n, k), *block)
        ),
    )


def nvfp4(n=37, k=112):
    codes, scales = _integers(4, n, k), np.abs(_bytes_of("float", (n, k // 16)))
    divisor = np.float32([1234.567])
    tensors = {".weight_scale": scales, ".weight_global_scale": divisor}
    return Made(
        _compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16),
        tensors | {".weight_packed": _pairs(codes)},
        lambda: _E2M1[codes] * _spread(np.float32(scales) / divisor, (n, k), 1, 16),
    )


def _pairs(codes):
    return codes[..., ::2] | codes[..., 1::2] << 4


def microscaled(n=37, k=96, bits=4, experts=()):
    """MXFP4 or MXFP8, as compressed-tensors has them."""
    shape, exponents = (*experts, n, k), 115 + _integers(3, *experts, n, -(-k // 32))
    codes = _integers(4, *shape) if bits == 4 else _bytes_of("float", shape)
    levels = _E2M1[codes] if bits == 4 else np.float32(codes)
    format = "mxfp4-pack-quantized" if bits == 4 else "mxfp8-quantized"
    tensors = {".weight_packed": _pairs(codes)} if bits == 4 else {".weight": codes}
    return Made(
        _compressed(format, num_bits=bits, type="float", strategy="group", group_size=32),
        tensors | {".weight_scale": exponents},
        lambda: levels * _spread(exponents.view(E8M0), shape, 1, 32),
    )


def bnb_4bit(n=37, k=192, block=64, nested=False, storage=np.uint8, levels=None):
    levels = np.float32(np.linspace(-1, 1, 16) ** 3 if levels is None else levels)
    codes, count = _integers(4, n * k + n * k % 2), -(-n * k // block)
    state, peaks = {"shape": [n, k], "blocksize": block}, _scales(np.float32, count)
    tensors = {".weight.absmax": peaks, ".weight.quant_map": levels}
    if nested:
        small, table = _integers(8, count), _scales(np.float32, 256)
        outer = _scales(np.float32, -(-count // 32), seed=1)
        state |= {"nested_blocksize": 32, "nested_offset": 0.0123}
        tensors[".weight.absmax"], tensors[".weight.nested_absmax"] = small, outer
        tensors[".weight.nested_quant_map"] = table
        peaks = table[small] * outer.repeat(32)[:count] + np.float32(0.0123)
    tensors[".weight"] = (codes[::2] << 4 | codes[1::2]).view(storage)[:, None]
    text = json.dumps(state).encode()
    return Made(
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False},
        tensors | {".weight.quant_state.bitsandbytes__nf4": np.frombuffer(text, np.uint8)},
        lambda: (levels[codes[: n * k]] * peaks.repeat(block)[: n * k]).reshape(n, k),
    )


def bnb_int8(n=37, k=100):
    codes, peaks = _bytes_of("int", (n, k)), _scales(np.float32, n)
    return Made(
        {"quant_method": "bitsandbytes", "load_in_8bit": True},
        {".weight": codes, ".SCB": peaks, ".weight_format": np.zeros((), np.uint8)},
        lambda: np.float32(codes) * peaks[:, None] * np.float32(1 / 127),
    )


def mlx(n=37, k=192, bits=4, group=64, dtype=BF16, experts=()):
    codes = _integers(bits, *experts, n, k)
    scales, biases = (_scales(dtype, *experts, n, k // group, seed=seed) for seed in (0, 1))
    return Made(
        {"bits": bits, "group_size": group},
        {".weight": stream(codes, bits).view(np.uint32), ".scales": scales, ".biases": biases},
        lambda: _spread(scales, (n, k), 1, group) * codes + _spread(biases, (n, k), 1, group),
    )


def mxfp4(n=37, k=96, experts=(3,), gpt_oss=False):
    codes, exponents = _integers(4, *experts, n, k), 115 + _integers(3, *experts, n, k // 32)

    def decode():
        return _E2M1[codes] * _spread(exponents.view(E8M0), (n, k), 1, 32)

    words = stream(codes, 4).view(np.uint32)
    if gpt_oss:
        blocks = np.ascontiguousarray(words).view(np.uint8).reshape(*exponents.shape, 16)
        return Made({"quant_method": "mxfp4"}, {"_blocks": blocks, "_scales": exponents}, decode)
    settings = {"bits": 4, "group_size": 32, "mode": "mxfp4"}
    return Made(settings, {".weight": words, ".scales": exponents}, decode)


def fp8(n=150, k=200, block=(128, 128), dtype=np.float32, experts=()):
    codes = _bytes_of("float", (*experts, n, k))
    scales = np.abs(_scales(np.float32, *experts, -(-n // block[0]), -(-k // block[1])))
    scales, name = scales.astype(dtype), "" if experts else ".weight"
    return Made(
        {"quant_method": "fp8", "weight_block_size": block},
        {name: codes, f"{name}_scale_inv": scales},
        lambda: np.float32(codes) * _spread(scales, (n, k), *block),
    )
