"""Settings for every test: CPU only, no implicit promotion, and quick compilation."""

import gc
import os
import tempfile

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, on XLA's cores.
# A developer's own tuning results must not decide what the tests run.
_CACHE = tempfile.TemporaryDirectory(prefix="qjax-tests-")
os.environ["QJAX_CACHE_DIR"] = _CACHE.name
os.environ.pop("QJAX_BACKEND", None)

import jax  # noqa: E402
import pytest  # noqa: E402

from qjax._cores import cores  # noqa: E402

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


def pytest_xdist_auto_num_workers(config):
    """The whole suite is shared out. Tests that are named run in this process, as pdb needs."""
    is_whole_suite = config.args_source is not pytest.Config.ArgsSource.ARGS
    return min(cores(), 4) if is_whole_suite else 0  # Each worker takes a few gigabytes.


def pytest_collection_finish():
    # Tracing makes many objects, and at the usual threshold collecting takes 5% of the time.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _optimization(request, monkeypatch):
    """Most programs here are small and run once, so LLVM's optimizations only cost time.

    They stay on for the tests that are marked `optimized`, and always for qjax's own kernels.
    """
    is_off = request.node.get_closest_marker("optimized") is None
    if not is_off and jax.config.values["jax_disable_most_optimizations"]:
        jax.clear_caches()  # They do not know which way a program was compiled.
    jax.config.update("jax_disable_most_optimizations", is_off)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_off))
