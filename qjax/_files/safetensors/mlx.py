"""MLX's affine codes and MXFP4, and the MXFP4 of gpt-oss, which differs only in its names."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from qjax._files.safetensors.floats import microscaled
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


def mlx(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    layers = layers_with(entries, ".scales", ".biases", weight_types="U32")
    overrides = _overrides(settings, layers)

    def read(parts: Parts) -> Layer:
        if settings.values.get(parts.name) is False:
            raise ValueError("it is quantized, which contradicts its entry in the config.")
        return _layer(parts, overrides.get(parts.name, settings))

    return Scheme(layers, read)


def gpt_oss(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    def read(parts: Parts) -> Layer:
        *outer, groups, _ = parts.shape_of("_blocks", 3)
        codes = parts.take("_blocks", "U8", (*outer, groups, 16))
        return microscaled(parts, codes, "_scales", (*outer, 32 * groups))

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
    group_size = 32 if override.get("mode") == "mxfp4" else 64
    return Settings({"bits": 4, "group_size": group_size} | override)


def _endings(name: str) -> list[str]:
    words = name.split(".", 4)
    return [".".join(words[dropped:]) for dropped in range(1, len(words))]


def _layer(parts: Parts, settings: Settings) -> Layer:
    is_affine = settings.one_of("mode", ("affine", "mxfp4"), "affine") == "affine"
    packing = Packing.stream(settings.one_of("bits", range(1, 9) if is_affine else (4,)))
    group = settings.size("group_size") if is_affine else settings.one_of("group_size", (32,))
    *outer, words = parts.shape_of(".weight")
    groups = max(1, words * 32 // packing.bits // group)
    blocks = Blocks((*outer, groups * group), 1, group)
    codes = parts.take(".weight", "U32", (*outer, packing.words_for(groups * group)))
    if not is_affine:
        return microscaled(parts, codes, ".scales", blocks.shape)
    scales = parts.take(".scales", FLOATS, blocks.grid)
    offsets = parts.take(".biases", scales.type, blocks.grid)

    def read() -> Contents:
        scale, offset = (blocks.by_group(entry.read()) for entry in (scales, offsets))
        return Contents(codes.rows(blocks.all_rows), packing, {"scale": scale, "offset": offset})

    format = affine(packing.bits, blocks.group_size(), offset=True, scale_dtype=scales.dtype)
    return Layer(format, blocks.shape, read)
