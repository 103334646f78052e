"""The float fields of a QArray's matrices, read and replaced, and the leaves for their tangents.

A QArray that was given traced scales has a `FloatLeaf` for each such field among its words, in the
same layout. So what cuts, joins or shards the words does the same to the tangents.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.derivative import differentiable_fields, float_fields, leaf_name
from qjax.formats.field import Field, bits_of
from qjax.formats.format import Format
from qjax.formats.qarray.checks import refuse_gradient
from qjax.formats.qarray.layout import TILE, Words, values_in_row
from qjax.formats.qarray.rows import drop_padding_rows, in_tiles
from qjax.formats.qarray.storage import Storage, Weights
from qjax.formats.qarray.views import checked_words, is_view, materialize


def has_float_leaves(w: Storage) -> bool:
    return w._matrices._structure.float_leaves


def float_leaves(w: Storage) -> dict[str, jax.Array]:
    own = {field.name for field in w.format.fields}
    return {name: a for name, a in w._matrices._words.items() if name not in own}


def with_float_leaves(w: Weights) -> Weights:
    """`w`, with constant float leaves if it had none, to be joined to weights that have some."""
    if has_float_leaves(w):
        return w
    matrices = w._matrices
    zeros = {
        leaf_name(field): jnp.zeros_like(_unpacked(w.format, field, matrices._words), jnp.float32)
        for field in differentiable_fields(w.format)
    }
    changed = matrices._with(matrices._words | zeros, matrices._index, float_leaves=bool(zeros))
    return changed._arranged(w._arrangement)


def without_float_leaves(w: Weights) -> Weights:
    """`w` as a constant."""
    if not has_float_leaves(w):
        return w
    matrices = w._matrices
    changed = matrices._with(matrices._words, matrices._index, float_leaves=False)
    return changed._arranged(w._arrangement)


def without_untraced_leaves(w: Weights) -> Weights:
    """`w` less any float leaves that have left their trace, and so have no tangent to carry.

    Unflattening must not drop them: `jit` crashes if its result has fewer leaves than its program.
    """
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in float_leaves(w).values())
    return w if is_traced else without_float_leaves(w)


def shape_of_floats(matrices: Storage, field: Field) -> tuple[int, ...]:
    *outer, k = matrices.shape
    return (*outer, values_in_row(matrices.format, field, k))


@jax.jit
def read_floats(matrices: Storage) -> dict[str, jax.Array]:
    """Each float field as float32 `[*stack, N, values along K]`."""
    matrices, found = materialize(matrices), {}
    for field in float_fields(matrices.format):
        values = _as_float32(field, _unpacked(matrices.format, field, matrices._words))
        if (leaf := matrices._words.get(leaf_name(field))) is not None:
            values = with_tangent_of(values, leaf)
        found[field.name] = _by_row(matrices, field, values)
    return found


def replace_floats(
    matrices: Weights, floats: Mapping[str, jax.Array]
) -> tuple[Weights, dict[str, jax.Array]]:
    """`matrices` with some float fields replaced by float32s, as `read_floats` gives them.

    Returns:
      The weights, and for each of those fields a mask of the new values that are stored as not
      finite.
    """
    matrices = without_untraced_leaves(matrices)
    if not floats:
        return matrices, {}
    matrices = materialize(matrices) if is_view(matrices) else matrices
    is_traced = any(isinstance(values, jax.core.Tracer) for values in floats.values())
    matrices = with_float_leaves(matrices) if is_traced else matrices
    words, lost = _replaced(matrices, floats)
    words = {name: _placed_as(matrices._words[name], a) for name, a in words.items()}
    return matrices._with(matrices._words | words), lost


@jax.jit
def _replaced(matrices: Storage, floats: Mapping[str, jax.Array]) -> tuple[Words, Words]:
    """Only the leaves that change, since jit would copy the others."""
    checked_words(matrices)
    format, words, lost = matrices.format, {}, {}
    for field in (field for field in float_fields(format) if field.name in floats):
        old, values = _unpacked(format, field, matrices._words), floats[field.name]
        tiled = functools.partial(_tiled_as, matrices, field, old)
        given, is_given = tiled(values), tiled(jnp.ones(values.shape, bool))
        if leaf_name(field) in matrices._words:
            words[leaf_name(field)] = with_tangent_of(jnp.zeros_like(given), given)
        elif field not in differentiable_fields(format):
            given = refuse_gradient(given, _no_derivative(format, field))
        # What is as it was keeps its bits, which a conversion may not do for NaNs and subnormals.
        is_new = is_given & (bits_of(given) != bits_of(_as_float32(field, old)))
        bits = jnp.where(is_new, bits_of(given.astype(field.dtype)).astype(old.dtype), old)
        words[field.name] = _packed(format, field, bits)
        lost[field.name] = _by_row(
            matrices, field, is_new & ~jnp.isfinite(_as_float32(field, bits))
        )
    return words, lost


def _no_derivative(format: Format, field: Field) -> str:
    return (
        f"The field {field.name!r} of {format.name} has no derivative, since the format's decode "
        f"uses its bits as something other than a {field.dtype}. Make a float32 of the whole field "
        "first, as qjax.formats.float16 does, or leave the field out of the scales."
    )


@jax.custom_jvp
def with_tangent_of(values: jax.Array, other: jax.Array) -> jax.Array:
    """`values`, with the derivative of `other`: the straight-through estimator."""
    return values


@with_tangent_of.defjvp
def _with_tangent_of_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return with_tangent_of(*primals), tangents[1]


def _unpacked(format: Format, field: Field, words: Words) -> jax.Array:
    """The bits of a float field's values: unsigned `[..., tiles, values along K, TILE]`."""
    shifts = field.shifts(format.block_size).astype(np.uint32)[:, np.newaxis]
    stored = jnp.expand_dims(words[field.name], -2).astype(jnp.uint32)
    values = lax.collapse(stored >> lax.broadcast_to_rank(shifts, stored.ndim), -3, -1)
    return values.astype(f"uint{field.width}")


