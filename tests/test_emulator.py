"""The emulator, on code that compilers wrote from sources whose meaning is plain.

PTX written for the purpose could only confirm its author's reading of the manuals, so it serves
just for the guards and for the emulator's own conventions.
"""

import ctypes
import functools
import re
import runpy
import shutil
import subprocess
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest
from ml_dtypes import bfloat16

from benchmarks.support.cuda_plugin import file_of
from tests.support.cross_compile import needs_triton_wheel
from tests.support.emulator import EmulationError, amd_as_ptx, run
from tests.support.emulator.amd import compile_ir

_NVCC = file_of("nvidia-cuda-nvcc", "nvcc")
needs_nvcc = pytest.mark.skipif(
    not (_NVCC and shutil.which("g++")), reason="needs nvidia-cuda-nvcc and g++"
)

_EDGES = np.uint32(
    [
        *(0, 1, 2, 7, 31, 32, 33, 0x80, 0xFF, 0x7FFF, 0x8000, 0xFFFF),
        *(0x7FFF_FFFF, 0xFFFF_FFFF, 0x8080_8080, 0x7F7F_7F7F),
        *np.float32([-0.0, 0.5, 1, -1.5, 2.5, 65520, 2**31, -(2**31), 2**32]).view(np.uint32),
        *np.float32([1 + 2**-8, 1 + 2**-11, 2**-126, 3.4e38]).view(np.uint32),
        *np.float32([np.inf, -np.inf, np.nan]).view(np.uint32),
    ]
)


def _words():
    """Three rows of operands: every pair of edge cases, random bits, and floats of like size."""
    rng = np.random.default_rng(0)
    pairs = np.reshape(np.meshgrid(_EDGES, _EDGES), (2, -1))
    edges = np.vstack([pairs, rng.choice(_EDGES, pairs.shape[1])])
    floats = (100 * rng.standard_normal((3, 512), np.float32)).view(np.uint32)
    return np.hstack([edges, rng.integers(0, 2**32, (3, 512), np.uint32), floats])


def _bytes(words, dtype):
    return words.view(dtype).reshape(-1, 4).astype(np.int32)


