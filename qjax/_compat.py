"""Every use of JAX's private or changing API, each with the reason that nothing stable serves.

Each object is looked up when it is needed. If a later jax lacks it, `import qjax` still works, and
the feature that needs it raises `Drift`.
"""

import contextlib
import dataclasses
import functools
import inspect
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun

# XLA's own target that loads and launches PTX. A public one would need a handler of ours.
PTX_CALL = "__gpu$xla.gpu.ptx"

_CHECK_VMA = "jax._src.config:_check_vma"
_FOR_EXPORT = "jax._src.interpreters.mlir:LoweringParameters.for_export"
_SUB_JAXPRS = "jax.extend.core:jaxprs_in_params"
_MEMORY_REF = "jax.experimental.pallas:MemoryRef"
_VMAP_ARGUMENTS, _VMAP_RESULTS = ("args_flat", "in_axes_flat"), ("out_flat", "inferred_out_axes")
_FRAMES_TO_VMAP = 12
_EFFECTS = [f"jax._src.state.types:{kind}Effect" for kind in ("Ref", "Read", "Write", "Accum")]


class Drift(NotImplementedError):
    """This jax is not as qjax expects. Raised with what it does, as in "has no such thing"."""

    def __str__(self) -> str:
        return f"jax {jax.__version__} {self.args[0]}; upgrade qjax, or install an earlier jax"


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise Drift(f"has no {path.replace(':', '.')}") from None


def check_kernel_api() -> None:
    """Raises unless jax has what compiling any kernel takes."""
    for path in _CHECK_VMA, _FOR_EXPORT, _SUB_JAXPRS, _MEMORY_REF, *_EFFECTS:
        _find(path)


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
            _find(tables[kind])[primitive] = rule
        except Drift as drift:
            feature = "vmap" if kind == "batch" else "A gradient"
            _warn_once(f"{feature} of qjax's operations will fail: {drift}.")


