"""autotune_kernel: the tuner, for a user's own kernel."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from qjax._tuning.arguments import split_arrays
from qjax._tuning.search import Candidate, Search, check_budget, search
from qjax._tuning.timing import cold_copies
from qjax.testing._parity import assert_alike


def autotune_kernel(
    make_fn: Callable[[Candidate], Callable[..., Any]],
    configs: Iterable[Candidate],
    *args: Any,
    check: Callable[[Any], object] | None = None,
    cold: bool = False,
    budget: float = 60.0,
    progress: bool = True,
) -> Search[Candidate]:
    """Finds the config for which `make_fn(config)(*args)`, jitted, is fastest.

    A config that raises or gives a wrong result is recorded, and never chosen.

    Args:
      make_fn: makes the function from a config, which may be any object.
      configs: tried in order. The first is the default, which another must beat beyond the noise.
      args: arrays and pytrees of them. Any other leaf is passed on as it is.
      check: is given a result, and raises if it is wrong. If None, each result must agree with
        that of the first config that runs.
      cold: time on copies of the arrays in rotation, so that no cache holds them.
      budget: seconds, compilation included.
      progress: show a progress bar.

    Returns:
      A record with the config as `.best` and each one's time or failure in `.trials`.
    """
    check_budget(budget)
    configs = list(configs)
    if not configs:
        raise ValueError("autotune_kernel needs at least one config.")
    arrays, rebuild = split_arrays(args)
    if any(isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer) for array in arrays):
        raise TypeError("autotune_kernel runs the kernel, so call it outside jit, on real arrays.")
    arrays = jax.device_put(arrays)
    rotation = cold_copies(arrays) if cold else itertools.repeat(arrays)

    def prepare(config: Candidate) -> Callable[[], Any]:
        fn = make_fn(config)
        jitted = jax.jit(lambda arrays: fn(*rebuild(arrays)))
        return lambda: jitted(next(rotation))

    with tqdm(total=len(configs), desc="tuning", leave=False, disable=not progress) as bar:
        found = search(configs, prepare, check or _like_first(), budget=budget, advance=bar.update)
    if found.winner is None:
        reasons = "".join(f"\n  {trial.config}: {trial.failure}" for trial in found.trials)
        raise RuntimeError(f"None of the configs works:{reasons}")
    return found


def _like_first() -> Callable[[Any], None]:
    """A check that each result agrees with the first that it is given."""
    first: list[Any] = []

    def check(result: Any) -> None:
        if not first:
            first.append(jax.tree.map(np.asarray, result))
        jax.tree.map(assert_alike, result, first[0])

    return check
