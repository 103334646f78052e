"""quantize_params: each weight is quantized along the axes that a model's own code sums over."""

import functools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qjax._ops.feedback import Hessians
from qjax._ops.lift import plans, policy, sensitivity
from qjax._ops.lift.budget import Budget, Measure
from qjax._ops.lift.calibration import Calibration, MeanSquares, Tied, progress_bar, rereadable
from qjax._ops.lift.hessians import HessianCache
from qjax._ops.lift.left_dense import Reason, warning_for
from qjax._ops.lift.model import Model
from qjax._ops.lift.survey import Survey
from qjax._ops.quantize import OutOfRange
from qjax._ops.trees import Rule, naming
from qjax.formats import registry
from qjax.formats.format import Format
from qjax.formats.qarray import QArray, is_qarray

# Gives an array's importance and Hessians, as far as they are known.
Statistics = Callable[[Tied], tuple[np.ndarray | None, Hessians | None]]


def quantize_params(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    format: str | Format | Rule | Sequence[str | Format] | None = None,
    calibration: Iterable[tuple[Any, ...]] | None = None,
    feedback: bool = True,
    bits: float | None = None,
    progress: bool = True,
) -> Any:
    """`params`, with the weights that `fn(params, *args)` multiplies by or looks up quantized.

    Each keeps its shape, dtype and sharding, so `qjax.lift(fn)` takes the result. Other leaves stay
    as they are. `fn` is only traced, unless there is `calibration`.

    Args:
      fn: a function of dense weights.
      params: any pytree.
      args: an example of `fn`'s other arguments. A `jax.ShapeDtypeStruct` may stand for an array.
      format: that of the bulk, by default "q4_k". Rows that do not fit it and the output layer get
        one with more bits, and routers, adapters, small matrices and tables that are no embeddings
        stay dense. Or a `rule(path, leaf)` that gives each weight's format, or None, and is
        followed exactly. With `bits`, a list to choose from, by default ggml's formats.
      calibration: tuples like `args`, on which `fn` is run. The activations that meet each weight
        give its `hessian`.
      feedback: if False, they give only its `importance`.
      bits: the most that a quantized weight takes in a file, on average. Each array gets the
        format that moves `fn`'s results least for its bytes. It needs `calibration`.
      progress: show progress bars, if it takes more than two seconds.
    """
    _check_options(format, calibration, bits)
    model = Model.of(fn, params)
    survey = Survey.of(model, args)
    if bits is not None:
        options, reasons = plans.among(model, args, survey, _candidates(format))
        budget = Budget(model, survey.flows, options, bits)
        chosen = {tied: each[0] for tied, each in options.items()}
    elif callable(format):
        chosen, reasons = plans.by_rule(model, args, survey, format)
    else:
        bulk: Any = "q4_k" if format is None else format
        chosen, reasons = plans.by_policy(model, args, survey, registry.find(bulk))
    _warn_if_much_stays_dense(model, survey, chosen, reasons)

    statistics: Statistics = _uncalibrated
    if calibration is not None:
        batches = rereadable(calibration) if feedback or bits else calibration
        runs = Calibration(model, {tied: p.axes for tied, p in chosen.items()}, batches, progress)
        statistics = _statistics(runs, feedback)
        if bits is not None:
            chosen = budget.spend(*_measurement(runs, survey, statistics), progress)

    packed: dict[int, QArray] = {}
    for tied, plan in progress_bar(chosen.items(), "quantizing", "array", progress):
        with naming(model.paths[tied[0]]):
            operands = model.leaves[tied[0]], *statistics(tied)
            try:
                w = plan.apply(*operands)
            except OutOfRange as error:
                if callable(format) or bits is not None:
                    raise
                w = plan._replace(format=error.instead).apply(*operands)
        packed |= dict.fromkeys(tied, w)
    return model.with_leaves(packed.get(*each) for each in enumerate(model.leaves))


def _check_options(format: Any, calibration: Any, bits: Any) -> None:
    is_list = isinstance(format, list | tuple)
    if bits is None:
        if is_list:
            raise TypeError(
                "A list of formats is for bits= to choose from. Give that, or one format."
            )
        return
    if not isinstance(bits, numbers.Real) or not 0 < float(bits) < math.inf:
        raise ValueError(f"bits is the average size of a weight, such as 3.5, not {bits!r}.")
    if format is not None and not (is_list and format):
        raise TypeError(
            f"With bits, format is a list to choose from, such as ['q3_k', 'q4_k'], not {format!r}."
        )
    if calibration is None:
        raise ValueError(
            "bits measures the model on real inputs. Give some as calibration=[args, ...]."
        )


def _candidates(formats: Any) -> list[Format]:
    if formats is None:
        every = map(registry.find, registry.names())
        return [each for each in every if each.ggml_type is not None and each.quantize]
    return list(dict.fromkeys(map(registry.find, formats)))


def _statistics(runs: Calibration, feedback: bool) -> Statistics:
    squares = MeanSquares(runs)
    if not feedback:
        return lambda tied: (squares.importance(tied), None)
    cache = HessianCache(runs, squares)
    return lambda tied: (squares.importance(tied), functools.partial(cache.get, tied))


def _uncalibrated(tied: Tied) -> tuple[None, None]:
    return None, None


def _measurement(
    runs: Calibration, survey: Survey, statistics: Statistics
) -> tuple[Measure, set[Tied]]:
    """A measure of formats, and the arrays that a gradient reaches."""
    gradients = sensitivity.sample_gradients(runs, policy.logit_counts(survey.flows))

    def measure(tied: Tied, formats: Sequence[Format]) -> np.ndarray:
        leaf, axes = runs.model.leaves[tied[0]], runs.layouts[tied]
        with naming(runs.model.paths[tied[0]]):
            return sensitivity.losses(leaf, gradients.pop(tied), axes, formats, *statistics(tied))

    return measure, {tied for tied, gradient in gradients.items() if gradient.any()}


def _warn_if_much_stays_dense(
    model: Model, survey: Survey, chosen: Iterable[Tied], reasons: Mapping[int, Reason | None]
) -> None:
    packed = {n for tied in chosen for n in tied}
    packed |= {n for n in model.matrices() if is_qarray(model.leaves[n])}
    dense = {
        number: reason
        for number in model.matrices()
        if number not in packed
        and (reason := reasons.get(number, Reason.of(survey.uses.get(number))))
    }
    if message := warning_for(model, dense, packed):
        warnings.warn(message, stacklevel=3)
