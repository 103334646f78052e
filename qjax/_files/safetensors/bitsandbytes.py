"""bitsandbytes: NF4 and FP4, whose blocks run on across rows, and LLM.int8."""

import math
import warnings
from collections.abc import Callable, Mapping

import numpy as np
from jax.experimental import pallas as pl

from qjax._files.safetensors.header import Entry, is_size, json_object
from qjax._files.safetensors.layer import Layer, Parts, Scheme, Settings, layers_with
from qjax.formats import float_family
from qjax.formats.field import QUAD
from qjax.formats.qarray.streams import Contents, Packing
from qjax.formats.rowwise import INT8

_STATES = tuple(f".weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))
_HIGH_NIBBLE_FIRST = Packing(4, (4, 0), 8)


def bitsandbytes(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    modes = [settings.get(f"load_in_{bits}bit", bool, False) for bits in (4, 8)]
    if sum(modes) != 1:
        raise ValueError("the config must set one of load_in_4bit and load_in_8bit.")
    suffixes = ".weight.absmax", ".weight.quant_map", *_STATES, ".SCB"
    layers = layers_with(entries, *suffixes, weight_types="U8 I8")
    return Scheme(layers, _four_bits if modes[0] else _eight_bits)


def _eight_bits(parts: Parts) -> Layer:
    *outer, k = parts.shape_of(".weight")
    codes, peaks = parts.take(".weight", "I8"), parts.take(".SCB", "F32", tuple(outer))
    if ".weight_format" in parts and parts.take(".weight_format", "U8").read().any():
        raise ValueError(
            "its weight_format is not 0, so its codes are tiled for a GPU, a layout that qjax does "
            "not support. Save it again with a current bitsandbytes."
        )

    def read() -> Contents:
        fields = {"scale": peaks.read().reshape(-1, 1) * np.float32(1 / 127)}
        return Contents(codes.rows(math.prod(outer)), Packing.stream(8, signed=True), fields)

    return Layer(INT8, (*outer, k), read)


def _four_bits(parts: Parts) -> Layer:
    text = parts.take(_STATES[_STATES[1] in parts], "U8").read().tobytes()
    state = Settings(json_object(text, "its quant_state"))
    shape, block = tuple(state.get("shape", list)), state.size("blocksize")
    codes = parts.take(".weight", None)  # Its bytes may be labelled as any type.
    is_matrix = 2 <= len(shape) <= 16 and all(map(is_size, shape)) and all(shape)
    if not is_matrix or pl.cdiv(size := math.prod(shape), 2) != codes.nbytes:
        raise ValueError(
            f"its quant_state has the shape {list(shape)!r:.80}, which contradicts its "
            f"{codes.nbytes:,} bytes of codes. Download it again."
        )
    levels = parts.take(".weight.quant_map", "F32", (16,)).read()
    if not np.isfinite(levels).all() or not levels.any():
        raise ValueError(f"its quant_map is {levels.tolist()}. Download it again.")
    read_scales = _scales(parts, state, pl.cdiv(size, block))
    group, rows = math.gcd(block, shape[-1], 256), size // shape[-1]

    def read() -> Contents:
        scales = read_scales()
        if group < block:
            scales = scales[np.arange(0, size, group) // block]
        return Contents(codes.rows(rows), _HIGH_NIBBLE_FIRST, {"scale": scales.reshape(rows, -1)})

    def read_dense() -> np.ndarray:
        warnings.warn(
            f"{codes.name!r} is loaded as float32, since with K = {shape[-1]} its blocks start "
            f"where no format's groups can. K must be a multiple of {QUAD}.",
            stacklevel=2,
        )
        pairs = codes.read().reshape(-1).view(np.uint8)
        values = levels[np.stack([pairs >> 4, pairs & 15], axis=-1).ravel()[:size]]
        return (values * read_scales()[np.arange(size) // block]).reshape(shape)

    if group < QUAD:
        return Layer(None, shape, read_dense)
    return Layer(float_family.with_table(levels, group), shape, read)


def _scales(parts: Parts, state: Settings, count: int) -> Callable[[], np.ndarray]:
    if "nested_blocksize" not in state.values and ".weight.nested_absmax" not in parts:
        return parts.take(".weight.absmax", "F32", (count,)).read
    block = state.size("nested_blocksize")
    offset = np.float32(state.get("nested_offset", float))
    codes = parts.take(".weight.absmax", "U8", (count,))
    levels = parts.take(".weight.nested_quant_map", "F32", (256,))
    scales = parts.take(".weight.nested_absmax", "F32", (pl.cdiv(count, block),))

    def read() -> np.ndarray:  # In NumPy, which rounds after each step, as the maker does.
        values = levels.read().take(codes.read())
        values *= scales.read().repeat(min(block, count))[:count]
        return values + offset

    return read
