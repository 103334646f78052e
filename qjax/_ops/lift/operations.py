"""JAX's primitives that need no weight's value, in terms of what `Followed` weights can do."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from qjax._compat.lookup import primitives as jax_p
from qjax._ops.lift import terms
from qjax._ops.lift.adjusted import Scaled, Updated
from qjax._ops.lift.followed import Followed, all_dense, is_followed
from qjax._ops.lift.holes import WithHoles
from qjax._ops.lift.interpreter import Decoded, Refused, Rule, Site, rule
from qjax._ops.lift.low_rank import THIN, is_thin
from qjax.formats.qarray import is_qarray
from qjax.formats.qarray.axes import inverse
from qjax.formats.qarray.floats import without_float_leaves
from qjax.formats.qarray.layout import gathered

_MUCH_LARGER = 4


def _rule(*primitives: Primitive) -> Callable[[Rule], Rule]:
    """Registers a rule whose weights are given up if they raise a ValueError."""

    def register(function: Rule) -> Rule:
        @rule(*primitives)
        def apply(site: Site, *operands: Any, **parameters: Any) -> Any:
            try:
                return function(site, *operands, **parameters)
            except Decoded:
                raise
            except ValueError as error:
                raise Refused(error) from error

        return function

    return register


def _window(w: Any, axis: int, index: Any) -> Any:
    return w.window(axis, index) if is_followed(w) else w[*[slice(None)] * axis, index]


@_rule(jax_p.copy_p, jax_p.name_p, jax_p.pvary_p)
@_rule(jax_p.sharding_constraint_p, jax_p.reshard_p, jax_p.reduce_precision_p)
def _unchanged(site: Site, w: Followed, **parameters: Any) -> Followed:
    """Packed weights stay where `shard` put them."""
    if parameters.get("mantissa_bits", math.inf) < jnp.finfo(site.result.dtype).nmant:
        raise ValueError("It rounds the weights.")
    return w


@_rule(jax_p.stop_gradient_p)
def _stop_gradient(site: Site, w: Followed) -> Followed:
    def constant(leaf: Any) -> Any:
        return without_float_leaves(leaf) if is_qarray(leaf) else lax.stop_gradient(leaf)

    return jax.tree.map(constant, w, is_leaf=is_qarray) if w.has_gradient else w


@_rule(jax_p.optimization_barrier_p)
def _barrier(site: Site, *operands: Any) -> Any:
    return lax.optimization_barrier(operands)


@_rule(jax_p.device_put_p)
def _device_put(site: Site, *operands: Any, devices: Sequence[Any], **_: Any) -> Any:
    pairs = zip(operands, devices, strict=True)
    return [a if is_followed(a) else jax.device_put(a, device) for a, device in pairs]


@_rule(jax_p.convert_element_type_p)
def _cast(site: Site, w: Followed, *, new_dtype: Any, **_: Any) -> Followed:
    if not jnp.issubdtype(new_dtype, jnp.floating) or new_dtype.itemsize < 2:
        raise ValueError(f"Packed weights cannot stand for {new_dtype}.")
    return w.astype(new_dtype)


@_rule(jax_p.transpose_p)
def _transpose(site: Site, w: Followed, *, permutation: Sequence[int]) -> Followed:
    return w.transpose(permutation)


@_rule(jax_p.reshape_p, jax_p.squeeze_p)
def _reshape(site: Site, w: Followed, *_: Any, **parameters: Any) -> Followed:
    order = parameters["dimensions"] if "new_sizes" in parameters else None
    return (w if order is None else w.transpose(order)).reshape(site.result.shape)


@_rule(jax_p.broadcast_in_dim_p)
def _broadcast(site: Site, w: Followed, *_: Any, broadcast_dimensions: Any, **__: Any) -> Followed:
    if math.prod(site.result.shape) != math.prod(w.shape):
        raise ValueError("It repeats the weights, as vmap does for a cond. Try vmap outside lift.")
    return w.transpose(np.argsort(broadcast_dimensions).tolist()).reshape(site.result.shape)


@_rule(jax_p.slice_p)
def _slice(site: Site, w: Followed, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    steps = strides or [1] * len(w.shape)
    for axis, ends in enumerate(zip(start_indices, limit_indices, steps, strict=True)):
        w = (
            w
            if site.result.shape[axis] == w.shape[axis]
            else _window(w, axis, slice(*map(int, ends)))
        )
    return w


@_rule(jax_p.dynamic_slice_p)
def _dynamic_slice(site: Site, w: Followed, *starts: Any, slice_sizes: Any) -> Followed:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if room := w.shape[axis] - size:
            arrays: Any = jnp if isinstance(start, jax.Array) else np
            w = _window(w, axis, jax.ds(arrays.clip(arrays.int32(start), 0, room), size))
    return w


@_rule(jax_p.rev_p)
def _reverse(site: Site, w: Followed, *, dimensions: Sequence[int]) -> Followed:
    for axis in dimensions:
        w = _window(w, axis, slice(None, None, -1))
    return w


@_rule(jax_p.split_p)
def _split(site: Site, w: Followed, *, sizes: Sequence[int], axis: int) -> list[Any]:
    ends = itertools.accumulate(map(int, sizes), initial=0)
    return [w.window(axis, slice(*pair)) for pair in itertools.pairwise(ends)]


@_rule(jax_p.unstack_p)
def _unstack(site: Site, w: Followed, *, axis: int) -> list[Any]:
    return [
        w.window(axis, slice(i, i + 1)).reshape(site.result.shape) for i in range(w.shape[axis])
    ]


@_rule(jax_p.concatenate_p)
def _concatenate(site: Site, *ws: Any, dimension: int) -> Followed:
    if len(set(map(type, ws))) > 1:
        raise ValueError("It joins them to a dense array.")
    return ws[0].join(ws[1:], dimension)


@_rule(jax_p.stack_p)
def _stack(site: Site, *ws: Any, axis: int) -> Followed:
    shape = (*site.result.shape[:axis], 1, *site.result.shape[axis + 1 :])
    items = [w.reshape(shape) if is_followed(w) else w for w in ws]
    return _concatenate(site, *items, dimension=axis)


@_rule(jax_p.gather_p)
def _gather(
    site: Site,
    w: Followed,
    indices: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Any:
    """The same gather from the numbers of the items tells which of them it takes."""
    numbers, shape = dimension_numbers, w.shape
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(shape)) if axis not in gone]
    result_axis = dict(zip(kept, numbers.offset_dims, strict=True))
    whole = [axis for axis in kept if slice_sizes[axis] == shape[axis]]
    picked = [axis for axis in range(len(shape)) if axis not in whole]
    if not whole or not picked:
        raise ValueError("It does not take whole rows.")
    count = math.prod(shape[axis] for axis in picked)
    items = jnp.arange(count, dtype=jnp.int32).reshape(
        [1 if axis in whole else size for axis, size in enumerate(shape)]
    )
    sizes = [1 if axis in whole else size for axis, size in enumerate(slice_sizes)]
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP
    found = lax.gather(
        items, _on_this_mesh(indices), numbers, sizes, mode=mode if fills else "clip", fill_value=-1
    )
    last = [result_axis[axis] for axis in whole]
    first = [axis for axis in range(found.ndim) if axis not in last]
    found = found.squeeze(last)
    if any((sharding := site.result.sharding).spec):
        found = jax.reshard(found, sharding.update(spec=jax.P(*(sharding.spec[a] for a in first))))

    table = w.transpose([*picked, *whole]).reshape([count, *(shape[axis] for axis in whole)])
    rows: Any = table.pick(found.clip(0))
    if fills:
        missing = lax.expand_dims(found < 0, range(found.ndim, len(rows.shape)))
        if is_followed(rows) and np.isnan(fill_value):
            rows = WithHoles(rows, missing)
        else:
            [rows] = all_dense([rows], site.use.because("It fills in other weights."))
            rows = jnp.where(missing, np.asarray(fill_value, rows.dtype), rows)
    return rows.transpose(inverse([*first, *last]))


def _on_this_mesh(indices: jax.Array) -> jax.Array:
    """Whole `indices`. For a gather's `out_sharding`, jax may have typed them on another mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes or jax.typeof(indices).sharding.mesh == mesh:
        return gathered(indices)
    return jax.reshard(indices, jax.P())


