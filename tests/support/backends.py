"""Runs a backend as it would run on some device, without that device."""

import dataclasses
import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.formats import registry
from qjax.formats.qarray.convert import placeholder
from qjax.formats.qarray.layout import TILE
from qjax.formats.qarray.views import stored_matrices
from qjax.lowering import dispatch, xla
from qjax.lowering.backend import Device
from qjax.pallas.problem import Problem
from qjax.testing import HARD_INPUTS

H100 = Device("cuda", "NVIDIA H100 80GB HBM3")
A100 = Device("cuda", "NVIDIA A100-SXM4-80GB")
RTX = Device("cuda", "NVIDIA RTX PRO 6000 Blackwell")
MI300 = Device("rocm", "gfx942")
RADEON = Device("rocm", "gfx1100")
RDNA2 = Device("rocm", "gfx1030")
RDNA4 = Device("rocm", "gfx1201")
APPLE = Device("mps")
METALJAX = Device("metal")

FORMATS = (
    *qjax.formats.names(),
    *("affine4_g128_zero_f16", "affine8_g16_offset_bf16", "fp8_e4m3_g128", "nvfp4_divided"),
    *("nvfp4_multiplied", "mxfp8", "fp8_e5m2", "i2_s"),
)

# One format for each thing that a kernel can be asked to do: high bits and a minimum, sub-scales
# and sub-minimums, full bytes, a table, groups of 16, a scale for each row, a codebook, floats.
VARIED = ("q5_1", "q4_k", "q8_0", "iq4_nl", "q6_k", "int4", "iq2_xs", "bf16")

needs_linker = pytest.mark.skipif(not shutil.which("ld.lld"), reason="needs LLVM's ld.lld on PATH")
needs_mosaic = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 1),
    reason="Mosaic's interpreter takes an operand from registers only since jax 0.12.1",
)


def _shape_of(case):
    return case.m, case.n, case.blocks


HARD_VALUES = [case for case in HARD_INPUTS if _shape_of(case) == _shape_of(HARD_INPUTS[0])]
HARD_SHAPES = [case for case in HARD_INPUTS if case not in HARD_VALUES and case.m]


def one_quick(formats):
    """Parameters that leave all formats but one to the slow tests."""
    return some_quick(formats, ["q6_k"])


def some_quick(values, quick):
    """Parameters that leave all values but those in `quick` to the slow tests."""
    return [v if v in quick else pytest.param(v, marks=pytest.mark.slow) for v in values]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def described(device):
    """A context in which JAX lowers for a GPU of this kind."""
    kind = jax.sharding.AbstractDevice(device.kind, num_cores=None, platform="gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=kind))


def problem_for(format, m, n, k, *, matrices=1, groups=1, dtype=jnp.bfloat16, **options):
    sizes = {"matrices": matrices, "groups": groups, "m": m, "n": n, "k": k}
    return Problem(format=registry.find(format), dtype=np.dtype(dtype), **sizes, **options)


def weights_like(format, *shape):
    """A QArray `[..., N, K]` of shapes alone."""
    return placeholder(registry.find(format), shape)


def _product(backend, problem, device, config, *operands):
    if backend == "mosaic" and not problem.transposed:
        from qjax.lowering.mosaic import kernel

        params = kernel.plgpu.InterpretGPUParams(detect_races=True, on_race="raise")
        return kernel.multiply(problem, config, *operands, interpret=params)
    return dispatch.load(backend).plan(problem, device, config).run(*operands)


# These programs are large and run once, so LLVM's optimizations would cost more than they save.
_compiled_product = functools.partial(
    jax.jit, static_argnums=(0, 1, 2, 3), compiler_options={"xla_backend_optimization_level": 0}
)(_product)


def simulate(backend, device, x, w, ids=None, config=None, **options):
    """`x @ w.T` by the kernel and config that `device` would get. With ids, x has groups."""
    words = stored_matrices(w)
    matrices, tiles = next(iter(words.values())).shape[:2]
    n, k = w.shape[-2:]
    stored = tiles * TILE, k + -k % w.format.block_size
    groups = np.asarray(x)[np.newaxis] if ids is None else np.asarray(x)
    problem = problem_for(
        w.format,
        groups.shape[1],
        *stored,
        matrices=matrices,
        groups=len(groups),
        dtype=x.dtype,
        **options,
    )
    padding = stored[not problem.transposed] - groups.shape[2]
    groups = np.pad(groups, ((0, 0), (0, 0), (0, padding)))
    config = dispatch.plan(problem, device, backend, config).config
    y = _compiled_product(backend, problem, device, config, groups, np.int32(ids or [0]), words)
    y = np.asarray(y)[..., : k if problem.transposed else n]
    return y[0] if ids is None else y


def intercept_xla(monkeypatch, change):
    """Has the xla backend give `change(config, y)` in place of each product y."""

    def plan(*arguments, original=xla.plan):
        made = original(*arguments)
        return dataclasses.replace(made, run=lambda *args: change(made.config, made.run(*args)))

    monkeypatch.setattr(xla, "plan", plan)
