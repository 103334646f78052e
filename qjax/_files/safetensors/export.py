"""A checkpoint in compressed-tensors' layout, which transformers and vLLM read."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from qjax._files.replace import making_folder, replacing
from qjax._files.safetensors import export_layers, folder, leftovers, writer
from qjax._files.safetensors.export_targets import (
    check_experts_are_alike,
    is_expert,
    is_table,
    targets_and_ignored,
)
from qjax._files.safetensors.header import read_header
from qjax._files.safetensors.tree_reader import is_saved_tree
from qjax._files.safetensors.writer import TYPE_NAMES, Chunks, Planned
from qjax._ops.take import take
from qjax.formats.qarray import QArray
from qjax.formats.qarray.host import HostRows, on_host
from qjax.formats.qarray.untiled import as_stored, check_rows_come_last
from qjax.formats.qarray.views import is_permuted

SCHEME = "compressed-tensors"
WEIGHTS, CONFIG = "model.safetensors", "config.json"
# What other quantizers leave beside a model, and would contradict this one's config.
OTHER_CONFIGS = (
    "quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json",
)  # fmt: skip

_RELEASE = "0.21.0"  # Whose packing this is. Earlier ones pad each word at odd widths.
_DECODED_WEIGHTS = 1 << 18  # Of a table, at once.
_CONFIG_KEYS = ("quantization", "quantization_config", "compression_config")
_FUSED = {
    "qkv": re.compile(r"(?<![^.])[qkv]_proj$"),
    "gate_up": re.compile(r"(?<![^.])(?:gate_proj|up_proj|w1|w3)$"),
    "qkv_a": re.compile(r"(?<![^.])(?:q_a_proj|kv_a_proj_with_mqa)$"),
}


def fused_name(layer: str) -> str:
    """Equal for the layers that vLLM joins into one, which then has one second scale for NVFP4."""
    for name, pattern in _FUSED.items():
        layer = pattern.sub(f"<{name}>", layer)
    return layer


class Export:
    """The tensors that are to be written, and the config that describes them."""

    def __init__(self) -> None:
        self.plan: list[Planned] = []
        self._targets: dict[str, list[str]] = {}  # By their group, as JSON.
        self._dense: list[str] = []
        self._second_scales: dict[str, float] = {}

    def add(self, name: str, get: Callable[[], Any]) -> None:
        """Any leaf. `get` is called again when it is written."""
        with writer.saving(name):
            writer.check_has_values(value := get())
            if not isinstance(value, QArray):
                return self._add_array(name, value, get)
            if is_table(name) and value.ndim == 2:
                return self._add_table(name, value, get)
            self.add_matrix(name, value, get)
            if value.format in export_layers.NVFP4_FORMATS:
                fused = fused_name(name.removesuffix(".weight"))
                own = export_layers.second_scales(HostRows(as_stored(value))).max()
                self._second_scales[fused] = max(own, self._second_scales.get(fused, 0))

    def add_matrix(self, name: str, like: QArray, get: Callable[[], QArray]) -> None:
        """Weights that `get` makes only once, and of which `like` has the format and shape."""
        _check_is_a_layer(name, like)
        layer, layout = (
            name.removesuffix(".weight"),
            export_layers.layout_of(like.format, *like.shape),
        )

        def chunks() -> Chunks:
            # transformers ignores the second scale of the experts that it fuses.
            shared = 1.0 if is_expert(layer) else self._second_scales.get(fused_name(layer))
            for part, chunk in layout.chunks(HostRows(as_stored(get())), shared):
                yield f"{layer}.{part}", chunk

        tensors = {f"{layer}.{part}": about for part, about in layout.tensors.items()}
        self.plan.append(Planned(name, tensors, chunks))
        self._targets.setdefault(json.dumps(layout.group), []).append(layer)

    def _add_table(self, name: str, table: QArray, get: Callable[[], QArray]) -> None:
        """It is decoded, since transformers cannot load a packed one, nor tie a head to it."""
        count, width = table.shape

        def chunks() -> Chunks:
            table, step = get(), max(1, _DECODED_WEIGHTS // max(1, width))
            for first in range(0, count, step):
                rows = np.arange(first, min(count, first + step), dtype=np.int32)
                yield name, on_host(take(table, rows))

        self._dense.append(name.removesuffix(".weight"))
        self.plan.append(Planned(name, {name: (table.dtype, table.shape)}, chunks))

    def _add_array(self, name: str, array: Any, get: Callable[[], Any]) -> None:
        is_array = isinstance(array, jax.Array | np.ndarray | np.generic)
        if not is_array or array.dtype not in TYPE_NAMES:
            kind = array.dtype if is_array else type(array).__name__
            raise TypeError(
                f"a checkpoint for PyTorch holds no {kind}. Leave it out, or save with no scheme."
            )
        if name.endswith(".weight") and array.ndim > 1:
            if array.dtype.itemsize == 1 and array.dtype != np.bool_:
                raise TypeError(
                    f"weights of {array.dtype} would be taken for codes that have lost their "
                    "scales. Cast them to a wider type, or quantize them."
                )
            self._dense += [name.removesuffix(".weight")] * (array.ndim == 2)

        def chunks() -> Chunks:
            yield name, on_host(get())

        self.plan.append(Planned(name, {name: (array.dtype, array.shape)}, chunks))

    def quantization_config(self) -> dict[str, Any]:
        if not self._targets:
            raise ValueError(
                f"Cannot save with scheme={SCHEME!r}: the tree has no QArray. Quantize it first, "
                "or save with no scheme."
            )
        check_experts_are_alike(list(self._targets.values()), self._dense)
        # transformers decodes all the experts that it fuses by the first group that mentions any.
        # It warns of patterns that follow "Linear", which is the largest group's.
        found = sorted(
            self._targets.items(), key=lambda item: (not any(map(is_expert, item[1])), len(item[1]))
        )
        targets, ignored = targets_and_ignored([layers for _, layers in found], self._dense)
        groups = [
            {"targets": own, **json.loads(group)}
            for own, (group, _) in zip(targets, found, strict=True)
        ]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": SCHEME,
            "quantization_status": "compressed",
            "version": _RELEASE,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": ignored,
        }

    def write(self, path: Path, config: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        """Writes the weights, the model's `config` with its quantization, and other `files`.

        None takes its name until all are written. `path` is the weights' file or their folder, and
        `files` go by their paths within that folder.
        """
        weights = weights_file(path)
        config = _without_quantization(config) | {"quantization_config": self.quantization_config()}
        if any(name.endswith("lm_head") for names in self._targets.values() for name in names):
            config = _untied(config)
        files = {**files, CONFIG: json.dumps(config, indent=2).encode() + b"\n"}
        self._refuse_leftovers()
        _refuse_other_models(weights)
        with making_folder(weights.parent), contextlib.ExitStack() as drafts:
            for name, content in files.items():
                drafts.enter_context(making_folder((weights.parent / name).parent))
                file = drafts.enter_context(replacing(weights.parent / name))
                file.write(content)
                file.flush()  # A full disk must show before any file is replaced.
            file = drafts.enter_context(replacing(weights))
            writer.write(file, self.plan, lambda _: {"format": "pt"})

    def _refuse_leftovers(self) -> None:
        """What a reader would not apply, such as an adapter's factors within a quantized layer."""
        layers = [layer for names in self._targets.values() for layer in names]
        others = {planned.leaf for planned in self.plan} - {f"{layer}.weight" for layer in layers}
        try:
            leftovers.refuse_transforms(others, layers, SCHEME)
        except ValueError as error:
            raise ValueError(
                f"Cannot save a checkpoint that no reader would take: {error}"
            ) from None


