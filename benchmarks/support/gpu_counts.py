"""Counts of what a product does on an NVIDIA card that is not there."""

import functools
import math
import re
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

import qjax
from benchmarks.support import hlo, sass
from benchmarks.support.cuda_plugin import compile_for
from qjax.lowering import gpu

LATENCY = 400e-9  # Of a card's memory, in seconds.


class Card(NamedTuple):
    """From NVIDIA's specifications.

    Attributes:
      cores: multiprocessors, each with 65,536 registers and four schedulers.
      bandwidth: bytes a second.
      flops: a second, of dense bfloat16 with float32 sums.
      mma_share: of those, what `mma.sync` reaches. Hopper's figure is by Luo et al., 2024.
      threads, programs, shared_bytes: the most on one multiprocessor.
    """

    name: str
    kind: str
    architecture: str
    cores: int
    clock: float
    bandwidth: float
    flops: float
    mma_share: float
    threads: int
    programs: int
    shared_bytes: int


# fmt: off
H100 = Card("H100", "NVIDIA H100 80GB HBM3", "sm_90",
            132, 1.83e9, 3.35e12, 989e12, 0.62, 2048, 32, 228 << 10)
A100 = Card("A100", "NVIDIA A100-SXM4-80GB", "sm_80",
            108, 1.41e9, 2.04e12, 312e12, 1, 2048, 32, 164 << 10)
RTX_4090 = Card("RTX 4090", "NVIDIA GeForce RTX 4090", "sm_89",
                128, 2.52e9, 1.01e12, 165e12, 1, 1536, 24, 100 << 10)
# fmt: on
CARDS = H100, A100, RTX_4090


def weights_like(format, *shape):
    dense = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    return jax.eval_shape(functools.partial(qjax.quantize, format=format), dense)


def rows(m, k):
    return jax.ShapeDtypeStruct((m, k), jnp.bfloat16)


def bytes_of(w):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(w))


def gradient(dy, w):
    """That of x alone, with no forward product."""
    x = jax.ShapeDtypeStruct((len(dy), w.shape[1]), dy.dtype)
    return jax.linear_transpose(lambda x: qjax.qmatmul(x, w), x)(dy)[0]


def launches(card, function, *arguments):
    with qjax.options(tuning=False):
        return hlo.launches(compile_for(card, function, *arguments))


def kernels(kind, function, *arguments):
    """Those of qjax's that `function` launches on such a card."""
    made, card = [], jax.sharding.AbstractDevice(kind, None, "gpu")

    def record(*operands, make=gpu.kernel_of):
        made.append(make(*operands))
        return made[-1]

    with (
        mock.patch.object(gpu, "kernel_of", record),
        mock.patch.object(gpu, "_compiled", {}),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)),
        qjax.options(tuning=False),
    ):
        jax.jit(lambda *a: function(*a)).trace(*arguments).lower(lowering_platforms=("cuda",))
    return [kernel for kernel in made if not kernel.name.startswith("trial")]


class Fused(NamedTuple):
    """The kernel of the `fused` algorithm, on a card.

    Attributes:
      resident: programs that fit a multiprocessor together.
      iterations: of a thread's loop.
      weights: the QArray, whose leaves are the kernel's first parameters.
    """

    card: Card
    programs: int
    threads: int
    resident: int
    code: sass.Code
    iterations: int
    weights: qjax.QArray

    @property
    def waves(self):
        return self.programs / (self.card.cores * self.resident)

    @property
    def last_wave(self):
        """How full it is."""
        return self.waves % 1 or 1

    @property
    def executed(self):
        return self.code.executed(self.iterations)

    def in_flight(self, prefetch=True):
        """Bytes of weights that the card has asked for in a round trip to memory, on average."""
        leaves = range(len(jax.tree.leaves(self.weights)))
        round_trips = self.code.round_trips(self.iterations, leaves, prefetch)
        return bytes_of(self.weights) / (math.ceil(self.waves) * round_trips)


def _resident(card, code, threads):
    warps = math.ceil(threads / 32)
    # Each scheduler has a quarter of the registers, and a thread gets them in eights.
    by_registers = 4 * (512 // (8 * math.ceil(code.registers / 8))) // warps
    by_memory = card.shared_bytes // (code.shared_bytes + 1024)
    return min(by_registers, by_memory, card.threads // (32 * warps), card.programs)


def _iterations(kernel, code):
    """Of the loop that multiplies. The IR gives the count, if ptxas has not unrolled it."""
    if not code.loop:
        return 0
    (body, count), *_ = re.findall(r"(?s)phi i64(.*?)icmp eq i64 %\S+\.next, (\d+)", kernel.ir)
    texts = [code.instructions[number].text for number in code.loop]
    for in_ir, in_sass in ("call {float", "HMMA"), ("call i32 @llvm.nvvm.idp4a", "IDP"):
        assert body.count(in_ir) == sum(text.startswith(in_sass) for text in texts)
    return int(count)


def fused(card, x, w, **options):
    (kernel,) = kernels(card.kind, functools.partial(qjax.qmatmul, **options), x, w)
    code = sass.assemble(kernel.machine.assembly(kernel.ir), card.architecture)
    sizes = kernel.programs, kernel.threads, _resident(card, code, kernel.threads)
    return Fused(card, *sizes, code, _iterations(kernel, code), w)


def experts(card, format, tokens=2048):
    """The launches of Mixtral's up projection, and the shape of its experts."""
    shape = _, _, k = 8, 14336, 4096
    x, ids = rows(tokens, k), jax.ShapeDtypeStruct((tokens, 2), jnp.int32)
    return launches(card, qjax.gather_qmatmul, x, weights_like(format, *shape), ids), shape


def decoded(launched):
    """The weights in each chunk that `launched` decodes."""
    chunks = [each for each in launched if 'name = "dequantize_' in each.text]
    return [
        math.prod(map(int, re.search(r"\[(.*?)\]", each.result)[1].split(","))) for each in chunks
    ]


def group_size(launched, n):
    """The rows of the dense GEMM that follows a chunk's decode."""
    after = launched[next(i for i, each in enumerate(launched) if decoded([each])) :]
    return int(
        next(filter(None, (re.match(rf"\(?\w+\[(\d+),{n}\]", e.result) for e in after[1:])))[1]
    )