def _map(ptx, words):
    """Runs a kernel that takes three arrays of words and fills a fourth."""
    result = np.zeros_like(words[0])
    run(ptx, len(result) // 32, 32, [*words, result])
    return result


# LLVM chooses the instructions, and the same IR on this CPU gives the answers.

_NVIDIA = ("ptx_kernel", "llvm.nvvm.read.ptx.sreg.ctaid.x", "llvm.nvvm.read.ptx.sreg.tid.x")
_AMD = ("amdgpu_kernel", "llvm.amdgcn.workgroup.id.x", "llvm.amdgcn.workitem.id.x")
_TABLE = "@table = private addrspace(1) constant [4 x i16] [i16 -7, i16 300, i16 9, i16 0], align 2"


def _function(body):
    """IR from the words %a, %b and %c to the word %r. A semicolon in `body` ends a line."""
    views = [
        f"%{name}.{suffix} = {conversion.format(f'i32 %{name}')}"
        for name in "abc"
        for suffix, conversion in {
            "f": "bitcast {} to float",
            "bytes": "bitcast {} to <4 x i8>",
            "i16": "trunc {} to i16",
            "s64": "sext {} to i64",
            "u64": "zext {} to i64",
        }.items()
    ]
    lines = "\n".join([*views, *body.split(";"), "ret i32 %r"])
    return f"{_TABLE}\ndefine i32 @f(i32 %a, i32 %b, i32 %c) {{\n{lines}\n}}\n"


def _mapping_kernel(body, vendor):
    convention, block, thread = vendor
    return f"""{_function(body).replace("define", "define internal")}
        define {convention} void @k(ptr addrspace(1) noalias %as, ptr addrspace(1) noalias %bs,
                                    ptr addrspace(1) noalias %cs, ptr addrspace(1) noalias %rs)
                                    "amdgpu-flat-work-group-size"="32,32" {{
          %block = call i32 @{block}()
          %thread = call i32 @{thread}()
          %first = mul i32 %block, 32
          %i = add i32 %first, %thread
          %a.at = getelementptr i32, ptr addrspace(1) %as, i32 %i
          %b.at = getelementptr i32, ptr addrspace(1) %bs, i32 %i
          %c.at = getelementptr i32, ptr addrspace(1) %cs, i32 %i
          %r.at = getelementptr i32, ptr addrspace(1) %rs, i32 %i
          %a = load i32, ptr addrspace(1) %a.at
          %b = load i32, ptr addrspace(1) %b.at
          %c = load i32, ptr addrspace(1) %c.at
          %r = call i32 @f(i32 %a, i32 %b, i32 %c) alwaysinline
          store i32 %r, ptr addrspace(1) %r.at
          ret void
        }}"""


def _nvptx(body):
    return compile_ir(_mapping_kernel(body, _NVIDIA), "nvptx64-nvidia-cuda", "sm_80")


def _on_this_cpu(body, words):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    with llvm.create_mcjit_compiler(llvm.parse_assembly(_function(body)), machine) as engine:
        engine.finalize_object()
        function = ctypes.CFUNCTYPE(*[ctypes.c_uint32] * 4)(engine.get_function_address("f"))
        return np.uint32([function(*operands) for operands in words.T.tolist()])


def _float(expression):
    return f"%x = {expression}; %r = bitcast float %x to i32"


def _high_word(product):
    return f"{product}; %high = lshr i64 %p, 32; %r = trunc i64 %high to i32"


_DIVISOR = "%even = and i32 %b, -2; %d = or i32 %even, 2"  # Neither 0 nor -1.
_COUNT = "%n = and i32 %b, 31"
_LOOP = """
    %iterations = and i32 %a, 15; br label %loop;
    loop:; %i = phi i32 [0, %0], [%next, %join]; %x = phi i32 [%b, %0], [%r, %join];
    %odd = trunc i32 %x to i1; br i1 %odd, label %divide, label %join;
    divide:; %d = or i32 %i, 3; %q = udiv i32 %x, %d; br label %join;
    join:; %y = phi i32 [%q, %divide], [%x, %loop]; %r = add i32 %y, %c; %next = add i32 %i, 1;
    %again = icmp ult i32 %i, %iterations; br i1 %again, label %loop, label %done;
    done:"""
_LOOK_UP = """
    %i = and i32 %a, 3; %generic = addrspacecast ptr addrspace(1) @table to ptr;
    %at = getelementptr i16, ptr %generic, i32 %i; %x = load i16, ptr %at;
    %r = sext i16 %x to i32"""
_STACK = """
    %own = alloca [2 x i32], addrspace(5); %first = addrspacecast ptr addrspace(5) %own to ptr;
    %second = getelementptr i32, ptr %first, i32 1; store i32 %b, ptr %first;
    store i32 %c, ptr %second; %i = and i32 %a, 1; %at = getelementptr i32, ptr %first, i32 %i;
    %r = load i32, ptr %at"""

_INTEGER_CASES = {
    "mad.lo.s32": "%p = mul i32 %a, %b; %r = add i32 %p, %c",
    "mul.hi.s32": "%r = sdiv i32 %a, 7",
    "mul.hi.u32": "%r = udiv i32 %a, 7",
    "mul.hi.u64": _high_word("%x = mul i64 %a.u64, %b.u64; %p = udiv i64 %x, 7"),
    "mul.wide.s32": _high_word("%x = mul i64 %a.s64, %b.s64; %p = add i64 %x, %c.u64"),
    "div.s32": f"{_DIVISOR}; %r = sdiv i32 %a, %d",
    "div.u32": f"{_DIVISOR}; %r = udiv i32 %a, %d",
    "rem.s32": f"{_DIVISOR}; %r = srem i32 %a, %d",
    "abs.s32": "%r = call i32 @llvm.abs(i32 %a, i1 false)",
    "min.s16": "%x = call i16 @llvm.smin(i16 %a.i16, i16 %b.i16); %r = sext i16 %x to i32",
    "max.u32": "%r = call i32 @llvm.umax(i32 %a, i32 %b)",
    "shl.b32": f"{_COUNT}; %r = shl i32 %a, %n",
    "shr.s32": f"{_COUNT}; %r = ashr i32 %a, %n",
    "shf.l.wrap.b32": "%r = call i32 @llvm.fshl(i32 %a, i32 %b, i32 %c)",
    "shf.r.wrap.b32": "%r = call i32 @llvm.fshr(i32 %a, i32 %b, i32 %c)",
    "bfe.u32": "%x = lshr i32 %a, 5; %r = and i32 %x, 63",
    "bfe.s32": "%x = shl i32 %a, 9; %r = ashr i32 %x, 26",
    "popc.b32": "%r = call i32 @llvm.ctpop(i32 %a)",
    "clz.b32": "%r = call i32 @llvm.ctlz(i32 %a, i1 false)",
    "brev.b32": "%r = call i32 @llvm.bitreverse(i32 %a)",
    "setp.lt.s32": "%p = icmp slt i32 %a, %b; %r = select i1 %p, i32 %c, i32 5",
    "setp.lt.u32": "%p = icmp ult i32 %a, %b; %r = select i1 %p, i32 %c, i32 5",
    "prmt.b32": """
        %x = shufflevector <4 x i8> %a.bytes, <4 x i8> %b.bytes,
                           <4 x i32> <i32 6, i32 0, i32 3, i32 5>;
        %r = bitcast <4 x i8> %x to i32""",
    # LLVM extends the sign of a byte with prmt's sign-replicating selectors.
    "0xaaa2": """
        %x = sext <4 x i8> %a.bytes to <4 x i32>; %y = sext <4 x i8> %b.bytes to <4 x i32>;
        %p = mul <4 x i32> %x, %y; %r = call i32 @llvm.vector.reduce.add(<4 x i32> %p)""",
    "cvt.rzi.s32.f32": "%r = call i32 @llvm.fptosi.sat.i32.f32(float %a.f)",
    "cvt.rzi.u32.f32": "%r = call i32 @llvm.fptoui.sat.i32.f32(float %a.f)",
    "bra": _LOOP,
    "ld.global.nc": _LOOK_UP,
    "ld.local": _STACK,
    **{
        f"setp.{ptx}.f32": f"%p = fcmp {ir} float %a.f, %b.f; %r = select i1 %p, i32 %c, i32 5"
        for ptx, ir in {
            **{name: f"o{name}" for name in ("eq", "lt", "gt")},
            **{f"{name}u": f"u{name}" for name in ("eq", "lt", "gt")},
            "nan": "uno",
        }.items()
    },
}
_FLOAT_CASES = {
    "add.rn.f32": "fadd float %a.f, %b.f",
    "mul.rn.f32": "fmul float %a.f, %b.f",
    "div.rn.f32": "fdiv float %a.f, %b.f",
    "neg.f32": "fneg float %a.f",
    "fma.rn.f32": "call float @llvm.fma(float %a.f, float %b.f, float %c.f)",
    "sqrt.rn.f32": "call float @llvm.sqrt(float %a.f)",
    "copysign.f32": "call float @llvm.copysign(float %a.f, float %b.f)",
    "min.NaN.f32": "call float @llvm.minimum(float %a.f, float %b.f)",
    "max.f32": "call float @llvm.maximumnum(float %a.f, float %b.f)",
    "cvt.rni.f32.f32": "call float @llvm.roundeven(float %a.f)",
    "cvt.rmi.f32.f32": "call float @llvm.floor(float %a.f)",
    "cvt.rn.f32.s32": "sitofp i32 %a to float",
    "cvt.rn.f32.u32": "uitofp i32 %a to float",
}


@pytest.mark.parametrize(("instruction", "body"), _INTEGER_CASES.items(), ids=_INTEGER_CASES)
def test_integer_results_match_the_cpus(instruction, body):
    ptx, words = _nvptx(body), _words()
    assert instruction in ptx
    np.testing.assert_array_equal(_map(ptx, words), _on_this_cpu(body, words))


def _assert_same_floats(got, want):
    """Bit for bit, but for which NaN it is."""
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(*(np.signbit(each[~np.isnan(want)]) for each in (got, want)))


@pytest.mark.parametrize(("instruction", "expression"), _FLOAT_CASES.items(), ids=_FLOAT_CASES)
def test_float_results_match_the_cpus(instruction, expression):
    ptx, words = _nvptx(_float(expression)), _words()
    assert instruction in ptx
    want = _on_this_cpu(_float(expression), words)
    _assert_same_floats(_map(ptx, words).view(np.float32), want.view(np.float32))


def test_fma_rounds_once():
    """The product is just short of a tie, and a sum in float64 would make it one."""
    words = np.float32([[1 + 2**-23], [2**-24 - 2**-47], [1 + 2**-23]]).repeat(32, 1).view("u4")
    got = _map(_nvptx(_float(_FLOAT_CASES["fma.rn.f32"])), words)
    np.testing.assert_array_equal(got.view(np.float32), 1 + 2**-23)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "type", "dtype"), [("f16", "half", np.float16), ("bf16", "bfloat", bfloat16)]
)
def test_narrow_floats_match_numpys(name, type, dtype):
    words, pair = _words(), f"<2 x {type}>"
    narrowing = _nvptx(f"""
        %one = insertelement <2 x float> poison, float %a.f, i32 0;
        %two = insertelement <2 x float> %one, float %b.f, i32 1;
        %x = fptrunc <2 x float> %two to {pair}; %r = bitcast {pair} %x to i32""")
    widening = _nvptx(f"""
        %pair = bitcast i32 %a to {pair}; %high = extractelement {pair} %pair, i32 1;
        {_float(f"fpext {type} %high to float")}""")
    product = _nvptx(f"""
        %x = bitcast i32 %a to {pair}; %y = bitcast i32 %b to {pair}; %p = fmul {pair} %x, %y;
        %r = bitcast {pair} %p to i32""")
    assert f"cvt.rn.{name}x2.f32" in narrowing
    assert "cvt.f32.f16" in widening or name == "bf16"  # For which a shift is enough.
    assert f".rn.{name}x2" in product
    a, b, _ = words.view(dtype)
    for got, want in [
        (_map(narrowing, words).view(dtype), words[:2].view(np.float32).T.astype(dtype).ravel()),
        (_map(widening, words).view(np.float32), a[1::2]),
        (_map(product, words).view(dtype), a * b),
    ]:
        _assert_same_floats(got.astype(np.float32), want.astype(np.float32))


