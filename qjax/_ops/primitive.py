"""The grouped product as a JAX primitive, which picks its backend when it is lowered."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, mlir

from qjax._compat.jaxprs import equations_within
from qjax._compat.rules import (
    batch_in_front,
    is_exporting,
    register_rules,
    run_compiled,
    without_varying_checks,
)
from qjax._ops.call import Call
from qjax._ops.scale_tangent import scale_tangent
from qjax.formats.derivative import differentiable
from qjax.formats.format import Format
from qjax.formats.qarray import QArray
from qjax.formats.qarray.layout import stored_shape
from qjax.formats.qarray.rows import drop_padding_rows, pad_columns, stored_rows
from qjax.formats.qarray.views import checked_words, is_permuted
from qjax.lowering import dispatch
from qjax.lowering.backend import Device
from qjax.lowering.xla.platforms import unmatched
from qjax.pallas.problem import Activations, Precision, Problem
from qjax.pallas.routing import Routing

# Operands: x, ids, and the words of each field in the format's order, as `Problem` describes.
# But the words keep their leading axes until lowering: saved for the backward pass, a reshaped
# array would be a copy. Any float leaves come last, and only the derivatives read those.
product_p = Primitive("qmatmul")


def product(x: jax.Array, ids: Any, *words: jax.Array, call: Call) -> jax.Array:
    """Binds `product_p`."""
    # In shard_map, it is the transpose of this cast that sums a gradient over the devices.
    axes = frozenset().union(*(jax.typeof(a).manual_axis_type.varying for a in (x, ids, *words)))

    def varying(a: jax.Array) -> jax.Array:
        missing = axes - jax.typeof(a).manual_axis_type.varying
        return lax.pcast(a, tuple(sorted(missing, key=str)), to="varying")

    leaves = [varying(a) if a.dtype == jnp.float32 else a for a in words]
    return product_p.bind(varying(x), ids, *leaves, call=call)


def multiply(call: Call, x: jax.Array, w: QArray, ids: Any) -> jax.Array:
    """`[G, M, N]` from x `[G, M, K]`, by the stored matrices that `ids` `[G]` name.

    If the call is transposed, N and K change places.
    """
    assert not is_permuted(w)
    words = checked_words(w).values()
    if call.transposed:
        return product(stored_rows(w, x), ids, *words, call=call)[..., : w.shape[-1]]
    return drop_padding_rows(w, product(pad_columns(w, x), ids, *words, call=call), axis=-1)


def _results_of(call: Call, ids: int) -> int:
    """The groups in the result, with so many ids."""
    return ids // call.routing.uses if call.routing and call.transposed else ids


def _by_field(format: Format, words: Sequence[Any]) -> dict[str, Any]:
    return {field.name: array for field, array in zip(format.fields, words, strict=False)}


def problem_of(call: Call, x: Any, words: Sequence[Any]) -> Problem:
    """The problem that operands of these shapes pose."""
    format = call.format
    assert format
    *leading, n, k = stored_shape(format, _by_field(format, words))
    (groups, m, _), load = x.shape, None
    if (routing := call.routing) and groups:
        rows = groups if call.transposed else groups * routing.uses
        m, load = routing.group_size(rows), max(1, rows // routing.choices)
        groups = routing.groups(rows, m)
    return Problem(
        format=format,
        matrices=math.prod(leading),
        groups=groups,
        m=m,
        n=n,
        k=k,
        dtype=x.dtype,
        # No block spans the weights' rows, so the kernel that sums over those rounds nothing.
        activations=Activations.FLOAT if call.transposed else call.activations,
        precision=call.precision,
        narrow=call.narrow,
        transposed=call.transposed,
        load=load,
    )


def is_empty(problem: Problem) -> bool:
    """Whether there is nothing to compute, and so no backend is asked."""
    return 0 in (problem.matrices, problem.groups, problem.m, problem.n)


def products_in(jaxpr: Jaxpr) -> Iterator[tuple[Call, Problem]]:
    """Every product that `jaxpr` reaches, however deeply nested."""
    for equation in equations_within(jaxpr):
        if equation.primitive is product_p:
            x, _, *words = (variable.aval for variable in equation.invars)
            call = equation.params["call"]
            yield call, problem_of(call, x, words)


def device_for(platform: str, *, exporting: bool = False) -> Device:
    """The device that the current mesh describes, or else this process's own on `platform`."""
    try:
        present = jax.local_devices(backend=platform)
    except RuntimeError:  # Lowering for a platform that is not here.
        present = []
    described = jax.sharding.get_abstract_mesh().abstract_device
    family = "gpu" if platform in ("cuda", "rocm") else platform
    if described is not None and described.platform in (platform, family):
        # A mesh of real devices describes them too, but they themselves know more.
        kind = described.device_kind
        present = [device for device in present if device.device_kind == kind]
    else:
        kind = present[0].device_kind if present else ""
    if not present:
        return Device(platform, kind, exporting)
    # A lowering is not told which of them it is for.
    own, *others = (getattr(device, "compute_capability", "") for device in present)
    return Device(platform, kind, exporting, own, frozenset(others) - {own}, present[0])


