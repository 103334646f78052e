"""explain: what a call of qmatmul would run."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

from qjax._ops.primitive import device_for, is_empty, products_in
from qjax._ops.qmatmul import qmatmul
from qjax.lowering import dispatch
from qjax.lowering.backend import Device
from qjax.lowering.xla.platforms import platform_of
from qjax.pallas.problem import Config

_ASSUMED_ROWS = 256  # Of x, where their number is left open.


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What runs, and why.

    Attributes:
      product: the product on one device, in words.
      backend: the backend that runs it.
      config: that backend's complete config.
      others: for each other backend, why it does not run.
      reason: on the MLX plugins, whether the product is fused, and why. Elsewhere it is empty.
    """

    product: str
    backend: str
    config: Config
    others: Mapping[str, str]
    reason: str = ""

    def __repr__(self) -> str:
        others = (f"  not {name}: {reason}" for name, reason in self.others.items())
        runs = f"runs on {self.backend} with {self.config}"
        return "\n".join(filter(None, [self.product, runs, self.reason, *others]))


def explain(x: Any, w: Any, *, bias: Any = None, **options: Any) -> Explanation:
    """The backend and config that `qmatmul` uses for these arguments, and why not the others.

    Nothing is compiled or run, and `jax.ShapeDtypeStruct` may stand for any array.
    """
    traced = jax.make_jaxpr(functools.partial(qmatmul, **options))(x, w, bias=bias)
    for call, problem in products_in(traced.jaxpr):
        if is_empty(problem):
            return _without_kernel("An empty product", "there is nothing to compute")
        device = describe_device(where_jit_runs((x, w)))
        if jax.export.is_symbolic_dim(problem.m):
            problem = dataclasses.replace(problem, m=_ASSUMED_ROWS)
        plan = dispatch.plan(problem, device, call.backend, call.config, tuning=call.tuning)
        product = (
            f"{problem.dtype}{list(x.shape)} @ {w.format.name}{list(w.shape)}.T"
            f"{' with int8 activations' if problem.int8 else ''}"
            f" on {device.kind}{describe_target(device)}"
        )
        others = dispatch.reasons_against(problem, device, plan.backend)
        return Explanation(product, plan.backend, plan.config, others, plan.reason)
    return _without_kernel("A dense product", "w is a plain array, which XLA itself multiplies")


def describe_target(device: Device) -> str:
    """For a CPU, a clause that names the instructions that its kernels use."""
    from qjax.lowering import cpu  # Slow to import.

    return "" if cpu.unsupported_device(device) else f", {cpu.describe_target()}"


def _without_kernel(product: str, reason: str) -> Explanation:
    others = {name: reason for name in dispatch.BACKENDS if name != "xla"}
    return Explanation(product, "xla", Config(), others)


def where_jit_runs(operands: Any) -> Any:
    """The `jax.Device` on which jit would run a function of `operands`."""
    committed = (
        next(iter(leaf.devices()))
        for leaf in jax.tree.leaves(operands)
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed
    )
    device = next(committed, jax.default_device.value)
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def repacks(operands: Any) -> bool:
    """Whether a program of `operands` is slow unless each call passes it the very same weights."""
    return platform_of(describe_device(where_jit_runs(operands))).repacks


def describe_device(device: Any) -> Device:
    """A `jax.Device` as the lowering will see it."""
    if device.platform != "gpu":
        return device_for(device.platform)
    return device_for("rocm" if "rocm" in device.client.platform_version.lower() else "cuda")
