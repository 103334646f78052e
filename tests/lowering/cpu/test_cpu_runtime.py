"""How compiled kernels live inside XLA: the FFI structs, threads, reuse and memory."""

import ctypes
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import qjax
from qjax._cores import cores
from qjax.lowering.cpu import machine, object_cache, runtime, xla_ffi
from qjax.testing import assert_parity, random_qarray
from tests.support.operands import output_of, start_python


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_the_structs_are_as_in_jaxlibs_header():
    if not (compiler := shutil.which("c++")):
        pytest.skip("needs a C++ compiler to read the header")
    facts = [
        f"offsetof(XLA_FFI_{struct}, {member}) == {offset}"
        for struct, members in xla_ffi.OFFSETS.items()
        for member, offset in members.items()
    ]
    facts += [
        f"XLA_FFI_API_MAJOR == {xla_ffi.API_VERSION['major']}",
        f"XLA_FFI_API_MINOR >= {xla_ffi.API_VERSION['minor']}",
    ]
    names = {
        "METADATA_EXTENSION": "Extension_Metadata",
        "EXECUTE_STAGE": "ExecutionStage_EXECUTE",
        "RESOURCE_EXHAUSTED": "Error_Code_RESOURCE_EXHAUSTED",
        "INTERNAL_ERROR": "Error_Code_INTERNAL",
        "FITS_IN_GRAPHS": "HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE",
    }
    facts += [f"XLA_FFI_{names[name]} == {value}" for name, value in xla_ffi.CONSTANTS.items()]
    source = '#include "xla/ffi/api/c_api.h"\n' + "".join(f"static_assert({f});\n" for f in facts)
    command = [compiler, "-std=c++17", "-fpermissive", "-fsyntax-only", "-xc++", "-"]
    result = subprocess.run(
        [*command, f"-I{jax.ffi.include_dir()}"], input=source, text=True, capture_output=True
    )
    assert result.returncode == 0, result.stderr


def test_a_kernel_is_compiled_once_for_a_shape_and_config():
    w, x = random_qarray("q4_0", (48, 96)), normal(2, 96)
    before = len(runtime._registered)
    for scale in 1.0, 2.0, 3.0:
        jax.jit(lambda x, w, scale=scale: qjax.qmatmul(x * scale, w, backend="cpu"))(x, w)
    assert len(runtime._registered) == before + 1


def test_machine_code_is_kept_beside_jaxs_cache_and_made_again_if_damaged(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        machine.Machine, "object_code", lambda _, ir: compiled.append(ir) or b"code"
    )
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        codes = [object_cache.object_code(machine.host(), ir) for ir in ("a", "a", "b")]
        for file in (tmp_path / "qjax").iterdir():
            file.write_bytes(file.read_bytes()[:-1])
        codes.append(object_cache.object_code(machine.host(), "a"))
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
    assert compiled == ["a", "b", "a"]
    assert codes == [b"code"] * 4


