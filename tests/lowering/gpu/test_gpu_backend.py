"""Which cards and formats get the `gpu` backend, its first use, its launch and its tuning."""

import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import threading
import types
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import Config
from qjax._compat.lookup import warn_once
from qjax._ops.primitive import device_for
from qjax._tuning.search import Search, Trial
from qjax.formats import Field, Format, Terms, float16, packed, registry
from qjax.lowering import dispatch, gpu, tuned
from qjax.lowering.backend import Device
from qjax.lowering.gpu import targets, tiles
from qjax.pallas.problem import given
from tests.support import emulator
from tests.support.backends import (
    H100,
    MI300,
    RADEON,
    RDNA2,
    VARIED,
    described,
    needs_linker,
    problem_for,
    weights_like,
)
from tests.support.fake_gpu import emulated, ffi
from tests.support.operands import assert_close, normal, output_of, start_python, weights

DEFAULT = 5e-5
W, DENSE = weights((40, 64))
X = normal(2, 64)


def lower_for(device, function, *arguments):
    with described(device):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=(device.platform,))


def card(platform, kind, capability, *values):
    marks = [needs_linker] * (platform == "rocm")
    return pytest.param(
        Device(platform, kind, capability=capability), *values, marks=marks, id=kind
    )


@pytest.mark.parametrize(
    ("device", "subgroup_size"),
    [
        card("cuda", "NVIDIA H100 80GB HBM3", "", 32),
        card("cuda", "", "", 32),
        card("cuda", "Tesla Model From The Future", "14.0", 32),
        card("rocm", "AMD Instinct MI300X", "", 64),
        card("rocm", "AMD Radeon RX 7900 XTX", "", 32),
        card("rocm", "AMD Radeon Graphics", "gfx942", 64),
        card("rocm", "AMD Instinct Unheard Of", "gfx1201", 32),
        card("rocm", "AMD Instinct MI210", "gfx90a:sramecc+:xnack-", 64),
    ],
)
def test_it_is_the_default(device, subgroup_size):
    choice = dispatch.plan(problem_for("q4_k", 1, 4096, 4096), device, None, None)
    assert (choice.backend, choice.config.subgroup_size) == ("gpu", subgroup_size)


@pytest.mark.parametrize(
    ("device", "reason"),
    [
        card("cuda", "Tesla T4", "", "needs sm_80 or later, not Tesla T4, sm_75"),
        card("cuda", "NVIDIA H100 Lookalike", "7.0", "sm_70"),
        card("rocm", "AMD Instinct MI50", "gfx906", "CDNA or RDNA.*gfx906"),
        card("rocm", "AMD Radeon Graphics", "", "CDNA or RDNA.*AMD Radeon Graphics"),
    ],
)
def test_another_card_gets_xla_and_is_told_why(device, reason):
    with emulated(device):
        explanation = qjax.explain(X, W)
        assert explanation.backend == "xla" and re.search(reason, explanation.others["gpu"])
        assert_close(qjax.qmatmul(X, W), X @ DENSE.T, DEFAULT)
        with pytest.raises(ValueError, match=reason):
            qjax.qmatmul(X, W, backend="gpu")
        with pytest.raises(ValueError, match="xla backend has no use for num_warps"):
            qjax.qmatmul(X, W, config=Config(num_warps=4))


@pytest.mark.parametrize(
    "name", ["GeForce RTX 3090", "GeForce RTX 5090", "A10G", "L40S", "RTX A6000", "H800"]
)
def test_any_recent_card_runs_by_default(name):
    device = Device("cuda", f"NVIDIA {name}")
    assert "custom_call @qjax_launch" in lower_for(device, qjax.qmatmul, X, W).as_text()
    with emulated(device):
        assert_close(qjax.qmatmul(X, W), X @ DENSE.T, DEFAULT)


def test_a_card_that_is_here_is_known_by_its_capability_even_in_a_mesh(monkeypatch):
    here = types.SimpleNamespace(device_kind="NVIDIA H100 Lookalike", compute_capability="7.5")
    monkeypatch.setattr(jax, "local_devices", lambda backend: [here])
    assert gpu.card_of(device_for("cuda")) is None
    with described(Device("cuda", here.device_kind)):
        assert device_for("cuda").local is here and gpu.card_of(device_for("cuda")) is None
    with described(H100):
        assert device_for("cuda").local is None and gpu.card_of(device_for("cuda"))