@_rule(jax_p.neg_p)
def _negate(site: Site, w: Followed) -> Followed:
    return _scaled(site, w, jnp.array(-1, site.result.dtype))


@_rule(jax_p.mul_p)
def _multiply(site: Site, lhs: Any, rhs: Any, **_: Any) -> Followed:
    w, scale = (lhs, rhs) if _size(lhs) > _size(rhs) else (rhs, lhs)
    return _scaled(site, w, _as_scale(site, w, scale))


@_rule(jax_p.div_p)
def _divide(site: Site, w: Any, divisor: Any) -> Followed:
    return _scaled(site, w, 1 / _as_scale(site, w, divisor))


def _size(operand: Any) -> int:
    return math.prod(operand.shape if is_followed(operand) else np.shape(operand))


def _as_scale(site: Site, w: Any, scale: Any) -> jax.Array:
    if not is_followed(w) or w.shape != site.result.shape or _size(scale) >= _size(w):
        raise Refused
    return terms.widened(jnp.asarray(*all_dense([scale], site.use)))


def _scaled(site: Site, w: Followed, scale: jax.Array) -> Followed:
    term = terms.widened(scale).reshape(*(scale.shape or [1] * len(w.shape)), 1)
    return Scaled(w, (term,), site.result.dtype, site.use)


