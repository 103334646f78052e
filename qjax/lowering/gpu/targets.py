"""The compiler's table for each family of GPUs, and what starting a kernel there takes."""

import dataclasses
from typing import NamedTuple

from qjax.lowering.compiler.machine import Machine
from qjax.lowering.compiler.target import AddressSpaces, Float8Pair, Permute, Target, TensorCore


class Vendor(NamedTuple):
    """How a vendor's kernels are declared.

    Attributes:
      convention: a kernel's calling convention.
      attributes: a kernel's, for programs of `{threads}` threads.
      occupancy: more of them, which leave registers for just so many `{programs}` on a
        multiprocessor, or `{warps}` on each quarter of it. A thread spends its own on early loads.
      program_id, thread_id: calls that give a thread its place.
      barrier: lets a program's threads see what the others have stored in shared memory.
      preamble: what each module must say.
      suffix: of a file of assembly.
    """

    triple: str
    convention: str
    attributes: str
    occupancy: str
    program_id: str
    thread_id: str
    barrier: str
    preamble: str
    suffix: str


NVIDIA = Vendor(
    triple="nvptx64-nvidia-cuda",
    convention="ptx_kernel",
    attributes="",  # Given a bound on the threads, ptxas spills to fit one more program on a core.
    occupancy='"nvvm.maxntid"="{threads}" "nvvm.minctasm"="{programs}"',
    program_id="i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()",
    thread_id="i32 @llvm.nvvm.read.ptx.sreg.tid.x()",
    barrier="call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)",
    preamble="",
    suffix=".ptx",
)

AMD = Vendor(
    triple="amdgcn-amd-amdhsa",
    convention="amdgpu_kernel",
    # It asks for no hidden parameters, which not every system can supply, and keeps the matrix
    # unit's accumulators in ordinary registers.
    attributes='"amdgpu-flat-work-group-size"="{threads},{threads}" "amdgpu-no-implicitarg-ptr" '
    '"amdgpu-agpr-alloc"="0"',
    # With fewer as the most, LLVM would fill every register, and at times a few more.
    occupancy='"amdgpu-waves-per-eu"="{warps},8"',
    program_id="i32 @llvm.amdgcn.workgroup.id.x()",
    thread_id="i32 @llvm.amdgcn.workitem.id.x()",
    barrier='fence syncscope("workgroup") release\ncall void @llvm.amdgcn.s.barrier()\n'
    'fence syncscope("workgroup") acquire',
    # The version of code objects that even an old ld.lld links.
    preamble='!llvm.module.flags = !{!0}\n!0 = !{i32 1, !"amdhsa_code_object_version", i32 400}',
    suffix=".s",
)

_ANY_GPU = Target(
    name="gpu",
    lanes=1,
    registers=128,
    alignment=16,  # XLA's promise for a parameter.
    # Constant memory would serve a table to one lane at a time.
    spaces=AddressSpaces(operands=1, tables=1, shared=3),
    has_stack=False,
    has_math_library=False,
    converts_float16=True,
    converts_bfloat16=True,
)

AMPERE = dataclasses.replace(
    _ANY_GPU,
    name="NVIDIA",
    word_dot="i32 @llvm.nvvm.idp4a.u.s(i32 {codes}, i32 {x}, i32 {acc})",
    hidden_zero="i32 @llvm.nvvm.read.ptx.sreg.tid.y()",
    # A branch around the intrinsic would keep the loads after it from starting early.
    prefetch='void asm sideeffect "@$0 prefetch.global.L2 [$1];", "b,l"(i1 {wanted}, {pointer}) '
    "memory(inaccessiblemem: readwrite)",
    permute=Permute("i32 @llvm.nvvm.prmt(i32 {low}, i32 {high}, i32 {selectors})", selector_bits=4),
    tensor_core=TensorCore(
        "{{float, float, float, float}} @llvm.nvvm.mma.m16n8k16.row.col.bf16("
        "i32 {w[0][0]}, i32 {w[1][0]}, i32 {w[0][1]}, i32 {w[1][1]}, i32 {x[0][0]}, i32 {x[0][1]}, "
        "float {acc[0][0]}, float {acc[0][1]}, float {acc[1][0]}, float {acc[1][1]})",
        x_rows=2,
        w_rows=2,
        group_lanes=4,
        spacing=1,
    ),
)

ADA = dataclasses.replace(
    AMPERE, float8_pair=Float8Pair("<2 x half> @llvm.nvvm.e4m3x2.to.f16x2.rn(i16 {half})", "half")
)

RDNA1 = dataclasses.replace(
    _ANY_GPU,
    name="AMD",
    spaces=_ANY_GPU.spaces._replace(stack=5),
    permute=Permute(
        "i32 @llvm.amdgcn.perm(i32 {high}, i32 {low}, i32 {selectors})", selector_bits=8
    ),
)

