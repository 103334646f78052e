"""quantize_params: each weight is quantized along the axes that a model's own code sums over."""

import collections
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax._ops.lift.followed import Use
from qjax._ops.lift.interpreter import follow
from qjax._ops.lift.probe import Activations, Probe, Reading
from qjax._ops.quantize import Axes, axes_for, quantize_along
from qjax._ops.trees import Rule, Tensor, map_tensors, naming
from qjax.formats import registry
from qjax.formats.format import Format
from qjax.formats.qarray import is_qarray
from qjax.formats.qarray.convert import dequantize
from qjax.formats.qarray.shard import shard


def quantize_params(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    format: str | Format | Rule = "q4_k",
    calibration: Iterable[tuple[Any, ...]] | None = None,
) -> Any:
    """`params`, with the weights that `fn(params, *args)` multiplies by or looks up quantized.

    Each keeps its shape, dtype and sharding, so `qjax.lift(fn)` takes the result. Other leaves stay
    as they are. `fn` is only traced, unless there is `calibration`.

    Args:
      fn: a function of dense weights.
      params: any pytree.
      args: an example of `fn`'s other arguments. A `jax.ShapeDtypeStruct` may stand for an array.
      format: a format, or a `rule(path, leaf)` that gives one, or None to leave a weight dense.
      calibration: tuples like `args`, on which `fn` is run. The mean square of the activations that
        meet each weight is then its `importance`.
    """
    rule: Any = format if callable(format) else lambda *_: format
    params = map_tensors(lambda _, leaf: leaf, params)
    paths_and_leaves, structure = jax.tree.flatten_with_path(params, is_leaf=is_qarray)
    paths, leaves = [path for path, _ in paths_and_leaves], [a for _, a in paths_and_leaves]

    def model(leaves: list[Any], *args: Any) -> Any:
        return fn(jax.tree.unflatten(structure, leaves), *args)

    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        raise TypeError("params must be arrays. For shapes, put quantize_params in jax.eval_shape.")
    layouts, hidden = _layouts(model, leaves, args)
    for number, use in hidden.items():
        warnings.warn(
            f"params{jax.tree_util.keystr(paths[number])} stays dense: it is used only within "
            f"`{use.what}` at {use.where}. If that multiplies by it, quantize it with "
            "qjax.quantize, and lift the function inside.",
            stacklevel=2,
        )
    if not layouts and not hidden:
        warnings.warn(
            "Nothing is quantized: fn(params, *args) neither multiplies by a matrix of params nor "
            "looks rows up in one. Check that it takes the weights from its first argument.",
            stacklevel=2,
        )
    formats = {number: rule(paths[number], leaves[number]) for number in layouts}
    layouts = {number: axes for number, axes in layouts.items() if formats[number] is not None}
    for number, axes in layouts.items():  # Before a calibration has taken its time.
        with naming(paths[number]):
            columns = np.take(leaves[number].shape, axes.columns)
            registry.check_row_length(registry.find(formats[number]), int(columns.prod()))
    importance = {} if calibration is None else _calibrate(model, leaves, layouts, calibration)
    for number, axes in layouts.items():
        leaf = leaves[number]
        with naming(paths[number]):
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            dense = jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf
            w = quantize_along(dense, formats[number], axes, dtype, importance.get(number))
            leaves[number] = _placed_like(leaf, w)
    return jax.tree.unflatten(structure, leaves)


def _placed_like(leaf: Any, w: Any) -> Any:
    if not isinstance(leaf, jax.Array):
        return w
    sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else leaf.sharding
    return (
        shard(w, sharding) if isinstance(sharding, jax.NamedSharding) and any(sharding.spec) else w
    )


def _on_arrays(run: Callable[[Any], None], tree: Any) -> tuple[Callable[[Any], None], list[Any]]:
    """`run(tree)` as a function of the arrays in `tree`, and those. Other leaves stay static."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_qarray)
    arrays = [a if isinstance(a, Tensor | jax.ShapeDtypeStruct) else None for a in leaves]

    def of_arrays(arrays: list[Any]) -> None:
        given = [dequantize(a) if is_qarray(a) else a for a in arrays]
        run(
            jax.tree.unflatten(
                structure, [a if b is None else b for a, b in zip(leaves, given, strict=True)]
            )
        )

    return of_arrays, arrays


def _layouts(
    model: Callable[..., Any], leaves: list[Any], args: Sequence[Any]
) -> tuple[dict[int, Axes], dict[int, Use]]:
    """By their numbers: how to store each weight, and what hides the use of other leaves."""
    readings: dict[int, list[Reading]] = collections.defaultdict(list)

    hidden: dict[int, Use] = {}

    def record(number: int, found: Reading | Use) -> None:
        if isinstance(found, Use):
            hidden[number] = found
        else:
            readings[number].append(found)

    def run(tree: Any) -> None:
        leaves, args = tree
        probes = [
            Probe.of(leaf, number, record) if _may_be_weights(leaf) else leaf
            for number, leaf in enumerate(leaves)
        ]
        follow(model, probes, *args)

    jax.eval_shape(*_on_arrays(run, (leaves, args)))
    layouts = {}
    for number, found in sorted(readings.items()):
        # A lookup needs its rows whole, but a product runs either way.
        columns = min(found, key=lambda reading: not reading.is_lookup).summed
        stacked = (axis for reading in found if reading.summed == columns for axis in reading.stack)
        layouts[number] = axes_for(leaves[number].shape, columns, list(dict.fromkeys(stacked)))
    return layouts, {number: use for number, use in hidden.items() if number not in layouts}


def _may_be_weights(leaf: Any) -> bool:
    is_float = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
    return is_float and leaf.ndim > 1 and leaf.size > 0


def _key_of(leaf: Any) -> Hashable:
    """What tells an argument apart from others that need another trace, beyond an array's type."""
    if isinstance(leaf, Tensor):
        return None
    return (type(leaf), leaf) if isinstance(leaf, Hashable) else id(leaf)


def _calibrate(
    model: Callable[..., Any],
    leaves: list[Any],
    layouts: dict[int, Axes],
    calibration: Iterable[tuple[Any, ...]],
) -> dict[int, np.ndarray]:
    """The importance of each leaf that a product has summed over its quantized axes."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(leaves)):
        raise TypeError("Calibration runs the model. Call quantize_params outside jit for that.")
    activations = Activations({number: (leaves[number].shape, a) for number, a in layouts.items()})

    def run(tree: Any) -> None:
        leaves, args = tree
        probes = [
            activations.probe(a, number) if number in layouts else a
            for number, a in enumerate(leaves)
        ]
        follow(model, probes, *args)

    compiled: dict[Any, Callable[[Any], None]] = {}
    for position, args in enumerate(calibration):
        if not isinstance(args, tuple):
            raise TypeError(
                f"Each item of calibration is a tuple of fn's other arguments, not a "
                f"{type(args).__name__}. For one argument, write (batch,)."
            )
        of_arrays, arrays = _on_arrays(run, (leaves, args))
        others, structure = jax.tree.flatten(args, is_leaf=is_qarray)
        static = structure, *(_key_of(leaf) for leaf in others)
        compiled.setdefault(static, jax.jit(of_arrays))(arrays)
        jax.effects_barrier()
        if not activations.are_finite():
            raise ValueError(
                f"Item {position} of calibration gives activations that are not finite."
            )
    if not compiled:
        raise ValueError("calibration is empty. If it is an iterator, it may have been used up.")
    return activations.mean_squares()
