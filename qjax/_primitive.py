"""The grouped product as a JAX primitive, which picks its backend when it is lowered."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from qjax.formats.format import Format
from qjax.formats.layout import TILE
from qjax.lowering import select
from qjax.lowering.backend import Device
from qjax.pallas.problem import Config, Problem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """What a caller fixes about a product, apart from its operands. See `Problem`."""

    format: Format
    int8: bool = False
    precise: bool = False
    transposed: bool = False
    backend: str | None = None
    config: Config | None = None


# Operands: x, ids, and the words of each field in the format's order, as `Problem` describes.
product_p = Primitive("qmatmul")


def problem_of(request: Request, x: Any, words: Sequence[Any]) -> Problem:
    """The problem that operands of these shapes pose."""
    format = request.format
    field = format.block_fields[0]
    matrices, tiles, count, _ = words[format.fields.index(field)].shape
    return Problem(
        format=format,
        matrices=matrices,
        groups=x.shape[0],
        m=x.shape[1],
        n=tiles * TILE,
        k=count // field.words * format.block_size,
        dtype=x.dtype,
        int8=request.int8,
        precise=request.precise,
        transposed=request.transposed,
    )


@product_p.def_abstract_eval
def _result_type(x: Any, ids: Any, *words: Any, request: Request) -> Any:
    problem = problem_of(request, x, words)
    columns = problem.k if problem.transposed else problem.n
    return jax.core.ShapedArray((problem.groups, problem.m, columns), jnp.float32)


@product_p.def_impl
@functools.partial(jax.jit, static_argnames="request")
def _run_eagerly(*operands: jax.Array, request: Request) -> jax.Array:
    return product_p.bind(*operands, request=request)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, request: Request) -> Any:
    module = ctx.module_context
    device = Device(
        platform=(ctx.platforms or module.platforms)[0],
        exporting=module.lowering_parameters.for_export,
    )

    def run(x: jax.Array, ids: jax.Array, *words: jax.Array) -> jax.Array:
        problem = problem_of(request, x, words)
        if 0 in (problem.matrices, problem.groups, problem.m, problem.n):
            return jnp.zeros(_result_type(x, ids, *words, request=request).shape, jnp.float32)
        choice = select.choose(problem, device, request.backend, request.config)
        named = {field.name: a for field, a in zip(problem.format.fields, words, strict=True)}
        return select.load(choice.backend).run(problem, device, choice.config, x, ids, named)

    return mlir.lower_fun(run, multiple_results=False)(ctx, *operands)


# One rule for all platforms, because registering one for an absent plugin raises.
mlir.register_lowering(product_p, _lower)
