"""qjax on a real Metal platform. On a Mac, set JAX_PLATFORMS to `metal,cpu` or the like.

On Linux, `.ci/metal` gives it metaljax over MLX's CPU build.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from benchmarks.support import real_model
from qjax import Config
from qjax._cli import main
from qjax.testing import assert_parity, random_qarray
from tests.support import oracle
from tests.support.backends import FORMATS, normal
from tests.support.gguf_files import Type, build, tensor

pytestmark = pytest.mark.skipif(
    jax.default_backend() not in ("mps", "mtl", "metal"),
    reason="needs JAX_PLATFORMS to name a Metal plugin, as .ci/metal does",
)


def weights(format, *shape):
    w = random_qarray(format, shape)
    return w, oracle.dequantize(qjax.to_bytes(w), format)


@pytest.mark.parametrize("format", FORMATS)
def test_check(format, capsys):
    assert main(["check", "--formats", format, *["--full"] * (format in ("q5_0", "q5_1"))]) == 0
    machine, _, row, *_ = capsys.readouterr().out.splitlines()
    assert machine.startswith(jax.default_backend()) and "-" not in row.split()


@pytest.mark.parametrize("subgroup_size", [8, 16, 32, 64])
@pytest.mark.parametrize("format", ["q5_0", "q5_1", "q4_k"])
def test_subgroup_sizes(format, subgroup_size):
    w, dense = weights(format, 75, 768)
    for x in normal(1, 768), normal(15, 768):
        y = qjax.qmatmul(x, w, precision="highest", config=Config(subgroup_size=subgroup_size))
        assert_parity(y, x, dense, precision="highest")


def test_a_loop_over_chunks_that_divide_neither_axis():
    x, (w, dense) = normal(15, 17 * 32), weights("q5_1", 75, 17 * 32)
    assert_parity(qjax.qmatmul(x, w, config=Config(block_n=48, block_k=96)), x, dense)


def test_a_matrix_too_large_to_decode_at_once():
    part, dense = weights("q4_0", 112, 8192)
    raw = np.resize(qjax.to_bytes(part), (9000, 8192 * 18 // 32))
    x, w = normal(1, 8192), qjax.from_bytes(raw, "q4_0", shape=(9000, 8192))
    for config in None, Config(algorithm="dot"):
        assert qjax.explain(x, w, config=config).config.block_n < 9000
        assert_parity(qjax.qmatmul(x, w, config=config), x, np.resize(dense, w.shape))


def test_a_scan_over_a_stack():
    x, (stack, dense) = normal(30, 256), weights("q6_k", 3, 40, 256)
    ys = jax.lax.map(lambda i: qjax.qmatmul(x, stack[i]), jnp.arange(3))
    for i in range(3):
        assert_parity(ys[i], x, dense[i])


@pytest.mark.parametrize("tokens", [1, 20])
def test_experts_and_their_gradient(tokens):
    x, (experts, dense) = normal(tokens, 256), weights("q4_k", 4, 40, 256)
    ids, dy = np.random.default_rng(0).integers(4, size=(tokens, 2)), normal(tokens, 2, 40)
    y, pull_back = jax.vjp(lambda x: qjax.gather_qmatmul(x, experts, ids), x)
    chosen = dense.astype(np.float64)[ids]
    assert qjax.testing.nmse(y, np.einsum("tk,tenk->ten", x, chosen)) < 5e-5
    assert qjax.testing.nmse(*pull_back(dy), np.einsum("ten,tenk->tk", dy, chosen)) < 5e-5


def test_tune(tmp_path, monkeypatch):
    monkeypatch.setenv("QJAX_CACHE_DIR", str(tmp_path))
    model, result = tmp_path / "model.gguf", tmp_path / "result.json"
    model.write_bytes(build([tensor("w", normal(512, 1024), Type.Q5_0)]))
    options = ["--m", "1", "--activations", "float", "--budget", "600", "--save", str(result)]
    assert main(["tune", str(model), *options]) == 0

    (search,) = qjax.TuningResult.load(result).searches.values()
    assert [trial.failure for trial in search.trials if trial.failure] == []
    varied = {name for trial in search.trials for name in trial.config.to_json()["config"]}
    assert varied == {"algorithm", "block_n", "block_k", "subgroup_size"}
    (stored,) = tmp_path.glob("tuning/*/*.json")
    assert json.loads(stored.read_text())["key"]["device"].startswith(jax.default_backend())
    x, w = normal(1, 1024), qjax.load_gguf(model)["w"]
    assert qjax.explain(x, w).config == qjax.explain(x, w, config=search.best.config).config


def test_llama_gives_the_cpus_greedy_tokens():
    example = Path(__file__).parents[3] / "examples" / "llama.py"
    command = [sys.executable, example, f"--model={real_model.gguf_path('Q4_K_M')}"]
    command += ["--prompt=The capital of France is", "--tokens=10", "--noint8"]
    here = subprocess.check_output(command, text=True)
    on_cpu = subprocess.check_output(command, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert here == on_cpu and "Paris" in here
