"""Evaluates a function's jaxpr with `Followed` weights, into every call, branch and loop."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import JaxprEqn, Literal, Primitive

from qjax import _compat
from qjax._compat import primitives as jax_p
from qjax._ops.lift.followed import Use, is_followed
from qjax._ops.lift.operations import RULES, Site

Values = Sequence[Any]  # Arrays and followed weights.
# The user's line, within JAX's own jitted functions. Their equations have that of an earlier call.
Caller = str | None


def follow(fn: Callable[..., Any], *args: Any, caller: Caller = None) -> Any:
    """`fn(*args)`, where `fn` sees an array for each `Followed`, and all else as it is."""
    leaves, structure = jax.tree.flatten(args, is_leaf=is_followed)
    weights = list(filter(is_followed, leaves))
    returned: list[Any] = []

    def on_arrays(*arrays: jax.Array) -> list[jax.Array]:
        given = iter(arrays)
        result = fn(
            *jax.tree.unflatten(structure, [next(given) if is_followed(a) else a for a in leaves])
        )
        returned[:] = jax.tree.flatten(result)
        return [leaf for leaf in returned[0] if isinstance(leaf, jax.Array)]

    types = [jax.eval_shape(type(w).values, w) for w in weights]
    jaxpr = _compat.without_dead_code(jax.make_jaxpr(on_arrays)(*types))
    results = iter(evaluate(jaxpr, weights, caller))
    outputs, shape = returned
    return shape.unflatten([next(results) if isinstance(a, jax.Array) else a for a in outputs])


def evaluate(closed: Any, operands: Values, caller: Caller) -> list[Any]:
    jaxpr, constants = _compat.jaxpr_and_constants(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
    last_reader = {id(atom): equation for equation in jaxpr.eqns for atom in equation.invars}
    last_reader |= dict.fromkeys(map(id, jaxpr.outvars))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        for atom in equation.invars:  # Outside jit, this frees arrays as the function itself would.
            if not isinstance(atom, Literal) and last_reader[id(atom)] is equation:
                values.pop(atom, None)
        values.update(zip(equation.outvars, _apply(equation, inputs, caller), strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(equation: JaxprEqn, operands: Values, caller: Caller) -> Values:
    if not any(map(is_followed, operands)):
        return _compat.bind(equation, operands)
    primitive, types = equation.primitive, [variable.aval for variable in equation.outvars]
    use = Use(primitive.name, caller or _compat.line_of(equation))
    with _compat.under_its_name(equation):
        if primitive in _CONTROL:
            return _CONTROL[primitive](equation, operands, caller, use)
        if primitive in RULES:
            try:
                results = RULES[primitive](Site(types, use), *operands, **equation.params)
                return list(
                    map(_typed, results if primitive.multiple_results else [results], types)
                )
            except Decoded:
                raise
            except ValueError as error:
                use = use._replace(obstacle=str(error))
    return _compat.bind(
        equation, list(map(_typed, _dense(operands, use), [v.aval for v in equation.invars]))
    )


class Decoded(ValueError):
    """Weights that were to stay packed had to be decoded."""


def _typed(value: Any, type: Any) -> Any:
    """`value`, split over explicit mesh axes as the jaxpr has it."""
    if not isinstance(value, jax.Array) or not jax.typeof(value).sharding.mesh.explicit_axes:
        return value
    same = jax.typeof(value).sharding == type.sharding or type.sharding.mesh.empty
    return value if same else jax.reshard(value, type.sharding)


def _dense(values: Values, use: Use) -> list[Any]:
    return [value.dense(use) if is_followed(value) else value for value in values]


_JITTED: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()


def _jit(equation: JaxprEqn, operands: Values, caller: Caller, use: Use) -> Values:
    """One jitted function for each of the user's, so that a second call compiles nothing."""
    closed = equation.params["jaxpr"]
    if _compat.is_jaxs_own(closed):
        return evaluate(closed, operands, use.where)
    if closed not in _JITTED:
        weakly = weakref.ref(closed)
        _JITTED[closed] = jax.jit(lambda *args: evaluate(weakly(), *args), static_argnums=1)
    results = _JITTED[closed](operands, caller)
    return [
        lax.with_sharding_constraint(result, sharding)
        if isinstance(sharding, jax.NamedSharding)
        and sharding.mesh.auto_axes
        and not is_followed(result)
        else result
        for result, sharding in zip(results, equation.params["out_shardings"], strict=True)
    ]


