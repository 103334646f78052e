"""What the compiler knows about each family of CPUs: a few sizes and instructions."""

import dataclasses
from collections.abc import Collection


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """A family of CPUs. Where an intrinsic is None, portable vector code stands in for it.

    Attributes:
      features: what LLVM must report of a CPU for it to belong.
      lanes: 32-bit lanes in a vector register.
      registers: how many vector registers there are.
      register_class: their name in inline assembly.
      converts_float16: LLVM turns float16 conversions into instructions, not library calls.
      quad_dot: adds to each int32 the dot product of four codes and four signed bytes.
      signed_codes: `quad_dot` reads the codes as signed too.
      pair_dot: the int16 dot products of two unsigned bytes and two signed ones.
      pair_sum: the int32 dot products of two int16s and two others.
      byte_sign: negates each byte where another is negative.
      byte_lookup: replaces each byte by an entry of a 16-byte table.
    """

    name: str
    features: tuple[str, ...] = ()
    lanes: int = 4
    registers: int = 16
    register_class: str | None = None
    converts_float16: bool = False
    quad_dot: str | None = None
    signed_codes: bool = False
    pair_dot: str | None = None
    pair_sum: str | None = None
    byte_sign: str | None = None
    byte_lookup: str | None = None


PORTABLE = Target(name="portable")

AVX2 = Target(
    name="avx2",
    features=("avx2", "fma", "f16c"),
    lanes=8,
    register_class="x",
    converts_float16=True,
    pair_dot="llvm.x86.avx2.pmadd.ub.sw",
    pair_sum="llvm.x86.avx2.pmadd.wd",
    byte_sign="llvm.x86.avx2.psign.b",
    byte_lookup="llvm.x86.avx2.pshuf.b",
)

AVX_VNNI = dataclasses.replace(
    AVX2,
    name="avx-vnni",
    features=(*AVX2.features, "avxvnni"),
    quad_dot="llvm.x86.avx512.vpdpbusd.256",
)

AVX512 = Target(
    name="avx512",
    features=(*AVX2.features, "avx512f", "avx512bw", "avx512vl"),
    lanes=16,
    registers=32,
    register_class="v",
    converts_float16=True,
    pair_dot="llvm.x86.avx512.pmaddubs.w.512",
    pair_sum="llvm.x86.avx512.pmaddw.d.512",
    byte_lookup="llvm.x86.avx512.pshuf.b.512",
)

AVX512_VNNI = dataclasses.replace(
    AVX512,
    name="avx512-vnni",
    features=(*AVX512.features, "avx512vnni"),
    quad_dot="llvm.x86.avx512.vpdpbusd.512",
)

NEON = Target(
    name="neon",
    features=("neon", "dotprod"),
    registers=32,
    register_class="w",
    converts_float16=True,
    quad_dot="llvm.aarch64.neon.sdot.v4i32.v16i8",
    signed_codes=True,
    byte_lookup="llvm.aarch64.neon.tbl1.v16i8",
)

TARGETS = (AVX512_VNNI, AVX512, AVX_VNNI, AVX2, NEON, PORTABLE)  # The best first.


def best_for(features: Collection[str]) -> Target:
    return next(target for target in TARGETS if set(target.features) <= set(features))
