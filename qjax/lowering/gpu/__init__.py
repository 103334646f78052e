"""The `gpu` backend: the Pallas kernel, compiled by LLVM for NVIDIA's and AMD's cards.

`product` decides what to launch, `kernel` compiles it, and `driver` launches it.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from qjax._compat.kernels import check_kernel_api
from qjax.formats.format import Format
from qjax.formats.qarray.layout import TILE, Words, word_types
from qjax.lowering import decodes, hardware
from qjax.lowering.backend import Device, Disabled, Plan, disabled_reason
from qjax.lowering.compiler.machine import dump_folder
from qjax.lowering.first_use import K, N
from qjax.lowering.gpu import cuda, driver, first_use, product, rocm, targets
from qjax.lowering.gpu.kernel import Compiled, kernel_of
from qjax.lowering.gpu.targets import Card
from qjax.pallas import dequantize
from qjax.pallas.problem import Config, Problem

_VENDORS: dict[str, Any] = {"cuda": cuda, "rocm": rocm}

_compiled: dict[Any, Compiled] = {}


def card_of(device: Device) -> Card | None:
    """None unless it is a GPU that code can be made for, which its alternatives run too."""
    others = (Device(device.platform, capability=other) for other in device.alternatives)
    architectures = map(hardware.architecture, (device, *others))
    return targets.card_for(*architectures) if device.platform in _VENDORS else None


def _served(device: Device) -> Card:
    card = card_of(device)
    assert card
    return card


def _emit_decode(card: Card, format: Format) -> None:
    config = Config(subgroup_size=card.subgroup_sizes[0])
    words = word_types(format, (TILE, format.block_size))
    kernel_of("trial", card, config, dequantize.first_quad, (format,), (words,))


def unsupported_reason(problem: Problem, device: Device) -> str | None:
    if device.platform not in _VENDORS:
        return f"it needs a CUDA or ROCm GPU, not {device.platform}"
    if device.exporting:
        return "exported programs hold only plain StableHLO"
    if card_of(dataclasses.replace(device, alternatives=frozenset())) is None:
        wanted = "sm_80 or later" if device.platform == "cuda" else "a CDNA or RDNA card it knows"
        names = dict.fromkeys(filter(None, (device.kind, hardware.architecture(device))))
        return f"it needs {wanted}, not {', '.join(names) or 'one with no name'}"
    if (card := card_of(device)) is None:
        kinds = " and ".join([device.capability, *sorted(device.alternatives)])
        return (
            f"this process has cards that need different code ({kinds}); make only one kind "
            "visible, or name the card in a mesh"
        )
    if reason := disabled_reason(device) or (
        device.platform == "rocm" and rocm.unsupported_reason(card, device)
    ):
        return reason
    check_kernel_api()
    return decodes.unsupported_reason(_emit_decode, card, problem.format)


def plan(problem: Problem, device: Device, config: Config) -> Plan:
    config = configure(problem, device, config)
    run = _launched if device.local is None else _checked_and_launched
    multiply = functools.partial(run, problem, device, config)
    return Plan("gpu", config, multiply, product.routed(problem, config, multiply))


def configure(problem: Problem, device: Device, config: Config) -> Config:
    return product.configure(problem, _served(device), hardware.identify(device).cores, config)


def candidates(problem: Problem, device: Device) -> Iterable[Config]:
    return product.candidates(problem, _served(device), hardware.identify(device).cores)


def _launched(
    problem: Problem,
    device: Device,
    config: Config,
    x: jax.Array,
    ids: jax.Array,
    words: Words,
) -> jax.Array:
    card, vendor = _served(device), _VENDORS[device.platform]

    def call(label: str, function: Callable[..., jax.Array], static: Any, operands: Any) -> Any:
        leaves, structure = jax.tree.flatten(operands)
        types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        key = label, card, config, function, static, structure, types
        if key not in _compiled or dump_folder():
            kernel = kernel_of(label, card, config, function, static, operands)
            kernel.machine.dump(kernel.name, kernel.ir)
            _compiled[key] = vendor.compiled(kernel)
        return driver.launch(vendor.DRIVER, _compiled[key], *leaves)

    with jax.enable_x64(False), decodes.blaming_jax(problem.format):
        return product.run(problem, card, config, call, x, ids, words)


def _checked_and_launched(
    problem: Problem,
    device: Device,
    config: Config,
    x: jax.Array,
    ids: jax.Array,
    words: Words,
) -> jax.Array:
    variant, small = product.variant_of(problem, _served(device), config)
    small = dataclasses.replace(small, matrices=2, groups=1, n=N, k=K)
    if small.dtype == jnp.float16:  # The check's results are beyond its range.
        small = dataclasses.replace(small, narrow=False)
    sizes = Config(algorithm=config.algorithm, block_k=64, subgroup_size=config.subgroup_size)
    if config.algorithm == "fused":
        sizes = dataclasses.replace(sizes, block_m=config.block_m, split_k=1, num_warps=2)
    trial = functools.partial(_launched, small, device, configure(small, device, sizes))
    with first_use.checking(variant, small, device, _VENDORS[device.platform].DRIVER, trial):
        y = _launched(problem, device, config, x, ids, words)
    if disabled_reason(device):
        raise Disabled
    return y
