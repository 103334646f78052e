"""Each layer's own settings, where a config overrides them by the layer's name."""

from collections.abc import Callable, Sequence

from qjax._files.safetensors.layer import Settings
from qjax._files.safetensors.patterns import first_matches


def by_dynamic(settings: Settings, layers: Sequence[str]) -> Callable[[str], Settings]:
    """GPTQModel's: the first rule in `dynamic` that matches the start of the name."""
    rules = settings.section("dynamic")
    keys = list(rules.values)
    places = first_matches((key[2:] if key[:2] in ("+:", "-:") else key for key in keys), layers)

    def settings_of(layer: str) -> Settings:
        if layer not in places:
            return settings
        if (key := keys[places[layer]]).startswith("-:"):
            raise ValueError(f"it is quantized, which contradicts the config's {key!r:.80}.")
        return settings | rules.section(key)

    return settings_of


def by_extra_config(settings: Settings, layers: Sequence[str]) -> Callable[[str], Settings]:
    """AutoRound's: the entry of that name, or else the first that matches anywhere in it."""
    rules = settings.section("extra_config")
    others = [layer for layer in layers if layer not in rules.values]
    # An entry for a dense layer names it too, and `mlp.gate` is not meant for `mlp.gate_proj`.
    named = {*layers, *(key for key in rules.values if rules.section(key).get("bits", int, 0) > 8)}
    keys = [key for key, rule in rules.values.items() if rule and key not in named]
    places = first_matches((f".*(?:{key})" for key in keys), others)
    return lambda layer: settings | rules.section(keys[places[layer]] if layer in places else layer)