@pytest.mark.parametrize(
    ("call", "exact"),
    [
        ("div.full(float %a.f, float %b.f)", np.divide),
        ("ex2.approx.f(float %a.f)", lambda a, _: 2**a),
        ("rsqrt.approx.f(float %a.f)", lambda a, _: a**-0.5),
    ],
)
def test_approximations_are_within_two_units_and_not_exact(call, exact):
    a, b, _ = operands = np.random.default_rng(0).uniform(0.1, 20, (3, 512)).astype(np.float32)
    ptx = _nvptx(_float(f"call float @llvm.nvvm.{call}"))
    got, want = _map(ptx, operands.view(np.uint32)), np.float32(exact(*np.float64([a, b])))
    assert 1 <= np.abs(got.view(np.int32) - want.view(np.int32)).max() <= 2


def _folded(intrinsic, words, triple, processor):
    """What LLVM's constant folding makes of an intrinsic, for each column of `words`."""
    functions = (
        f"define i32 @f{i}() {{\n%r = call i32 @{intrinsic}(i32 {a}, i32 {b}, i32 {c})\n"
        "ret i32 %r\n}"
        for i, (a, b, c) in enumerate(words.T.view(np.int32).tolist())
    )
    assembly = compile_ir("\n".join(functions), triple, processor)
    constants = re.findall(r"(?:\[func_retval0\]|v_mov_b32_e32 v0), (-?\w+)", assembly)
    return np.uint32([int(constant, 0) % 2**32 for constant in constants])


