"""A checkpoint's quantization settings, gathered from every place that makers put them."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from qjax._files.safetensors.folder import read_json
from qjax._files.safetensors.layer import Settings

_MLX_PLACE = "config.json's quantization"
_GPTQ_FILE = "quantize_config.json"
_COPIES = ("quant_config.json", "quantization_config.json")  # AutoAWQ's, and AutoRound's.
_MODELOPT_FILE, _MISTRAL_FILE = "hf_quant_config.json", "params.json"
# A key that shows the method, where none is named.
_SIGNS = {"load_in_8bit": "bitsandbytes", "quant_algo": "modelopt", "qformat_weight": "mistral"}
_ALIASES = {
    "compressed_tensors": "compressed-tensors",
    "intel/auto-round": "auto-round",
    **{f"modelopt_{kind}": "modelopt" for kind in ("fp4", "mxfp8", "mixed")},
}
_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}
# What two configs must agree on. They often differ in the rest, which tells how a model was made.
_LAYOUT_KEYS = (
    "quant_method", "bits", "group_size", "mode", "format", "checkpoint_format", "version",
    "packing_format", "is_marlin_format", "pack_dtype", "zero_point", "dynamic", "config_groups",
    "weight_block_size", "load_in_4bit", "load_in_8bit",
)  # fmt: skip
# These only ask for checks, since the order and the zero points are stored. Any config may ask.
_CHECKED_KEYS = ("desc_act", "sym")
# Makers add keys with each release, and nearly all are harmless. So these go by their words.
_TRANSFORMS = re.compile(
    r"rotat(?:e|ion)|hadamard|spinquant|quarot|svdquant|pre_?(?:quant_)?scal|transforms?(?:_|$)",
    re.IGNORECASE,
)
_MODEL_TRANSFORMS = ("rotation_config", "spinquant_config", "hadamard_config")


def read_settings(folder: Path, config: Settings) -> Settings | None:
    """The settings, with a `quant_method`. None if there are none."""
    within = _within(config)
    files = {name: read_json(folder / name) for name in (_GPTQ_FILE, *_COPIES)}
    _refuse_transforms(folder, config, within | files)
    sources = {place: given for place, s in (files | within).items() if (given := _given(s))}

    own = sources.get(_MLX_PLACE)
    if own and "quant_method" not in own:
        # MLX's converters leave behind the config of the model that they started from.
        copies = {p: s for p, s in sources.items() if p in within and "quant_method" not in s}
        _check_agreement(copies, (*_LAYOUT_KEYS, *(k for k in own if type(own[k]) is dict)))
        return Settings(own | {"quant_method": "mlx"})
    sources.pop(_MLX_PLACE, None)
    _refuse_transforms(folder, config, apart := _apart(folder))
    if sources.keys() <= set(_COPIES):
        sources = {place: given for place, s in apart.items() if (given := _given(s))}
    if not sources:
        return None
    _check_agreement(sources, _LAYOUT_KEYS)
    # The other files win, since config.json has its keys sorted, and `dynamic` goes by their order.
    merged = {key: value for s in reversed(sources.values()) for key, value in s.items()}
    merged |= {key: True for key in _CHECKED_KEYS for s in sources.values() if s.get(key) is True}
    signs = (method for key, method in _SIGNS.items() if key in merged)
    method = merged.get("quant_method", next(signs, "gptq" if _GPTQ_FILE in sources else "mlx"))
    merged["quant_method"] = _ALIASES.get(str(method).lower(), method)
    if merged["quant_method"] == "modelopt":  # Its early releases have the details only there.
        merged = _given(apart[_MODELOPT_FILE]) | merged
    outer = config | config.section("text_config")
    return Settings({"expert_dtype": outer.values.get("expert_dtype")} | merged)


def _apart(folder: Path) -> dict[str, Mapping[str, Any]]:
    """The settings in files that name the method only if config.json does not."""
    modelopt, mistral = (read_json(folder / name) for name in (_MODELOPT_FILE, _MISTRAL_FILE))
    modelopt = within if isinstance(within := modelopt.get("quantization"), dict) else modelopt
    # Any program may have a params.json, with anything in it.
    sections = (mistral.get(key) for key in ("quantization", "quantization_config"))
    known = {"qformat_weight", "quant_method"}
    return {
        _MODELOPT_FILE: modelopt if modelopt.get("quant_algo") else {},
        _MISTRAL_FILE: next((s for s in sections if isinstance(s, dict) and known & s.keys()), {}),
    }


def _within(config: Settings) -> dict[str, Mapping[str, Any]]:
    own = config.values.get("quantization")
    found: dict[str, Mapping[str, Any]] = {_MLX_PLACE: own if isinstance(own, dict) else {}}
    for prefix, holder in ("", config), ("text_config.", config.section("text_config")):
        for key in "quantization_config", "compression_config":
            found[f"config.json's {prefix}{key}"] = holder.section(key).values
    return found


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {_OLD_NAMES.get(key, key): value for key, value in values.items() if value is not None}


def _check_agreement(sources: Mapping[str, Mapping[str, Any]], keys: tuple[str, ...]) -> None:
    for (place, one), (other_place, other) in itertools.combinations(sources.items(), 2):
        for key in keys:
            if key in one and key in other and _lower(one[key]) != _lower(other[key]):
                raise ValueError(
                    f"its configs disagree: {key!r} is {one[key]!r:.80} in {place}, and "
                    f"{other[key]!r:.80} in {other_place}. Correct the wrong one."
                )


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _refuse_transforms(
    folder: Path, config: Settings, sources: Mapping[str, Mapping[str, Any]]
) -> None:
    """Raises if a product with the stored weights is not the layer's."""
    found = [f"{key!r} in config.json" for key in _MODEL_TRANSFORMS if config.values.get(key)]
    found += [f"{key!r:.80} in {place}" for place, s in sources.items() for key in _transforms(s)]
    if (folder / "hadamard_packing.json").exists():
        found.append("hadamard_packing.json")
    if found:
        raise ValueError(
            f"{found[0]} rotates activations or rescales them as the model runs, which qjax does "
            "not support. Use a checkpoint that was quantized without it."
        )


def _transforms(values: Mapping[str, Any]) -> Iterator[str]:
    """The keys, at any depth, that turn one on."""
    sections = [values]
    while sections:
        for key, value in sections.pop().items():
            if not value or _lower(value) == "none":
                continue
            if key == "transform_config" and isinstance(value, dict) and "config_groups" in value:
                yield from _online(Settings(value).section("config_groups"))
            elif key.isidentifier() and _TRANSFORMS.search(key):  # Others name layers.
                yield key
            elif isinstance(value, dict):
                sections.append(value)


def _online(groups: Settings) -> Iterator[str]:
    """Those of compressed-tensors' transforms that are not wholly folded into the weights."""
    for name in groups.values:
        for use in groups.section(name).get("apply", list, []):
            if not (isinstance(use, dict) and str(use.get("location")).startswith("weight_")):
                yield f"transform_config.{name}"