@pytest.mark.parametrize(
    ("platform", "capabilities", "served"),
    [("cuda", "8.0 9.0", True), ("cuda", "8.0 7.5", False), ("rocm", "gfx1100 gfx1036", False)],
)
def test_cards_of_two_kinds_must_take_the_same_code(platform, capabilities, served, monkeypatch):
    cards = [
        types.SimpleNamespace(device_kind=f"Card {name}", compute_capability=name)
        for name in capabilities.split()
    ]
    monkeypatch.setattr(jax, "local_devices", lambda backend: cards)
    reason = gpu.unsupported_reason(problem_for("q4_0", 1, 64, 64), device_for(platform))
    assert reason is None if served else "only one kind visible" in reason
    with described(Device(platform, cards[0].device_kind)):
        assert not device_for(platform).alternatives


def test_the_environment_names_the_backend_of_calls_that_name_none(monkeypatch):
    monkeypatch.setenv("QJAX_BACKEND", "xla")
    with emulated(H100):
        assert qjax.explain(X, W, config=Config(num_warps=4)).backend == "xla"
        assert qjax.explain(X, W, backend="gpu").backend == "gpu"
        with qjax.options(backend="gpu"):
            assert qjax.explain(X, W).backend == "gpu"
        monkeypatch.setenv("QJAX_BACKEND", "cuda")
        with pytest.raises(ValueError, match=r"QJAX_BACKEND is 'cuda'\. Set it to one of cpu, gpu"):
            qjax.qmatmul(X, W)


def test_an_export_holds_no_kernel():
    exported = jax.export.export(jax.jit(qjax.qmatmul), platforms=["cuda", "rocm"])(X, W)
    assert "custom_call @qjax" not in exported.mlir_module()
    assert "custom_call @qjax" in lower_for(H100, qjax.qmatmul, X, W).as_text()


@pytest.mark.parametrize(
    "device",
    [Device("cpu"), H100, pytest.param(MI300, marks=needs_linker)],
    ids=lambda d: d.platform,
)
def test_the_dump_folder_is_read_whenever_a_kernel_is_lowered(device, tmp_path, monkeypatch):
    suffix, instruction = {
        "cpu": (".s", "ret"),
        "cuda": (".ptx", "mma.sync"),
        "rocm": (".s", "v_mfma"),
    }[device.platform]
    for folder in tmp_path / "first" / "new", tmp_path / "second":
        monkeypatch.setenv("QJAX_DUMP_DIR", str(folder))
        lower_for(device, lambda x, w: x @ w.T, X, W)
        (ir,) = folder.glob("*.ll")
        assert "define " in ir.read_text() and instruction in ir.with_suffix(suffix).read_text()
    monkeypatch.setenv("QJAX_DUMP_DIR", str(ir))
    with pytest.raises(OSError, match="QJAX_DUMP_DIR"):
        lower_for(device, lambda x, w: x @ w.T, X, W)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(28672, 8192), (144, 2**19), (64, 2048, 1024)], ids=str)
def test_a_chunk_is_at_most_2_to_the_26_weights(shape, transposed):
    def product(x, w):
        y, pull_back = jax.vjp(lambda x: qjax.qmatmul(x, w), x)
        return pull_back(jnp.ones_like(y)) if transposed else y

    x = jax.ShapeDtypeStruct((*shape[:-2], 2048, shape[-1]), jnp.bfloat16)
    text = lower_for(H100, product, x, weights_like("q4_0", *shape)).as_text()
    (chunk,) = set(re.findall(r"dequantize_q4_0.*-> tensor<(\S+)xbf16>", text))
    assert 2**24 < np.prod(list(map(int, chunk.split("x")))) <= 2**26


def test_a_smaller_block_n_makes_a_smaller_chunk_of_experts():
    x, ids = jax.ShapeDtypeStruct((2048, 4096), jnp.bfloat16), np.zeros((2048, 2), np.int32)
    product = functools.partial(qjax.gather_qmatmul, config=Config(block_n=1024))
    text = lower_for(H100, product, x, weights_like("q4_0", 8, 14336, 4096), ids).as_text()
    assert set(re.findall(r"dequantize_q4_0.*-> tensor<(\S+)xbf16>", text)) == {"1x4096x1024"}