def test_prmt_matches_llvms_constant_folding():
    words = np.random.default_rng(0).integers(0, 2**32, (3, 64), np.uint32)
    ptx = _nvptx("%r = call i32 @llvm.nvvm.prmt(i32 %a, i32 %b, i32 %c)")
    assert "prmt.b32" in ptx
    want = _folded("llvm.nvvm.prmt", words, "nvptx64-nvidia-cuda", "sm_80")
    np.testing.assert_array_equal(_map(ptx, words), want)


# NVIDIA's compiler and headers choose the instructions.


def _lanes_from(a, sources):
    return a.reshape(-1, 32)[:, sources].ravel()


def _dp4a(a_type, b_type):
    return lambda a, b, c: (_bytes(a, a_type) * _bytes(b, b_type)).sum(1).astype(np.uint32) + c


def _byte_perm(a, b, c):
    pool = np.hstack([_bytes(a, np.uint8), _bytes(b, np.uint8)])
    return np.take_along_axis(pool, (c[:, None] >> np.arange(0, 16, 4)) & 7, 1).astype(np.uint8)


_LANES = np.arange(32)
_CUDA_CASES = {
    "__dp4a(int(a), int(b), int(c))": ("dp4a.s32.s32", _dp4a(np.int8, np.int8)),
    "__dp4a(a, b, c)": ("dp4a.u32.u32", _dp4a(np.uint8, np.uint8)),
    "__byte_perm(a, b, c)": ("prmt.b32", _byte_perm),
    # These two turn the top bit of each byte into a mask, with prmt's sign-replicating selectors.
    "__vcmplts4(a, b)": ("0xba98", lambda a, b, c: -np.int8(a.view("i1") < b.view("i1"))),
    "__vaddss4(a, b)": (
        "0xba98",
        lambda a, b, c: np.int8(np.clip(_bytes(a, np.int8) + _bytes(b, np.int8), -128, 127)),
    ),
    "__vsetlts4(a, b)": ("lop3.b32", lambda a, b, c: a.view("i1") < b.view("i1")),
    "__shfl_xor_sync(~0u, a, 5)": ("shfl.sync.bfly", lambda a, b, c: _lanes_from(a, _LANES ^ 5)),
    "__shfl_sync(~0u, a, 3, 8)": (
        "shfl.sync.idx",
        lambda a, b, c: _lanes_from(a, _LANES // 8 * 8 + 3),
    ),
    "__shfl_up_sync(~0u, a, 3, 16)": (
        "shfl.sync.up",
        lambda a, b, c: _lanes_from(a, np.where(_LANES % 16 < 3, _LANES, _LANES - 3)),
    ),
    "__shfl_down_sync(~0u, a, 3, 16)": (
        "shfl.sync.down",
        lambda a, b, c: _lanes_from(a, np.where(_LANES % 16 < 13, _LANES + 3, _LANES)),
    ),
    "__funnelshift_lc(a, b, c)": (
        "shf.l.clamp",
        lambda a, b, c: np.uint32((((np.uint64(b) << 32) | a) << np.minimum(c, 32)) >> 32),
    ),
    "(a & 0xFF) | ((b & 0xF) << 8)": ("bfi.b32", lambda a, b, c: (a & 0xFF) | ((b & 0xF) << 8)),
    "__float_as_uint(__saturatef(__uint_as_float(a)))": (
        "cvt.sat.f32.f32",
        lambda a, b, c: np.abs(np.nan_to_num(a.view(np.float32)).clip(0, 1)),
    ),
    "__float_as_uint(__int2float_rd(a))": (
        "cvt.rm.f32.s32",
        lambda a, b, c: _rounded_down(a.view(np.int32)),
    ),
}


def _rounded_down(integers):
    nearest = integers.astype(np.float32)
    return np.where(nearest > integers, np.nextafter(nearest, np.float32(-np.inf)), nearest)


@pytest.fixture(scope="module")
def cuda_kernels(tmp_path_factory):
    """The PTX of each of `_CUDA_CASES`, from one run of the compiler."""
    source = tmp_path_factory.mktemp("cuda") / "kernels.cu"
    source.write_text(
        "".join(
            f"""extern "C" __global__ void k{i}(
                    unsigned *as, unsigned *bs, unsigned *cs, unsigned *results) {{
                int i = blockIdx.x * blockDim.x + threadIdx.x;
                unsigned a = as[i], b = bs[i], c = cs[i];
                results[i] = {expression};
            }}"""
            for i, expression in enumerate(_CUDA_CASES)
        )
    )
    subprocess.run([_NVCC, "-ptx", "-arch=sm_80", source], cwd=source.parent, check=True)
    _, *kernels = source.with_suffix(".ptx").read_text().split(".visible")
    return dict(zip(_CUDA_CASES, kernels, strict=True))


@pytest.mark.slow
@needs_nvcc
@pytest.mark.parametrize("expression", _CUDA_CASES)
def test_cuda_intrinsics_match_numpy(cuda_kernels, expression):
    ptx, words = cuda_kernels[expression], _words()
    instruction, reference = _CUDA_CASES[expression]
    assert instruction in ptx
    np.testing.assert_array_equal(_map(ptx, words), reference(*words).ravel().view(np.uint32))


@pytest.mark.parametrize("a_sign", "su")
@pytest.mark.parametrize("b_sign", "su")
def test_dp4a_takes_each_operands_sign_from_llvms_intrinsic(a_sign, b_sign):
    ptx = _nvptx(f"%r = call i32 @llvm.nvvm.idp4a.{a_sign}.{b_sign}(i32 %a, i32 %b, i32 %c)")
    assert f"dp4a.{a_sign}32.{b_sign}32" in ptx
    words, types = _words(), {"s": np.int8, "u": np.uint8}
    np.testing.assert_array_equal(_map(ptx, words), _dp4a(types[a_sign], types[b_sign])(*words))


# Triton chooses the instructions, and which lane holds which element.

_TRITON_KERNELS = """
import triton
import triton.language as tl

@triton.jit
def dot(a, b, c, SIZE: tl.constexpr):
    side = tl.arange(0, SIZE)
    at = (tl.program_id(0) * SIZE + side[:, None]) * SIZE + side[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at), tl.load(c + at)))

@triton.jit
def total(x, sums, SIZE: tl.constexpr):
    row = tl.program_id(0)
    tl.store(sums + row, tl.sum(tl.load(x + row * SIZE + tl.arange(0, SIZE))))

@triton.jit
def transpose(x, y, SIZE: tl.constexpr):
    tile = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0)
    side = tl.arange(0, SIZE)
    at = ((tile + tl.program_id(0)) * SIZE + side[:, None]) * SIZE + side[None, :]
    identity = (side[:, None] == side[None, :]).to(tl.bfloat16)
    tl.store(y + at, tl.trans(tl.dot(tl.load(x + at), identity).to(tl.bfloat16)))
"""
_TRITON_SCRATCH = [np.empty(0), np.empty(0)]  # Two last parameters that these kernels never use.


@pytest.fixture(scope="module")
def compile_triton(tmp_path_factory):
    import triton
    from triton.backends.compiler import GPUTarget

    folder = tmp_path_factory.mktemp("triton")
    (folder / "kernels.py").write_text(_TRITON_KERNELS)
    kernels = runpy.run_path(str(folder / "kernels.py"))

    @functools.cache
    def compile(name, types, size, warps, target=("cuda", 80, 32), **options):
        signature = dict(zip(kernels[name].arg_names, [*types, "constexpr"], strict=True))
        source = triton.compiler.ASTSource(kernels[name], signature, {"SIZE": size})
        with mock.patch.dict(
            "os.environ",
            TRITON_CACHE_DIR=str(folder),
            TRITON_DEFAULT_FP_FUSION="1",
            TRITON_DISABLE_LINE_INFO="1",
        ):
            return triton.compile(source, GPUTarget(*target), {"num_warps": warps, **options})

    return compile


def _triton_ir_as_ptx(ir):
    """Triton's IR for AMD also names its target and marks values as uniform."""
    ir = re.sub(r"^(target |attributes ).*", "", ir, flags=re.MULTILINE)
    ir = re.sub(r"(?:tail )?call i32 @llvm.amdgcn.readfirstlane.i32\((.*?)\)", r"freeze \1", ir)
    return amd_as_ptx(ir.replace("llvm.amdgcn.wave.barrier", "llvm.amdgcn.s.barrier"))


@pytest.fixture(params=["mma", "mfma"])
def matrix_unit(request, compile_triton):
    """a @ b + c for stacks of square matrices, by Triton's kernel for either vendor."""

    def multiply(a, b, c, warps=1):
        compile = functools.partial(compile_triton, "dot", ("*bf16", "*bf16", "*fp32"), c.shape[1])
        if request.param == "mma":
            lanes, kernel = 32, compile(warps)
            ptx = kernel.asm["ptx"]
            assert "mma.sync.aligned.m16n8k16" in ptx
        else:
            lanes, kernel = 64, compile(warps, ("hip", "gfx942", 64), matrix_instr_nonkdim=16)
            ptx = _triton_ir_as_ptx(kernel.asm["llir"])
            assert "v_mfma_f32_16x16x16_bf16" in ptx
        buffers = [a.astype(bfloat16), b.astype(bfloat16), c.astype(np.float32), *_TRITON_SCRATCH]
        shared = kernel.metadata.shared
        run(ptx, len(c), warps * lanes, buffers, subgroup_size=lanes, shared_bytes=shared)
        return buffers[2]

    return multiply


@pytest.mark.slow
@needs_triton_wheel
@pytest.mark.parametrize(("size", "warps"), [(16, 1), (32, 4)])
def test_tritons_dot_is_exact_on_small_integers(matrix_unit, size, warps):
    a, b, c = np.random.default_rng(0).integers(-128, 128, (3, 40, size, size))
    np.testing.assert_array_equal(matrix_unit(a, b, c, warps), a @ b + c)


@pytest.mark.slow
@needs_triton_wheel
def test_matrix_units_truncate_and_propagate_nan(matrix_unit):
    cases = [  # A row, a column, the accumulator, the result.
        ([1, 2**-23], [1, 1], 0, 1 + 2**-23),
        ([2**-24] * 16, [1] * 16, 1, 1),
        ([1, -1, 2**-24], [1, 1, 1], 0, 0),
        ([1, 1, 3 * 2**-23], [-1, -1, -1], 0, -2 - 2**-22),
        ([2**127, 2**127], [4, -4], 0, 0),
        ([2**127], [4], 0, np.inf),
        ([np.inf, 1], [-1, 1], 0, -np.inf),
        ([np.inf], [0], 0, np.nan),
        ([np.inf], [1], -np.inf, np.nan),
        ([1], [1], np.nan, np.nan),
    ]
    a, b, c = np.zeros((3, len(cases), 16, 16))
    for i, (row, column, start, _) in enumerate(cases):
        a[i, 0, : len(row)], b[i, : len(column), 0], c[i, 0, 0] = row, column, start
    np.testing.assert_array_equal(matrix_unit(a, b, c)[:, 0, 0], [case[-1] for case in cases])


@pytest.mark.slow
@needs_triton_wheel
def test_tritons_sum_matches_numpy(compile_triton):
    kernel = compile_triton("total", ("*fp32", "*fp32"), 512, 4)
    assert "shfl.sync.bfly" in kernel.asm["ptx"]
    x = np.random.default_rng(0).integers(-1000, 1000, (3, 512)).astype(np.float32)
    sums = np.zeros(3, np.float32)
    run(kernel.asm["ptx"], 3, 128, [x, sums, *_TRITON_SCRATCH], shared_bytes=kernel.metadata.shared)
    np.testing.assert_array_equal(sums, x.sum(1))


@pytest.mark.slow
@needs_triton_wheel
def test_tritons_transposition_on_a_grid_of_three_axes(compile_triton):
    kernel = compile_triton("transpose", ("*bf16", "*bf16"), 32, 2, ("cuda", 90, 32))
    assert "stmatrix" in kernel.asm["ptx"]
    x = np.random.default_rng(0).integers(-128, 128, (24, 32, 32)).astype(bfloat16)
    y, shared = np.zeros_like(x), kernel.metadata.shared
    run(kernel.asm["ptx"], (2, 3, 4), 64, [x, y, *_TRITON_SCRATCH], shared_bytes=shared)
    np.testing.assert_array_equal(y, x.mT)


# AMD's other intrinsics.


def _amd(body):
    return amd_as_ptx(_mapping_kernel(body, _AMD))


def test_perm_matches_llvms_constant_folding():
    words = np.random.default_rng(0).integers(0, 2**32, (3, 64), np.uint32)
    words[2, :56] &= 0x0F0F_0F0F  # Larger selectors all mean the same.
    ptx = _amd("%r = call i32 @llvm.amdgcn.perm(i32 %a, i32 %b, i32 %c)")
    assert "v_perm_b32" in ptx
    want = _folded("llvm.amdgcn.perm", words, "amdgcn-amd-amdhsa", "gfx942")
    np.testing.assert_array_equal(_map(ptx, words), want)


@pytest.mark.parametrize(
    ("call", "a_type", "b_type"),
    [
        ("sdot4(i32 %a, i32 %b", np.int8, np.int8),
        ("sudot4(i1 false, i32 %a, i1 true, i32 %b", np.uint8, np.int8),
        ("sudot4(i1 true, i32 %a, i1 false, i32 %b", np.int8, np.uint8),
        ("sudot4(i1 false, i32 %a, i1 false, i32 %b", np.uint8, np.uint8),
    ],
)
def test_amds_byte_dots_match_numpy(call, a_type, b_type):
    ptx, words = _amd(f"%r = call i32 @llvm.amdgcn.{call}, i32 %c, i1 false)"), _words()
    assert "v_dot4" in ptx
    np.testing.assert_array_equal(_map(ptx, words), _dp4a(a_type, b_type)(*words))


@pytest.mark.parametrize("body", [_LOOK_UP, _STACK], ids=["table", "stack"])
def test_amds_address_spaces_carry_over(body):
    np.testing.assert_array_equal(_map(_amd(body), _words()), _on_this_cpu(body, _words()))


def test_what_is_unknown_of_amds_raises():
    with pytest.raises(EmulationError, match=r"unknown intrinsic @llvm\.amdgcn\.udot4"):
        _amd("%r = call i32 @llvm.amdgcn.udot4(i32 %a, i32 %b, i32 %c, i1 false)")
    with pytest.raises(EmulationError, match="unknown modifier"):
        _map(_amd("%r = call i32 @llvm.amdgcn.sdot4(i32 %a, i32 %b, i32 %c, i1 true)"), _words())


# Guards and conventions.

_MMA = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 " + ", ".join(["%r0"] * 14)
_SHUFFLE = "shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1"


def _run_lines(lines, buffer=None, threads=32, **options):
    """Two blocks run `lines`, then store %r0 in their own word of the buffer, which is returned."""
    buffer = np.zeros(2 * threads, np.uint32) if buffer is None else buffer
    ptx = f"""
        .const .align 2 .b8 table[8] = {{1, 2, 3}};
        .extern .shared .align 16 .b8 shared[];
        .shared .align 4 .b8 words[256];
        .visible .entry k(.param .u64 pointer) .maxntid 64 {{
            .reg .pred %odd, %second_block;
            .reg .b16 %h<2>;
            .reg .b32 %r<4>, %id;
            .reg .b64 %start, %own;
            ld.param.u64 %start, [pointer];
            mad.lo.u32 %id, %ctaid.x, %ntid.x, %tid.x;
            mad.wide.u32 %own, %id, 4, %start;
            and.b32 %r0, %id, 1;
            setp.eq.u32 %odd, %r0, 1;
            setp.eq.u32 %second_block, %ctaid.x, 1;
            {lines};
            end: st.global.b32 [%own], %r0;
            ret;
        }}"""
    run(ptx, 2, threads, [buffer], **options)
    return buffer


@pytest.mark.parametrize(
    ("before", "culprit", "complaint"),
    [
        ("", "ld.global.b32 %r0, [%own+4]", "out of bounds: thread 63 is at byte 256 of buffer 0"),
        ("", "st.global.b8 [%own+-1], %r0", "out of bounds: thread 0 is at byte -1 of buffer 0"),
        ("", "ld.const.b16 %h0, [table+8]", "out of bounds"),
        ("", "ld.shared.b32 %r0, [shared]", "out of bounds"),
        ("", "st.shared.b32 [words+256], %r0", "out of bounds: thread 0 is at byte 256 of words"),
        ("", "prefetch.global.L2 [%own+4]", "out of bounds"),
        ("", "ld.global.b16 %h0, [table]", "not in .global"),
        ("not.b64 %own, %own", "ld.b32 %r0, [%own]", "nothing is at"),
        ("", "ld.global.b16 %h0, [%own+1]", "misaligned"),
        ("", "ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%start+8]", "misaligned"),
        ("", "ld.const.b32 %r0, [table]", "misaligned: table is aligned to 2 bytes"),
        ("", "st.b16 [table], %h0", "read-only"),
        ("", "st.global.b32 [%start], %r0", "race"),
        ("@%odd st.global.b8 [%own+-1], %r0", "st.global.b32 [%own], %id", "race: threads 0 and 1"),
        ("", f"@%odd {_SHUFFLE}", "part of a warp"),
        ("@%odd ret", _MMA, "part of a warp"),
        ("@%odd bra end", _SHUFFLE, "part of a warp"),
        ("", "shfl.sync.bfly.b32 %r0, %r0, 1, 31, 0xFFFF", "part of a warp"),
        ("@%odd bra end", "bar.sync 0", "part of a block"),
        ("", "trap", "unknown instruction"),
        ("", "add.sat.s32 %r0, %r0, %r0", "unknown instruction or modifier"),
        ("", "mul.ftz.f32 %r0, %r0, %r0", "unknown instruction or modifier"),
        ("", "prmt.b32.f4e %r0, %r0, %r0, %r0", "unknown instruction or modifier"),
        ("", "mov.u32 %r0, %clock", "unknown operand"),
        ("", "add.s32 %r0, %r0", "expected 3 operands"),
        ("", "add.s32 %r0, %r0, %h0", "cannot hold"),
    ],
)
def test_a_fault_raises_with_its_instruction(before, culprit, complaint):
    with pytest.raises(EmulationError, match=f"{complaint}.*`{re.escape(culprit)}`"):
        _run_lines(f"{before}; {culprit}")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"buffer": np.frombuffer(bytes(256), np.uint32)}, "buffer 0 is read-only"),
        ({"buffer": np.zeros(128, np.uint32)[::2]}, "not C-contiguous"),
        ({"threads": 128}, "cannot run as 2 blocks of 128 threads"),
        ({"threads": 48}, "part of a warp"),
        ({"threads": 64, "subgroup_size": 64}, "needs subgroups of 32"),
    ],
)
def test_a_bad_launch_raises(options, complaint):
    with pytest.raises(EmulationError, match=complaint):
        _run_lines(_SHUFFLE, **options)


