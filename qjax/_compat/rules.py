"""What a primitive of our own needs: to be transformed, run eagerly, and lowered."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive

from qjax._compat.lookup import Drift, find, warn_once

# For `jax.jit` around a product, since metaljax fuses only what is in a program's main function.
# Jaxprs keep the call, and it is lowered once. jax 0.10 cannot do that, and has no metaljax either.
INLINE_WHEN_LOWERED: Any = jax.Inline.JAX_LATE if hasattr(jax, "Inline") else False

CHECK_VMA = "jax._src.config:_check_vma"
FOR_EXPORT = "jax._src.interpreters.mlir:LoweringParameters.for_export"


def register_rules(primitive: Primitive, *, batch: Callable[..., Any], **derivatives: Any) -> None:
    """Gives a primitive its rules: `batch`, and any of `jvp` and `transpose`.

    JAX itself raises if a transformation meets a primitive with no rule. The warning says why.
    """

    def batch_if_mapped(axis_data: Any, operands: Any, axes: Any, **parameters: Any) -> Any:
        if any(axis is not None for axis in axes):
            return batch(operands, axes, **parameters)
        results = primitive.bind(*operands, **parameters)
        return results, [None] * len(results) if primitive.multiple_results else None

    tables = {
        "batch": "jax.interpreters.batching:fancy_primitive_batchers",
        "jvp": "jax.interpreters.ad:primitive_jvps",
        "transpose": "jax.interpreters.ad:primitive_transposes",
    }
    for kind, rule in {"batch": batch_if_mapped, **derivatives}.items():
        try:
            find(tables[kind])[primitive] = rule
        except Drift as drift:
            feature = "vmap" if kind == "batch" else "A gradient"
            warn_once(f"{feature} of qjax's operations will fail: {drift}.")


def batch_in_front(array: jax.Array, axis: int | None, size: int) -> jax.Array:
    """`array` with its batch axis first, or a new one. Unlike `moveaxis`, it minds the mesh."""
    return find("jax.interpreters.batching:bdim_at_front")(array, axis, size)


def run_compiled(primitive: Primitive, *operands: Any, **parameters: Any) -> Any:
    """An eager call. Under `debug_nans`, a `jax.jit` of our own would call itself for ever."""
    return find("jax.interpreters.xla:apply_primitive")(primitive, *operands, **parameters)


def without_varying_checks() -> contextlib.AbstractContextManager[Any]:
    """Suspends `shard_map`'s `check_vma`, which is still in force within a lowering rule.

    There all types are settled, but `pallas_call` would insist on being told them again.
    """
    try:
        return find(CHECK_VMA)(False)
    except Drift:  # `check_kernel_api` keeps the kernels away, and nothing else minds.
        return contextlib.nullcontext()


def is_exporting(lowering: Any) -> bool:
    """Whether a lowering rule runs for `jax.export`, which cannot take a kernel along."""
    try:
        find(FOR_EXPORT)
    except Drift:  # As above.
        return False
    return lowering.module_context.lowering_parameters.for_export


def register_ffi_target(name: str, handler: Any, platform: str) -> None:
    """XLA asks a handler which version of its FFI it speaks, and in time refuses old ones."""
    try:
        jax.ffi.register_ffi_target(name, handler, platform=platform)
    except jax.errors.JaxRuntimeError as error:
        raise Drift(f"refuses qjax's FFI handler ({error})") from error
