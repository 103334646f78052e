"""The formats and axes that each of a model's weights can have, and still run packed."""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax._ops.feedback import Hessians
from qjax._ops.lift import policy
from qjax._ops.lift.calibration import Tied
from qjax._ops.lift.followed import Use
from qjax._ops.lift.left_dense import Reason
from qjax._ops.lift.model import Model
from qjax._ops.lift.packed import Packed
from qjax._ops.lift.survey import Survey
from qjax._ops.quantize import Axes, quantize_along
from qjax._ops.trees import Rule, naming
from qjax.formats import registry
from qjax.formats.format import Format
from qjax.formats.qarray import QArray
from qjax.formats.qarray.shard import shard


class Plan(NamedTuple):
    """One way to quantize an array."""

    format: Format
    axes: Axes

    def apply(
        self, leaf: Any, importance: np.ndarray | None = None, hessians: Hessians | None = None
    ) -> QArray:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        dense = jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf
        w = quantize_along(dense, self.format, self.axes, dtype, importance, hessians)
        return _placed_like(leaf, w)

    def file_bytes(self, leaf: Any) -> int:
        k = _row_length(leaf.shape, self.axes)
        return int(leaf.size) // k * self.format.row_bytes(k)


Reasons = dict[int, Reason | None]  # Why leaves stay dense, or None if that is as wanted.
Decision = tuple[dict[Tied, Plan], Reasons]


def by_rule(model: Model, args: Sequence[Any], survey: Survey, rule: Rule) -> Decision:
    groups, declined = collections.defaultdict(list), []
    for number in survey.readings:
        path, leaf = model.paths[number], model.leaves[number]
        if (chosen := rule(path, leaf)) is None:
            declined.append(number)
            continue
        with naming(path):
            groups[id(leaf), registry.find(chosen)].append(number)
    options = {}
    for (_, format), tied in groups.items():
        shape = model.leaves[tied[0]].shape
        layouts = survey.layouts(tied, shape)
        with naming(model.paths[tied[0]]):
            registry.check_row_length(format, _row_length(shape, layouts[0]))
        options[tuple(tied)] = [
            Plan(format, a) for a in layouts if format.fits(_row_length(shape, a))
        ]
    plans, _ = _first_that_run_packed(model, args, options)
    firsts = {tied: each[0] for tied, each in options.items()}
    return firsts | plans, dict.fromkeys(declined)


def by_policy(model: Model, args: Sequence[Any], survey: Survey, bulk: Format) -> Decision:
    formats_for = functools.partial(policy.formats_for, bulk)
    return _first_fitting(model, args, survey, formats_for, policy.NO_FORMAT)


def among(
    model: Model, args: Sequence[Any], survey: Survey, formats: Sequence[Format]
) -> tuple[dict[Tied, list[Plan]], Reasons]:
    """For each array, one choice of axes, with every one of `formats` that suits them."""
    kinds = collections.defaultdict(list)  # What `lift` can cut or join depends only on these.
    for format in sorted(formats, key=lambda format: format.block_size):
        kinds[format.block_size, bool(format.row_fields), format.fits(1)].append(format)

    def fitting(k: int, is_output: bool) -> list[Format]:
        return [alike[0] for alike in kinds.values() if alike[0].fits(k)]

    firsts, reasons = _first_fitting(model, args, survey, fitting, policy.NONE_FITS)
    options: dict[Tied, list[Plan]] = {tied: [] for tied in firsts}
    for alike in kinds.values():
        tried = {
            tied: plan._replace(format=alike[0])
            for tied, plan in firsts.items()
            if alike[0].fits(_row_length(model.leaves[tied[0]].shape, plan.axes))
        }
        is_known = tried.items() <= firsts.items()
        decoded = {} if is_known else _decoded_by_lift(model, args, firsts | tried)
        for tied in (tied for tied in tried if tied not in decoded):
            options[tied] += [firsts[tied]._replace(format=format) for format in alike]
    return {tied: each or [firsts[tied]] for tied, each in options.items()}, reasons


def _first_fitting(
    model: Model,
    args: Sequence[Any],
    survey: Survey,
    formats_for: Callable[[int, bool], list[Format]],
    if_none: str,
) -> Decision:
    """`formats_for` takes a row's length and whether it gives logits, and puts the best first."""
    exempt = policy.kept_dense(survey.flows, {n: model.leaves[n] for n in survey.readings})
    reasons = {n: None if text == policy.ADAPTER else Reason(text) for n, text in exempt.items()}
    unused = (n for n in model.matrices() if n not in survey.readings and n not in survey.uses)
    groups = collections.defaultdict(list)
    for number in [*(n for n in survey.readings if n not in exempt), *unused]:
        groups[id(model.leaves[number])].append(number)

    options, outputs = {}, policy.output_layers(survey.flows)
    for tied in (tuple(group) for group in groups.values() if group[0] in survey.readings):
        shape, is_output = model.leaves[tied[0]].shape, not outputs.isdisjoint(tied)
        layouts = survey.layouts(tied, shape)
        formats = [formats_for(_row_length(shape, a), is_output) for a in layouts]
        if formats[0]:
            options[tied] = [
                Plan(f, a) for a, each in zip(layouts, formats, strict=True) for f in each
            ]
        else:
            reasons |= dict.fromkeys(tied, Reason(if_none))
    plans, decoded = _first_that_run_packed(model, args, options)
    for tied in options.keys() - plans.keys():
        reasons |= dict.fromkeys(tied, Reason.of(decoded[tied]))
    return plans, reasons


def _row_length(shape: tuple[int, ...], axes: Axes) -> int:
    return math.prod(shape[axis] for axis in axes.columns)


def _first_that_run_packed(
    model: Model, args: Sequence[Any], options: Mapping[Tied, Sequence[Plan]]
) -> tuple[dict[Tied, Plan], dict[Tied, Use]]:
    """Each array's first plan that `lift` would not decode, if any, and what decodes its first."""
    left = dict(options)
    causes: dict[Tied, Use] = {}
    while plans := {tied: each[0] for tied, each in left.items() if each}:
        if not (decoded := _decoded_by_lift(model, args, plans)):
            break
        causes = decoded | causes
        for tied, use in decoded.items():  # With no reason, the use is not of a kind that can.
            left[tied] = left[tied][1:] if use.reason else ()
    return plans, causes


def _decoded_by_lift(
    model: Model, args: Sequence[Any], plans: Mapping[Tied, Plan]
) -> dict[Tied, Use]:
    """Traces the model as `lift` would, on weights that are quantized only abstractly."""
    owners = {model.name(number): tied for tied in plans for number in tied}
    decoded: dict[Tied, Use] = {}

    def note(w: Packed, use: Use) -> None:
        for path in w.paths:
            decoded.setdefault(owners[path], use)

    def pack(number: int, leaf: Any) -> Any:
        if (name := model.name(number)) not in owners:
            return leaf
        with naming(model.paths[number]):
            return Packed(plans[owners[name]].apply(leaf), (name,), note)

    model.trace(pack, args)
    return decoded


def _placed_like(leaf: Any, w: QArray) -> QArray:
    if not isinstance(leaf, jax.Array):
        return w
    sharding = jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else leaf.sharding
    return (
        shard(w, sharding) if isinstance(sharding, jax.NamedSharding) and any(sharding.spec) else w
    )
