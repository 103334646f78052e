"""Follows weights into calls, loops and branches, which are built again around them."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from qjax._compat.jaxprs import as_plain, is_jaxs_own, jaxpr_and_constants, scan_operands
from qjax._compat.lookup import primitives as jax_p
from qjax._compat.rules import INLINE_WHEN_LOWERED
from qjax._ops.lift.followed import all_dense, is_followed
from qjax._ops.lift.interpreter import Site, Values, evaluate, rule

# One for each of the user's jitted functions, so that a second call compiles nothing.
_JITTED: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()


@rule(jax_p.jit_p)
def _jit(site: Site, *operands: Any, jaxpr: Any, out_shardings: Any, **_: Any) -> Values:
    if is_jaxs_own(jaxpr):
        return evaluate(jaxpr, operands, site.use.where)
    if jaxpr not in _JITTED:
        weakly = weakref.ref(jaxpr)
        _JITTED[jaxpr] = jax.jit(
            lambda *args: evaluate(weakly(), *args), static_argnums=1, inline=INLINE_WHEN_LOWERED
        )
    return list(map(_constrained, _JITTED[jaxpr](operands, site.caller), out_shardings))


def _constrained(result: Any, sharding: Any) -> Any:
    is_given = isinstance(sharding, jax.NamedSharding) and not sharding.mesh.explicit_axes
    if is_followed(result) or not is_given:
        return result
    return lax.with_sharding_constraint(result, sharding)


@rule(jax_p.closed_call_p)
def _call(site: Site, *operands: Any, call_jaxpr: Any) -> Values:
    return site.evaluate(call_jaxpr, operands)


@rule(jax_p.remat_p)
def _checkpoint(
    site: Site, *operands: Any, jaxpr: Any, prevent_cse: Any, policy: Any, **_: Any
) -> Values:
    """Weights that only pass through stay outside, where they are not copied."""
    passed = [_origin(jaxpr, atom) for atom in jaxpr.outvars]

    @functools.partial(jax.checkpoint, prevent_cse=any(jax.tree.leaves(prevent_cse)), policy=policy)
    def run() -> list[Any]:
        results = site.evaluate(jaxpr, operands)
        return [a if place is None else None for a, place in zip(results, passed, strict=True)]

    return [a if place is None else operands[place] for a, place in zip(run(), passed, strict=True)]


def _origin(closed: Any, atom: Any) -> int | None:
    """Which input of a jaxpr `atom` is, perhaps after calls that have passed it through."""
    jaxpr, _ = jaxpr_and_constants(closed)
    for equation in reversed(jaxpr.eqns):
        if atom not in equation.outvars:
            continue
        primitive, parameters = as_plain(equation)
        if primitive in (jax_p.jit_p, jax_p.remat_p):
            inner = parameters["jaxpr"]
            result = jaxpr_and_constants(inner)[0].outvars[equation.outvars.index(atom)]
            if (place := _origin(inner, result)) is not None:
                atom = equation.invars[place]
    return next((place for place, variable in enumerate(jaxpr.invars) if variable is atom), None)


class _Carry:
    """A loop's state, of which the weights that it leaves unchanged are kept outside."""

    def __init__(self, site: Site, body: Any, constants: Values, start: Values) -> None:
        results = jaxpr_and_constants(body)[0].outvars
        self._use = site.use.because("The loop changes them.")
        self._fixed = {
            place: value
            for place, value in enumerate(start)
            if is_followed(value) and _origin(body, results[place]) == len(constants) + place
        }

    def changing(self, state: Values) -> list[Any]:
        return all_dense([None if i in self._fixed else a for i, a in enumerate(state)], self._use)

    def whole(self, changing: Values) -> list[Any]:
        return [self._fixed.get(place, value) for place, value in enumerate(changing)]


@rule(jax_p.scan_p)
def _scan(
    site: Site, *operands: Any, jaxpr: Any, length: int, reverse: bool, unroll: int, **_: Any
) -> Values:
    """Scans over indices into the weights, since `lax.scan` would copy each layer out."""
    constants, start, scanned = scan_operands(site.equation, operands)
    carry = _Carry(site, jaxpr, constants, start)

    def layer(w: Any, index: jax.Array) -> Any:
        try:
            return w.window(0, jax.ds(index, 1)).reshape(w.shape[1:])
        except ValueError as error:
            return w.dense(site.use.because(error))[index]

    def step(state: Values, item: Any) -> Any:
        index, arrays = item
        pairs = zip(scanned, arrays, strict=True)
        items = [layer(w, index) if is_followed(w) else array for w, array in pairs]
        results = site.evaluate(jaxpr, [*constants, *carry.whole(state), *items])
        stacked = [a.stackable(site.use) if is_followed(a) else a for a in results[len(start) :]]
        return carry.changing(results[: len(start)]), stacked

    items = jnp.arange(length, dtype=jnp.int32), [None if is_followed(a) else a for a in scanned]
    state, stacked = lax.scan(step, carry.changing(start), items, reverse=reverse, unroll=unroll)
    return [*carry.whole(state), *stacked]


@rule(jax_p.while_p)
def _while(
    site: Site,
    *operands: Any,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> Values:
    of_test, rest = operands[:cond_nconsts], operands[cond_nconsts:]
    of_body, start = rest[:body_nconsts], rest[body_nconsts:]
    carry = _Carry(site, body_jaxpr, of_body, start)

    def goes_on(state: Values) -> jax.Array:
        return jnp.asarray(site.evaluate(cond_jaxpr, [*of_test, *carry.whole(state)])[0])

    def step(state: Values) -> Values:
        after = carry.changing(site.evaluate(body_jaxpr, [*of_body, *carry.whole(state)]))
        if not cond_jaxpr.out_avals[0].ndim:
            return after
        # Under vmap, each item of the leading axes stops by itself.
        active = goes_on(state)

        def latest(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(lax.expand_dims(active, range(active.ndim, new.ndim)), new, old)

        return jax.tree.map(latest, after, state)

    start = carry.changing(start)  # type: ignore[assignment]
    return carry.whole(lax.while_loop(lambda state: goes_on(state).any(), step, start))


@rule(jax_p.cond_p)
def _cond(site: Site, index: Any, *operands: Any, branches: Sequence[Any], **_: Any) -> Values:
    use = site.use.because("They are the result of a branch. Multiply within the branch.")

    def run(branch: Any) -> list[Any]:
        return all_dense(site.evaluate(branch, operands), use)

    return lax.switch(index, [functools.partial(run, branch) for branch in branches])