_OWN_AND_OTHER_WARPS = "mad.lo.u32 %r1, %tid.x, 4, words; xor.b32 %r2, %r1, 128"
_STORE, _LOAD = "st.shared.b32 [%r1], %id", "ld.shared.b32 %r0, [%r2]"


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        (_LOAD, "unwritten: thread 0 loads byte 128 of words"),
        (f"{_STORE}; {_LOAD}", "race with another warp's store"),
        (f"{_STORE}; bar.sync 0; {_LOAD}; {_STORE}", "race with another warp's load"),
        (f"{_STORE}; bar.sync 0; ld.shared.b32 %r0, [words+252]; {_STORE}", "warp's load"),
        (f"{_STORE}; st.shared.b32 [%r2], %id", "race with another thread's store"),
        ("st.shared.b32 [words], %id", "race with another thread's store"),
        (f"{_STORE}; @%second_block bar.sync 0; {_LOAD}", "warp's store: thread 0 "),
    ],
)
def test_warps_share_memory_only_across_a_barrier(lines, complaint):
    with pytest.raises(EmulationError, match=complaint):
        _run_lines(f"{_OWN_AND_OTHER_WARPS}; {lines}", threads=64)


@pytest.mark.parametrize("vendor", [_NVIDIA, _AMD], ids=["nvidia", "amd"])
def test_each_block_has_its_own_shared_variables(vendor):
    barrier = "call void @llvm.nvvm.barrier0()"
    if vendor is _AMD:
        barrier = """fence syncscope("workgroup") release; call void @llvm.amdgcn.s.barrier();
            fence syncscope("workgroup") acquire"""
    body = f"""%own = call i32 @{vendor[2]}(); %other = sub i32 31, %own;
        %to = getelementptr i32, ptr addrspace(3) @words, i32 %own;
        %from = getelementptr i32, ptr addrspace(3) @words, i32 %other;
        store i32 %a, ptr addrspace(3) %to; {barrier}; %r = load i32, ptr addrspace(3) %from"""
    ir = "@words = internal addrspace(3) global [32 x i32] undef\n" + _mapping_kernel(body, vendor)
    ptx = amd_as_ptx(ir) if vendor is _AMD else compile_ir(ir, "nvptx64-nvidia-cuda", "sm_80")
    assert "bar.sync" in ptx
    np.testing.assert_array_equal(_map(ptx, _words()), _lanes_from(_words()[0], 31 - _LANES))