def weights_file(path: Path) -> Path:
    return path if path.suffix == ".safetensors" and not path.is_dir() else path / WEIGHTS


def _check_is_a_layer(name: str, w: QArray) -> None:
    if w.ndim != 2 or not w.size:
        raise ValueError(
            f"compressed-tensors holds matrices [N, K] with some weights, not {w!r}. Give each "
            "matrix of a stack its own name, as w[i], and merge other axes with reshape."
        )
    if not name.endswith(".weight"):
        raise ValueError(
            "compressed-tensors knows quantized weights only as '<layer>.weight', of shape [out "
            "features, in features]. Rename it as in the PyTorch model, and transpose a kernel."
        )
    check_rows_come_last(w)
    if is_permuted(w):
        raise ValueError(
            "its columns are stored in another order (act-order), which compressed-tensors no "
            "longer reads. Requantize it with qjax.quantize, or save with no scheme."
        )


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _CONFIG_KEYS}
    if isinstance(text := kept.get("text_config"), dict):
        kept["text_config"] = {key: text[key] for key in text if key not in _CONFIG_KEYS}
    return kept


def _untied(config: Mapping[str, Any]) -> dict[str, Any]:
    """For a quantized head, whose place the table would otherwise take."""
    if config.get("is_encoder_decoder") and config.get("tie_word_embeddings") is not False:
        raise ValueError(
            "Cannot save a quantized 'lm_head.weight' that this model's config ties to its table. "
            "Untied, T5 would scale its logits differently, and BART would lose the tables of its "
            "encoder and decoder. Leave the head out."
        )
    untied = {**config, "tie_word_embeddings": False}
    if isinstance(text := config.get("text_config"), dict):  # LLaVA goes by this one.
        untied["text_config"] = text | {"tie_word_embeddings": False}
    return untied


def _refuse_other_models(weights: Path) -> None:
    """A folder has one config.json, which is about to describe only these weights."""
    if not weights.parent.is_dir():
        return
    for file in sorted(weights.parent.iterdir()):
        is_index = file.name.endswith(".safetensors.index.json")
        is_weights = file.suffix == ".safetensors" and file != weights and file.name[0] != "."
        if is_index or file.name in OTHER_CONFIGS or (is_weights and not _is_saved_tree(file)):
            raise ValueError(
                f"Cannot write {str(weights)!r}: {file.name!r} in that folder belongs to another "
                "model, and both cannot share one config.json. Choose another folder."
            )
    folder.refuse_shard(weights)


def _is_saved_tree(file: Path) -> bool:
    """Such a file goes by no config."""
    return is_saved_tree(read_header(str(file)))