def _packed(format: Format, field: Field, bits: jax.Array) -> jax.Array:
    """The inverse of `_unpacked`."""
    shifts = field.shifts(format.block_size).astype(np.uint32)[:, np.newaxis]
    *outer, count, _ = bits.shape
    values = bits.astype(jnp.uint32).reshape(*outer, count // len(shifts), len(shifts), TILE)
    words = (values << lax.broadcast_to_rank(shifts, values.ndim)).sum(-2, dtype=jnp.uint32)
    return words.astype(field.word_dtype)


def _as_float32(field: Field, bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, field.dtype).astype(jnp.float32)


def _by_row(matrices: Storage, field: Field, tiled: jax.Array) -> jax.Array:
    """`[*stack, N, values along K]`, without the padding."""
    if field.per_row:  # Weights that are split along K have a copy in each part.
        tiled = tiled.reshape(*tiled.shape[:-2], tiled.shape[-2] // field.count, field.count, TILE)
        tiled = tiled.squeeze(-3) if tiled.shape[-3] == 1 else tiled.max(-3)
    rows = drop_padding_rows(matrices, lax.collapse(tiled.swapaxes(-1, -2), -3, -1), axis=-2)
    return rows[..., : shape_of_floats(matrices, field)[-1]]


def _tiled_as(matrices: Storage, field: Field, like: jax.Array, by_row: jax.Array) -> jax.Array:
    """The inverse of `_by_row`, in the shape and sharding of `like`, with zeros for the padding."""
    sharding, count = jax.typeof(like).sharding, like.shape[-2]

    def split(array: jax.Array, *spec: Any) -> jax.Array:
        is_explicit = sharding.mesh.explicit_axes
        return jax.reshard(array, sharding.update(spec=jax.P(*spec))) if is_explicit else array

    *outer, along_k, _ = sharding.spec
    by_row = split(by_row, *outer, None if field.per_row else along_k)
    if field.per_row:
        by_row = jnp.tile(by_row, count // field.count)
    elif missing := count - by_row.shape[-1]:
        by_row = jnp.pad(by_row, [*[(0, 0)] * len(outer), (0, missing)])
    return split(in_tiles(by_row, matrices._structure.segment_rows), *sharding.spec)


def _placed_as(old: jax.Array, new: jax.Array) -> jax.Array:
    """Over automatic mesh axes, XLA is free to split a result in another way."""
    is_known = not any(isinstance(a, jax.core.Tracer) for a in (old, new))
    is_placed = is_known and isinstance(old, jax.Array) and old.committed
    return jax.device_put(new, old.sharding) if is_placed else new
