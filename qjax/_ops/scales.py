"""scales and with_scales: the float fields of a tree's QArrays, as parameters to train."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import DictKey, KeyPath, keystr

from qjax._ops.trees import is_leaf, map_shared, map_tensors, one_level
from qjax.formats.derivative import float_fields
from qjax.formats.qarray import QArray, is_qarray
from qjax.formats.qarray.axes import Parts
from qjax.formats.qarray.floats import (
    has_float_leaves,
    read_floats,
    replace_floats,
    shape_of_floats,
)
from qjax.formats.qarray.views import storage_key

Floats = Mapping[str, Any]  # Arrays, by the name of their field.


def scales(tree: Any) -> Any:
    """The scales, minimums and offsets of the QArrays in `tree`, to hand to an optimizer.

    Returns:
      `tree` with a dict for each QArray, and None for any other leaf. The dict has each field that
      holds floats, as float32 `[*stack, N, values along K]`. Those are the axes that the weights
      are stored with, whatever transpose or reshape the QArray is of them.
    """
    found: dict[Hashable, tuple[QArray, Floats]] = {}  # With the weights, to keep their key alive.

    def read(_: KeyPath, w: Any) -> Floats | None:
        if not is_qarray(w):
            return None
        if (key := _key(w)) not in found:
            found[key] = w, read_floats(Parts.of(w).matrices)
        return dict(found[key][1])

    return map_tensors(read, tree)


def with_scales(tree: Any, scales: Any) -> Any:
    """`tree` with other `scales`, in which it is differentiable. The codes stay as they are.

    Each value is rounded to its field's type, and the gradient passes straight through that.
    Traced scales add float leaves to a QArray. A call outside any trace leaves none.

    Args:
      tree: a QArray, or any pytree.
      scales: as `qjax.scales(tree)` gives them. What is None, and a field that is missing, stays
        as it is.

    Raises:
      ValueError: if a new value is not finite, or too large for its field's type. Under `jit`,
        where values are not known, the weights that it scales decode as non-finite instead.
    """
    tree = map_tensors(lambda _, leaf: leaf, tree)  # Reads a file's tensors.
    given = dict(_floats_by_path((), tree, scales))
    earlier: dict[Hashable, list[tuple[Floats, QArray]]] = {}
    results: dict[tuple[int, int], QArray] = {}

    def replace(path: KeyPath, w: Any) -> Any:
        floats = given.get(path, {})
        if not floats and not (is_qarray(w) and has_float_leaves(w)):
            return w
        parts, versions = Parts.of(w), earlier.setdefault(_key(w), [])
        matrices = next((made for other, made in versions if _are_same(floats, other)), None)
        if matrices is None:
            versions.append((floats, matrices := _replaced(path, parts.matrices, floats)))
        return results.setdefault((id(w), id(matrices)), parts._replace(matrices=matrices).joined())

    return map_shared(replace, tree)


def _key(w: QArray) -> Hashable:
    """Equal for all transposes of the same matrices."""
    return storage_key(w), Parts.of(w).matrices.shape, w.dtype


def _are_same(first: Floats, second: Floats) -> bool:
    def equal(a: Any, b: Any) -> bool:
        if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
            return a is b
        return a.dtype == b.dtype and _is_known_true(jnp.array_equal(a, b))

    return first.keys() == second.keys() and all(equal(first[key], second[key]) for key in first)


def _floats_by_path(path: KeyPath, node: Any, given: Any) -> Iterator[tuple[KeyPath, Floats]]:
    """What is `given` for each QArray within `node`."""
    if given is None:
        return
    if is_qarray(node):
        yield path, _checked(path, node, given)
        return
    where = keystr(path)
    if node is None or is_leaf(node):
        raise ValueError(f"tree{where} is not a QArray, so scales{where} must be None.")
    children = dict(one_level(node)[0])
    entries = {} if is_leaf(given) else dict(one_level(given)[0])
    if is_leaf(given) or children.keys() != entries.keys():
        found = f"is a {type(given).__name__}" if is_leaf(given) else f"has {_listed(entries)}"
        raise ValueError(
            f"tree{where} has {_listed(children)}, but scales{where} {found}. Give the structure "
            "of qjax.scales(tree), with None for what is to stay."
        )
    for key, child in children.items():
        yield from _floats_by_path((*path, *key), child, entries[key])


def _listed(children: Mapping[KeyPath, Any]) -> str:
    return ", ".join(map(keystr, children)) or "no entries"


def _checked(path: KeyPath, w: QArray, given: Any) -> Floats:
    fields = {field.name: field for field in float_fields(w.format)}
    if not isinstance(given, Mapping) or not given.keys() <= fields.keys():
        found = list(given) if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise ValueError(
            f"scales{keystr(path)} must be a dict of {w.format.name}'s float fields, "
            f"{list(fields)}, not {found}."
        )
    floats = {name: values for name, values in given.items() if values is not None}
    for name, values in floats.items():
        where = f"scales{keystr((*path, DictKey(name)))}"
        is_array = isinstance(values, jax.Array | np.ndarray)
        if not is_array or not jnp.issubdtype(values.dtype, jnp.floating):
            kind = values.dtype if is_array else f"a {type(values).__name__}"
            raise TypeError(f"{where} must be a floating array, not {kind}.")
        if values.shape != (shape := shape_of_floats(Parts.of(w).matrices, fields[name])):
            raise ValueError(f"{where} must have the shape {shape} for {w!r}, not {values.shape}.")
    return floats


def _replaced(path: KeyPath, matrices: QArray, floats: Floats) -> QArray:
    with np.errstate(over="ignore"):
        narrowed = {name: values.astype(np.float32) for name, values in floats.items()}
    result, lost = replace_floats(matrices, narrowed)
    for field in float_fields(matrices.format):
        if field.name in lost and _is_known_true(lost[field.name].any()):
            at = tuple(map(int, np.argwhere(np.asarray(lost[field.name]))[0]))
            value = np.asarray(lax.stop_gradient(floats[field.name]))[at]
            reason = f"too large for {field.dtype}" if np.isfinite(value) else "and must be finite"
            where = keystr((*path, DictKey(field.name)))
            raise ValueError(f"scales{where}{list(at)} is {value}, {reason}.")
    return result


def _is_known_true(condition: jax.Array) -> bool:
    return not isinstance(condition, jax.core.Tracer) and bool(condition)
