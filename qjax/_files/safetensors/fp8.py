"""FP8 as transformers, DeepSeek, Mistral, GPTQModel and ComfyUI save it, and MXFP8."""

from collections.abc import Mapping

from qjax._files.safetensors import scaled
from qjax._files.safetensors.floats import as_float32
from qjax._files.safetensors.header import Entry, json_object
from qjax._files.safetensors.layer import FLOATS, Layer, Parts, Scheme, Settings, layers_with
from qjax._files.safetensors.overrides import by_dynamic
from qjax._files.safetensors.scaled import Layout

_COMFY_MARK, _COMFY_LAYER, _COMFY_KEY = "scaled_fp8", ".comfy_quant", "_quantization_metadata"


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


def comfy(entries: Mapping[str, Entry]) -> Scheme:
    """ComfyUI's files have no config, but a tensor that marks the model, or JSON for each layer.

    A file with neither has no quantized layers.
    """
    in_header = _comfy_layers(entries)

    def read(parts: Parts) -> Layer:
        if _COMFY_LAYER in parts:
            text = parts.take(_COMFY_LAYER, "U8").read().tobytes()
            _check_comfy_layer(Settings(json_object(text, f"its {_COMFY_LAYER[1:]}")))
        if parts.name in in_header.values:
            _check_comfy_layer(in_header.section(parts.name))
        if parts[".weight"].type not in FLOATS.split():
            return scaled.read_layer(parts, Layout(".scale_weight"))
        weight = parts.take(".weight", FLOATS)  # A layer that was left wide may keep a scale.
        scale = parts.take(".scale_weight", FLOATS, (), (1,))
        return Layer(None, weight.shape, lambda: as_float32(weight) * as_float32(scale))

    is_marked = any(name.rpartition(".")[2] == _COMFY_MARK for name in entries)
    layers = layers_with(entries, _COMFY_LAYER, *[".scale_weight"] * is_marked)
    return Scheme(list(dict.fromkeys([*layers, *in_header.values])), read)


def _comfy_layers(entries: Mapping[str, Entry]) -> Settings:
    """Those that the file's header lists."""
    metadata = next((entry.metadata for entry in entries.values()), None)
    if not isinstance(metadata, dict) or _COMFY_KEY not in metadata:
        return Settings({})
    text = str(metadata[_COMFY_KEY]).encode(errors="replace")
    return Settings(json_object(text, f"its {_COMFY_KEY}")).section("layers")


def _check_comfy_layer(own: Settings) -> None:
    own.one_of("format", ("float8_e4m3fn", "float8_e5m2"))
    if unknown := own.values.keys() - {"format", "full_precision_matrix_mult"}:
        raise ValueError(
            f"its settings have the key {min(unknown)!r:.80}, which qjax does not know, and which "
            "may change what its weights mean. Use a file without it."
        )
