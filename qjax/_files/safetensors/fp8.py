"""FP8 as transformers, DeepSeek, Mistral, GPTQModel and ComfyUI save it, and MXFP8."""

from collections.abc import Mapping

import numpy as np

from qjax._files.safetensors import floats, scaled
from qjax._files.safetensors.header import Entry, json_object
from qjax._files.safetensors.layer import FLOATS, Layer, Parts, Scheme, Settings, layers_with
from qjax._files.safetensors.overrides import by_dynamic
from qjax._files.safetensors.scaled import Layout

_COMFY_MARK, _COMFY_LAYER = "scaled_fp8", ".comfy_quant"


def fp8(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    _layout(settings)
    settings_of = by_dynamic(settings, scaled.find_layers(entries))
    return scaled.scheme(entries, lambda layer: _layout(settings_of(layer)))


def _layout(settings: Settings) -> Layout:
    has_blocks = settings.values.get("weight_block_size") is not None
    # Only GPTQModel has this key, and only its scales do what their name says.
    divides = settings.values.get("weight_scale_semantics") is not None
    settings.one_of("weight_scale_semantics", ("inverse",), "inverse")
    experts = settings.values.get("expert_dtype"), settings.values.get("store_dtype")
    return Layout(
        scale=".weight_scale_inv",
        block=settings.block("weight_block_size") if has_blocks else None,
        divides=divides,
        bytes="fp4" if "fp4" in experts or "mxfp4" in experts else None,
    )


def mistral(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    settings.one_of("qformat_weight", ("fp8_e4m3",))
    has_blocks = str(settings.values.get("qscheme_weight")).upper() == "BLOCK"
    block = (
        (settings.size("block_size_out"), settings.size("block_size_in")) if has_blocks else None
    )
    return scaled.scheme(entries, lambda _: Layout(".qscale_weight", block))


def is_comfy(entries: Mapping[str, Entry]) -> bool:
    """Such a file has no config. A tensor marks each model in it or, in newer files, each layer."""
    return any(f".{name}".endswith((f".{_COMFY_MARK}", _COMFY_LAYER)) for name in entries)


def comfy(entries: Mapping[str, Entry]) -> Scheme:
    def read(parts: Parts) -> Layer:
        if _COMFY_LAYER in parts:
            text = parts.take(_COMFY_LAYER, "U8").read().tobytes()
            own = json_object(text, f"its {_COMFY_LAYER[1:]}")
            Settings(own).one_of("format", ("float8_e4m3fn", "float8_e5m2"))
            if unknown := own.keys() - {"format", "full_precision_matrix_mult"}:
                raise ValueError(
                    f"its {_COMFY_LAYER[1:]} has the key {min(unknown)!r:.80}, which qjax does not "
                    "know, and which may change what its weights mean. Use a file without it."
                )
        elif parts[".weight"].type in FLOATS.split():  # A layer that was left wide keeps a scale.
            weight = parts.take(".weight", FLOATS)
            scale = parts.take(".scale_weight", FLOATS, (), (1,))
            return Layer(
                None,
                weight.shape,
                lambda: weight.read().astype(np.float32) * floats.as_float32(scale),
            )
        return scaled.read_layer(parts, Layout(".scale_weight"))

    return Scheme(layers_with(entries, ".scale_weight", _COMFY_LAYER), read)
