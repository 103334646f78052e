"""Which backend and config run a problem on a device."""

import importlib
import warnings
from collections.abc import Mapping
from typing import cast

from qjax.lowering import hardware, tuned
from qjax.lowering.backend import Backend, Device, withdrawal
from qjax.lowering.tuned import Choice
from qjax.pallas.problem import Config, Problem, given

# In order of preference. Every problem has "xla", so those after it run only by name.
BACKENDS = ("cpu", "gpu", "xla", "triton", "mosaic", "interpret")


def load(name: str) -> Backend:
    """The backend's module, imported on first use since some are slow to import."""
    return cast(Backend, importlib.import_module(f"qjax.lowering.{name}"))


def check_name(name: str | None) -> None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Use one of {', '.join(BACKENDS)}, or None.")


def _default(problem: Problem, device: Device) -> str:
    return next(name for name in BACKENDS if not load(name).refusal(problem, device))


def _unless_for_a_kernel(problem: Problem, device: Device, config: Config) -> Config:
    """A program that has sizes for a GPU's kernel must still run where it gets none."""
    try:
        return load("xla").configure(problem, device, config)
    except ValueError:
        return Config(tile_m=config.tile_m, num_threads=config.num_threads)  # No GPU's, so refused.


def _tuned_choice(problem: Problem, device: Device, backend: str | None) -> Choice | None:
    if (found := tuned.find(problem, device, backend)) is None:
        return None
    if found.choice.backend == "gpu" and withdrawal(device):  # That has had its own warning.
        return None
    try:
        check_name(found.choice.backend)
        choice = choose(problem, device, found.choice.backend, found.choice.config)
    except ValueError as error:
        tuned.warn_ignored(f"{str(found.choice)!r} does not suit this call ({error})")
        return None
    if backend is None and found.rival != "gpu" and _default(problem, device) == "gpu":
        warnings.warn(
            f"qjax uses tuning results that chose {choice.backend} without trying the gpu backend, "
            "which is the default and may be much faster. Tune again to let it compete.",
            stacklevel=2,
        )
    if (
        found.rival is None
        and given(found.choice.config)
        and hardware.identify(device).name == "apple"
    ):
        warnings.warn(
            "qjax uses tuning results that were measured against an earlier default for Metal. "
            "The present one may be much faster. Tune again to let it compete.",
            stacklevel=2,
        )
    return choice


def choose(
    problem: Problem,
    device: Device,
    backend: str | None,
    config: Config | None,
    *,
    tuning: bool = False,
) -> Choice:
    """The backend that runs the problem, with a complete config.

    What the caller leaves open comes from tuning's results, if `tuning` is set and there are any,
    and else from the first backend that can run the problem.
    """
    if tuning and config is None and (choice := _tuned_choice(problem, device, backend)):
        return choice
    config = config or Config()
    if backend is None:
        backend = _default(problem, device)
        if backend == "xla" and device.platform in ("cuda", "rocm"):
            config = _unless_for_a_kernel(problem, device, config)
    elif reason := load(backend).refusal(problem, device):
        raise ValueError(
            f"The {backend} backend cannot run here: {reason}. Leave backend=None to get "
            f"{_default(problem, device)!r}."
        )
    return Choice(backend, load(backend).configure(problem, device, config))


def reasons_against(problem: Problem, device: Device, chosen: str) -> Mapping[str, str]:
    """Why each other backend does not run."""
    return {
        name: load(name).refusal(problem, device) or f"could run; ask with backend={name!r}"
        for name in BACKENDS
        if name != chosen
    }
