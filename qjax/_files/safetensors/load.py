"""load_safetensors: a checkpoint's tensors, with each quantized layer as one QArray."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from qjax._files.model import Listing, Model, on_device
from qjax._files.safetensors import (
    auto_round,
    bitsandbytes,
    compressed_tensors,
    folder,
    fp8,
    gptq,
    leftovers,
    mlx,
    modelopt,
    quark,
)
from qjax._files.safetensors.config import read_settings
from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import Layer, Parts, Settings
from qjax._files.safetensors.tree_reader import SavedTree, is_saved_tree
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
    "mxfp8": fp8.fp8,
    "mistral": fp8.mistral,
    "modelopt": modelopt.modelopt,
    "quark": quark.quark,
    "auto-round": auto_round.auto_round,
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
        format, shape, read, transposed = entry.layer
        with reading(f"{name!r} of {self._path!r}"):
            contents = read()
        if isinstance(contents, np.ndarray):
            return on_device(contents)
        assert format is not None
        w = from_contents(format, shape, contents)
        return w.mT if transposed else w

    def _listings(self) -> list[Listing]:
        def listing(name: str, entry: Entry | _Quantized) -> Listing:
            if isinstance(entry, Entry):
                return Listing(name, entry.type.lower(), None, entry.shape, entry.nbytes)
            format, stored, _, transposed = entry.layer
            shape = (*stored[:-2], stored[-1], stored[-2]) if transposed else stored
            kind = format.name if format else "f32"
            return Listing(name, kind, format, shape, entry.nbytes, matrices=stored)

        return [listing(*item) for item in self._entries.items()]

    def _first_rows(self, name: str, count: int) -> QArray:
        w = cast(QArray, self[name])
        w = w.mT if cast(_Quantized, self._entries[name]).layer.transposed else w
        return w.at[(*[0] * (w.ndim - 2), slice(count))].get()


def load_safetensors(path: str | os.PathLike[str]) -> Model:
    """Opens a checkpoint's folder, or one of its safetensors files, and reads only the headers.

    The result maps names to tensors, and has config.json as `.metadata`. A quantized layer is one
    QArray `[..., N, K]` named `<layer>.weight`, and any other tensor an array of its own type.
    A file from `save_safetensors` gives each leaf as it was saved.
    """
    entries = folder.read_entries(Path(path := os.fsdecode(path)))
    beside = Path(path) if os.path.isdir(path) else Path(path).parent
    config = folder.read_json(beside / "config.json")
    if is_saved_tree(entries):
        return SavedTree(path, config, entries)
    with reading(repr(path)):
        settings = read_settings(beside, Settings(config))
        method = settings.one_of("quant_method", list(_SCHEMES)) if settings else ""
        scheme = _SCHEMES[method](settings, entries) if settings else fp8.comfy(entries)
    layers: dict[str, Entry | _Quantized] = {}
    for name in scheme.layers:
        with reading(f"layer {name!r} of {path!r}"):
            layer = scheme.read(parts := Parts(name, entries))
            if (weight := f"{name}.weight") in entries:
                raise ValueError(f"it is quantized, but has a dense {weight!r} too. Delete one.")
        layers[weight] = _Quantized(layer, parts.nbytes)
    with reading(repr(path)):
        _refuse_codes(entries, has_scheme=bool(settings))
        leftovers.refuse_transforms(entries, scheme.layers, method)
    return Checkpoint(path, config, dict(sorted((layers | entries).items())))


def _refuse_codes(entries: Mapping[str, Entry], has_scheme: bool) -> None:
    """Raises if tensors that no layer has taken are quantized."""
    name, companion = next(leftovers.find_codes(entries), (None, None))
    if name is None and not (narrow := leftovers.narrow_weights(entries)):
        return
    if has_scheme:
        cause = "its layout is not the config's. Check that config.json is the checkpoint's own."
    elif name is not None:
        cause = (
            "no config says how. Put the checkpoint's own config.json, with its "
            "quantization_config, beside the file. If it has none, qjax does not support it."
        )
    else:
        return
    shown = f" (see {companion!r})" if companion else ""
    raise ValueError(f"{name or narrow[0]!r}{shown} is quantized, but {cause}")
