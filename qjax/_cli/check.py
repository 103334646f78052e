"""`qjax check`: every format on this device, against float64."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import qjax
from qjax._cli.common import machine
from qjax._ops.explain import repacks
from qjax._table import format_table, printable
from qjax.formats import registry
from qjax.formats.format import Format
from qjax.lowering import dispatch
from qjax.testing import HARD_INPUTS, HardInput, assert_parity

_RANDOM = HARD_INPUTS[0]
_VALUES = [case for case in HARD_INPUTS if case.name.startswith(("random", "x_", "w_"))]
_MANY_ROWS = [dataclasses.replace(case, m=65) for case in _VALUES]


@dataclasses.dataclass(frozen=True)
class _Column:
    """Inputs, and the way in which they are multiplied. Each shape costs a compilation."""

    title: str
    cases: Sequence[HardInput]
    dtype: str = "float32"
    activations: str | None = None
    precision: str | None = None
    backward: bool = False


_COLUMNS = (
    _Column("M=1", [case for case in HARD_INPUTS if case.m == 1]),
    _Column("highest", _VALUES, precision="highest"),
    _Column("bfloat16", _MANY_ROWS, dtype="bfloat16"),
    _Column("int8", _VALUES, activations="int8"),
    _Column("backward", [_RANDOM], backward=True),
)
_MORE_COLUMNS = (
    _Column("float16", _VALUES, dtype="float16"),
    _Column("int8_row", _VALUES, activations="int8_row"),
    _Column("uint8_tensor", _VALUES, activations="uint8_tensor"),
    _Column("int8 M=65", _MANY_ROWS, activations="int8"),
    _Column("edges", [case for case in HARD_INPUTS if case not in _VALUES]),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--formats", nargs="+", help="(default: all)")
    parser.add_argument(
        "--backends",
        nargs="+",
        choices=dispatch.BACKENDS,
        help="(default: those with a kernel for this device, or else xla)",
    )
    parser.add_argument(
        "--full", action="store_true", help="add more modes and shapes; five times as long"
    )


def run(arguments: argparse.Namespace) -> int:
    formats = [registry.find(name) for name in arguments.formats or registry.names()]
    columns = _COLUMNS + _MORE_COLUMNS * arguments.full
    jobs = [(f, backend) for f in formats for backend in arguments.backends or _backends(f)]
    failures = []

    def cell(check: Callable[[], str], label: str) -> str:
        try:
            return check()
        except Exception as error:  # A device's compiler may raise anything; the rest must go on.
            lines = f"{label}: {type(error).__name__}: {error}".splitlines()[:5]
            failures.append("\n  ".join(map(printable, lines + getattr(error, "__notes__", []))))
            return "FAIL"

    rows = []
    for format, backend in tqdm(jobs, desc="checking", unit="format", leave=False, disable=None):
        label = f"{format.name} on {backend}"
        checks = {"take": functools.partial(_check_take, format)} | {
            column.title: functools.partial(_check, column, format, backend) for column in columns
        }
        cells = [cell(check, f"{label}, {title}") for title, check in checks.items()]
        if set(cells[1:]) == {"-"}:
            failures.append(f"{label}: nothing ran, as {_unsupported_reason(format, backend)}")
        rows.append((format.name, backend, *cells))

    titles = ("format", "backend", "take", *(column.title for column in columns))
    print(machine())
    print(format_table(titles, rows, text_columns=2))
    print("\nFigures are the worst NMSE against float64; '-' is a call that the backend refuses.")
    print(*failures, f"{len(failures)} failed." if failures else "All passed.", sep="\n")
    return int(bool(failures))


def _backends(format: Format) -> list[str]:
    kernels = [name for name in dispatch.BACKENDS if name not in ("xla", "interpret")]
    runs = [b for b in kernels if not all(_unsupported_reason(format, b, c) for c in _COLUMNS)]
    return runs or ["xla"]


def _unsupported_reason(format: Format, backend: str, column: _Column = _COLUMNS[0]) -> str | None:
    x, w = column.cases[0].make(format, dtype=column.dtype)
    try:
        qjax.explain(
            x, w, activations=column.activations, precision=column.precision, backend=backend
        )
    except ValueError as error:
        return str(error)
    return None


def _reference(w: qjax.QArray) -> np.ndarray:
    """The weights by gguf's decoder, which owes nothing to this device, if it knows the format."""
    try:
        with np.errstate(all="ignore"):
            kind = gguf.GGMLQuantizationType[w.format.name.upper()]
            return gguf.quants.dequantize(qjax.to_bytes(w), kind)
    except (KeyError, NotImplementedError):
        return np.asarray(qjax.dequantize(w))


def _check_take(format: Format) -> str:
    _, w = _RANDOM.make(format)
    rows = np.arange(len(w))[::-1]
    actual, expected = np.asarray(qjax.take(w, rows)), _reference(w)[rows]
    if wrong := np.sum(actual.view(np.uint32) != expected.view(np.uint32)):
        raise AssertionError(f"{wrong} of {actual.size} weights differ from the reference.")
    return "exact"


def _check(column: _Column, format: Format, backend: str) -> str:
    if _unsupported_reason(format, backend, column):
        return "-"
    multiply = functools.partial(
        qjax.qmatmul,
        activations=column.activations,
        precision=column.precision,
        preferred_element_type=jnp.float32,
        backend=backend,
    )

    def products(inputs: list[Any]) -> list[jax.Array]:
        return [multiply(x, w) for x, w in inputs]

    errors, inputs = [], [case.make(format, dtype=column.dtype) for case in column.cases]
    # metaljax stops fusing a product that is given several weights in turn, so each gets its own.
    results = (jax.jit(products) if repacks(inputs) else products)(inputs)
    for case, (x, w), y in zip(column.cases, inputs, results, strict=True):
        dense = _reference(w)
        if column.backward:  # A product too: of the cotangent, by the transposed weights.
            _, pull_back = jax.vjp(functools.partial(multiply, w=w), x)
            x = jnp.asarray(np.random.default_rng(0).standard_normal((len(x), len(w)), np.float32))
            (y,), dense = pull_back(x), dense.T
        try:
            errors.append(
                assert_parity(y, x, dense, column.activations, precision=column.precision)
            )
        except AssertionError as error:
            error.add_note(f"The input is {case.name!r} of qjax.testing.HARD_INPUTS.")
            raise
    return f"{max(errors):.0e}"
