"""Settings for every test: CPU only, and no implicit promotion."""

import os
import tempfile

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin, on XLA's cores.
# A developer's own tuning results must not decide what the tests run.
_CACHE = tempfile.TemporaryDirectory(prefix="qjax-tests-")
os.environ["QJAX_CACHE_DIR"] = _CACHE.name

import jax  # noqa: E402

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
