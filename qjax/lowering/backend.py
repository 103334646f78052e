"""What every backend provides."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import jax

from qjax.formats.qarray.layout import Words
from qjax.pallas.problem import Config, Problem


@dataclasses.dataclass(frozen=True)
class Device:
    """What a computation is being lowered for, which need not be present.

    Attributes:
      platform: as JAX's lowering names it: "cpu", "cuda", "rocm", "tpu", "mps", ...
      kind: the model, such as "NVIDIA H100 80GB HBM3"; empty if unknown.
      exporting: the result leaves this process, through `jax.export`.
      capability: a GPU's own word for its instructions, such as "9.0" or "gfx942"; empty if it is
        only described.
      alternatives: the capabilities of the other cards on which it may turn out to run.
      local: a `jax.Device` of this kind, if the process has one.
    """

    platform: str
    kind: str = ""
    exporting: bool = False
    capability: str = ""
    alternatives: frozenset[str] = frozenset()
    local: Any = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a product will run. Making one traces and compiles nothing.

    Attributes:
      config: complete.
      run: traces the product of (x, ids, words).
      run_routed: the same of (routing, x, ids, words), unless the backend has nothing better than
        to copy the rows into groups.
      reason: for `explain`: why this algorithm runs, where a user may expect another.
    """

    backend: str
    config: Config
    run: Callable[[jax.Array, jax.Array, Words], jax.Array] = dataclasses.field(compare=False)
    run_routed: Callable[..., jax.Array] | None = dataclasses.field(default=None, compare=False)
    reason: str = dataclasses.field(default="", compare=False)


class Disabled(Exception):
    """Raised by a plan's `run` if it finds that the device fails it. Its backend then refuses."""


_disabled: dict[tuple[str, str], str] = {}


def disable(device: Device, reason: str) -> None:
    _disabled[device.platform, device.kind] = reason


def disabled_reason(device: Device) -> str | None:
    """What has gone wrong on such a device, if anything."""
    return _disabled.get((device.platform, device.kind))


class Backend(Protocol):
    """A module that runs a `Problem`."""

    def unsupported_reason(self, problem: Problem, device: Device) -> str | None:
        """Why this backend cannot run the problem there, or None if it can.

        Raises `Drift` if the reason lies in jax.
        """

    def plan(self, problem: Problem, device: Device, config: Config) -> Plan:
        """Fills in what `config` leaves open. Raises ValueError if it is invalid."""

    def candidates(self, problem: Problem, device: Device) -> Iterable[Config]:
        """Configs that are worth timing, the most promising first."""