@pytest.mark.parametrize("name", ["sm_80", "gfx908", "gfx942", "gfx1030", "gfx1100", "gfx1201"])
def test_no_sizes_exceed_a_programs_threads_or_shared_memory(name):
    card, most_bytes = targets.card_for(name), (48 if name.startswith("sm") else 64) * 1024
    for m, precision, stages, size in itertools.product(
        (1, 2, 4, 16, 32), ("default", "highest"), (1, 2), (32, 64)
    ):
        problem = problem_for("q4_0", m, 8192, 8192, precision=precision)
        largest = Config(block_n=8192, num_warps=64, num_stages=stages, subgroup_size=size)
        config = tiles.configure(problem, card, 100, largest)
        t = tiles.tiling_for(problem, tiles.tile_for(problem, card, config), config)
        assert 256 <= t.threads <= 1024 and 4 * t.slices * t.tile_m * t.block_n <= most_bytes


def test_the_algorithm_is_named_and_no_size_selects_it():
    def chosen(m, **fields):
        return gpu.configure(problem_for("q4_0", m, 4096, 4096), H100, Config(**fields)).algorithm

    assert [chosen(128), chosen(129)] == ["fused", "dequantize"]
    assert chosen(2048, algorithm="fused") == chosen(2048, block_k=64) == "fused"
    assert chosen(1, algorithm="dequantize") == chosen(2048, block_n=64) == "dequantize"
    with pytest.raises(ValueError, match=r"at most 32.*algorithm='dequantize'"):
        chosen(2048, block_m=128)
    with pytest.raises(ValueError, match="no use for split_k"):
        chosen(2048, algorithm="dequantize", split_k=2)


@pytest.fixture
def apply_tuning(tmp_path, monkeypatch):
    """Stores a result for `X @ W.T` on an H100: the trials' backends, of which the last has won."""

    def apply(*backends):
        key = tuned.key_of(problem_for("q4_0", 2, 48, 64, dtype=X.dtype), H100, None)
        trials = tuple(Trial(tuned.Choice(name, Config()), 1e-5, 0.5) for name in backends)
        qjax.TuningResult({key: Search(trials, len(trials) - 1)}).apply()

    monkeypatch.setenv("QJAX_CACHE_DIR", str(tmp_path))
    return apply


def test_results_that_never_met_this_backend_are_passed_over_once(apply_tuning, tmp_path):
    warn_once.cache_clear()
    with emulated(H100), pytest.warns(UserWarning, match="passes over") as warned:
        apply_tuning("gpu", "xla")
        assert qjax.explain(X, W).backend == "xla"
        (entry,) = tmp_path.rglob("*.json")
        as_first_released = {k: v for k, v in json.loads(entry.read_text()).items() if k != "rival"}
        for store in (
            lambda: entry.write_text(json.dumps(as_first_released)),
            lambda: apply_tuning("xla"),
            lambda: apply_tuning("gpu", "triton"),
        ):
            store()
            assert qjax.explain(X, W).backend == "gpu"
    assert len(warned) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("apply_tuning")
@pytest.mark.parametrize(
    ("m", "backend", "sizes", "expected"),
    [
        (64, "gpu", {"block_m": 64}, {"algorithm": "dequantize", "block_n": 4096}),
        (512, "gpu", {"block_n": 2048}, {"algorithm": "dequantize", "block_n": 2048}),
        (512, "gpu", {"block_m": 32}, {"algorithm": "fused", "block_m": 32}),
        (2, "gpu", {"split_k": 2}, {"algorithm": "fused", "split_k": 2}),
        (8, "xla", {"subgroup_size": 64}, {"algorithm": "elementwise", "subgroup_size": 64}),
    ],
)
def test_stored_sizes_keep_the_algorithm_that_they_implied(m, backend, sizes, expected):
    problem = problem_for("q4_0", m, 4096, 4096)
    entry = tuned.Entry(tuned.Choice(backend, Config(**sizes)), "gpu")
    tuned.remember({tuned.key_of(problem, H100, None): entry})
    plan = dispatch.plan(problem, H100, None, None, tuning=True)
    assert plan.backend == backend and expected.items() <= given(plan.config).items()


