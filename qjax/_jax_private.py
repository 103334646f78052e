"""Every use of JAX's private API, each with the reason that nothing public serves."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import config, core
from jax.extend.core import JaxprEqn

# XLA's own target that loads and launches PTX. A public one would need a handler of ours.
PTX_CALL = "__gpu$xla.gpu.ptx"


def axes_taken_by_vmap() -> frozenset[Any]:
    """The mesh axes that the enclosing vmaps map over.

    `shard_map` refuses specs that name one, yet a function cannot ask which they are.
    """
    environment = core.get_axis_env()
    return environment.spmd_axis_names | environment.explicit_mesh_axis_names


def without_varying_checks() -> contextlib.AbstractContextManager[Any]:
    """Suspends `shard_map`'s `check_vma`, which is still in force within a lowering rule.

    There all types are settled, but `pallas_call` would insist on being told them again.
    """
    return config._check_vma(False)


# Pallas traces a kernel into a jaxpr, but has no public way to add a backend that reads it. So the
# rest of this file reads the parameters of its primitives for the compiler.


@dataclasses.dataclass(frozen=True)
class BlockedOperand:
    """An input or output of a `pallas_call`, with its BlockSpec."""

    type: jax.ShapeDtypeStruct
    block: tuple[Any, ...]
    index_map: Any


@dataclasses.dataclass(frozen=True)
class PallasCall:
    """What a `pallas_call` equation asks for.

    Attributes:
      body: the kernel's jaxpr, which takes refs to the inputs, the outputs and the scratch.
      mapped_axes: the grid axes that vmap has added.
      declared_parallel: the grid axes that `dimension_semantics` calls parallel.
      aliases: (input, output) pairs.
    """

    body: Any
    grid: tuple[int, ...]
    mapped_axes: tuple[int, ...]
    declared_parallel: tuple[int, ...]
    inputs: tuple[BlockedOperand, ...]
    outputs: tuple[BlockedOperand, ...]
    scratch: tuple[Any, ...]
    aliases: tuple[tuple[int, int], ...]
    prefetches_scalars: bool


def read_pallas_call(equation: JaxprEqn) -> PallasCall:
    mapping = equation.params["grid_mapping"]
    operands = tuple(
        BlockedOperand(
            jax.ShapeDtypeStruct(block.array_aval.shape, block.array_aval.dtype),
            block.block_shape,
            block.index_map_jaxpr.jaxpr,
        )
        for block in mapping.block_mappings
    )
    own_axes = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]
    semantics = getattr(equation.params["compiler_params"], "dimension_semantics", None) or ()
    parallel = [
        axis
        for axis, meaning in zip(own_axes, semantics, strict=False)
        if getattr(meaning, "value", meaning) == "parallel"
    ]
    return PallasCall(
        body=equation.params["jaxpr"],
        grid=mapping.grid,
        mapped_axes=mapping.vmapped_dims,
        declared_parallel=(*mapping.vmapped_dims, *parallel),
        inputs=operands[: mapping.num_inputs],
        outputs=operands[mapping.num_inputs :],
        scratch=mapping.scratch_avals,
        aliases=equation.params["input_output_aliases"],
        prefetches_scalars=bool(mapping.num_index_operands),
    )


def ref_indices(tree: Any, operands: Sequence[Any]) -> list[Any] | None:
    """The indices of each `[...]` applied to a ref, or None if it is transformed in other ways."""
    steps = [getattr(transform, "indices", None) for transform in tree.unflatten(operands)]
    return None if None in steps else steps


def written_refs(equation: JaxprEqn) -> list[Any]:
    """The variables of the refs that an equation writes, in its sub-jaxprs too."""
    effects: Any = equation.effects
    return [e.input for e in effects if type(e).__name__ in ("WriteEffect", "AccumEffect")]
