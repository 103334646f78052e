"""FP8 weights with a scale for each block, as DeepSeek's are, or for the whole matrix."""

from collections.abc import Mapping

from qjax._files.safetensors.floats import scaled_bytes
from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import (
    Blocks,
    Layer,
    Parts,
    Scheme,
    Settings,
    layers_with,
)


def fp8(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    if (semantics := settings.values.get("weight_scale_semantics")) is not None:
        raise ValueError(
            f"weight_scale_semantics = {semantics!r:.80} is a layout that qjax does not support: "
            "GPTQModel's scales divide. Use an FP8 checkpoint whose scales multiply."
        )

    def read(parts: Parts) -> Layer:
        weight = "" if "" in parts else ".weight"  # Stacked experts are named without it.
        shape = parts.shape_of(weight)
        if settings.values.get("weight_block_size") is not None:
            blocks = Blocks(shape, *settings.block("weight_block_size"))
        else:
            blocks = Blocks(shape, *shape[-2:])
        scale = "_scale" if weight + "_scale" in parts else "_scale_inv"  # Both multiply.
        return scaled_bytes(parts, weight, weight + scale, blocks)

    stacks = [
        name
        for name, entry in entries.items()
        if entry.type == "F8_E4M3" and len(entry.shape) > 1 and not name.endswith(".weight")
    ]
    layers = layers_with(entries, ".weight_scale_inv", ".weight_scale", weight_types="F8_E4M3")
    return Scheme(layers + stacks, read)
