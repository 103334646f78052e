"""The `gpu` backend's default kernels, as the vendors' own tools see them."""

import functools
import os
import re
import struct
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import qjax
from benchmarks.gpu.sass import instructions_per_weight
from benchmarks.support import sass
from benchmarks.support.cuda_plugin import compile_for
from qjax.formats import registry
from qjax.lowering.backend import Device
from qjax.lowering.gpu import rocm, targets
from tests.support.backends import (
    A100,
    FORMATS,
    H100,
    MI300,
    RADEON,
    RDNA4,
    RTX,
    described,
    needs_linker,
    weights_like,
)
from tests.support.cross_compile import needs_cuda_plugin

pytestmark = pytest.mark.slow

N, K = 14336, 4096
ARCHITECTURES = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
# Rows of x and options, for each kind of kernel at the least and the most that it takes.
CALLS = [
    *((m, {}) for m in (1, 2, 4, 16, 32, 100, 512)),
    *((m, {"activations": "int8"}) for m in (1, 4)),
    *((m, {"precision": "highest"}) for m in (2, 4, 512)),
]
# Sub-scales, a table, and long groups with a minimum each take registers of their own.
IN_FULL = "q4_k", "iq4_nl", "affine4_g128_zero_f16"

needs_ptxas = pytest.mark.skipif(
    not (sass.tool("ptxas") and sass.tool("nvdisasm")),
    reason="needs nvidia-cuda-nvcc and nvidia-cuda-nvdisasm",
)


def share_of(format, values, step):
    """All the values for a format of `IN_FULL`. The others take one in `step`, by turns."""
    return values if format in IN_FULL else values[FORMATS.index(format) % step :: step]


def with_gradient(x, w):
    y, pull_back = jax.vjp(lambda x: qjax.qmatmul(x, w), x)
    return y, pull_back(y)


def kernels(device, format, calls):
    """The file of assembly of each kernel that the calls get, and of the gradient's."""
    products = [(m, functools.partial(qjax.qmatmul, **options)) for m, options in calls]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, QJAX_DUMP_DIR=folder),
        described(device),
    ):
        for m, product in *products, (1, with_gradient):
            operands = jax.ShapeDtypeStruct((m, K), jnp.bfloat16), weights_like(format, N, K)
            jax.jit(product).trace(*operands).lower(lowering_platforms=(device.platform,))
        files = [file for file in Path(folder).iterdir() if file.suffix != ".ll"]
        assert len(files) > len(calls) // 2
        yield from files


def local_bytes(ptx, architecture):
    return sass.assemble(ptx.read_text(), architecture, disassemble=False).local_bytes


@needs_ptxas
@pytest.mark.parametrize("format", FORMATS)
def test_ptxas_needs_no_local_memory(format):
    names = share_of(format, ARCHITECTURES, step=len(ARCHITECTURES))
    for device, own in (A100, set(names) & {"sm_80"}), (H100, set(names) - {"sm_80"}):
        for ptx in kernels(device, format, share_of(format, CALLS, step=4)) if own else ():
            assert {name: local_bytes(ptx, name) for name in own} == dict.fromkeys(own, 0)


@needs_ptxas
def test_spills_are_seen():
    for ptx in kernels(H100, "q4_k", [(32, {})]):
        ptx.write_text(re.sub(r"\)\n(\.\w+ .*\n)*\{", ")\n.maxnreg 32\n{", ptx.read_text()))
        assert local_bytes(ptx, "sm_90") or "dequantize" in ptx.name


# With int8 activations. Neither has integers to multiply at the usual cost: see performance.md.
ABOVE_TWO = {"nvfp4": 2.1, "f16": 2.7}
# These have no integer product, or divide each scale.
ABOVE_TWO |= {"nf4": 3.1, "nvfp4_divided": 3.2, "fp8_e4m3": 3, "fp8_e4m3_g128": 3}
ABOVE_TWO |= {"nvfp4_multiplied": 2.2, "mxfp8": 3, "fp8_e5m2": 3.7}
missed = pytest.mark.xfail(strict=True, reason="the loop's prefetches take it 1% over its limit")
MISSED = ("nvfp4", "int8"), ("f16", "int8"), ("nf4", "int8")


