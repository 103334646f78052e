"""NVIDIA's ModelOpt: NVFP4, FP8, the MX formats and int8, alone or mixed."""

from collections.abc import Mapping

from qjax._files.safetensors import scaled
from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import Scheme, Settings
from qjax._files.safetensors.scaled import Layout

# The rest of such a name tells how activations are rounded. Its INT4 is packed along N.
_INT8 = ("w8a16", "w8a8_sq_per_channel")
_BLOCKS = ("fp8_pb_wo", "fp8_pb_real", "fp8_block_scales")
_ALGORITHMS = (
    "nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "fp8", "fp8_per_channel_per_token", *_BLOCKS,
    "mxfp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", *_INT8,
)  # fmt: skip


def modelopt(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    listed = settings.section("quantized_layers")
    is_mixed = settings.get("quant_algo", str, "").upper() in ("MIXED_PRECISION", "")
    layouts = {name: _layout(listed.section(name)) for name in listed.values}
    # The list may have a layer under another name, such as one for all of a module's experts.
    known = list(layouts.values()) if is_mixed else [_layout(settings)]
    blocks = {layout.block for layout in known if layout.block}
    unlisted = Layout(
        block=blocks.pop() if len(blocks) == 1 else None,
        bytes="int8" if any(layout.bytes for layout in known) else None,
    )
    return scaled.scheme(entries, lambda layer: layouts.get(layer, unlisted))


def _layout(settings: Settings) -> Layout:
    algorithm = settings.one_of("quant_algo", _ALGORITHMS)
    if algorithm in _BLOCKS:
        size = settings.size("group_size") if settings.values.get("group_size") else 128
        return Layout(block=(size, size))
    return Layout(bytes="int8" if algorithm in _INT8 else None)