@pytest.mark.parametrize(
    "config",
    [
        qjax.Config(num_threads=1),
        qjax.Config(num_threads=1000, block_n=10**6 * 16, block_k=32),
        qjax.Config(block_m=1, block_n=48, subgroup_size=4),
        qjax.Config(block_m=7, tile_m=3, block_k=96, subgroup_size=32),
        qjax.Config(tile_m=16, subgroup_size=8),
    ],
    ids=str,
)
def test_any_config_gives_the_product(config):
    w, x = random_qarray("q5_1", (96, 288)), normal(19, 288)
    y = qjax.qmatmul(x, w, activations="int8", backend="cpu", config=config)
    assert_parity(y, x, w, activations="int8")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (qjax.Config(num_warps=4), "no use for num_warps"),
        (qjax.Config(subgroup_size=12), "subgroup_size among"),
        (qjax.Config(tile_m=1000), "at most 16"),
        (qjax.Config(block_n=20), "multiple of 16"),
        (qjax.Config(block_k=48), "multiple of 32"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused(config, words):
    with pytest.raises(ValueError, match=words):
        qjax.qmatmul(normal(1, 64), random_qarray("q4_0", (16, 64)), backend="cpu", config=config)


def test_callers_that_compete_for_helpers_each_get_their_own_result():
    w = random_qarray("q4_0", (1024, 512))

    @jax.jit
    def many(xs, w):
        return lax.map(lambda x: qjax.qmatmul(x, w, activations="int8", backend="cpu"), xs)

    inputs = [normal(300, 512, seed=seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda xs: np.asarray(many(xs, w)), inputs))
    for xs, ys in zip(inputs, results, strict=True):
        assert_parity(ys, xs, w, activations="int8")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_over_100_000_calls():
    def resident_bytes():
        with open("/proc/self/statm") as statistics:
            return int(statistics.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    @jax.jit
    def calls(count, x, w):
        def step(_, x):
            return jnp.tanh(qjax.qmatmul(x, w, activations="int8", backend="cpu"))

        return lax.fori_loop(0, count, step, x)

    w, x = random_qarray("q4_0", (512, 512)), normal(512)
    calls(2000, x, w).block_until_ready()
    before = resident_bytes()
    calls(100_000, x, w).block_until_ready()
    assert resident_bytes() - before < 1 << 20  # The smallest allocation a call would be 3 MB.


_LOAD_FAR_APART = """
import mmap, jax, numpy as np, qjax

def kernel(x_ref, y_ref):
    y_ref[...] = jax.numpy.log(jax.numpy.exp(x_ref[...]))  # Constants, and a call to libm.

taken = []
for size in range(8, 8 * 40, 8):
    x = np.ones(size, np.float32)
    assert np.allclose(qjax.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x), 1)
    if size % 64 == 8:  # Address space only. The small pieces fill the gaps near the old code.
        taken += [mmap.mmap(-1, n, mmap.MAP_PRIVATE, 0) for n in [8 << 30, *[1 << 20] * 1024]]
        taken += [mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, 0) for _ in range(4096)]
"""


@pytest.mark.slow
def test_kernels_load_after_gigabytes_of_weights_have_moved_free_memory_away():
    result = subprocess.run([sys.executable, "-c", _LOAD_FAR_APART], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_ir_is_freed_once_it_is_compiled():
    code = """
import tracemalloc, gc, jax, numpy as np, qjax
from tests.support.backends import H100, described
w = qjax.from_bytes(bytes(64 * 144), "q4_k", shape=(64, 256))
def lower(m):
    x = np.ones((m, 256), np.float32)
    jax.jit(qjax.qmatmul).lower(x, w)
    with described(H100):
        jax.jit(qjax.qmatmul).trace(x, w).lower(lowering_platforms=("cuda",))
lower(1)
tracemalloc.start()
lower(2)
jax.clear_caches(), gc.collect()
kept = [t for t in tracemalloc.take_snapshot().traces if t.size > 20_000]
makers = [trace.traceback[0].filename for trace in kept]
print([name for name in makers if name.endswith(("/program.py", "/kernel.py", "/ir.py"))])
"""
    assert output_of(start_python("-c", code)).endswith("[]\n")


@pytest.mark.slow
def test_with_the_cache_warm_a_kernel_is_not_traced_again(tmp_path):
    code = f"""
import jax, numpy as np, qjax
from qjax.pallas import gemm
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
traced, forward = [], gemm.forward
gemm.forward = lambda *arguments: traced.append(1) or forward(*arguments)
w = qjax.from_bytes(np.float32(0.5).tobytes() + bytes([3] * 32), "int8", shape=(1, 32))
print(qjax.qmatmul(np.ones(32, np.float32), w).item(), len(traced))
"""
    for traces in 1, 0:
        assert output_of(start_python("-c", code)).endswith(f"48.0 {traces}\n")


@pytest.mark.slow
def test_a_serialized_executable_does_not_load_in_another_process(tmp_path):
    start = f"""
import pickle, pathlib, jax, numpy as np, pytest, qjax
from jax.experimental import serialize_executable as executables
operands = np.ones((1, 64), np.float32), qjax.quantize(np.ones((16, 64), np.float32), "q8_0")
path = pathlib.Path({str(tmp_path / "executables")!r})
"""
    save = """
functions = [jax.jit(lambda x, w, b=b: qjax.qmatmul(x, w, backend=b)) for b in ("cpu", "xla")]
compiled = [function.lower(*operands).compile() for function in functions]
path.write_bytes(pickle.dumps([executables.serialize(each) for each in compiled]))
"""
    load = """
with_kernel, plain = pickle.loads(path.read_bytes())
np.testing.assert_allclose(executables.deserialize_and_load(*plain)(*operands), 64, rtol=1e-3)
with pytest.raises(jax.errors.JaxRuntimeError, match="qjax_"):
    executables.deserialize_and_load(*with_kernel)(*operands)
"""
    for code in save, load:
        output_of(start_python("-c", start + code))


def test_moving_threads_can_be_turned_off(monkeypatch):
    assert "sched_setaffinity" in runtime.runtime_ir("x86_64-unknown-linux-gnu")
    monkeypatch.setenv("QJAX_MOVE_THREADS", "0")
    assert "sched_setaffinity" not in runtime.runtime_ir("x86_64-unknown-linux-gnu")


@pytest.mark.skipif(sys.platform != "linux" or cores() < 2, reason="needs two cores under Linux")
def test_a_helper_leaves_its_callers_core_and_keeps_its_affinity():
    ir = runtime.runtime_ir(machine.host().triple).replace("@qjax_handle", "@unused_handle")
    ir += """
    define i1 @moves_away() {
      %before = call i32 @core()
      call void @avoid(i32 %before)
      %after = call i32 @core()
      %moved = icmp ne i32 %before, %after
      ret i1 %moved
    }"""
    runtime.load(machine.host().object_code(ir), "moves_away")
    moves_away = ctypes.CFUNCTYPE(ctypes.c_uint8)(
        runtime._engine().get_function_address("moves_away")
    )
    allowed = os.sched_getaffinity(0)
    assert sum(moves_away() & 1 for _ in range(20)) > 10  # Linux may move it back at any time.
    assert os.sched_getaffinity(0) == allowed
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert not moves_away() & 1
        assert os.sched_getaffinity(0) == {min(allowed)}
    finally:
        os.sched_setaffinity(0, allowed)
