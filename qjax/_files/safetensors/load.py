"""load_safetensors: a checkpoint's tensors, with each quantized layer as one QArray."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from qjax._files.model import Listing, Model, on_device
from qjax._files.safetensors import bitsandbytes, compressed_tensors, folder, fp8, gptq, mlx
from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import Layer, Parts, Scheme, Settings
from qjax._files.source import reading
from qjax._ops.trees import Tensor
from qjax.formats.qarray import QArray
from qjax.formats.qarray.streams import from_contents

_SCHEMES = {
    "gptq": gptq.gptq,
    "awq": gptq.awq,
    "compressed-tensors": compressed_tensors.compressed_tensors,
    "bitsandbytes": bitsandbytes.bitsandbytes,
    "fp8": fp8.fp8,
    "mxfp4": mlx.gpt_oss,
    "mlx": mlx.mlx,
}
_PLAIN = Scheme((), lambda _: NotImplemented)
# Tensors that hold codes: alone, or beside a companion whose name has one of these endings.
_CODES = re.compile(r"\.(?:qweight|weight_packed|weight\.quant_state\.bitsandbytes__\w+)$")
_COMPANIONS = {
    "weight": ("scales", "weight.absmax", "SCB"),
    "": ("_scale", "_scale_inv"),
    "_blocks": ("_scales",),
    ".B": (".s",),  # Marlin
}


class _Quantized(NamedTuple):
    layer: Layer
    nbytes: int


class Checkpoint(Model):
    _entries: dict[str, Entry | _Quantized]

    def __init__(
        self, path: str, metadata: dict[str, Any], entries: dict[str, Entry | _Quantized]
    ) -> None:
        super().__init__(metadata, entries)
        self._path = path

    def __repr__(self) -> str:
        return f"<safetensors model of {len(self)} tensors>"

    def _read(self, name: str) -> Tensor:
        if isinstance(entry := self._entries[name], Entry):
            return on_device(entry.read())
        format, shape, read = entry.layer
        with reading(f"{name!r} of {self._path!r}"):
            contents = read()
        if isinstance(contents, np.ndarray):
            return on_device(contents)
        assert format is not None
        return from_contents(format, shape, contents)

    def _listings(self) -> list[Listing]:
        def listing(name: str, entry: Entry | _Quantized) -> Listing:
            if isinstance(entry, Entry):
                return Listing(name, entry.type.lower(), None, entry.shape, entry.nbytes)
            format, shape, _ = entry.layer
            return Listing(name, format.name if format else "f32", format, shape, entry.nbytes)

        return [listing(*item) for item in self._entries.items()]

    def _first_rows(self, name: str, count: int) -> QArray:
        w = cast(QArray, self[name])
        return w.at[(*[0] * (w.ndim - 2), slice(count))].get()


def load_safetensors(path: str | os.PathLike[str]) -> Model:
    """Opens a checkpoint's folder, or one of its safetensors files, and reads only the headers.

    The result maps names to tensors, and has config.json as `.metadata`. A quantized layer is one
    QArray `[..., N, K]` named `<layer>.weight`, and any other tensor an array of its own type.
    """
    entries = folder.read_entries(Path(path := os.fsdecode(path)))
    beside = Path(path) if os.path.isdir(path) else Path(path).parent
    config = folder.read_json(beside / "config.json")
    with reading(repr(path)):
        scheme = _scheme(Settings(config), beside, entries)
    layers: dict[str, Entry | _Quantized] = {}
    for name in scheme.layers:
        with reading(f"layer {name!r} of {path!r}"):
            layer = scheme.read(parts := Parts(name, entries))
            if (weight := f"{name}.weight") in entries:
                raise ValueError(f"it is quantized, but has a dense {weight!r} too. Delete one.")
        layers[weight] = _Quantized(layer, parts.nbytes)
    with reading(repr(path)):
        _refuse_codes(entries, has_scheme=scheme is not _PLAIN)
    return Checkpoint(path, config, dict(sorted((layers | entries).items())))


def _scheme(config: Settings, beside: Path, entries: Mapping[str, Entry]) -> Scheme:
    if isinstance(own := config.values.get("quantization"), dict) and "quant_method" not in own:
        return mlx.mlx(Settings(own), entries)
    apart = Settings(folder.read_json(beside / "quantize_config.json"))  # Where GPTQ's began.
    for holder in config, config.section("text_config"):
        for key in "quantization_config", "compression_config":
            if (settings := holder.section(key)).values:
                unnamed = "bitsandbytes" if "load_in_8bit" in settings.values else "mlx"
                method = settings.one_of("quant_method", list(_SCHEMES), unnamed)
                return _SCHEMES[method](apart | settings if method == "gptq" else settings, entries)
    if apart.values:
        return _SCHEMES[apart.one_of("quant_method", list(_SCHEMES), "gptq")](apart, entries)
    return _PLAIN


def _refuse_codes(entries: Mapping[str, Entry], has_scheme: bool) -> None:
    """Raises if tensors that no layer has taken are quantized."""
    for name, entry in entries.items():
        has_companion = any(
            name.endswith(own) and name.removesuffix(own) + companion in entries
            for own, companions in _COMPANIONS.items()
            for companion in companions
        )
        if _CODES.search(name) or (has_companion and entry.type.startswith(("I", "U", "F8"))):
            cause = "its layout is not the config's" if has_scheme else "no config says how"
            raise ValueError(
                f"{name!r} is quantized, but {cause}. Put the checkpoint's own config.json, with "
                "its quantization_config, beside the file."
            )