@product_p.def_abstract_eval
def _result_type(x: Any, ids: Any, *words: Any, call: Call) -> Any:
    problem = problem_of(call, x, words)
    columns = problem.k if problem.transposed else problem.n
    shape = _results_of(call, ids.shape[0]), x.shape[1], columns
    return x.update(shape=shape, dtype=problem.result_dtype, weak_type=False)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
    y = product(*primals, call=call)
    if call.activations != Activations.FLOAT and not call.transposed:
        # Straight through the rounding, and so by another kernel than config's.
        call = call.replace(activations=Activations.FLOAT, config=None)
    (x, ids, *words), (dx, _, *of_words) = primals, tangents
    if not any(map(_is_moving, of_words)) or is_empty(problem := problem_of(call, x, words)):
        return y, product(ad.instantiate_zeros(dx), ids, *words, call=call)
    format = differentiable(problem.format)
    moving = {name: a for name, a in _by_field(format, of_words).items() if _is_moving(a)}
    dy = scale_tangent(call, x, ids, _by_field(format, words), moving).astype(y.dtype)
    return y, dy if type(dx) is ad.Zero else dy + product(dx, ids, *words, call=call)


def _is_moving(tangent: Any) -> bool:
    return type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0


def _transpose(dy: Any, x: Any, *weights: jax.Array, call: Call) -> list[Any]:
    call = call.replace(activations=Activations.FLOAT, transposed=not call.transposed, config=None)
    if type(dy) is ad.Zero:
        return [None] * (1 + len(weights))
    # The gradient of a bfloat16 product is one too. In float16, dy might overflow.
    if x.aval.dtype == jnp.bfloat16 and call.precision == Precision.DEFAULT:
        dy, call = dy.astype(jnp.bfloat16), call.replace(narrow=True)
    return [product(dy, *weights, call=call).astype(x.aval.dtype), *(None for _ in weights)]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> Any:
    """The batch comes first in the result. If it is split over a mesh, each device does its own."""
    fold = functools.partial(_fold_batch, axes, call)
    aval, axis = next(
        (jax.typeof(a), i) for a, i in zip(operands, axes, strict=True) if i is not None
    )
    if split := aval.sharding.spec[axis]:
        fold = jax.shard_map(  # type: ignore[assignment]
            fold,
            mesh=aval.sharding.mesh,
            axis_names=set(split) if isinstance(split, tuple) else {split},
            in_specs=tuple(jax.P() if i is None else jax.P(*[None] * i, split) for i in axes),
            out_specs=jax.P(split),
        )
    return fold(*operands), 0


def _fold_batch(axes: Sequence[int | None], call: Call, *operands: jax.Array) -> jax.Array:
    """A batch of x alone becomes more rows. Any other becomes more groups."""
    (x, ids, *words), (x_axis, ids_axis, *word_axes) = operands, axes
    size = next(a.shape[axis] for a, axis in zip(operands, axes, strict=True) if axis is not None)
    same_words = all(axis is None for axis in word_axes)
    if same_words and ids_axis is None and not call.routing:
        assert x_axis is not None
        x = jnp.moveaxis(x, x_axis, 1)
        y = product(lax.collapse(x, 1, 3), ids, *words, call=call)
        return y.reshape(*x.shape[:3], y.shape[-1]).swapaxes(0, 1)

    x, ids = batch_in_front(x, x_axis, size), batch_in_front(ids, ids_axis, size)
    if not same_words:
        words = [batch_in_front(*pair, size) for pair in zip(words, word_axes, strict=True)]
        matrices = math.prod(words[0].shape[1:-3])
        first = lax.broadcasted_iota(jnp.int32, ids.shape, 0) * matrices
        ids = jnp.where(ids < 0, ids, first + jnp.minimum(ids, matrices - 1))
    if (routing := call.routing) and size:
        named = min(routing.matrices * size, math.prod(words[0].shape[:-3]))
        routing = Routing(named, routing.choices * named // routing.matrices, routing.uses)
        call = call.replace(routing=routing)
    y = product(lax.collapse(x, 0, 2), ids.ravel(), *words, call=call)
    return y.reshape(size, _results_of(call, ids.shape[1]), *y.shape[1:])


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    platforms = ctx.platforms or ctx.module_context.platforms

    def run_on(platform: str, x: jax.Array, ids: jax.Array, *words: jax.Array) -> jax.Array:
        problem = problem_of(call, x, words)
        if is_empty(problem):
            return jnp.zeros(ctx.avals_out[0].shape, problem.result_dtype)
        device = device_for(platform, exporting=is_exporting(ctx))
        named = _by_field(problem.format, words)
        if problem.matrices > 1 and not call.constant_ids:  # Or each id would cost a repacking.
            ids = unmatched(device, ids)
        choice = call.backend, call.config, call.tuning
        y = dispatch.run(problem, device, *choice, call.routing, (x, ids, named))
        return y.astype(problem.result_dtype)

    def run(*operands: jax.Array) -> jax.Array:
        branches = {platform: functools.partial(run_on, platform) for platform in platforms}
        if len(platforms) == 1:
            return branches[platforms[0]](*operands)
        return lax.platform_dependent(*operands, default=None, **branches)

    # A backend sees one device's arrays, and need not know how they vary over a mesh.
    local = [jax.core.ShapedArray(a.shape, a.dtype) for a in cast(Any, ctx.avals_in)]
    with without_varying_checks():
        return mlir.lower_fun(run, multiple_results=False)(ctx.replace(avals_in=local), *operands)


product_p.def_impl(functools.partial(run_compiled, product_p))
register_rules(product_p, batch=_batch, jvp=_jvp, transpose=_transpose)
# One rule for all platforms, because registering one for an absent plugin raises.
mlir.register_lowering(product_p, _lower)
