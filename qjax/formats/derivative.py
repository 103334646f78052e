"""A format's decode, made differentiable in the fields that hold floats.

`decode` sees a float's bits, and no derivative passes through those. So its jaxpr is searched for
the places where bits become a float32, and a trial finds which multiple of the field each one is.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from qjax._compat.jaxprs import bind, jaxpr_and_constants
from qjax.formats.decode import gather
from qjax.formats.field import QUAD, Field, packed
from qjax.formats.format import Fields, Format, Terms

Names = frozenset[str]

_TRIALS = 1024
_TRIAL_RANGE = 2.0**-60, 2.0**60  # Of magnitudes, so that a multiple of one is still a float32.


class FloatLeaf(Field):
    """A float32 for each value of a float field. It is zero, and has that value's tangent."""

    @property
    def word_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float32)

    def extract(
        self, word: jax.Array, slot: jax.Array | np.ndarray | int, block_size: int
    ) -> jax.Array:
        return word


class _Slope(NamedTuple):
    """A float32 within `decode`, as a multiple of a field. It has two, as it may drop the sign."""

    field: Field
    if_positive: float
    if_negative: float


def float_fields(format: Format) -> list[Field]:
    return [field for field in format.fields if field.float_dtype is not None]


def leaf_name(field: Field) -> str:
    """The name of a float field's `FloatLeaf`, which no attribute of `Fields` can have."""
    return f"{field.name}.float"


def differentiable_fields(format: Format) -> list[Field]:
    """The float fields whose bits `decode` only compares, or reads as a multiple of their value."""
    return [field for field in float_fields(format) if field.name not in _trial(format)[1]]


@functools.cache
def differentiable(format: Format) -> Format:
    """`format` with a `FloatLeaf` for each of its `differentiable_fields`, after its own fields."""
    fields, (slopes, refused) = list(format.fields), _trial(format)
    for field in differentiable_fields(format):
        used = sum(other.source.size for other in fields if other.per_row == field.per_row)
        source = packed(byte=used // 8, count=field.count, bits=32)
        fields.append(FloatLeaf(leaf_name(field), source, per_row=field.per_row))

    def decode(f: Fields) -> Terms:
        remaining = iter(slopes)

        def with_tangent(value: jax.Array, _: Names) -> jax.Array:
            if (slope := next(remaining)) is None or slope.field.name in refused:
                return value
            is_negative = getattr(f, slope.field.name) >> (slope.field.width - 1) != 0
            factor = jnp.where(is_negative, *np.float32([slope.if_negative, slope.if_positive]))
            change = factor * getattr(f, leaf_name(slope.field)).astype(jnp.float32)
            # To subtract a zero keeps the sign of another.
            return lax.stop_gradient(value) - (lax.stop_gradient(change) - change)

        values = {field.name: getattr(f, field.name) for field in format.fields}
        return _interpret(format, values, f.quad, f.lookup, with_tangent)[0]

    return dataclasses.replace(format, fields=fields, decode=decode, transcoding=None)


def _interpret(
    format: Format,
    values: Mapping[str, jax.Array],
    quad: jax.Array,
    lookup: Callable[[jax.Array], jax.Array],
    on_read: Callable[[jax.Array, Names], jax.Array],
) -> tuple[Terms, Names]:
    """Runs `format.decode`, and passes each float32 that it makes of floats' bits to `on_read`.

    Returns:
      The terms, and the float fields on which the integer ones depend.
    """
    with jax.disable_jit():  # So that calls are inlined.
        closed, shapes = jax.make_jaxpr(
            lambda *items: format.decode(
                Fields(dict(zip(values, items, strict=True)), quad, lookup)
            ),
            return_shape=True,
        )(*values.values())
    jaxpr, constants = jaxpr_and_constants(closed)
    known = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *values.values()], strict=True)
    )
    floats = frozenset(field.name for field in float_fields(format))
    sources = {id(atom): floats & {name} for atom, name in zip(jaxpr.invars, values, strict=True)}

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    def sources_of(atoms: Any) -> Names:
        return frozenset().union(*(sources.get(id(atom), ()) for atom in atoms))

    def bits_among(atoms: Any) -> Names:  # A narrower float counts, or it would round the gradient.
        return sources_of(atom for atom in atoms if atom.aval.dtype != np.float32)

    for equation in jaxpr.eqns:
        results = bind(equation, list(map(read, equation.invars)))
        names = sources_of(equation.invars)
        for atom, result in zip(equation.outvars, results, strict=True):
            is_read = atom.aval.dtype == np.float32 and bits_among(equation.invars)
            known[atom] = on_read(result, names) if is_read else result
            if atom.aval.dtype != np.bool_:
                sources[id(atom)] = names
    terms = [jnp.asarray(read(atom)) for atom in jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(shapes), terms), bits_among(jaxpr.outvars)


@functools.cache
def _trial(format: Format) -> tuple[list[_Slope | None], Names]:
    """The slope of each float32 that `_interpret` finds, and the fields that have no derivative."""
    random, fields = np.random.default_rng(0), {field.name: field for field in format.fields}
    bits = {name: _random_bits(random, field) for name, field in fields.items()}
    quads = random.integers(format.block_size // QUAD, size=_TRIALS, dtype=np.int32)
    refused = {field.name for field in float_fields(format) if field.count == format.block_size}
    sources: list[Names] = []

    def floats_read(values: Mapping[str, jax.Array], quad: jax.Array) -> list[jax.Array]:
        found = []

        def note(value: jax.Array, names: Names) -> jax.Array:
            found.append(value)
            sources.append(names)
            return value

        lookup: Any = functools.partial(gather, format.codebook)  # type: ignore[arg-type]
        refused.update(_interpret(format, values, quad, lookup, note)[1])
        return found

    # Compiled ahead of time, it gives values within any trace, and needs no mesh.
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with no_mesh, jax.debug_nans(False), jax.debug_infs(False):
        floats = jax.jit(floats_read).lower(bits, quads).compile()(bits, quads)
    slopes = []
    for read, names in zip(floats, sources, strict=True):
        name, *others = names
        slopes.append(None if others else _slope(fields[name], bits[name], np.asarray(read)))
        if slopes[-1] is None:
            refused.update(names)
    return slopes, frozenset(refused)


def _random_bits(random: np.random.Generator, field: Field) -> np.ndarray:
    return random.integers(2**field.width, size=_TRIALS).astype(np.int32)


def _slope(field: Field, bits: np.ndarray, read: np.ndarray) -> _Slope | None:
    """None, unless what was `read` of a field's `bits` is a multiple of their value."""
    if read.shape != bits.shape:
        return None
    with np.errstate(invalid="ignore"):
        values = bits.astype(f"uint{field.width}").view(field.dtype).astype(np.float64)
    factors = []
    for magnitudes in values, -values:
        tried = (_TRIAL_RANGE[0] < magnitudes) & (magnitudes < _TRIAL_RANGE[1])
        ratios = np.unique(read[tried] / values[tried])
        if len(ratios) > 1 or not np.isfinite(ratios).all():
            return None
        factors.append(ratios.sum())  # A type without a sign has no negative values.
    return _Slope(field, *factors)