def _no_transfers():
    return jax.transfer_guard("disallow_explicit")


class TestFirstUse:
    @pytest.fixture
    def launches(self, monkeypatch):
        """The name of each kernel that has run. With `fault` set, that is applied to its result."""
        record, run = types.SimpleNamespace(names=[], fault=None), emulator.run

        def watched(ptx, blocks, threads, buffers, **options):
            record.names.append(re.search(r"\.entry (\w+)", ptx)[1])
            run(ptx, blocks, threads, buffers, **options)
            if record.fault:
                record.fault(buffers[-1])

        monkeypatch.setattr(emulator, "run", watched)
        with emulated(H100, first_use_check=True):
            yield record

    @pytest.mark.filterwarnings("error")
    def test_each_format_and_microkernel_is_checked_once(self, launches):
        def launched(m, w=W, **options):
            before = len(launches.names)
            qjax.qmatmul(normal(m, 64), w, **options).block_until_ready()
            return len(launches.names) - before

        qjax.explain(X, W)
        assert not launches.names
        assert [launched(1), launched(2), launched(9), launched(20)] == [2, 1, 2, 1]
        assert [launched(1, activations="int8"), launched(1, weights((40, 64), "q8_0")[0])] == [
            2,
            2,
        ]

    @pytest.mark.slow
    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("format", [*VARIED, "mxfp4", "nvfp4"])
    def test_a_right_kernel_passes_and_a_wrong_one_does_not(self, format, launches):
        w = weights_like(format, 512, 512)

        def lower(m, **options):
            def both(x, w):
                y, pull_back = jax.vjp(lambda x: qjax.qmatmul(x, w, **options), x)
                return y, pull_back(y)

            jax.jit(both).lower(jax.ShapeDtypeStruct((m, 512), jnp.float16), w)

        lower(1, activations="int8")
        lower(200)
        launches.fault = lambda y: np.multiply(y.view("f4"), 1.1, out=y.view("f4"))
        with pytest.warns(RuntimeWarning, match="values wrong"):
            lower(1, precision="highest")

    @staticmethod
    def _flip_a_sign(y):
        y[3::1024] ^= 0x80

    @staticmethod
    def _fail(y):
        raise RuntimeError("too many resources requested")

    @pytest.mark.parametrize(
        ("fault", "words"), [(_flip_a_sign, "values wrong"), (_fail, "too many resources")]
    )
    def test_after_a_fault_comes_one_warning_and_xla(self, launches, fault, words, apply_tuning):
        launches.fault = fault
        apply_tuning("gpu")
        other, other_dense = weights((40, 64), "q8_0")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            y = jax.jit(jax.vmap(lambda x: qjax.qmatmul(x, W, config=Config(split_k=2))))(X)
            assert_close(y, X @ DENSE.T, DEFAULT)
            assert_close(qjax.qmatmul(X, W), X @ DENSE.T, DEFAULT)
            assert_close(qjax.qmatmul(X, other), X @ other_dense.T, DEFAULT)
        (warning,) = caught
        assert re.search(
            f"xla.*q4_0 by TensorCoreMicrokernel.*{words}.*report.*H100.*jax", str(warning.message)
        )
        assert len(launches.names) == 1
        explanation = qjax.explain(X, W)
        assert explanation.backend == "xla" and words in explanation.others["gpu"]

    @pytest.mark.usefixtures("_registry")
    def test_a_decode_that_mostly_overflows_is_still_checked(self, launches):
        w, _, _ = declared(lambda f: Terms(f.codes, jnp.exp2(f.d.astype(jnp.float32) / 8)))
        launches.fault = lambda y: y.fill(0)
        with pytest.warns(RuntimeWarning, match="values wrong"):
            qjax.qmatmul(normal(2, 96), w)

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize("has_threads", [True, False])
    @pytest.mark.parametrize("option", [jax.disable_jit, _no_transfers])
    def test_it_is_apart_from_the_callers_mesh_and_options(self, launches, has_threads, option):
        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        mesh = jax.make_mesh((1,), ("a",))
        x, w = jax.device_put((X, W), jax.NamedSharding(mesh, jax.P()))
        with (
            mock.patch("threading.Thread.start", threading.Thread.start if has_threads else refuse),
            jax.set_mesh(mesh),
            option(),
        ):
            y = jax.jit(jax.shard_map(qjax.qmatmul, out_specs=jax.P()))(x, w)
        assert_close(y, X @ DENSE.T, DEFAULT)
        assert len(launches.names) == 2

    def test_asked_for_by_name_it_raises(self, launches):
        launches.fault = self._flip_a_sign
        with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="values wrong"):
            qjax.qmatmul(X, W, backend="gpu")


