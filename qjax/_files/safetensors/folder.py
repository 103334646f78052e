"""Which files make up a checkpoint."""

import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from qjax._files.safetensors.header import Entry, json_object, read_header
from qjax._files.source import reading, refuse_stand_ins

_WHOLE = "model.safetensors"
_INDEX = ".index.json"
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5,6})\.safetensors", re.DOTALL)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, which is empty if there is no such file."""
    if not path.is_file():
        return {}
    with reading(repr(str(path))):
        refuse_stand_ins(text := path.read_bytes())
        return json_object(text, "it")


def read_entries(path: Path) -> dict[str, Entry]:
    """The tensors of a folder, of an index, or of a file and the other shards of its model."""
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file or folder {str(path)!r}. For a model on the hub, pass the result of "
            "huggingface_hub.snapshot_download."
        )
    if path.is_dir():
        _refuse_two_models(path := _main_file(path))
    if path.name.endswith(_INDEX):
        return _by_index(path)
    if index := _index_of(path):
        return _by_index(index)
    if match := _SHARD.fullmatch(path.name):
        numbers = range(int(match[2]) + 1)
        shards = [f"{match[1]}-{number:05}-of-{match[2]}.safetensors" for number in numbers]
        shards = shards if (path.parent / shards[0]).exists() else shards[1:]  # Some count from 0.
        return _joined(path.parent, [path.name, *shards], {})
    return read_header(str(path))


def refuse_shard(path: Path) -> None:
    """Raises if a new file of this name would be opened together with others."""
    if _SHARD.fullmatch(path.name) or _index_of(path):
        raise ValueError(
            f"Cannot write {str(path)!r}: its name or an index makes it a shard of a larger model, "
            "with which it would be read. Choose another name."
        )


def _index_of(path: Path) -> Path | None:
    for index in sorted(path.parent.glob(f"*.safetensors{_INDEX}")):
        if index.is_file() and json.dumps(path.name).encode() in index.read_bytes():
            return index
    return None


def _main_file(folder: Path) -> Path:
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
    indexes = [name for name in names if name.endswith(f".safetensors{_INDEX}")]
    files = [name for name in names if name.endswith(".safetensors")]
    models = {match.groups() if (match := _SHARD.fullmatch(f)) else f: f for f in files}
    usual = [name for name in (_WHOLE + _INDEX, _WHOLE) if name in names]
    if len(found := usual[:1] or indexes or list(models.values())) == 1:
        return folder / found[0]
    if found:
        cause = f"it holds several models, such as {found[0]!r} and {found[1]!r}. Name one's file."
    elif pickles := [name for name in names if name.endswith(_PICKLES)]:
        cause = (
            f"it has no safetensors file, and {pickles[0]!r} is a pickle checkpoint, which can run "
            "any code when it is read. Download the model's safetensors, or convert with PyTorch."
        )
    else:
        cause = "it has no .safetensors file. Download the weights, or use qjax.load_gguf for GGUF."
    raise ValueError(f"Cannot read {str(folder)!r}: {cause}")


def _refuse_two_models(main: Path) -> None:
    """Saving over a model can leave either its shards or its one file, so either may be stale."""
    whole = main.with_name(main.name.removesuffix(_INDEX))
    if whole == main or not whole.exists():
        return
    shards = set(_places(main).values())
    if whole.name not in shards and any((main.parent / shard).exists() for shard in shards):
        raise ValueError(
            f"Cannot read {str(main.parent)!r}: it holds several models, {whole.name!r} and the "
            f"shards of {main.name!r}. Name one of those two files, or delete the stale one."
        )


def _places(index: Path) -> dict[str, str]:
    """The file of each tensor."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise ValueError(f"Cannot read {str(index)!r}: it has no weight_map from names to files.")
    for file in set(places.values()):
        # By its name alone, since in the hub's cache every file is a link to outside the folder.
        if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
            raise ValueError(
                f"Cannot read {str(index)!r}: it names {file!r}, which is outside its folder."
            )
    return places


def _by_index(index: Path) -> dict[str, Entry]:
    places, whole = _places(index), Path(str(index).removesuffix(_INDEX))
    if whole.exists() and not any((index.parent / file).exists() for file in set(places.values())):
        warnings.warn(
            f"Every shard that {str(index)!r} names is missing, so {whole.name!r} is read instead. "
            "Delete the index if it was copied from another model.",
            stacklevel=4,
        )
        return read_header(str(whole))
    return _joined(index.parent, places.values(), places)


def _joined(folder: Path, files: Iterable[str], places: dict[str, str]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for file in sorted(set(files)):
        if not (folder / file).exists():
            raise FileNotFoundError(
                f"Cannot read {str(folder)!r}: its shard {file!r} is missing. Download it."
            )
        for name, entry in read_header(str(folder / file)).items():
            if places.get(name, file) == file and entries.setdefault(name, entry) is not entry:
                raise ValueError(
                    f"Cannot read {str(folder)!r}: two shards have a tensor {name!r}. Check that "
                    "they all come from one model."
                )
    if absent := places.keys() - entries.keys():
        name = min(absent)
        raise ValueError(
            f"Cannot read {str(folder)!r}: its index puts {name!r} in {places[name]!r}, where it "
            "is missing. Check that the files all come from one model."
        )
    return entries
