"""Each GPU backend beside dense bfloat16, dequantize-then-matmul and PyTorch's int4 kernel.

    python -m benchmarks.gpu speed

Every result is checked against float64 before anything is timed. The gradient is timed with the
last M. To try it without a GPU, pass small sizes: --n=256 --k=512 --m=1,16 --copy_mb=16.
"""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves room for PyTorch.

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

import qjax
from benchmarks.support.tables import table
from qjax._tuning.timing import copies_to_outgrow_cache, format_seconds, take_turns

_FORMATS = flags.DEFINE_list("formats", ["q4_0", "q4_k"], "Formats of the weights.")
_M = flags.DEFINE_list("m", ["1", "16", "64", "512", "2048"], "Rows of x.")
_N = flags.DEFINE_integer("n", 14336, "Rows of w.")
_K = flags.DEFINE_integer("k", 4096, "Columns of w.")
_BACKENDS = flags.DEFINE_list("backends", ["gpu", "mosaic", "xla"], "Backends to try.")
_CHAIN = flags.DEFINE_integer("chain", 8, "Products in one call, which share its overhead.")
_COPY_MB = flags.DEFINE_integer("copy_mb", 1024, "Size of the copy that measures bandwidth.")

_DENSE = "dense bfloat16"
_NMSE = 5e-5  # What qjax promises for bfloat16, and what its baselines are held to.


class Entry(NamedTuple):
    """A way to multiply: a call that does so `--chain` times, and its result as NumPy."""

    call: Callable[[], Any]
    result: Callable[[], np.ndarray]
    weight_bytes: int


def rotation(weights: Any, nbytes: int, copy: Callable[[Any], Any]) -> list[Any]:
    """The weights for each product of a chain, copied if a cache could hold them."""
    count = min(copies_to_outgrow_cache(nbytes), _CHAIN.value)
    copies = [weights, *(copy(weights) for _ in range(count - 1))]
    return [copies[i % count] for i in range(_CHAIN.value)]


def jax_entry(product: Callable[[jax.Array, Any], jax.Array], x: jax.Array, w: Any) -> Entry:
    # As separate arguments, equal operands do not let XLA share work between the products.
    ws = rotation(w, w.nbytes, functools.partial(jax.tree.map, jnp.copy))
    chain = jax.jit(lambda xs, ws: list(map(product, xs, ws)))
    call = functools.partial(chain, [x] * len(ws), ws)
    return Entry(call, lambda: np.asarray(call()[-1]), w.nbytes)


def torch_entry(x: jax.Array, w: qjax.QArray) -> Entry:
    """PyTorch's kernel on Q4_0's codes, with the scales rounded to bfloat16 as it needs."""
    import torch

    blocks = qjax.to_bytes(w).reshape(len(w), -1, w.format.block_bytes)
    scales = torch.from_numpy(blocks[..., :2].copy().view(np.float16)[..., 0].T.copy())
    nibbles = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=-1)
    codes = torch.from_numpy(nibbles.reshape(w.shape))
    if jax.default_backend() == "cpu":
        device, multiply = "cpu", torch._weight_int4pack_mm_for_cpu
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    else:
        device, multiply = "cuda", torch._weight_int4pack_mm
        pairs = (codes[:, ::2] << 4) | codes[:, 1::2]
        packed = torch._convert_weight_to_int4pack(pairs.to(device), 8)
    scales = torch.stack([scales, torch.zeros_like(scales)], dim=-1).to(device, torch.bfloat16)
    rows = torch.from_numpy(np.array(x, np.float32)).to(device, torch.bfloat16)
    nbytes = packed.nbytes + scales.nbytes
    ws = rotation((packed, scales), nbytes, lambda pair: [a.clone() for a in pair])

    def call() -> Any:
        ys = [multiply(rows, codes, w.format.block_size, scales) for codes, scales in ws]
        getattr(torch, device).synchronize()
        return ys[-1]

    return Entry(call, lambda: call().float().cpu().numpy(), nbytes)


def torch_runs_here() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return jax.default_backend() == "cpu" or torch.cuda.is_available()


