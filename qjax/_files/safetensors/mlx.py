"""MLX's affine and float modes, and the MXFP4 of gpt-oss, which differs only in its names."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qjax._files.safetensors import floats
from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import (
    FLOATS,
    Blocks,
    Layer,
    Parts,
    Scheme,
    Settings,
    layers_with,
)
from qjax.formats.affine_family import affine
from qjax.formats.qarray.streams import Contents, Packing

# The bits and the group size of each mode: for the first, those that it has by default.
_MODES = {"affine": (4, 64), "mxfp4": (4, 32), "mxfp8": (8, 32), "nvfp4": (4, 16)}
_NVFP4_RANGE = 6 * 448


def mlx(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    layers = layers_with(entries, ".scales", ".biases", weight_types="U32")
    overrides = _overrides(settings, layers)

    def read(parts: Parts) -> Layer:
        if settings.values.get(parts.name) is False:
            raise ValueError("it is quantized, which contradicts its entry in the config.")
        return _layer(parts, overrides.get(parts.name) or _by_tensors(parts) or settings)

    return Scheme(layers, read)


def gpt_oss(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    def read(parts: Parts) -> Layer:
        *outer, groups, _ = parts.shape_of("_blocks", 3)
        codes = parts.take("_blocks", "U8", (*outer, groups, 16))
        return floats.microscaled(parts, codes, "_scales", (*outer, 32 * groups), 4)

    return Scheme(layers_with(entries, "_blocks", "_scales"), read)


def _overrides(settings: Settings, layers: Sequence[str]) -> dict[str, Settings]:
    """Each layer's own settings. Converters add a prefix to layers' names, or drop one."""
    given = {key: _whole(value) for key, value in settings.values.items() if type(value) is dict}
    overrides = {name: given.pop(name) for name in layers if name in given}
    others = {name for name in layers if name not in settings.values}
    by_ending = collections.defaultdict(list)
    for name in others if given else ():
        for ending in _endings(name):
            by_ending[ending].append(name)
    for key, own in given.items():
        renamed = by_ending[key] or [name for name in _endings(key) if name in others]
        if len(renamed) == 1 and overrides.setdefault(renamed[0], own) is own:
            continue
        # Shapes cannot tell 4 bits in groups of 64 from 8 bits in groups of 32.
        mine, usual = ((s.size("bits"), s.size("group_size")) for s in (own, settings))
        if mine != usual and mine[0] * mine[1] == usual[0] * usual[1]:
            raise ValueError(
                f"the config overrides {key!r}, which is not the name of a layer, and the shapes "
                "do not tell which is meant. Rename that key, or delete it if the layer is gone."
            )
    return overrides


def _whole(override: dict[str, Any]) -> Settings:
    """What an override leaves out is MLX's default, and not the model's."""
    bits, group_size = _MODES.get(str(override.get("mode")), _MODES["affine"])
    return Settings({"bits": bits, "group_size": group_size} | override)


def _by_tensors(parts: Parts) -> Settings | None:
    """Each mode with scales of a byte has its own number of words for each, so needs no config."""
    words, groups = (parts.shape_of(suffix)[-1] for suffix in (".weight", ".scales"))
    for mode, (bits, group_size) in _MODES.items():
        if (
            mode != "affine"
            and parts[".scales"].type == "U8"
            and 32 * words == groups * bits * group_size
        ):
            return _whole({"mode": mode})
    return None


def _endings(name: str) -> list[str]:
    words = name.split(".", 4)
    return [".".join(words[dropped:]) for dropped in range(1, len(words))]


def _layer(parts: Parts, settings: Settings) -> Layer:
    mode = settings.one_of("mode", list(_MODES), "affine")
    is_affine, (bits, group) = mode == "affine", _MODES[mode]
    packing = Packing.stream(settings.one_of("bits", range(1, 9) if is_affine else (bits,)))
    group = settings.size("group_size") if is_affine else settings.one_of("group_size", (group,))
    *outer, words = parts.shape_of(".weight")
    groups = max(1, words * 32 // packing.bits // group)
    blocks = Blocks((*outer, groups * group), 1, group)
    codes = parts.take(".weight", "U32", (*outer, packing.words_for(groups * group)))
    if mode == "nvfp4":
        return _nvfp4(parts, codes, blocks)
    if not is_affine:
        return floats.microscaled(parts, codes, ".scales", blocks.shape, bits)
    scales = parts.take(".scales", FLOATS, blocks.grid)
    offsets = parts.take(".biases", scales.type, blocks.grid)

    def read() -> Contents:
        scale, offset = (blocks.by_group(entry.read()) for entry in (scales, offsets))
        return Contents(codes.rows(blocks.all_rows), packing, {"scale": scale, "offset": offset})

    format = affine(packing.bits, blocks.group_size(), offset=True, scale_dtype=scales.dtype)
    return Layer(format, blocks.shape, read)


def _nvfp4(parts: Parts, codes: Entry, blocks: Blocks) -> Layer:
    scales = parts.take(".scales", "U8 F8_E4M3", blocks.grid)
    whole, peaks = Blocks(blocks.shape, *blocks.shape[-2:]), None
    if ".global_scale" in parts:
        peaks = parts.take(".global_scale", "F32", *whole.scale_shapes)

    def read_factors() -> np.ndarray:
        ones = np.ones(whole.grid, np.float32)
        return whole.by_group(ones if peaks is None else peaks.read() / _NVFP4_RANGE)

    return floats.nvfp4(codes, scales, blocks, read_factors)