@needs_linker
class TestRocm:
    @staticmethod
    def compiled(n):
        """A kernel of its own for each test, since one that is loaded stays loaded."""
        w, dense = weights((n, 64))
        product = jax.jit(qjax.qmatmul).lower(X, w).compile()
        return lambda: assert_close(product(X, w), X @ dense.T, DEFAULT)

    def test_a_module_is_loaded_once_on_each_device_and_before_any_graph(self):
        with emulated(MI300) as hip:
            check = self.compiled(48 * 16)
            for hip.device in 0, 0, 1, 0, 1:
                check()
        loads = [(device, stage) for call, device, stage in hip.log if call == "load"]
        assert loads == [(0, ffi.INITIALIZE), (1, ffi.INITIALIZE)]
        launches = [(device, stage) for call, device, stage in hip.log if call == "launch"]
        assert launches == [(device, ffi.EXECUTE) for device in (0, 0, 1, 0, 1)]

    @pytest.mark.parametrize(
        ("tiles", "call", "action"),
        [
            (49, "hipGetDevice", "load"),
            (50, "hipModuleLoadData", "load"),
            (51, "hipModuleGetFunction", "load"),
            (52, "hipModuleLaunchKernel", "launch"),
        ],
    )
    def test_a_failure_of_the_driver_is_an_error_and_is_not_remembered(self, tiles, call, action):
        with emulated(RADEON) as hip:
            check, hip.failing = self.compiled(16 * tiles), {call: 719}
            message = f"could not {action} qmatmul_q4_0.*status 719"
            with pytest.raises(jax.errors.JaxRuntimeError, match=message):
                check()
            hip.failing = {}
            check()

    def test_a_failed_launch_on_first_use_gives_xla(self):
        with emulated(RADEON, first_use_check=True) as hip:
            hip.failing = {"hipModuleLaunchKernel": 719}
            with pytest.warns(RuntimeWarning, match="status 719.*gfx1100, HIP 6.4,"):
                assert_close(qjax.qmatmul(X, W), X @ DENSE.T, DEFAULT)

    def test_the_linker_is_rocms_or_else_the_one_on_path(self, tmp_path, monkeypatch):
        if os.path.exists("/opt/rocm"):
            pytest.skip("ROCm is installed, and its linker cannot be hidden")
        real, own = shutil.which("ld.lld"), tmp_path / "llvm" / "bin" / "ld.lld"

        def reason():
            return gpu.unsupported_reason(problem_for("q4_0", 1, 64, 64), MI300)

        monkeypatch.setenv("PATH", "")
        monkeypatch.setenv("ROCM_PATH", str(tmp_path))
        assert "needs ld.lld" in reason()
        own.parent.mkdir(parents=True)
        own.write_text("#!/bin/sh\necho too old >&2; exit 1")
        own.chmod(0o755)
        assert "cannot link code for gfx942 (too old)" in reason()
        own.unlink()
        own.symlink_to(real)
        assert reason() is None

    @pytest.mark.slow
    def test_only_a_runtime_that_is_already_loaded_is_used(self, tmp_path):
        if not (compiler := shutil.which("cc")):
            pytest.skip("needs a C compiler")
        library = tmp_path / "libamdhip64.so.7"
        command = [compiler, "-shared", f"-Wl,-soname,{library.name}", "-xc", "-", "-o", library]
        subprocess.run(command, input="int hipGetDevice;", text=True, check=True)
        script = f"""import ctypes; from qjax.lowering.gpu import rocm
print(rocm.DRIVER.library()); ctypes.CDLL({str(library)!r})
print(bool(rocm.DRIVER.library()["hipGetDevice"]))"""
        assert (
            output_of(start_python("-c", script, LD_LIBRARY_PATH=str(tmp_path))) == "None\nTrue\n"
        )