@functools.cache  # Python forgets what it has shown whenever an import changes its filters.
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def equations_within(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Every equation that `jaxpr` reaches, however deeply nested."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in _find(_SUB_JAXPRS)(equation.params):
            yield from equations_within(inner)


def batch_in_front(array: jax.Array, axis: int | None, size: int) -> jax.Array:
    """`array` with its batch axis first, or a new one. Unlike `moveaxis`, it minds the mesh."""
    return _find("jax.interpreters.batching:bdim_at_front")(array, axis, size)


def run_compiled(primitive: Primitive, *operands: Any, **parameters: Any) -> Any:
    """An eager call. Under `debug_nans`, a `jax.jit` of our own would call itself for ever."""
    return _find("jax.interpreters.xla:apply_primitive")(primitive, *operands, **parameters)


@functools.cache
def _vmap_code() -> CodeType | None:
    """The code of the functions that `jax.vmap` returns, if it has the variables that are read."""
    beside_vmap = filter(inspect.isfunction, inspect.unwrap(jax.vmap).__globals__.values())
    makers = filter(inspect.isfunction, map(inspect.unwrap, beside_vmap))
    needed = {*_VMAP_ARGUMENTS, *_VMAP_RESULTS}
    for code in (constant for maker in makers for constant in maker.__code__.co_consts):
        if isinstance(code, CodeType) and needed <= {*code.co_varnames, *code.co_cellvars}:
            return code
    drift = Drift("has changed how vmap keeps its axes")
    _warn_once(f"Give vmap only the axis 0 for a QArray, since qjax cannot check others: {drift}.")
    return None


def _vmap_axes(names: tuple[str, str], leaves: Sequence[Any]) -> set[int | None]:
    """The axes that a calling vmap has for these leaves, from its variables of these names.

    Nothing else tells a pytree which axis it has lost or gained, so this reads vmap's own frame.
    `register_vmappable` would, but then vmap refuses axes given leaf by leaf, as Equinox's are.
    """
    frame, code = inspect.currentframe(), _vmap_code()
    for _ in range(_FRAMES_TO_VMAP):
        frame = frame and frame.f_back
        if frame and frame.f_code is code:
            arrays, axes = (frame.f_locals.get(name, ()) for name in names)
            wanted = set(map(id, leaves))
            return {axis for leaf, axis in zip(arrays, axes, strict=False) if id(leaf) in wanted}
    return set()


def vmap_in_axes(leaves: Sequence[Any]) -> set[int | None]:
    """The `in_axes` of these leaves, as they were written, if vmap has just mapped them."""
    wholes = [leaf.val for leaf in leaves if hasattr(type(leaf), "batch_dim")]
    return _vmap_axes(_VMAP_ARGUMENTS, wholes) if wholes else set()


def vmap_out_axes(leaves: Sequence[Any]) -> set[int | None]:
    """The `out_axes` of these leaves, if vmap is now making its result of them."""
    return _vmap_axes(_VMAP_RESULTS, leaves)


def axes_taken_by_vmap() -> frozenset[Any]:
    """The mesh axes that the enclosing vmaps map over.

    `shard_map` refuses specs that name one, yet a function cannot ask which they are.
    """
    environment = _find("jax._src.core:get_axis_env")()
    return environment.spmd_axis_names | environment.explicit_mesh_axis_names


def without_varying_checks() -> contextlib.AbstractContextManager[Any]:
    """Suspends `shard_map`'s `check_vma`, which is still in force within a lowering rule.

    There all types are settled, but `pallas_call` would insist on being told them again.
    """
    try:
        return _find(_CHECK_VMA)(False)
    except Drift:  # `check_kernel_api` keeps the kernels away, and nothing else minds.
        return contextlib.nullcontext()


def is_exporting(lowering: Any) -> bool:
    """Whether a lowering rule runs for `jax.export`, which cannot take a kernel along."""
    try:
        _find(_FOR_EXPORT)
    except Drift:  # As above.
        return False
    return lowering.module_context.lowering_parameters.for_export


def register_ffi_target(name: str, handler: Any, platform: str) -> None:
    """XLA asks a handler which version of its FFI it speaks, and in time refuses old ones."""
    try:
        jax.ffi.register_ffi_target(name, handler, platform=platform)
    except jax.errors.JaxRuntimeError as error:
        raise Drift(f"refuses qjax's FFI handler ({error})") from error


# `lift` evaluates a user's jaxpr, whose classes and parameters change from release to release.


def jaxpr_and_constants(closed: Any) -> tuple[Any, Sequence[Any]]:
    """Before jax 0.11 these were two classes, and a parameter could be of either."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def without_dead_code(closed: Any) -> Any:
    """`closed` less what no result depends on, within its calls and loops too."""
    jaxpr, constants = jaxpr_and_constants(in_plain_primitives(closed))
    remove = _find("jax.interpreters.partial_eval:dce_jaxpr")
    return ClosedJaxpr(remove(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0], constants)


def under_its_name(equation: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """Gives what is traced within the equation's line and scope, for profiles and errors."""
    scope = source_info_util.current_name_stack() + equation.source_info.name_stack
    return source_info_util.user_context(equation.source_info.traceback, name_stack=scope)


def bind(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """The results of `equation` for other operands."""
    primitive = equation.primitive
    with under_its_name(equation), equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def line_of(equation: JaxprEqn) -> str:
    return source_info_util.summarize(equation.source_info) or "the top of the function"


def has_jaxprs(equation: JaxprEqn) -> bool:
    return any(True for _ in _find(_SUB_JAXPRS)(equation.params))


def is_jaxs_own(closed: Any) -> bool:
    """Whether a jaxpr is that of a function of JAX's, such as `jnp.take`."""
    file = jaxpr_and_constants(closed)[0].debug_info.func_filename or ""
    return file.startswith(os.path.dirname(jax.__file__) + os.sep)


def scan_operands(equation: JaxprEqn, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
    """A scan's constants, carry and scanned arrays. Only their ranks say so in every release."""
    body, _ = jaxpr_and_constants(equation.params["jaxpr"])

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = [[getattr(atom.aval, "ndim", 0) for atom in atoms] for atoms in (outer, inner)]
        return sum(a == b for a, b in zip(*ranks, strict=True))

    fixed = unstacked(equation.invars, body.invars)
    constants = fixed - unstacked(equation.outvars, body.outvars)
    return operands[:constants], operands[constants:fixed], operands[fixed:]


def zeros_of(type: Any) -> Any:
    """The tangent that a symbolic zero stands for, with its sharding, or as `float0`."""
    return _find("jax.interpreters.ad:zeros_like_aval")(type)


# Pallas traces a kernel into a jaxpr, but has no public way to add a backend that reads it. So the
# rest of this file finds its primitives, and reads their parameters, for the compiler.


_PUBLIC_PRIMITIVES = "jax.extend.core.primitives", "jax.lax"
_PRIVATE_PRIMITIVES = {
    "addupdate_p": "jax._src.state.primitives",
    "broadcast_to_p": "jax._src.state.primitives",
    "empty_p": "jax._src.lax.lax",
    "multiple_of_p": "jax._src.pallas.primitives",
    "pallas_call_p": "jax._src.pallas.pallas_call",
    "platform_index_p": "jax._src.lax.control_flow.conditionals",
    "program_id_p": "jax._src.pallas.primitives",
    "pvary_p": "jax._src.core",
    "ragged_dot_general_p": "jax._src.lax.lax",
    "reciprocal_p": "jax._src.pallas.primitives",
    "reshard_p": "jax._src.pjit",
    "run_scoped_p": "jax._src.pallas.primitives",
}


class _Primitives:
    """JAX's primitives as attributes, such as `add_p`. For one that is gone, a stand-in."""

    def __init__(self) -> None:
        self._gone: set[str] = set()

    def __getattr__(self, name: str) -> Primitive:
        if not name.endswith("_p"):
            raise AttributeError(name)
        private = _PRIVATE_PRIMITIVES.get(name)
        for home in [private] if private else _PUBLIC_PRIMITIVES:
            with contextlib.suppress(Drift):
                return vars(self).setdefault(name, _find(f"{home}:{name}"))
        self._gone.add(name)
        return vars(self).setdefault(name, Primitive(name))

    def check_found(self, primitive: Primitive) -> None:
        """Raises if `primitive` seems to be one that has a stand-in."""
        if (name := f"{primitive.name}_p") in self._gone:
            raise Drift(f"has moved the primitive {name}")


primitives = _Primitives()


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
    try:
        return _read_pallas_call(equation)
    except (AttributeError, KeyError) as error:
        raise Drift(f"has changed the parameters of pallas_call ({error!r})") from error


def _read_pallas_call(equation: JaxprEqn) -> PallasCall:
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


def in_plain_primitives(closed: Any) -> Any:
    """A jaxpr with its "high" primitives, such as `jnp.frexp`'s, expanded as `jit` expands them."""
    if not getattr(closed, "is_high", False):
        return closed
    _find("jax.stages:Traced.lojax")
    return jax.jit(jaxpr_as_fun(closed)).trace(*closed.in_avals).lojax.jaxpr


def scratch_type(shape: tuple[int, ...], dtype: Any) -> Any:
    """An entry of `scratch_shapes` that belongs to no backend's memory."""
    anywhere = _find("jax.experimental.pallas:ANY")
    return _find(_MEMORY_REF)(jax.core.ShapedArray(shape, dtype), anywhere)


def ref_indices(tree: Any, operands: Sequence[Any]) -> list[Any] | None:
    """The indices of each `[...]` applied to a ref, or None if it is transformed in other ways."""
    indexers = [getattr(transform, "indices", None) for transform in tree.unflatten(operands)]
    return None if None in indexers else indexers


def written_refs(jaxpr: Any) -> list[list[Any]]:
    """For each equation, the variables of the refs that it writes, in its sub-jaxprs too.

    A write that went unnoticed would give wrong values, so whatever is unfamiliar raises.
    """
    on_ref, read, *writes = map(_find, _EFFECTS)
    sub_jaxprs = _find(_SUB_JAXPRS)

    def declared(equation: JaxprEqn) -> list[Any]:
        effects = [e for e in equation.effects if isinstance(e, on_ref) and not isinstance(e, read)]
        return [getattr(e, "input", None) if isinstance(e, (*writes,)) else None for e in effects]

    def stores(equation: JaxprEqn) -> bool:
        # A sub-jaxpr's inputs beyond the equation's operands are its own scratch memory.
        return equation.primitive in (primitives.swap_p, primitives.addupdate_p) or any(
            ref in [*inner.constvars, *inner.invars][: len(equation.invars)]
            for inner in sub_jaxprs(equation.params)
            for line in inner.eqns
            for ref in declared(line)
        )

    def written(equation: JaxprEqn) -> list[Any]:
        refs = declared(equation)
        known = all(any(ref is operand for operand in equation.invars) for ref in refs)
        if not known or (not refs and stores(equation)):
            raise Drift(f"tells in a new way which refs `{equation.primitive}` writes")
        return refs

    return [written(equation) for equation in jaxpr.eqns]
