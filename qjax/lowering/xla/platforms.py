"""How each platform runs StableHLO, and so which shape of product suits it."""

from typing import Literal, NamedTuple

import jax
from jax import lax

from qjax.lowering.backend import Device


class Platform(NamedTuple):
    """What a platform does with StableHLO.

    Attributes:
      fuses: its compiler can make one kernel of the decode and the sum.
      narrow_dots: a bfloat16 dot can sum in float32.
      by_operation: each operation may be a launch, and the host drives each iteration of a loop.
      quantized_matmul: how MLX's fused product is reached: by a custom call, or by a pattern that
        the plugin finds in a program's main function. It then keeps a repacked copy of the weights
        with that program, and makes another whenever the program is given other arrays.
    """

    fuses: bool = False
    narrow_dots: bool = False
    by_operation: bool = False
    quantized_matmul: Literal["call", "pattern"] | None = None

    @property
    def repacks(self) -> bool:
        return self.quantized_matmul == "pattern"


_PLATFORMS = {
    "cuda": Platform(fuses=True, narrow_dots=True),
    "rocm": Platform(fuses=True, narrow_dots=True),
    "oneapi": Platform(fuses=True),
    "tpu": Platform(narrow_dots=True),
    "mtl": Platform(fuses=True, narrow_dots=True),  # jax-graft: XLA's GPU compiler, for Metal.
    "mps": Platform(by_operation=True, quantized_matmul="call"),  # jax-mps.
    "metal": Platform(by_operation=True, quantized_matmul="pattern"),  # metaljax.
}


def platform_of(device: Device) -> Platform:
    return _PLATFORMS.get(device.platform, Platform())


def unmatched(device: Device, array: jax.Array) -> jax.Array:
    """`array`, which the plugin then takes for no part of its pattern."""
    return lax.optimization_barrier(array) if platform_of(device).repacks else array