RDNA2 = CDNA1 = dataclasses.replace(
    RDNA1,
    word_dot="i32 @llvm.amdgcn.sdot4(i32 {codes}, i32 {x}, i32 {acc}, i1 0)",
    signed_codes=True,
)

RDNA3 = dataclasses.replace(
    RDNA1,
    word_dot="i32 @llvm.amdgcn.sudot4(i1 0, i32 {codes}, i1 1, i32 {x}, i32 {acc}, i1 0)",
    tensor_core=TensorCore(
        "<8 x float> @llvm.amdgcn.wmma.f32.16x16x16.bf16.v8f32.v16i16({x}, {w}, {acc})",
        x_rows=8,
        w_rows=1,
        group_lanes=2,
        spacing=16,
        takes_vectors=True,
        replicated=True,
    ),
)

# CDNA 3 has it too, but for another float, in which the bits of -0 are a NaN.
_AMD_FLOAT8 = Float8Pair("<2 x float> @llvm.amdgcn.cvt.pk.f32.fp8(i32 {word}, i1 {upper})", "float")

RDNA4 = dataclasses.replace(
    RDNA3,
    float8_pair=_AMD_FLOAT8,
    tensor_core=TensorCore(
        "<8 x float> @llvm.amdgcn.wmma.f32.16x16x16.bf16.v8f32.v8i16({x}, {w}, {acc})",
        x_rows=8,
        w_rows=1,
        group_lanes=2,
        spacing=16,
        takes_vectors=True,
    ),
)

CDNA2 = dataclasses.replace(
    CDNA1,
    tensor_core=TensorCore(
        "<4 x float> @llvm.amdgcn.mfma.f32.16x16x16bf16.1k({x}, {w}, {acc}, i32 0, i32 0, i32 0)",
        x_rows=4,
        w_rows=1,
        group_lanes=4,
        spacing=16,
        takes_vectors=True,
    ),
)

CDNA4 = dataclasses.replace(CDNA2, float8_pair=_AMD_FLOAT8)


@dataclasses.dataclass(frozen=True)
class Card:
    """A GPU that code can be made for.

    Attributes:
      processor: LLVM's name for it.
      subgroup_sizes: those that it has, the usual one first.
      warps: the subgroups in a program that leave each thread as many registers as it can name.
      float_tile: the most float32s of x that a block of weights can meet without spills.
      features: LLVM's, beyond an NVIDIA processor's own.
    """

    vendor: Vendor
    processor: str
    target: Target
    subgroup_sizes: tuple[int, ...]
    warps: int = 8
    float_tile: int = 1024
    features: str = ""

    def warps_with(self, num_stages: int) -> int:
        """Those on a multiprocessor. With one stage, a thread has half of the registers."""
        return self.warps * (1 if num_stages > 1 else 2)

    def machine(self, subgroup_size: int) -> Machine:
        features = f"+wavefrontsize{subgroup_size}" if self.vendor is AMD else self.features
        return Machine(
            self.vendor.triple, self.processor, features, self.target, False, self.vendor.suffix
        )


# By the least capability. PTX serves all later cards too: their driver compiles it.
_NVIDIA_CARDS = {
    89: Card(NVIDIA, "sm_89", ADA, (32,), features="+ptx81"),
    80: Card(NVIDIA, "sm_80", AMPERE, (32,)),
}
_AMD_CARDS = {
    f"gfx{number}": Card(AMD, f"gfx{number}", target, subgroup_sizes, *sizes)
    for numbers, target, subgroup_sizes, sizes in (
        ("908", CDNA1, (64,), (4, 1024)),
        ("90a 942", CDNA2, (64,), (8, 1024)),
        ("950", CDNA4, (64,), (8, 1024)),
        ("1010 1011 1012 1013", RDNA1, (32, 64), (8, 512)),
        ("1030 1031 1032 1033 1034 1035 1036", RDNA2, (32, 64), (8, 512)),
        # These have 64 too, but WMMA is laid out otherwise there, and LLVM can abort on gfx11.
        ("1100 1101 1102 1103 1150 1151 1152 1153", RDNA3, (32,), (8, 512)),
        ("1200 1201", RDNA4, (32,), (8, 512)),
    )
    for number in numbers.split()
}


def card_for(*architectures: str) -> Card | None:
    """The one whose code runs on all of these, such as "sm_90" or "gfx942", if there is one."""
    if all(name.startswith("sm_") for name in architectures):
        oldest = min(int(name.removeprefix("sm_")) for name in architectures)
        return next((card for least, card in _NVIDIA_CARDS.items() if oldest >= least), None)
    return _AMD_CARDS.get(architectures[0]) if len(set(architectures)) == 1 else None
