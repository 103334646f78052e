"""Defaults for calls inside layers, kept where `jax.jit` sees them change."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from types import EllipsisType
from typing import Any, cast

import jax

from qjax._ops.rounding import check_activations
from qjax.lowering import dispatch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Defaults:
    activations: str | None = None
    backend: str | None = None
    tuning: bool = True


_options = jax.make_user_context(Defaults())
_generation = jax.make_user_context(0)
_later_generations = itertools.count(1)


@contextlib.contextmanager
def options(
    *,
    activations: str | EllipsisType | None = ...,
    backend: str | EllipsisType | None = ...,
    tuning: bool | EllipsisType = ...,
) -> Iterator[None]:
    """Sets defaults, in this thread, for the calls that leave them open, such as `x @ w.T`.

    What is not given stays as it was. The options are part of `jax.jit`'s key, so a function is
    compiled once for each setting under which it is called.

    Args:
      activations: as in `qmatmul`.
      backend: as in `qmatmul`.
      tuning: whether to use the configs that tuning has found.
    """
    given = {"activations": activations, "backend": backend, "tuning": tuning}
    changed: dict[str, Any] = {name: value for name, value in given.items() if value is not ...}
    chosen = dataclasses.replace(current_options(), **changed)
    check_activations(chosen.activations)
    dispatch.check_name(chosen.backend)
    if not isinstance(chosen.tuning, bool):
        raise TypeError(f"tuning is True or False, not {chosen.tuning!r}.")
    with _options(chosen):
        yield


def current_options() -> Defaults:
    return cast(Defaults, _options.value)


def backend_from_environment() -> str | None:
    """The backend for calls that name none, neither themselves nor through `options`."""
    name = os.environ.get("QJAX_BACKEND") or None
    if name not in (None, *dispatch.BACKENDS):
        names = ", ".join(dispatch.BACKENDS)
        raise ValueError(f"QJAX_BACKEND is {name!r}. Set it to one of {names}, or unset it.")
    return name


def tuning_generation() -> int:
    """A number that changes whenever the tuning results do."""
    return cast(int, _generation.value)


def retrace_for_new_tuning() -> None:
    """Makes every jitted function, in every thread, choose its configs anew at its next call."""
    _generation.set_global(next(_later_generations))