def declared(decode, *, codes=4, scales=1, name="trial", **options):
    """A format of 32 codes and then 16-bit scales, with weights and their fields' values."""
    fields = (
        Field("codes", packed(byte=0, count=32, bits=codes)),
        Field("d", packed(byte=4 * codes, count=scales, bits=16)),
    )
    format = Format(
        name=name, block_size=32, fields=fields, decode=decode, max_code=2**codes - 1, **options
    )
    rng = np.random.default_rng(0)
    values = rng.integers(2**codes, size=(150, 3, 32), dtype=np.uint8)
    d = rng.uniform(1, 4, (150, 3, scales)).astype(np.float16)
    bits = np.unpackbits(values[..., None], axis=-1, count=codes, bitorder="little")
    raw = np.packbits(bits.reshape(150, 3, -1), axis=-1, bitorder="little")
    raw = np.concatenate([raw, d.view(np.uint8)], axis=-1).reshape(150, -1)
    w = qjax.from_bytes(raw, qjax.formats.register(format), shape=(150, 96))
    return w, values.reshape(150, 96), np.repeat(np.float64(d), 32 // scales, -1).reshape(150, 96)


def scaled(f):
    return Terms(f.codes, float16(f.d))


ANY_BYTES = np.random.default_rng(1).integers(-128, 128, 16)
FLOATS = np.random.default_rng(2).standard_normal(256).astype(np.float32)
# A declaration, and the weight as NumPy computes it from the code and the field d.
OWN_FORMATS = {
    "a table of floats": ({"levels": FLOATS[:16]}, lambda code, d: FLOATS[code] * d),
    "a table of any bytes": ({"levels": ANY_BYTES}, lambda code, d: ANY_BYTES[code] * d),
    "a short table": ({"codes": 2, "levels": (-3, -1, 1, 3)}, lambda code, d: (2.0 * code - 3) * d),
    "a long table": ({"codes": 8, "levels": FLOATS}, lambda code, d: FLOATS[code] * d),
    "unsigned bytes": ({"codes": 8}, lambda code, d: code * d),
    "groups of four": ({"scales": 8, "levels": ANY_BYTES}, lambda code, d: ANY_BYTES[code] * d),
    "groups of eight": ({"scales": 4, "zero": 8}, lambda code, d: (code - 8.0) * d),
    "a name beyond ASCII": ({"name": "größe"}, lambda code, d: code * d),
    "whole levels from a function": ({"levels": lambda c: c * c}, lambda code, d: code**2.0 * d),
    "a tuple of one word": (
        {"decode": lambda f: Terms((f.codes,), float16(f.d))},
        lambda code, d: code * d,
    ),
    "levels that nearly cancel a minimum": (
        {
            "decode": lambda f: Terms(f.codes, float16(f.d), min_scale=float16(f.d) * 64),
            "levels": 64 + FLOATS[:16],
        },
        lambda code, d: (np.float64(64 + FLOATS[code]) - 64) * d,
    ),
    "functions": (
        {
            "decode": lambda f: Terms(f.codes, jnp.exp2(-float16(f.d))),
            "levels": lambda code: jnp.sqrt(code.astype(jnp.float32)),
        },
        lambda code, d: np.sqrt(np.float64(code)) * 2**-d,
    ),
}


@pytest.fixture
def _registry(monkeypatch):
    monkeypatch.setattr(registry, "_FORMATS", dict(registry._FORMATS))


@pytest.mark.usefixtures("_registry")
@pytest.mark.filterwarnings("error")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "device"),
    [(kind, H100) for kind in OWN_FORMATS]
    + [
        pytest.param(kind, MI300, marks=needs_linker)
        for kind in ("a table of any bytes", "unsigned bytes", "groups of four", "functions")
    ],
    ids=lambda value: getattr(value, "platform", value),
)
def test_a_format_of_ones_own(kind, device):
    declaration, formula = OWN_FORMATS[kind]
    w, codes, d = declared(**{"decode": scaled} | declaration)
    dense = formula(codes, d)
    with emulated(device, first_use_check=True):
        for m, options, tolerance in [
            (3, {}, DEFAULT),
            (9, {}, DEFAULT),
            (130, {}, DEFAULT),
            (4, {"activations": "int8"}, 1e-4),
            (2, {"precision": "highest"}, 1e-10),
        ]:
            x = normal(m, 96)
            assert_close(qjax.qmatmul(x, w, backend="gpu", **options), x @ dense.T, tolerance)