@_rule(jax_p.add_p, jax_p.sub_p)
def _update(site: Site, *operands: Any) -> Followed:
    subtracts = site.equation.primitive is jax_p.sub_p
    place = 0 if subtracts or is_followed(operands[0]) else 1
    w, factors = operands[place], site.factors[1 - place]
    if not factors or not is_followed(w) or not w.shape == site.result.shape:
        raise Refused
    a, b = factors()
    return Updated(w, (-a if subtracts else a, b), site.result.dtype, site.use)


@_rule(jax_p.dot_general_p)
def _dot(
    site: Site, lhs: Any, rhs: Any, *, dimension_numbers: Any, precision: Any, **_: Any
) -> Any:
    if is_followed(lhs) and is_followed(rhs):
        small, large = sorted((lhs, rhs), key=_size)
        if is_thin(site.equation):
            raise ValueError(THIN)
        if _size(large) < _MUCH_LARGER * _size(small):
            raise ValueError("Both sides of the product are weights.")
        use = site.use.because("They meet larger weights, as learned queries do.")
        lhs, rhs = (small.dense(use), rhs) if small is lhs else (lhs, small.dense(use))
    w, x = (lhs, rhs) if is_followed(lhs) else (rhs, lhs)
    return w.multiply(
        _as_activations(site, x),
        is_followed(lhs),
        dimension_numbers=dimension_numbers,
        precision=precision,
        preferred_element_type=site.result.dtype,
    )


@_rule(jax_p.ragged_dot_general_p)
def _ragged_dot(
    site: Site,
    x: Any,
    w: Any,
    sizes: jax.Array,
    *,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: Any,
    group_offset: Any,
    **_: Any,
) -> jax.Array:
    usual = lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
    if is_followed(x) or ragged_dot_dimension_numbers != usual or group_offset is not None:
        raise ValueError("Only `lax.ragged_dot` of rows by experts runs packed.")
    x, dtype = _as_activations(site, x), site.result.dtype
    return w.route(x, sizes, precision=precision, preferred_element_type=dtype)


def _as_activations(site: Site, x: Any) -> jax.Array:
    if not jnp.issubdtype(site.result.dtype, jnp.floating):
        raise ValueError(f"Its result is {site.result.dtype}.")
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(site.result.dtype)
