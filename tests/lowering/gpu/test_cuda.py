"""qjax under JAX's real CUDA plugin, on the mock driver. JAX finds its cards when it starts, so
each test is another process. `cuda_cases.py` has those that can share one."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import gguf_files, mock_cuda
from tests.support.cross_compile import needs_cuda_plugin

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    needs_cuda_plugin,
    pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler"),
]

ROOT = Path(__file__).parents[3]
_START = """
import jax, numpy as np, qjax
from tests.support import mock_cuda
from tests.support.operands import assert_close, normal, weights

(w, dense), x = weights((40, 64)), normal(2, 64)

def multiply():
    assert_close(qjax.qmatmul(x, w), x @ dense.T, 5e-5)
    print("right on", qjax.explain(x, w).backend)
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python on the mock, and returns its output and the cards' events."""

    def run(*arguments, card="a100", count=1, status=0, **variables):
        log = tmp_path / "events.jsonl"
        log.write_text("")
        variables |= mock_cuda.environment(sys.executable, log, card, count)
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"QJAX_CACHE_DIR": str(tmp_path)} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        assert result.returncode == status, result.stdout
        assert status or "DOES NOT WORK" not in result.stdout, result.stdout
        return result.stdout, mock_cuda.events(log)

    return run


def launched(events):
    """The names of qjax's kernels that have run."""
    return [event["name"] for event in events if event["kind"] == "launch" and event["ours"]]


def test_public_calls_on_two_cards(python):
    cases = Path(__file__).with_name("cuda_cases.py")
    output, _ = python("-m", "pytest", cases, "-p", "no:cacheprovider", count=2)
    assert " passed" in output


def test_the_readmes_example(python):
    example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[1]
    comparison = """
from tests.support.operands import assert_close
assert y.device.platform == "gpu"
with jax.default_device(cpu := jax.devices("cpu")[0]):
    packed, rows = jax.device_put((qparams, x), cpu)
    assert_close(y, model({name: qjax.dequantize(w) for name, w in packed.items()}, rows), 1e-4)
"""
    output, events = python("-c", example + comparison)
    assert "q4_k" in output and any("q4_k_n512_k512" in name for name in launched(events))


@pytest.mark.parametrize(
    ("card", "formats"), [("a100", ["q4_k"]), ("rtx4090", ["fp8_e4m3", "iq4_nl"])]
)
def test_qjax_check(python, card, formats):
    output, events = python("-m", "qjax", "check", "--formats", *formats, card=card)
    assert f"cuda {mock_cuda.MODELS[card].name}" in output and "All passed." in output
    for format in formats:
        assert re.search(rf"^{format} +gpu +exact( +\de[-+]\d+){{5}}$", output, re.M), output
        assert any(format in name for name in launched(events))


def test_qjax_tune(python, tmp_path):
    matrix = gguf_files.tensor("blk.0.up.weight", gguf_files.normal(512, 512), gguf_files.Type.Q4_0)
    (model := tmp_path / "model.gguf").write_bytes(gguf_files.build([matrix]))
    saved = tmp_path / "result.json"
    # A call would repeat the product 64 times, to hide a cost that is nothing beside emulation.
    script = f"""
import qjax._cli, qjax._tuning.workload
qjax._tuning.workload._MOST_REPEATS = 1
qjax._cli.main("tune {model} --m 4 --activations float --budget 20 --save {saved}".split())
(search,) = qjax.TuningResult.load("{saved}").searches.values()
assert not any(trial.failure for trial in search.trials), search
"""
    output, events = python("-c", script)
    assert "A100" in output and "Results are kept" in output
    assert len({name for name in launched(events) if "n512_k512" in name}) > 1


@pytest.mark.parametrize(
    "call",
    [
        "assert_close(qjax.qmatmul(x, jax.device_put(w, card)), x @ dense.T, 5e-5)",
        "with jax.default_device(card): jax.jit(qjax.qmatmul).lower(x, jax.eval_shape(lambda: w))",
    ],
    ids=["weights", "default_device"],
)
def test_a_card_that_the_user_leaves_alone_is_left_alone(python, call):
    script = f"""
import jax
jax.config.update("jax_default_device", "cpu")
{_START}
jax.config.update("jax_default_device", None)
card = jax.devices("cuda")[1]
{call}
"""
    _, events = python("-c", script, count=2)
    assert launched(events) and {event["card"] for event in events} == {1}


def test_the_first_use_may_come_after_the_main_thread_has_ended(python):
    script = f"""{_START}
import threading
threading.Thread(target=lambda: (threading.main_thread().join(), multiply())).start()
"""
    output, events = python("-c", script)
    assert "right on gpu" in output and len(set(launched(events))) == 2


def test_after_a_bad_address_it_says_to_restart_and_how(python):
    script = f"{_START}\nmock_cuda.inject('bad_address')\nmultiply()"
    output, _ = python("-c", script, status=1)
    message = (
        r"RuntimeError: .*Restart it .* (\w+)=(\w+)\. .*ILLEGAL_ADDRESS.*driver for CUDA 13.1,"
    )
    advice = re.search(message, output)
    assert advice and "from now on" not in output, output
    output, events = python("-c", script, **dict([advice.groups()]))
    assert "right on xla" in output and not launched(events)


def test_another_process_runs_what_was_cached_or_serialized(python, tmp_path):
    script = f"""{_START}
import pathlib, pickle
from jax.experimental import serialize_executable as executables

jax.monitoring.register_event_listener(lambda name, **_: print(name))
multiply()
file, (other, other_dense) = pathlib.Path("{tmp_path}/executable"), weights((72, 64))
if file.exists():
    product = executables.deserialize_and_load(*pickle.loads(file.read_bytes()))
    assert_close(product(x, other), x @ other_dense.T, 5e-5)
else:
    compiled = jax.jit(qjax.qmatmul).lower(x, other).compile()
    file.write_bytes(pickle.dumps(executables.serialize(compiled)))
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    (first, _), (second, events) = (python("-c", script, card="h100", **cache) for _ in range(2))
    assert "cache_misses" in first and "cache_hits" in second and "cache_misses" not in second
    assert "right on gpu" in second and len(set(launched(events))) == 3


def test_the_trial_for_a_real_card_runs_through(python, tmp_path):
    profiler = tmp_path / "ncu"  # It drops its options, and runs the rest.
    profiler.write_text('#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift; done\nexec "$@"')
    profiler.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), *os.get_exec_path()])
    output, _ = python("-m", "benchmarks.gpu", "trial", tmp_path, "--dry_run", PATH=path)
    for stage in "check", "speed", "tuning", "profile", "first_call", "mosaic":
        assert f"{stage}: passed" in output
    assert "| qjax gpu |" in (tmp_path / "speed.log").read_text()
