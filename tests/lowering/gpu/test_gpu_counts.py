"""What default products launch on three described cards, by XLA's HLO and NVIDIA's SASS."""

import functools

import jax
import jax.numpy as jnp
import pytest

import qjax
from benchmarks.support import gpu_counts, hlo
from benchmarks.support.cuda_plugin import compile_for
from benchmarks.support.gpu_counts import CARDS, H100, LATENCY, launches, rows, weights_like
from tests.lowering.gpu.test_gpu_code import needs_ptxas
from tests.support.cross_compile import needs_cuda_plugin

pytestmark = [pytest.mark.slow, pytest.mark.optimized, needs_cuda_plugin, needs_ptxas]

K, LARGEST_CHUNK = 4096, 2**26
each_card = pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
each_format = pytest.mark.parametrize("format", ["q4_0", "q4_k", qjax.formats.affine(4, 128).name])
each_shape = pytest.mark.parametrize("n", [4096, 14336])
in_int8 = functools.partial(qjax.qmatmul, activations="int8")


@each_card
@each_format
@each_shape
@pytest.mark.parametrize("m", [1, 16, 32, 64, 128])
def test_up_to_128_rows(card, format, n, m):
    x, w = rows(m, K), weights_like(format, n, K)
    assert len(launches(card, qjax.qmatmul, x, w)) <= 2
    assert len(launches(card, in_int8, x, w)) <= 3
    kernel = gpu_counts.fused(card, x, w)
    assert kernel.code.local_bytes == 0
    assert kernel.waves <= 1 or kernel.last_wave >= 0.7
    assert m > 32 or kernel.in_flight() >= card.bandwidth * LATENCY


@each_format
@pytest.mark.parametrize("m", [3, 25, 33, 100])
def test_rows_that_fill_no_tile(format, m):
    x, w = rows(m, K), weights_like(format, 14336, K)
    assert len(launches(H100, qjax.qmatmul, x, w)) <= 2
    assert len(launches(H100, in_int8, x, w)) <= 3
    kernel = gpu_counts.fused(H100, x, w)
    assert m > 32 or kernel.in_flight() >= H100.bandwidth * LATENCY


@each_card
@each_format
@each_shape
@pytest.mark.parametrize("is_gradient", [False, True])
def test_many_rows_and_the_gradient(card, format, n, is_gradient):
    m = 2048 if n == K else 512
    function, columns = (gpu_counts.gradient, n) if is_gradient else (qjax.qmatmul, K)
    launched = launches(card, function, rows(m, columns), weights_like(format, n, K))
    assert len(launched) <= 4
    assert not [each.result for each in launched if "f32[" in each.result]
    assert 0 < max(gpu_counts.decoded(launched)) <= LARGEST_CHUNK


@each_card
@each_format
def test_passes_over_an_expert(card, format):
    """Each is decoded once, and each group's GEMM then reads a decoded one."""
    launched, (experts, _, _) = gpu_counts.experts(card, format)
    chunks = gpu_counts.decoded(launched)
    assert 1 + len(chunks) / experts <= 4
    assert 0 < max(chunks) <= LARGEST_CHUNK
    assert not [each for each in launched if each.target == "copy" and "bf16[" in each.result]


def chain(x, ws):
    return functools.reduce(lambda x, w: jnp.tanh(x @ w.T), ws, x).astype(jnp.float32).sum()


def side_by_side(x, ws):
    return [x @ w.T for w in ws]


@pytest.mark.parametrize(
    ("function", "count", "n"),
    [(jax.grad(chain), 8, K), (side_by_side, 4, K), (side_by_side, 1, 65536)],
)
def test_xla_holds_one_chunk_at_a_time(function, count, n):
    m = 256
    compiled = compile_for(H100, function, rows(m, K), [weights_like("q4_0", n, K)] * count)
    activations = 4 * count * m * n
    chunk = 2 * max(gpu_counts.decoded(hlo.launches(compiled)))
    assert chunk <= 2 * LARGEST_CHUNK
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * chunk + activations