@pytest.mark.usefixtures("_registry")
@pytest.mark.parametrize(
    ("levels", "formula", "reason"),
    [
        (
            lambda code: jnp.log1p(code.astype(jnp.float32)),
            np.log1p,
            "`log1p`, at .*test_gpu_backend",
        ),
        (
            lambda code: jnp.asarray(FLOATS)[code],
            lambda code: FLOATS[np.int32(code)],
            "not fit for a kernel",
        ),
    ],
    ids=["a library's function", "a captured table"],
)
def test_a_decode_beyond_the_compiler_runs_on_xla(levels, formula, reason):
    w, codes, d = declared(scaled, levels=levels)
    x = normal(2, 96)
    with emulated(H100), pytest.warns(UserWarning, match="slower xla"):
        assert re.search(reason, qjax.explain(x, w).others["gpu"])
        assert_close(qjax.qmatmul(x, w), x @ (formula(np.float64(codes)) * d).T, DEFAULT)


@pytest.mark.slow
@pytest.mark.parametrize("field", ["subgroup_size", "block_m", "block_n", "block_k", "split_k"])
@needs_linker
def test_the_tuner_varies_each_size_and_each_changes_the_kernel(field, tmp_path, monkeypatch):
    problem = problem_for("q4_0", 4, 4096, 4096)
    default, *others = gpu.candidates(problem, RDNA2)
    assert default == gpu.configure(problem, RDNA2, Config())
    other = next(config for config in others if given(config)[field] != given(default)[field])
    monkeypatch.setenv("QJAX_DUMP_DIR", str(tmp_path))
    for config in Config(), Config(**{field: given(other)[field]}):
        lower_for(
            RDNA2,
            lambda x, w, c=config: qjax.qmatmul(x, w, config=c),
            normal(4, 4096),
            weights_like("q4_0", 4096, 4096),
        )
    codes = {re.sub(r"qmatmul_\w+", "", file.read_text()) for file in tmp_path.glob("*.s")}
    assert len(codes) == 2


@pytest.mark.parametrize(
    "options",
    [{}, {"transposed": True}, {"precision": "highest"}, {"activations": "int8"}],
    ids=str,
)
@pytest.mark.parametrize("device", [H100, MI300, RADEON], ids=lambda device: device.kind)
def test_candidates_are_complete_and_distinct(device, options):
    for format in "q4_0", "q6_k", "f16":
        for m in 1, 7, 48, 130, 4096:
            problem = problem_for(format, m, 4112, 11008, **options)
            configs = list(gpu.candidates(problem, device))
            assert configs[0] == gpu.configure(problem, device, Config())
            assert configs == [gpu.configure(problem, device, config) for config in configs]
            assert len(set(configs)) == len(configs) > 2


@pytest.mark.parametrize("m", [1, 2048])
@pytest.mark.parametrize("field", ["tile_m", "num_threads"])
def test_a_cpus_sizes_are_refused(m, field):
    with pytest.raises(ValueError, match=f"no use for {field}"):
        gpu.configure(problem_for("q4_0", m, 4096, 4096), H100, Config(**{field: 2}))


_SHARDED = """
from tests.support.backends import H100
from tests.support.fake_gpu import emulated
from tests.ops.sharding_cases import *

whole, dense = weights((N, K))
with emulated(H100, first_use_check=True):
    for mesh in AUTO, EXPLICIT:
        w = place(whole, mesh, "a", "b")
        with jax.set_mesh(mesh):
            y, dx = run_in_place(with_gradient, X, w, DY)
        assert_close(y, X @ dense.T, 5e-5)
        assert_close(dx, DY @ dense, 5e-5)
        text = jax.jit(with_gradient).lower(X, w, DY).compile().as_text()
        print(text.count('custom_call_target="qjax_launch"'), "kernels")
"""


@pytest.mark.slow
def test_sharded_weights():
    output = output_of(start_python("-W", "error", "-c", _SHARDED, JAX_NUM_CPU_DEVICES="4"))
    assert output == "2 kernels\n" * 2
