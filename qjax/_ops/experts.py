"""gather_qmatmul: a mixture of experts, as one grouped product."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from qjax._ops.call import Call, as_traced, check_matrices, resolve, static_options, times
from qjax._ops.primitive import multiply
from qjax.formats.qarray import QArray
from qjax.formats.qarray.axes import is_as_stored
from qjax.formats.qarray.indices import as_indices, positions
from qjax.formats.qarray.mesh import Placement, placement_of
from qjax.formats.qarray.permutation import ColumnOrder, with_column_order
from qjax.formats.qarray.reshape import as_stack
from qjax.formats.qarray.views import (
    in_stored_order,
    is_permuted,
    is_view,
    matrix_ids,
    single_view,
)
from qjax.pallas.problem import Config
from qjax.pallas.routing import Routing, in_padded_groups


def gather_qmatmul(
    x: ArrayLike,
    experts: QArray | ArrayLike,
    ids: Any,
    *,
    activations: str | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    backend: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """Each token times the experts chosen for it. No other expert is read.

    Args:
      x: `[T, K]`, or `[T, U, K]` for an input to each of a token's experts.
      experts: `[E, N, K]`, or the `.mT` of a stack `[E, K, N]`.
      ids: integers `[T, U]`. As in `jnp.take`, a negative one counts from the end, and one out
        of range gives NaN.
      activations, precision, preferred_element_type, backend, config: as in `qmatmul`.

    Returns:
      `[T, U, N]`, differentiable in x, and through `with_scales` in the scales.
    """
    options = static_options(activations, precision, preferred_element_type, backend, config)
    return _gather_qmatmul(x, experts, as_indices(ids), options)


@functools.partial(jax.jit, static_argnums=3)
def _gather_qmatmul(
    x: jax.Array, experts: QArray | jax.Array, ids: jax.Array, options: tuple[Any, ...]
) -> jax.Array:
    x, experts, ids = as_traced(x, experts, ids)
    call = resolve(x, experts, options)
    check_matrices(x, experts)
    if experts.ndim != 3 or ids.ndim != 2 or x.shape[:-1] not in (ids.shape, ids.shape[:1]):
        raise ValueError(
            "gather_qmatmul takes x [T, K] or [T, U, K], experts [E, N, K] and ids [T, U], not "
            f"{x.shape}, {experts.shape} and {ids.shape}."
        )
    (x, factor), ids = call.prepare(x), positions(ids, len(experts))
    if isinstance(experts, QArray) and is_as_stored(experts.mT) and not is_permuted(experts):
        # The sum runs over the stored rows, as in a gradient, which has an input for each use.
        call, experts = call.replace(transposed=True), experts.mT
        x = x if x.ndim == 3 else jnp.repeat(x[:, np.newaxis], ids.shape[1], axis=1)
    if isinstance(experts, QArray):
        experts = single_view(as_stack(experts))
    if isinstance(experts, QArray) and is_permuted(experts):
        permuted = functools.partial(_permuted, call, in_stored_order(experts))
        y = with_column_order(experts, permuted, x if x.ndim == 3 else x[:, np.newaxis], ids)
    else:
        y = _placed(call.narrowed(x), x, experts, ids)
    y = times(y, factor if factor is None or factor.ndim == 3 else factor[:, np.newaxis])
    return jnp.where(ids[..., np.newaxis] >= 0, y, jnp.nan).astype(call.dtype)


def _permuted(
    call: Call, stored: QArray, order: ColumnOrder, x: jax.Array, ids: jax.Array
) -> jax.Array:
    call = call if order.parts else call.narrowed(x)
    return _placed(call, order.of_matrices(ids).to_stored(x), stored, ids)


def _placed(call: Call, x: jax.Array, experts: QArray | jax.Array, ids: jax.Array) -> jax.Array:
    if isinstance(experts, QArray) and (placement := placement_of(experts, x, ids)):
        return _over_mesh(call, x, experts, ids, placement)
    return _routed(call, x, experts, ids, len(experts))


def _over_mesh(
    call: Call, x: jax.Array, experts: QArray, ids: jax.Array, placement: Placement
) -> jax.Array:
    expert_axes, *axes = placement.visible
    n_axes, k_axes = axes[::-1] if call.transposed else axes
    call = call.widened() if k_axes else call  # Other experts' devices add only zeros.
    (tokens,) = placement.split_rows(x, free=[True])

    def local(held: QArray, x: jax.Array, ids: jax.Array) -> jax.Array:
        ids -= lax.axis_index(expert_axes) * len(held)
        return _routed(call, x, held, jnp.where(ids < len(held), ids, -1), len(experts))

    return placement.run(
        local,
        experts,
        (x, (tokens, *[()] * (x.ndim - 2), k_axes)),
        (ids, (tokens,)),
        result=(tokens, (), n_axes),
        summed=expert_axes + k_axes,
    )


def _routed(
    call: Call, x: jax.Array, experts: QArray | jax.Array, ids: jax.Array, choices: int
) -> jax.Array:
    """The product, with zeros where an id is negative. `choices` counts all devices' experts."""
    count, n, k = (experts.mT if call.transposed else experts).shape
    if 0 in (count, ids.size):
        return jnp.zeros((*ids.shape, n), jnp.float32)
    used = ids[..., np.newaxis] >= 0
    x = x if x.ndim == 3 else x[:, np.newaxis]
    # If few tokens share an expert, sorting them gains nothing.
    routing = Routing(count, choices, ids.shape[1] // x.shape[1]) if ids.size > choices else None
    if routing is None:  # Then an unused row's gradient may be anything, like its result.
        x = jnp.where(used, x, 0)
    y = _multiply(call, x.reshape(-1, 1, k), experts, ids.ravel(), routing)
    return jnp.where(used, y.reshape(*ids.shape, n), 0)


def _multiply(
    call: Call, x: jax.Array, experts: QArray | jax.Array, ids: jax.Array, routing: Routing | None
) -> jax.Array:
    """`[rows, 1, N]` from an expert for each row, and x `[rows, 1, K]` or as it is routed."""

    def dense(x: jax.Array, ids: jax.Array) -> jax.Array:
        return lax.map(lambda group: call.multiply_dense(group[0], experts[group[1]]), (x, ids))

    if not isinstance(experts, QArray):
        return in_padded_groups(dense, routing, x, ids) if routing else dense(x, ids)
    if is_view(experts):
        ids = jnp.where(ids < 0, ids, jnp.take(matrix_ids(experts), ids, mode="clip"))
    return multiply(call.replace(routing=routing), x, experts, ids)