@needs_ptxas
@pytest.mark.parametrize(
    ("name", "activations"),
    [
        pytest.param(name, mode, marks=[missed] * ((name, mode) in MISSED))
        for name in FORMATS
        for mode in (None, "int8")
        if registry.find(name).row_bytes(K) >= K / 2
    ],
)
def test_instructions_for_each_weight_of_four_bits_or_more(name, activations):
    through_a_table = isinstance(registry.find(name).levels, tuple)
    usual = 2 if activations else 4 if through_a_table else 3
    assert 0.4 < instructions_per_weight(name, activations) <= max(usual, ABOVE_TWO.get(name, 0))


@pytest.mark.optimized
@needs_cuda_plugin
@pytest.mark.parametrize("device", [A100, H100, RTX], ids=lambda device: device.kind)
@pytest.mark.parametrize(("format", "m"), [("q4_0", 1), ("q4_k", 16), ("iq2_xs", 2048)])
def test_xla_compiles_a_product_and_its_gradient_around_the_kernels(device, format, m):
    operands = jax.ShapeDtypeStruct((m, K), jnp.bfloat16), weights_like(format, N, K)
    compiled = compile_for(device, with_gradient, *operands)
    assert compiled.as_text().count('custom_call_target="qjax_launch"') == 2
    if m < 2048:
        forward = compile_for(device, qjax.qmatmul, *operands)
        assert forward.memory_analysis().temp_size_in_bytes < 0.05 * 2 * N * K
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * (2**26 + m * (N + K))


def check_amd(device, format, calls):
    """Lowering has linked each kernel too, which is checked here as the launch gets it."""
    linked = []

    def recorded(kernel, link=rocm.code_object):
        linked.append(link(kernel))
        return linked[-1]

    with mock.patch.object(rocm, "code_object", recorded):
        for file in kernels(device, format, calls):
            assembly = file.read_text()
            assert f"amdgcn-amd-amdhsa--{device.kind}" in assembly
            assert re.search(r"\.private_segment_fixed_size: +0\n", assembly)
            assert not re.search(r"(scratch|flat)_(load|store)|hidden_", assembly)
            assert any(f"{file.stem}.kd".encode() in code for code in linked)
    shared_object_for_amd = (3, 224)
    assert {struct.unpack_from("<HH", code, 16) for code in linked} == {shared_object_for_amd}


@needs_linker
@pytest.mark.parametrize(
    ("device", "format"),
    [
        (device, format)
        for format in FORMATS
        for device in share_of(format, [MI300, RADEON, RDNA4], step=3)
    ],
    ids=lambda value: getattr(value, "kind", value),
)
def test_amd_needs_no_scratch_memory(device, format):
    check_amd(device, format, share_of(format, CALLS, step=3))


@needs_linker
@pytest.mark.parametrize("name", targets._AMD_CARDS)
def test_every_amd_card_has_the_instructions_of_its_table(name):
    check_amd(Device("rocm", name), "iq4_nl", [(1, {}), (9, {}), (1, {"activations": "int8"})])


@needs_linker
@pytest.mark.parametrize(
    ("device", "instruction"),
    [(MI300, "v_mfma_f32"), (RADEON, "v_wmma_f32"), (RDNA4, "v_wmma_f32")],
)
@pytest.mark.parametrize("m", [16, 128])
def test_amd_multiplies_on_its_matrix_units_in_one_kernel(device, instruction, m):
    (file,) = [f.read_text() for f in kernels(device, "q4_0", [(m, {})]) if f"m{m}_" in f.name]
    assert instruction in file
