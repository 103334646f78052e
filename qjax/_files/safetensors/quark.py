"""AMD's Quark: MXFP4, NVFP4, MXFP8 and FP8, alone or mixed."""

from collections.abc import Mapping

from qjax._files.safetensors import scaled
from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import Scheme, Settings
from qjax._files.safetensors.scaled import Layout


def quark(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    settings.section("export").one_of("weight_format", ("real_quantized",), "real_quantized")
    for algorithm in settings.get("algo_config", list, []):
        for key in "online_r1_rotation", "r4":  # The other rotations are folded into the weights.
            if isinstance(algorithm, dict) and algorithm.get(key):
                raise ValueError(
                    f"{key!r} in its algo_config rotates activations as the model runs, which qjax "
                    "does not support. Use a checkpoint that was quantized without it."
                )
    configs = [settings.section("global_quant_config")]
    for rules in map(settings.section, ("layer_quant_config", "layer_type_quant_config")):
        configs += map(rules.section, rules.values)
    blocks = {block for config in configs if (block := _block(config))}
    if len(blocks) > 1:
        raise ValueError(
            f"FP8 in blocks of {min(blocks)} and of {max(blocks)} in one model is a layout that "
            "qjax does not support. Use a checkpoint with one size."
        )
    layout = Layout(block=blocks.pop() if blocks else None)
    return scaled.scheme(entries, lambda _: layout)


def _block(config: Settings) -> tuple[int, int] | None:
    """Checks what tensors cannot show, and returns the FP8 codes that share a scale, if a block."""
    stages = config.values.get("weight")
    if not stages:
        return None
    first, *later = stages if isinstance(stages, list) else [stages]
    weight = Settings({"weight": first}).section("weight")
    is_fp4 = weight.one_of("dtype", ("fp4", "fp8_e4m3", "fp8_e5m2")) == "fp4"
    for stage in later:  # NVFP4 is FP4 whose scales are quantized in turn.
        second = Settings({"weight": stage}).section("weight")
        second.one_of("is_scale_quant", (True,), False)
        second.one_of("dtype", ("fp8_e4m3",))
    weight.one_of("scale_format", ("e8m0", "e4m3", "float32"), "float32")
    match weight.one_of("qscheme", ("per_tensor", "per_channel", "per_group", "per_block")):
        case "per_channel":
            weight.one_of("ch_axis", (0,))
        case "per_group":
            weight.one_of("ch_axis", (-1, 1))
            is_mx = weight.values.get("scale_format") == "e8m0" and weight.size("group_size") == 32
            return None if is_fp4 or is_mx else (1, weight.size("group_size"))
        case "per_block":
            return weight.block("block_size")
    return None
