"""save_safetensors: which layout is written, and by which process."""

import collections
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils

from qjax._files.leaves import Leaf, named_leaves
from qjax._files.replace import replacing
from qjax._files.safetensors import export, folder, writer
from qjax._files.safetensors.load import Checkpoint
from qjax._files.safetensors.tree_reader import SavedTree
from qjax._files.safetensors.tree_writer import plan_tree
from qjax.formats.qarray.host import spans_processes

_Prepared = tuple[Sequence[writer.Planned], Callable[[], None]]  # A plan, and what writes it.


def save_safetensors(path: str | os.PathLike[str], tree: Any, scheme: str | None = None) -> None:
    """Writes any pytree, a leaf at a time. If that fails, `path` is left as it was.

    A leaf is named by its path, joined with dots. `load_safetensors` gives the leaves by those
    names, and its `restore` the tree. Functions and static fields are not saved. If leaves are
    split among processes, all must call this, and the first writes.

    Args:
      path: the file. With a scheme, also a folder, which gets a model.safetensors.
      tree: of QArrays, arrays, keys, numbers and strings, or an open `Model`.
      scheme: None keeps every leaf as it is, for qjax. "compressed-tensors" is for transformers
        and vLLM: it takes affine formats, int8, FP8, MXFP4 and NVFP4, as `[N, K]` named
        `<layer>.weight`, and puts a `quantization_config` into the config.json beside the file.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"save_safetensors takes a path and then a tree, not a {type(path).__name__} first."
        )
    if scheme not in (None, export.SCHEME):
        raise ValueError(f"scheme is None or {export.SCHEME!r}, not {scheme!r}.")
    target, leaves = Path(os.fsdecode(path)), named_leaves(tree)
    plan, write = (
        _plan_file(target, leaves) if scheme is None else _plan_export(target, leaves, tree)
    )
    is_shared = any(map(spans_processes, jax.tree.leaves(tree)))
    if is_shared and jax.process_index():
        _lend_shards(plan)
    else:
        write()
    if is_shared:  # So that any process may open the file next.
        multihost_utils.sync_global_devices("qjax.save_safetensors")


def _plan_file(target: Path, leaves: Sequence[Leaf]) -> _Prepared:
    plan, metadata = plan_tree(leaves)

    def write() -> None:
        folder.refuse_shard(target)
        with replacing(target) as file:
            writer.write(file, plan, metadata)

    return plan, write


def _plan_export(target: Path, leaves: Sequence[Leaf], tree: Any) -> _Prepared:
    checkpoint = export.Export()
    for name, get, _ in leaves:
        checkpoint.add(name, get)

    def write() -> None:
        own = tree.metadata if isinstance(tree, Checkpoint | SavedTree) else {}
        config = folder.read_json(export.weights_file(target).with_name(export.CONFIG))
        is_stale = own and "quantization_config" in config  # It describes the weights that go.
        checkpoint.write(target, own if is_stale or not config else config, {})

    return checkpoint.plan, write


def _lend_shards(plan: Sequence[writer.Planned]) -> None:
    """Takes part in gathering each leaf, for the process that writes."""
    for planned in plan:
        collections.deque(planned.chunks(), maxlen=0)
