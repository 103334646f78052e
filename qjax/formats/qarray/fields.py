"""QArrays to and from the values of their format's fields."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats import registry
from qjax.formats.field import EvenSigns, Field, RawFloat, UpperBits, bits_of
from qjax.formats.format import Format
from qjax.formats.qarray.array import QArray
from qjax.formats.qarray.checks import check_extent, refuse_gradient
from qjax.formats.qarray.convert import from_bytes, to_bytes
from qjax.formats.qarray.floats import float_leaves
from qjax.formats.qarray.layout import gathered, values_in_row
from qjax.formats.qarray.rows import in_tiles
from qjax.formats.qarray.structure import Structure
from qjax.formats.qarray.untiled import PERMUTATION, as_stored, row_words
from qjax.formats.qarray.views import in_stored_order, is_permuted, permutations_of

_PERMUTATION = "permutation"
_ROUNDING_ERROR = 2**-6  # The most that a field may lose to underflow, relative to its largest.
_NO_GRADIENT = (
    "qjax.from_fields has no gradient, since it stores floats as their bits. To train a scale, "
    "use qjax.with_scales, or pass jax.lax.stop_gradient(values) if the field is frozen."
)
_NO_GRADIENT_OF_FIELDS = (
    "qjax.to_fields has no gradient. Use qjax.scales for the float fields, or pass "
    "jax.lax.stop_gradient(w)."
)


def to_fields(w: QArray) -> dict[str, jax.Array]:
    """Each field of weights `[..., N, K]` by its name, as `[..., N, values along K]`.

    A field is in its `dtype` if it declares one, and else the unsigned integers that `decode` sees.
    If the columns are stored in another order, "permutation" `[..., K]` says which each one is.
    """
    if not isinstance(w, QArray):
        raise TypeError(f"to_fields takes a QArray, not a {type(w).__name__}. Use qjax.quantize.")
    if w.ndim < 2:
        raise ValueError(
            f"to_fields takes weights [..., N, K], not {w!r}. A single row is w[None]."
        )
    fields = _to_fields(as_stored(w))
    if leaves := float_leaves(w):
        fields, _ = refuse_gradient((fields, leaves), _NO_GRADIENT_OF_FIELDS)
    return fields


def from_fields(format: str | Format, fields: Mapping[str, Any]) -> QArray:
    """The inverse of `to_fields`. Floats are rounded to their field's `dtype`.

    Raises:
      ValueError: if a value does not fit its field. Under `jit`, an integer is clipped instead.
      TypeError: if a field is differentiated.
    """
    format = registry.find(format)
    parts = parts_of(format)
    if (
        not isinstance(fields, Mapping)
        or {*fields, _PERMUTATION} != {*parts, _PERMUTATION}
        or (not parts.keys() <= fields.keys())
    ):
        given = list(fields) if isinstance(fields, Mapping) else type(fields).__name__
        raise ValueError(f"{format.name} takes a dict of the fields {list(parts)}, not {given}.")
    arrays = {name: a if isinstance(a, jax.Array) else np.asarray(a) for name, a in fields.items()}
    orders = None if _PERMUTATION in parts else arrays.pop(_PERMUTATION, None)
    shape = _shape_of(format, arrays)
    check_extent(shape)
    given_fields = dict(arrays)
    for name, (field, *upper) in parts.items():
        arrays[name] = _checked(field, field.width + sum(f.width for f in upper), arrays[name])
    _check_underflow(given_fields, arrays)
    if orders is not None:
        orders = _checked_permutation(orders, shape)
    w = _from_fields(format, shape[-1], arrays, orders)
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(w)):
        _check_file_holds(in_stored_order(w))
    return w


def parts_of(format: Format) -> dict[str, list[Field]]:
    """For each field as users see it, the stored ones that hold its bits, from the lowest up."""
    parts: list[list[Field]] = []
    for field in format.fields:
        if not isinstance(field, UpperBits):
            parts.append([])
        parts[-1].append(field)
    return {fields[0].name: fields for fields in parts}


@jax.jit
def _to_fields(w: QArray) -> dict[str, jax.Array]:
    format, words = w.format, row_words(w)
    words.pop(PERMUTATION, None)

    def unpack(field: Field) -> jax.Array:
        stored = words[field.name].astype(jnp.uint32).swapaxes(-1, -2)  # [..., N, words, 1]
        shifts = field.shifts(format.block_size).astype(np.uint32)
        values = stored >> lax.broadcast_to_rank(shifts, stored.ndim)
        values = lax.collapse(values & np.uint32(2**field.width - 1), -2)
        return values[..., : values_in_row(format, field, w.shape[-1])]

    fields = {}
    for name, (field, *upper) in parts_of(format).items():
        values, width = unpack(field), field.width
        for more in upper:
            values, width = values | (unpack(more) << width), width + more.width
        values = values.astype(np.min_scalar_type(2**width - 1))
        fields[name] = values.view(field.dtype) if _is_float(field) else values
    return fields | ({_PERMUTATION: permutations_of(w)} if is_permuted(w) else {})


@functools.partial(jax.jit, static_argnums=(0, 1))
def _from_fields(
    format: Format, k: int, fields: Mapping[str, jax.Array], orders: jax.Array | None
) -> QArray:
    words = {}
    for name, parts in parts_of(format).items():
        values = gathered(jnp.asarray(fields[name]))
        values = bits_of(values) if jnp.issubdtype(values.dtype, jnp.floating) else values
        *outer, count = values.shape
        field = parts[0]
        missing = values_in_row(format, field, k + -k % format.block_size) - count
        # Padding is what zeros in a file give.
        padding = [*((0, 0) for _ in outer), (0, missing)]
        filler = np.uint32(field.signed << (field.width - 1))
        values = jnp.pad(values.astype(jnp.uint32), padding, constant_values=filler)
        for field in parts:
            shifts = field.shifts(format.block_size).astype(np.uint32)
            own = values & np.uint32(2**field.width - 1)
            own = own.reshape(*outer, (count + missing) // len(shifts), len(shifts))
            packed = (own << lax.broadcast_to_rank(shifts, own.ndim)).sum(-1, dtype=jnp.uint32)
            words[field.name] = in_tiles(packed.astype(field.word_dtype), outer[-1])
            values >>= field.width % 32
    structure = Structure(format, outer[-1], -k % format.block_size, permuted=orders is not None)
    return QArray(structure, words, None, orders)


def _is_float(field: Field) -> bool:
    return field.float_dtype is not None and not isinstance(field, RawFloat)


def _shape_of(format: Format, arrays: Mapping[str, Any]) -> tuple[int, ...]:
    """The shape of the weights that have these fields."""
    finest = max(format.block_fields, key=lambda field: field.count)
    if arrays[finest.name].ndim < 2:
        raise ValueError(
            f"A field is [..., N, values along K], but {finest.name!r} has the shape "
            f"{arrays[finest.name].shape}. A single row is (1, values)."
        )
    *outer, count = arrays[finest.name].shape
    k = count * format.block_size // finest.count
    registry.check_row_length(format, k)
    for name, (field, *_) in parts_of(format).items():
        if arrays[name].shape != (shape := (*outer, values_in_row(format, field, k))):
            raise ValueError(
                f"{finest.name!r} makes these {format.name} weights of shape {(*outer, k)}, so "
                f"{name!r} must have the shape {shape}, not {arrays[name].shape}."
            )
    return (*outer, k)


def _checked(field: Field, width: int, values: Any) -> Any:
    """`values` in a type of the field's own size."""
    is_float = _is_float(field)
    if not jnp.issubdtype(values.dtype, jnp.floating if is_float else jnp.integer):
        raise TypeError(
            f"The field {field.name!r} holds {field.dtype if is_float else 'unsigned integers'}, "
            f"not {values.dtype}. Cast it, or view it if those are its bits."
        )
    known = not isinstance(values, jax.core.Tracer)
    if is_float:
        with np.errstate(over="ignore"):
            rounded = values.astype(field.float_dtype)
        if known and values.dtype != rounded.dtype:
            lost = np.isfinite(np.asarray(values)) & ~np.isfinite(np.asarray(rounded))
            _refuse_any(field.name, values, lost, f"too large for {field.float_dtype}")
        return rounded if known else refuse_gradient(rounded, _NO_GRADIENT)
    largest = 2**width - 1
    if known and values.size and not 0 <= int(values.min()) <= int(values.max()) <= largest:
        on_host = np.asarray(values)
        hint = f". Add {(largest + 1) // 2} to signed codes" if on_host.min() < 0 else ""
        outside = (on_host < 0) | (on_host > largest)
        _refuse_any(field.name, values, outside, f"outside its range of 0 to {largest}{hint}")
    if not known:
        values = values.clip(0, np.asarray(min(largest, jnp.iinfo(values.dtype).max), values.dtype))
    return values.astype(np.min_scalar_type(largest))


