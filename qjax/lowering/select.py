"""Which backend and config run a problem on a device."""

import importlib
from collections.abc import Mapping
from typing import cast

from qjax.lowering import tuned
from qjax.lowering.backend import Backend, Device
from qjax.lowering.tuned import Choice
from qjax.pallas.problem import Config, Problem

# In order of preference. Every problem has "xla", so those after it run only by name.
BACKENDS = ("cpu", "gpu", "xla", "triton", "mosaic", "interpret")


def load(name: str) -> Backend:
    """The backend's module, imported on first use since some are slow to import."""
    return cast(Backend, importlib.import_module(f"qjax.lowering.{name}"))


def check_name(name: str | None) -> None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"Unknown backend {name!r}. Use one of {', '.join(BACKENDS)}, or None.")


def _unless_for_a_kernel(problem: Problem, device: Device, config: Config | None) -> Config | None:
    """A program that has sizes for a GPU's kernel must still run where it gets none."""
    try:
        return load("xla").configure(problem, device, config or Config())
    except ValueError:
        return None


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
    if tuning and config is None and (found := tuned.find(problem, device, backend)):
        try:
            check_name(found.backend)
            return choose(problem, device, found.backend, found.config)
        except ValueError as error:
            tuned.warn_ignored(f"{str(found)!r} does not suit this call ({error})")
    if backend is None:
        backend = next(name for name in BACKENDS if not load(name).refusal(problem, device))
        if backend == "xla" and device.platform in ("cuda", "rocm"):
            config = _unless_for_a_kernel(problem, device, config)
    elif reason := load(backend).refusal(problem, device):
        raise ValueError(
            f"The {backend} backend cannot run here: {reason}. Leave backend=None to get "
            f"{choose(problem, device, None, None).backend!r}."
        )
    return Choice(backend, load(backend).configure(problem, device, config or Config()))


def reasons_against(problem: Problem, device: Device, chosen: str) -> Mapping[str, str]:
    """Why each other backend does not run."""
    return {
        name: load(name).refusal(problem, device) or f"could run; ask with backend={name!r}"
        for name in BACKENDS
        if name != chosen
    }