def test_atomics_take_turns():
    lines = "atom.global.add.u32 %r0, [%start], 1; ret"
    assert _run_lines(lines, strict=False)[0] == 64
    lines = "st.shared.b32 [words], 0; bar.sync 0; atom.shared.add.u32 %r0, [words], 1"
    np.testing.assert_array_equal(np.sort(_run_lines(lines).reshape(2, 32)), [_LANES] * 2)


def test_an_unwritten_register_holds_nans():
    result = _run_lines("@%odd mov.b32 %r1, 0; mov.b32 %r0, %r1").reshape(-1, 2)
    assert not result[:, 1].any()
    for dtype in (np.float32, np.float16, bfloat16):
        assert np.isnan(result[:, 0].copy().view(dtype)).all()


def test_a_block_may_exit_before_a_collective():
    result = _run_lines(f"@!%second_block ret; mov.b32 %r0, %id; {_SHUFFLE}")
    np.testing.assert_array_equal(result, [*[0] * 32, *((32 + _LANES) ^ 1)])


def test_a_warp_waits_for_lanes_that_took_a_later_branch():
    lines = f"@%odd bra late; join: {_SHUFFLE}; bra end; late: mov.b32 %r0, 7; bra join"
    np.testing.assert_array_equal(_run_lines(lines), [7, 0] * 32)


def test_threads_may_load_from_different_places_at_once():
    lines = "selp.b64 %start, table, %own, %odd; ld.u16 %r0, [%start+2]"
    np.testing.assert_array_equal(_run_lines(lines, np.full(64, 5 << 16, np.uint32)), [5, 3] * 32)


def test_a_scope_has_its_own_registers():
    lines = """mov.b32 %r1, 0x50006;
        { .reg .b16 %r0; mov.b32 {%r0, %h1}, %r1; }
        { .reg .b32 tmp; cvt.u32.u16 tmp, %h1; add.u32 %r0, %r0, tmp; }"""
    np.testing.assert_array_equal(_run_lines(lines), [5, 6] * 32)