def _call(equation: JaxprEqn, operands: Values, caller: Caller, use: Use) -> Values:
    return evaluate(equation.params["call_jaxpr"], operands, caller)


def _checkpoint(equation: JaxprEqn, operands: Values, caller: Caller, use: Use) -> Values:
    """Weights that only pass through stay outside, where they are not copied."""
    parameters, jaxpr = equation.params, equation.params["jaxpr"]
    passed = [_origin(jaxpr, variable) for variable in jaxpr.outvars]

    def run() -> list[Any]:
        results = evaluate(jaxpr, operands, caller)
        return [r if place is None else None for r, place in zip(results, passed, strict=True)]

    prevent_cse = any(jax.tree.leaves(parameters["prevent_cse"]))
    results = jax.checkpoint(run, prevent_cse=prevent_cse, policy=parameters["policy"])()
    return [
        r if place is None else operands[place] for r, place in zip(results, passed, strict=True)
    ]


def _origin(closed: Any, atom: Any) -> int | None:
    """Which input of a jaxpr `atom` is, perhaps after calls that have passed it through."""
    jaxpr, _ = _compat.jaxpr_and_constants(closed)
    for equation in reversed(jaxpr.eqns):
        if equation.primitive in (jax_p.jit_p, jax_p.remat_p) and atom in equation.outvars:
            inner = equation.params["jaxpr"]
            result = _compat.jaxpr_and_constants(inner)[0].outvars[equation.outvars.index(atom)]
            if (place := _origin(inner, result)) is not None:
                atom = equation.invars[place]
    return next((place for place, variable in enumerate(jaxpr.invars) if variable is atom), None)


class _Loop:
    """A loop's body, with the carried weights that it leaves unchanged kept out of the carry."""

    def __init__(self, body: Any, constants: Values, start: Values, use: Use) -> None:
        results = _compat.jaxpr_and_constants(body)[0].outvars
        self._fixed = {
            place: value
            for place, value in enumerate(start)
            if is_followed(value) and _origin(body, results[place]) == len(constants) + place
        }
        self._use = use._replace(obstacle="The loop changes them.")
        self.start = self.carried(start)

    def carried(self, values: Values) -> list[Any]:
        return _dense(
            [None if place in self._fixed else a for place, a in enumerate(values)], self._use
        )

    def whole(self, carry: Values) -> list[Any]:
        return [self._fixed.get(place, value) for place, value in enumerate(carry)]


def _scan(equation: JaxprEqn, operands: Values, caller: Caller, use: Use) -> Values:
    """Scans over indices into the weights, since `lax.scan` would copy each layer out."""
    body, length = equation.params["jaxpr"], equation.params["length"]
    constants, start, scanned = _compat.scan_operands(equation, operands)
    loop = _Loop(body, constants, start, use)

    def layer(w: Any, index: jax.Array) -> Any:
        try:
            return w.window(0, jax.ds(index, 1)).reshape(w.shape[1:])
        except ValueError as error:
            return w.dense(use._replace(obstacle=str(error)))[index]

    def step(carry: Values, item: Any) -> Any:
        index, arrays = item
        pairs = zip(scanned, arrays, strict=True)
        items = [layer(w, index) if is_followed(w) else array for w, array in pairs]
        results = evaluate(body, [*constants, *loop.whole(carry), *items], caller)
        stacked = [a.stackable(use) if is_followed(a) else a for a in results[len(start) :]]
        return loop.carried(results[: len(start)]), stacked

    items = jnp.arange(length, dtype=jnp.int32), [None if is_followed(a) else a for a in scanned]
    options = {name: equation.params[name] for name in ("reverse", "unroll")}
    carry, stacked = lax.scan(step, loop.start, items, **options)
    return [*loop.whole(carry), *stacked]


