"""The tensors that no layer has taken, which become plain arrays unless that would mislead.

Makers name their tensors as they like, so these checks go by types and by what names share.
"""

import bisect
import re
from collections.abc import Collection, Iterator, Mapping

from qjax._files.safetensors.header import Entry

# What a layer may have besides its weights: its bias, and the ranges of what goes in and out.
_HARMLESS = re.compile(
    r"\w*bias|weight_shape|scale_input|qscale_act"
    r"|(?:input|output|act|activation|[qkv]|kv|prob)_(?:global_)?(?:scale|zero_point)(?:_\w+)?"
)
_TRANSFORM = re.compile(
    r"(?:^|[._])(?:pre_quant_scale|svdquant_lora_\w+|input_rotation)$|(?:^|\.)act\.scales$"
)
_PACKED = re.compile(r"(?:^|\.)(?:qweight|weight_packed|weight\.quant_state\.bitsandbytes__\w+)$")
_WEIGHT = re.compile(r"(?:^|[./])(?:weights?|kernel|embedding|[wW])$")
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight")
_SCALE_WORD = re.compile(r"[qw]?scal(?:es?|ing|er)|absmax|amax|scb")
_FILLER_WORD = re.compile(r"weights?|w|kernel|inv|factors?|q?data|q?values?|codes|blocks|packed|")
_NO_WEIGHTS = re.compile(r"bias|mask|index|ids")


def refuse_transforms(entries: Collection[str], layers: Collection[str], method: str) -> None:
    """Raises if a tensor changes what some layer computes, or may."""
    names = sorted(entries)
    # AWQ's divide the result of an activation function, under whatever name the model gives that.
    found = [
        n for n in names if _TRANSFORM.search(n) or (method == "awq" and n.endswith(".scales"))
    ]
    if found:
        raise ValueError(
            f"{found[0]!r} must be applied to activations as the model runs, which qjax does not "
            "support. Use a checkpoint that was quantized without it."
        )
    for layer in layers:
        # A stack of experts is no module, so an underscore joins its tensors' names to its own.
        beside = (n for n in _starting(names, f"{layer}_") if _is_scale_of(layer, n))
        for name in (*_starting(names, f"{layer}."), *beside):
            if not _HARMLESS.fullmatch(name[len(layer) + 1 :]):
                raise ValueError(
                    f"layer {layer!r} has a tensor {name!r} that qjax does not know, and that may "
                    "change what its weights mean. Use a checkpoint without it."
                )


def find_codes(entries: Mapping[str, Entry]) -> Iterator[tuple[str, str | None]]:
    """The tensors that are quantized, each with the one that shows it, if its name does not."""
    names = sorted(entries)
    scales: dict[tuple[str, ...], str] = {}
    for name in names:
        if any(map(_SCALE_WORD.fullmatch, _words(name))):
            scales.setdefault(_stem(name), name)
    for name, entry in entries.items():
        if _PACKED.search(name):
            yield name, None
        for other in _companions(entry, entries, names, scales):
            # A model that is merely cast to FP8 has all its tensors in that type, gains too.
            is_cast = entry.type.startswith("F8") and entries[other].type == entry.type
            is_its_scale = len(entry.shape) > 1 and _stem(other) == _stem(name)
            if other != name and (is_its_scale or not is_cast):
                yield name, other


def narrow_weights(entries: Mapping[str, Entry]) -> list[str]:
    """The weights of a type that codes have. Only a config tells whether they are codes."""
    matrices = (entry for entry in entries.values() if len(entry.shape) > 1 and _is_narrow(entry))
    return [m.name for m in matrices if m.type.startswith("F8") or _WEIGHT.search(m.name)]


def _companions(
    entry: Entry,
    entries: Mapping[str, Entry],
    names: list[str],
    scales: Mapping[tuple[str, ...], str],
) -> Iterator[str]:
    """The tensors that would be its scales."""
    name, is_matrix = entry.name, len(entry.shape) > 1
    leaf = re.split(r"[./]", name)[-1]
    module = name.removesuffix(leaf)
    if not _is_narrow(entry):  # A library that does not know a scheme may have widened its codes.
        if is_matrix and leaf == "weight":
            yield from (module + end for end in _WEIGHT_SCALES if module + end in entries)
        return
    if entry.shape and (stem := _stem(name)) in scales:
        yield scales[stem]
    if not is_matrix or _NO_WEIGHTS.search(leaf):
        return
    if _WEIGHT.search(name):  # Whatever else its layer has.
        for other in _starting(names, module):
            own = other.removeprefix(module).removeprefix(f"{leaf}.")
            if not (own == "b" or own.endswith("bias") or "." in own or "/" in own):
                yield other
    elif entry.dtype.itemsize == 1:  # Floats that are named after it.
        for other in (*_starting(names, f"{name}."), *_starting(names, f"{name}_")):
            if not other.endswith("bias") and not _is_narrow(entries[other]):
                yield other
    if module and (stem := _stem(module)) in scales:
        yield scales[stem]
    if leaf == "B" and f"{module}s" in entries:  # Marlin
        yield f"{module}s"


def _is_narrow(entry: Entry) -> bool:
    return entry.type.startswith(("I", "U", "F8"))


def _is_scale_of(layer: str, name: str) -> bool:
    rest = name[len(layer) :]
    return "." not in rest and bool(_SCALE_WORD.match(rest.lstrip("_").removeprefix("global_")))


def _words(name: str) -> list[str]:
    return re.split(r"[._/:]", name.lower())


def _stem(name: str) -> tuple[str, ...]:
    """What codes and their scales share, as do `up.weight`, `up.w_scale` and `scales.up`."""
    words = _words(name)
    return tuple(w for w in words if not (_SCALE_WORD.fullmatch(w) or _FILLER_WORD.fullmatch(w)))


def _starting(names: list[str], prefix: str) -> Iterator[str]:
    """Of names that are sorted."""
    at = bisect.bisect_left(names, prefix)
    while at < len(names) and names[at].startswith(prefix):
        yield names[at]
        at += 1