def entries_for(
    x: jax.Array, w: qjax.QArray, dense: jax.Array, notes: set[str]
) -> dict[str, Entry]:
    entries = {
        _DENSE: jax_entry(lambda x, w: jnp.matmul(x, w.T), x, dense),
        "dequantize, matmul": jax_entry(lambda x, w: x @ qjax.dequantize(w, x.dtype).T, x, w),
    }
    if not torch_runs_here():
        notes.add("PyTorch is not installed for this device.")
    elif w.format.name == "q4_0":
        entries["PyTorch int4"] = torch_entry(x, w)
    for backend in _BACKENDS.value:
        try:
            qjax.explain(x, w, backend=backend)
        except ValueError as refusal:
            notes.add(str(refusal))
        else:
            product = functools.partial(qjax.qmatmul, backend=backend)
            entries[f"qjax {backend}"] = jax_entry(product, x, w)
    return entries


def gradient_entries(dy: jax.Array, w: qjax.QArray, dense: jax.Array) -> dict[str, Entry]:
    def gradient(dy: jax.Array, w: qjax.QArray) -> jax.Array:
        x = jax.ShapeDtypeStruct((len(dy), w.shape[1]), dy.dtype)
        return jax.linear_transpose(lambda x: qjax.qmatmul(x, w), x)(dy)[0]

    return {_DENSE: jax_entry(jnp.matmul, dy, dense), "qjax": jax_entry(gradient, dy, w)}


def errors_of(
    entries: dict[str, Entry], x: jax.Array, weights: np.ndarray, case: str
) -> dict[str, float]:
    """The NMSE of a sample of `x @ weights.T`, with its first and last rows and columns."""
    rows, columns = (np.unique(np.linspace(0, len(a) - 1, 1024, dtype=int)) for a in (x, weights))
    errors, sample = {}, (np.asarray(x)[rows], weights[columns])
    for name, entry in entries.items():
        y = entry.result()[np.ix_(rows, columns)]
        try:
            errors[name] = qjax.testing.assert_parity(y, *sample, tolerance=_NMSE)
        except AssertionError as failure:
            raise SystemExit(f"{name}, {case}: {failure}") from None
    return errors


def copy_bandwidth() -> float:
    """Bytes a second, read and written together."""
    data = jnp.zeros(_COPY_MB.value << 18, jnp.int32)
    copy = jax.jit(lambda a: a + 1)
    return 2 * data.nbytes / take_turns({0: lambda: copy(data)}, turn=0.05)[0].seconds


def normal(*shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape), jnp.bfloat16)


def main() -> None:
    n, k = _N.value, _K.value
    notes: set[str] = set()
    cases = []
    for format in _FORMATS.value:
        w = qjax.testing.random_qarray(format, (n, k))
        dense, exact = qjax.dequantize(w, jnp.bfloat16), np.asarray(qjax.dequantize(w))
        for m in map(int, _M.value):
            x = normal(m, k)
            entries = entries_for(x, w, dense, notes)
            cases.append((format, m, entries, errors_of(entries, x, exact, f"{format}, M = {m}")))
        dy, label = normal(m, n), f"{format}, gradient"
        entries = gradient_entries(dy, w, dense)
        cases.append((label, m, entries, errors_of(entries, dy, exact.T, label)))

    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, N = {n}, K = {k}, bfloat16 x.")
    print(f"Copy bandwidth: {copy_bandwidth() / 1e9:.0f} GB/s.")
    figures = "NMSE", "time", "GB/s of weights", "TFLOP/s", "speed / dense"
    add_row = table("format", "M", "kernel", *figures)
    for format, m, entries, errors in cases:
        timings = take_turns({name: entry.call for name, entry in entries.items()}, turn=0.05)
        for name, entry in entries.items():
            seconds = timings[name].seconds / _CHAIN.value
            add_row(
                format,
                str(m),
                name,
                f"{errors[name]:.0e}",
                format_seconds(seconds),
                f"{entry.weight_bytes / seconds / 1e9:.1f}",
                f"{2 * m * n * k / seconds / 1e12:.3g}",
                f"{timings[_DENSE].seconds / timings[name].seconds:.2f}x",
            )
    print("", *sorted(notes), sep="\n")
