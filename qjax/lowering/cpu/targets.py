"""The compiler's table for each family of CPUs."""

import dataclasses
from collections.abc import Collection

from qjax.lowering.compiler.target import Target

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
    pair_add="llvm.x86.avx512.vpdpwssd.256",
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
    word_lookup="llvm.x86.avx512.vpermi2var.d.512",
    float_lookup="llvm.x86.avx512.permvar.sf.512",
)

AVX512_VNNI = dataclasses.replace(
    AVX512,
    name="avx512-vnni",
    features=(*AVX512.features, "avx512vnni"),
    quad_dot="llvm.x86.avx512.vpdpbusd.512",
    pair_add="llvm.x86.avx512.vpdpwssd.512",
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
