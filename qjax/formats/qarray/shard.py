"""shard: weights over a mesh, each part a whole QArray of its own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from qjax.formats.qarray.array import QArray
from qjax.formats.qarray.axes import Parts, axes_of_leaves, is_as_stored, leading_factor
from qjax.formats.qarray.layout import TILE
from qjax.formats.qarray.mesh import partition_spec, shards, spec_of
from qjax.formats.qarray.rows import drop_padding_rows, in_tiles
from qjax.formats.qarray.structure import Spec
from qjax.formats.qarray.views import materialize


def shard(w: Any, sharding: NamedSharding) -> Any:
    """`w` placed by a `sharding` of its logical axes.

    Products with the result run where its parts lie. Under `jax.shard_map`, give weights
    `[..., N, K]` the same PartitionSpec. A plain array is placed with `jax.device_put`.
    """
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"shard takes a NamedSharding(mesh, P(...)), not {sharding!r}.")
    if not isinstance(w, QArray):
        return jax.device_put(w, sharding)
    if len(sharding.spec) > w.ndim:
        raise ValueError(f"{sharding.spec} has more entries than {w!r} has axes.")
    axes, spec = Parts.of(w), spec_of(sharding.spec, w.ndim)
    placed = _shard_matrices(axes.matrices, sharding, _stored_spec(w, sharding.mesh, spec))
    return axes._replace(matrices=placed).joined()


def _stored_spec(w: QArray, mesh: Any, spec: Spec) -> Spec:
    """How the matrices under `w` are split, if its own axes are split by `spec`."""
    parts = Parts.of(w)
    leading = [
        axes[leading_factor(sizes)] if axes else None
        for axes, sizes in ((parts.row_axes, parts.rows), (parts.column_axes, parts.columns))
    ]
    for axis in () if is_as_stored(w) else (*parts.row_axes, *parts.column_axes):
        count = shards(mesh, spec[axis])
        if count > 1 and (axis not in leading or w.shape[axis] % count):
            raise ValueError(
                f"{w!r} cannot be split {count} ways along axis {axis}. Of its rows' axes "
                f"{parts.row_axes} and its quantized axes {parts.column_axes}, only the first can "
                "be split, evenly. Transpose the weights before quantizing them."
            )
    return tuple(() if axis is None else spec[axis] for axis in (*parts.stack_axes, *leading))


def _shard_matrices(w: QArray, sharding: NamedSharding, spec: Spec) -> QArray:
    parts = [shards(sharding.mesh, axes) for axes in spec]
    for axis, count in enumerate(parts):
        _check_split(w, axis, count)

    w = _with_segments(materialize(w), w.shape[-2] // parts[-2])
    words = {
        # Each part of a row needs the row's own fields.
        field.name: jnp.tile(w._words[field.name], (parts[-1], 1))
        if field.per_row
        else w._words[field.name]
        for field in w._structure.leaf_format.fields
    }
    placed = jax.device_put(words, sharding.update(spec=partition_spec(spec)))
    orders = jax.device_put(w._permutation, sharding.update(spec=partition_spec(spec[:-2])))
    return w._with(placed, None, orders, spec=spec if any(spec) else ())


def is_sharded(w: QArray) -> bool:
    """Whether `shard` has split `w`."""
    return bool(w._matrices._structure.spec)


def logical_spec(w: QArray) -> PartitionSpec:
    """What `shard` would be given to split weights as `w`'s leaves are, which lie on a mesh."""
    matrices = w._matrices
    words = matrices._words[w.format.block_fields[0].name]
    leaves: Any = words.sharding
    split = list(spec_of(leaves.spec, words.ndim)[:-1])
    outer = 0 if matrices._index is None else np.ndim(matrices._index)
    del split[outer : outer + matrices._structure.indexed_axes]
    by_axis = dict(zip(axes_of_leaves(w), split, strict=True))
    return partition_spec(tuple(by_axis.get(axis, ()) for axis in range(w.ndim)))


def _check_split(w: QArray, axis: int, parts: int) -> None:
    size, along_k = w.shape[axis], axis == w.ndim - 1
    unit = w.format.block_size if along_k else 1
    if parts == 1 or size % (unit * parts) == 0:
        return
    working = [count for count in range(2, size // unit + 1) if size % (unit * count) == 0]
    name = "K" if along_k else "N" if axis == w.ndim - 2 else f"axis {axis}"
    raise ValueError(
        f"{w!r} cannot be split {parts} ways along {name} = {size}"
        + (f", which would cut a block of {unit}. " if along_k else ". ")
        + f"Split it {' or '.join(map(str, [1, *working[:8]]))} ways, or pad {name} to "
        f"{size + -size % (unit * parts)}."
    )


def _with_segments(w: QArray, rows: int) -> QArray:
    """`w` with its rows in segments of `rows`."""
    old = w._structure.segment_rows
    words = w._words
    if rows != old and (rows % TILE or old % TILE):
        if isinstance(current := _sharding_of(w), NamedSharding):
            w = jax.device_put(w, current.update(spec=PartitionSpec()))
        words = _move_rows(w, rows)
    return w._with(words, segment_rows=rows)


def _sharding_of(w: QArray) -> Any:
    words = jax.tree.leaves(w)[0]
    return None if isinstance(words, jax.core.Tracer) else getattr(words, "sharding", None)


@functools.partial(jax.jit, static_argnums=1)
def _move_rows(w: QArray, rows: int) -> dict[str, jax.Array]:
    def move(words: jax.Array) -> jax.Array:
        by_row = drop_padding_rows(w, lax.collapse(words.swapaxes(-1, -2), -3, -1), axis=-2)
        return in_tiles(by_row, rows)

    return jax.tree.map(move, w._words)
