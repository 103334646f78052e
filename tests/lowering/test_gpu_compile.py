"""The triton, mosaic and xla backends, compiled to machine code for GPUs that are not there."""

import functools

import jax
import jax.numpy as jnp
import pytest

import qjax
from tests.backends import (
    A100,
    FORMATS,
    H100,
    MI300,
    RADEON,
    RTX,
    needs_mosaic,
    needs_triton,
    weights_like,
)
from tests.cross_compile import for_amd, for_nvidia, needs_cuda_plugin, needs_triton_wheel

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The Pallas Triton backend")]

N = K = 4096
DENSE_BYTES = 2 * N * K  # In bfloat16.
COMMON = ["q4_0", "q5_0", "q4_k", "q6_k"]
TARGETS = {
    H100: ("sm_90a", "wgmma.mma_async"),
    A100: ("sm_80", "mma.sync"),
    RTX: ("sm_120", "mma.sync"),
}


@pytest.fixture
def _triton():
    with qjax.options(backend="triton"):
        yield


def operands(format, m):
    return jax.ShapeDtypeStruct((m, K), jnp.bfloat16), weights_like(format, N, K)


def check_nvidia(device, format, m, **options):
    code = for_nvidia(device, functools.partial(qjax.qmatmul, **options), *operands(format, m))
    target, matrix_instruction = TARGETS[device]
    assert f".target {target}" in code.assembly
    assert matrix_instruction in code.assembly
    assert code.spilled == 0
    assert m > 1 or code.temporaries < 0.05 * DENSE_BYTES
    return code


@needs_cuda_plugin
@needs_triton
@pytest.mark.usefixtures("_triton")
class TestTritonOnNvidia:
    @pytest.mark.parametrize("m", [1, 2048])
    @pytest.mark.parametrize("format", FORMATS)
    def test_every_format_for_hopper(self, format, m):
        assert f"qmatmul_{format}" in check_nvidia(H100, format, m).assembly

    @pytest.mark.parametrize("m", [16, 32, 64])
    def test_the_tiles_in_between(self, m):
        check_nvidia(H100, "q6_k", m)

    @pytest.mark.parametrize("m", [1, 2048])
    @pytest.mark.parametrize("format", COMMON)
    def test_ampere(self, format, m):
        check_nvidia(A100, format, m)

    @pytest.mark.parametrize("m", [16, 2048])
    def test_a_card_with_little_shared_memory(self, m):
        check_nvidia(RTX, "q4_k", m)

    def test_highest_precision_keeps_off_the_matrix_unit(self):
        product = functools.partial(qjax.qmatmul, precision="highest")
        code = for_nvidia(H100, product, *operands("q4_k", 64))
        assert "qmatmul_q4_k" in code.assembly and "mma" not in code.assembly
        assert code.spilled == 0

    def test_the_gradient_of_a_view_of_ragged_weights(self):
        def gradient(x, stack, i):
            return jax.grad(lambda x: jnp.sum(qjax.qmatmul(x, stack[i]) ** 2))(x)

        x, i = jax.ShapeDtypeStruct((300, 576), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
        code = for_nvidia(H100, gradient, x, weights_like("q5_0", 3, 32008, 576), i)
        assert code.assembly.count(".entry qmatmul_q5_0") == 2
        assert code.spilled == 0

    def test_spills_are_seen(self):
        config = qjax.Config(block_m=256, block_n=128, block_k=64, num_warps=4, num_stages=1)
        product = functools.partial(qjax.qmatmul, config=config)
        assert for_nvidia(H100, product, *operands("q4_0", 256)).spilled > 0


@needs_cuda_plugin
@needs_mosaic
@pytest.mark.parametrize(
    ("format", "m"),
    [*((format, 1) for format in ["q4_0", "q8_0", "q4_k", "q6_k"]), ("q6_k", 2048), ("int4", 16)],
)
def test_mosaic(format, m):
    assert "cp.async.bulk.tensor" in check_nvidia(H100, format, m, backend="mosaic").assembly


@needs_cuda_plugin
@pytest.mark.parametrize("format", [*COMMON, "iq2_xs"])
def test_xla_stores_nothing_but_its_partial_sums(format):
    code = for_nvidia(H100, functools.partial(qjax.qmatmul, backend="xla"), *operands(format, 1))
    assert code.temporaries < 33 * 4 * N


@needs_triton_wheel
@pytest.mark.usefixtures("_triton")
@needs_triton
@pytest.mark.parametrize(
    ("device", "wave_size", "instruction"),
    [(MI300, 64, "v_mfma"), (RADEON, 32, "v_wmma")],
    ids=["gfx942", "gfx1100"],
)
@pytest.mark.parametrize(("format", "m"), [*((format, 16) for format in COMMON), ("q6_k", 2048)])
def test_triton_on_amd(format, m, device, wave_size, instruction):
    code = for_amd(device, wave_size, qjax.qmatmul, *operands(format, m))
    assert instruction in code.assembly
    assert code.spilled == 0
    assert code.shared_memory <= 64 << 10