def _check_underflow(given: Mapping[str, Any], rounded: Mapping[str, Any]) -> None:
    """Raises if rounding ruins every float field. A tiny minimum beside a sound scale is usual."""
    ruined = []
    for name, values in given.items():
        if not jnp.issubdtype(dtype := rounded[name].dtype, jnp.floating):
            continue
        if values.dtype == dtype or isinstance(rounded[name], jax.core.Tracer):
            return
        exact, stored = (np.asarray(a, np.float64) for a in (values, rounded[name]))
        if not (largest := abs(exact).max(initial=0)):
            continue
        is_subnormal = largest < float(jnp.finfo(dtype).smallest_normal)
        if not is_subnormal or abs(stored - exact).max() < _ROUNDING_ERROR * largest:
            return
        ruined.append(f"{name} is at most {largest:.3g}, too small for {dtype}")
    if ruined:
        raise ValueError(f"{ruined[0]}. Use a format with wider scales.")


def _refuse_any(name: str, values: Any, wrong: np.ndarray, reason: str) -> None:
    if wrong.any():
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        raise ValueError(f"{name}{list(at)} is {np.asarray(values)[at]}, {reason}.")


def _checked_permutation(orders: Any, shape: tuple[int, ...]) -> jax.Array:
    wanted = (*shape[:-2], shape[-1])
    if orders.shape != wanted or not jnp.issubdtype(orders.dtype, jnp.integer):
        raise ValueError(
            f"For weights of shape {shape}, {_PERMUTATION!r} must be integers of shape {wanted}, "
            f"not {orders.dtype}{list(orders.shape)}."
        )
    if not isinstance(orders, jax.core.Tracer) and (np.sort(orders) != np.arange(shape[-1])).any():
        raise ValueError(f"{_PERMUTATION!r} must hold each of 0 to {shape[-1] - 1} once.")
    return jnp.asarray(orders.astype(np.int32))


def _check_file_holds(w: QArray) -> None:
    """Raises if fields that are wider in memory than in a file have values that it lacks."""
    format = w.format
    if not format.transcoding and not any(isinstance(f, EvenSigns) for f in format.fields):
        return
    if not math.prod(w.shape):
        return
    again = to_fields(from_bytes(to_bytes(w), format, shape=w.shape))
    for name, values in to_fields(w).items():
        if jnp.issubdtype(values.dtype, jnp.integer):
            differs = np.asarray(values != again[name])
            reason = f"which {format.name} cannot hold, alone or beside its neighbours"
            _refuse_any(name, values, differs, reason)