def _while(equation: JaxprEqn, operands: Values, caller: Caller, use: Use) -> Values:
    parameters = equation.params
    of_test, rest = operands[: parameters["cond_nconsts"]], operands[parameters["cond_nconsts"] :]
    of_body, start = rest[: parameters["body_nconsts"]], rest[parameters["body_nconsts"] :]
    test, body = parameters["cond_jaxpr"], parameters["body_jaxpr"]
    loop = _Loop(body, of_body, start, use)
    return loop.whole(
        lax.while_loop(
            lambda carry: evaluate(test, [*of_test, *loop.whole(carry)], caller)[0],
            lambda carry: loop.carried(evaluate(body, [*of_body, *loop.whole(carry)], caller)),
            loop.start,
        )
    )


def _cond(equation: JaxprEqn, operands: Values, caller: Caller, use: Use) -> Values:
    index, *rest = operands
    use = use._replace(obstacle="They are the result of a branch. Multiply within the branch.")

    def run(branch: Any) -> list[Any]:
        return _dense(evaluate(branch, rest, caller), use)

    return lax.switch(index, [functools.partial(run, b) for b in equation.params["branches"]])


def _as_function_of(equation: JaxprEqn, operands: Values) -> Callable[[dict[int, Any]], Values]:
    """The equation, on arrays, as a function of some operands to replace, by their place."""
    return lambda changed: _compat.bind(
        equation, [changed.get(place, operand) for place, operand in enumerate(operands)]
    )


def _custom_vjp(equation: JaxprEqn, operands: Values, caller: Caller, use: Use) -> Values:
    """The weights are followed through the user's own forward and backward functions."""
    if all(map(is_followed, operands)):  # No gradient will pass.
        return _call(equation, operands, caller, use)
    call = jax.custom_vjp(lambda *inputs: _dense(_call(equation, inputs, caller, use), use))

    def forward(*primals: Any) -> Any:
        moving = [
            i for i, a in enumerate(primals) if isinstance(a, CustomVJPPrimal) and a.perturbed
        ]

        def on_arrays(*inputs: Any) -> Any:
            return jax.vjp(_as_function_of(equation, inputs), {i: inputs[i] for i in moving})

        results, pullback = follow(
            on_arrays, *custom_vjp_primal_tree_values(primals), caller=caller
        )
        return _dense(results, use), pullback

    def backward(pullback: Any, cotangents: Values) -> Any:
        given = [_compat.zeros_of(a.aval) if isinstance(a, SymbolicZero) else a for a in cotangents]
        [found] = follow(lambda pullback: pullback(given), pullback, caller=caller)
        return tuple(_dense([found.get(place) for place in range(len(equation.invars))], use))

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call(*operands)


def _custom_jvp(equation: JaxprEqn, operands: Values, caller: Caller, use: Use) -> Values:
    if all(map(is_followed, operands)):
        return _call(equation, operands, caller, use)
    call = jax.custom_jvp(lambda *inputs: _dense(_call(equation, inputs, caller, use), use))

    def rule(primals: Values, tangents: Values) -> Any:
        moving = {
            i: a
            for i, a in enumerate(tangents)
            if not is_followed(a) and not isinstance(a, SymbolicZero)
        }

        def on_arrays(*inputs: Any) -> Any:
            return jax.jvp(
                _as_function_of(equation, inputs), [{i: inputs[i] for i in moving}], [moving]
            )

        return tuple(_dense(values, use) for values in follow(on_arrays, *primals, caller=caller))

    call.defjvp(rule, symbolic_zeros=True)
    return call(*operands)


_CONTROL: dict[Primitive, Callable[[JaxprEqn, Values, Caller, Use], Values]] = {
    jax_p.jit_p: _jit,
    jax_p.closed_call_p: _call,
    jax_p.remat_p: _checkpoint,
    jax_p.scan_p: _scan,
    jax_p.while_p: _while,
    jax_p.cond_p: _cond,
    jax_p.custom_vjp_call_p: _custom_vjp,
    jax_p.custom_jvp_call_p: _custom_jvp,
}
