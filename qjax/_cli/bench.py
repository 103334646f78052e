"""`qjax bench [FILE]`: qmatmul's error and speed on this machine, beside dense `jnp.matmul`."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import qjax
from qjax._cli.common import DTYPES, MODEL, add_activations, by_kind, machine, open_model, positive
from qjax._ops.explain import repacks
from qjax._table import format_table
from qjax._tuning import timing
from qjax.formats import registry
from qjax.lowering import dispatch

_FORMATS = ["q4_0", "q8_0", "q4_k", "q6_k"]
_DTYPES = ["float32", "bfloat16"]
_SHAPE = [4096, 4096]
_QUANTIZED_ROWS = 256  # Seeded weights repeat after so many: a kernel cannot tell.
_MOST_WEIGHTS = 1 << 25  # Of a file's matrix, or the dense baseline takes gigabytes and minutes.
_CHECKED_ROWS = 1024
_ROUNDS = 5
_CASE_TITLES = "format", "N x K", "x", "activations", "backend"
_FIGURE_TITLES = "M", "NMSE", "time", "GB/s", "GOP/s", "vs dense"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", help=f"{MODEL} (default: seeded weights)")
    parser.add_argument("--formats", nargs="+", help=f"(default: {_FORMATS}, or the file's)")
    parser.add_argument(
        "--shape", type=positive, nargs=2, metavar=("N", "K"), help=f"(default: {_SHAPE})"
    )
    add_activations(parser, rows=[1, 8, 256])
    parser.add_argument(
        "--dtype", choices=DTYPES, nargs="+", default=_DTYPES, help=f"of x (default: {_DTYPES})"
    )
    parser.add_argument("--backend", choices=dispatch.BACKENDS, help="(default: this device's)")


def run(arguments: argparse.Namespace) -> int:
    sources = _from_file(arguments) if arguments.file else _seeded(arguments)
    rows: list[tuple[str, ...]] = []
    total = len(sources) * len(arguments.dtype) * len(arguments.m) * len(set(arguments.activations))
    with tqdm(total=total, desc="timing", leave=False, disable=None) as bar:
        for w in (source() for source in sources):
            for row in (row for dtype in arguments.dtype for row in _measure(w, dtype, arguments)):
                rows.append(row)
                bar.update()
    print(machine())
    print(format_table(_CASE_TITLES + _FIGURE_TITLES, rows, text_columns=len(_CASE_TITLES)))
    caches = "may stay in a cache" if repacks(()) else "rotate to stay out of caches"
    print(
        f"\nNMSE is against float64. GB/s counts the weights, which {caches}.\n"
        "'vs dense' is the speed relative to jnp.matmul with weights of x's type."
    )
    return int(any("WRONG" in row for row in rows))


def _seeded(arguments: argparse.Namespace) -> list[Callable[[], qjax.QArray]]:
    n, k = arguments.shape or _SHAPE
    formats = [registry.find(name) for name in arguments.formats or _FORMATS]
    for format in formats:
        registry.check_row_length(format, k)

    def make(format: qjax.formats.Format) -> qjax.QArray:
        weights = np.random.default_rng(0).standard_normal((min(n, _QUANTIZED_ROWS), k), np.float32)
        raw = qjax.to_bytes(qjax.quantize(weights, format))
        return qjax.from_bytes(np.resize(raw, (n, raw.shape[1])), format, shape=(n, k))

    return [functools.partial(make, format) for format in formats]


def _from_file(arguments: argparse.Namespace) -> list[Callable[[], qjax.QArray]]:
    """For each format, a matrix of the shape in which the file holds most of its weights."""
    if arguments.shape:
        raise ValueError("A file's tensors have their own shapes. Give a file or --shape.")
    kinds = by_kind(model := open_model(arguments.file), arguments.file)
    by_size = sorted(kinds.items(), key=lambda kind: sum(entry.nbytes for entry in kind[1]))
    entries = {format: group[0] for (format, _), group in by_size}
    formats = [registry.find(name) for name in arguments.formats or sorted(f.name for f in entries)]
    if absent := [format.name for format in formats if format not in entries]:
        raise ValueError(
            f"{arguments.file!r} has no matrix in {', '.join(absent)}, only in "
            f"{', '.join(format.name for format in entries)}."
        )

    def read(format: qjax.formats.Format) -> qjax.QArray:
        n, k = entries[format].shape[-2:]
        return model._first_rows(entries[format].name, min(n, max(1, _MOST_WEIGHTS // k)))

    return [functools.partial(read, format) for format in formats]


def _measure(
    w: qjax.QArray, dtype: str, arguments: argparse.Namespace
) -> Iterator[tuple[str, ...]]:
    """The table's rows for one matrix and one type of x."""
    n, k = w.shape
    dense = qjax.dequantize(w)
    checked = np.unique(np.linspace(0, n - 1, _CHECKED_ROWS).astype(int))
    checked_weights = np.asarray(dense)[checked]
    rotation: Callable[[Any], Iterator[Any]] = (
        itertools.repeat if repacks(w) else timing.cold_copies
    )
    copies = rotation(w)
    for m in arguments.m:
        x = jnp.asarray(np.random.default_rng(m).standard_normal((m, k)).astype(dtype))
        options = {
            mode: {"activations": mode, "backend": arguments.backend}
            for mode in arguments.activations
        }
        calls = {
            mode: _call(functools.partial(qjax.qmatmul, **options[mode]), x, copies)
            for mode in options
        }
        product, is_transposed = _dense_product(m, n, k, dtype)
        dense_copies = rotation((dense.T if is_transposed else dense).astype(dtype))
        calls["dense"] = _call(product, x, dense_copies)
        timings = timing.take_turns(calls, rounds=_ROUNDS)
        for mode in options:
            try:
                y = jnp.asarray(np.asarray(calls[mode]())[:, checked])
                error = qjax.testing.assert_parity(y, x, checked_weights, mode)
            except AssertionError:
                error = None
            seconds = timings[mode].seconds
            yield (
                w.format.name,
                f"{n} x {k}",
                dtype,
                mode,
                qjax.explain(x, w, **options[mode]).backend,
                str(m),
                "WRONG" if error is None else f"{error:.0e}",
                timing.format_seconds(seconds),
                f"{w.nbytes / seconds / 1e9:.1f}",
                f"{2 * m * n * k / seconds / 1e9:.1f}",
                f"{timings['dense'].seconds / seconds:.2f}x",
            )


@functools.cache
def _dense_product(m: int, n: int, k: int, dtype: str) -> tuple[Callable[..., jax.Array], bool]:
    """The fastest way to write it, and whether that takes w as `[K, N]`."""
    x, w = (jax.device_put(np.ones((rows, k), dtype)) for rows in (m, n))
    ways = [(lambda x, w: x @ w.T, False), (lambda x, w: (w @ x.T).T, False), (jnp.matmul, True)]
    calls = {way: functools.partial(jax.jit(way[0]), x, w.T if way[1] else w) for way in ways}
    timings = timing.take_turns(calls, rounds=3)
    return min(timings, key=lambda way: timings[way].seconds)


def _call(fn: Callable[..., Any], x: jax.Array, copies: Iterator[Any]) -> Callable[[], Any]:
    jitted = jax.jit(fn)
    return lambda: jitted(x, next(copies))
