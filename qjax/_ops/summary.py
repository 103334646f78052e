"""summary: the format, size and error of each matrix in a tree."""

import dataclasses
import html
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from qjax._ops.trees import LazyTensors, Tensor
from qjax._table import format_table, printable
from qjax.formats.qarray import is_qarray
from qjax.formats.qarray.convert import dequantize
from qjax.formats.qarray.views import storage_key

_OTHER, _TOTAL = "vectors and scalars", "total"
_WEIGHTS_AT_ONCE = 1 << 16  # Widened to float64 for the NMSE.


class Row(NamedTuple):
    """A matrix, or any array of more axes.

    Attributes:
      path: its keys in the tree, joined with dots.
      format: a QArray's, or the name of a plain array's type.
      bits: for each weight, in memory. None if there are no weights.
      nmse: None unless both the tree and the reference have its values.
      same_as: the earlier path of the same array, which is the one that the totals count.
    """

    path: str
    shape: tuple[int, ...]
    format: str
    bits: float | None
    nbytes: int
    nmse: float | None
    same_as: str | None


class Total(NamedTuple):
    """The sum of some arrays."""

    arrays: int
    weights: int
    bits: float | None
    nbytes: int


class _Table(NamedTuple):
    titles: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` found. It prints as tables, in a terminal or a notebook.

    Attributes:
      rows: a named tuple for each matrix, in the tree's order.
      totals: one for each format of the rows, then "vectors and scalars", if any, and "total".
    """

    rows: tuple[Row, ...]
    totals: Mapping[str, Total]

    def __repr__(self) -> str:
        return "\n\n".join(format_table(*table) for table in self._tables())

    def _repr_html_(self) -> str:
        return "\n".join(map(_html_table, self._tables()))

    def _tables(self) -> Iterator[_Table]:
        has_nmse = any(row.nmse is not None for row in self.rows)
        rows = [
            (
                row.path if row.same_as is None else f"{row.path} (same as {row.same_as})",
                str(list(row.shape)),
                row.format,
                _figure(row.bits, ".2f"),
                f"{row.nbytes:,}",
                *[_figure(row.nmse, ".1e")] * has_nmse,
            )
            for row in self.rows
        ]
        titles = ("path", "shape", "format", "bits/weight", "bytes", *["NMSE"] * has_nmse)
        yield _Table(titles, rows, text_columns=3)
        rows = [
            (name, f"{arrays:,}", f"{weights:,}", _figure(bits, ".2f"), f"{nbytes:,}")
            for name, (arrays, weights, bits, nbytes) in self.totals.items()
        ]
        yield _Table(("format", "arrays", "weights", "bits/weight", "bytes"), rows, text_columns=1)


def summary(tree: Any, reference: Any = None) -> Summary:
    """A row for each matrix of `tree`, packed or not, and totals that count each array once.

    Args:
      tree: any pytree. Its arrays may be abstract. A model from `load_gguf` or `load_safetensors`
        is read a tensor at a time.
      reference: a tree or model with the dense values, at the same paths, for each matrix's NMSE.
    """
    originals = list(_entries(reference))
    # By name too, since a file's names are flat where a tree is nested.
    by_place = {place: entry for entry in originals for place in (entry.name, entry.path)}
    rows: list[Row] = []
    first_paths: dict[Hashable, str] = {}
    sizes: dict[str, list[tuple[int, int]]] = {}
    is_matched = False
    for entry in _entries(tree):
        if not hasattr(array := entry.read(), "shape"):  # A saved tree's number or string.
            continue
        weights, nbytes = math.prod(array.shape), _nbytes(array)
        is_matrix = is_qarray(array) or len(array.shape) > 1
        format = array.format.name if is_qarray(array) else str(array.dtype)
        if (same_as := first_paths.get(entry.key)) is None:
            first_paths[entry.key] = entry.name
            sizes.setdefault(format if is_matrix else _OTHER, []).append((weights, nbytes))
        if is_matrix:
            original = by_place.get(entry.path) or by_place.get(entry.name)
            is_matched |= original is not None
            nmse = _nmse(entry.name, array, original.read()) if original else None
            bits = _bits(weights, nbytes)
            rows.append(Row(entry.name, tuple(array.shape), format, bits, nbytes, nmse, same_as))
        del array  # Before the next is read.
    if reference is not None and rows and not is_matched:
        raise ValueError(
            f"The reference has none of the tree's matrices, such as {rows[0].path!r}; its first "
            f"paths are {[entry.name for entry in originals[:3]]}. Give it the tree's structure."
        )
    formats = sorted(sizes, key=lambda format: (format == _OTHER, format))
    totals = {format: _total(sizes[format]) for format in formats}
    totals[_TOTAL] = _total([size for group in sizes.values() for size in group])
    return Summary(tuple(rows), totals)


class _Entry(NamedTuple):
    """An array of a tree: the leaf itself, or the one that `leaf`, an open file, has at `path`."""

    path: tuple[Any, ...]
    leaf: Any

    @property
    def name(self) -> str:
        return jax.tree_util.keystr(self.path, simple=True, separator=".")

    @property
    def key(self) -> Hashable:
        """Equal for entries that are one array."""
        if isinstance(self.leaf, LazyTensors):
            return id(self.leaf), self.path[-1].key
        return storage_key(self.leaf) if is_qarray(self.leaf) else id(self.leaf)

    def read(self) -> Any:
        return self.leaf[self.path[-1].key] if isinstance(self.leaf, LazyTensors) else self.leaf


def _entries(tree: Any) -> list[_Entry]:
    # A list keeps alive the leaves that a node makes as it is flattened, so that no id is reused.
    entries: list[_Entry] = []
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_qarray):
        if isinstance(leaf, LazyTensors):
            entries += (_Entry((*path, jax.tree_util.DictKey(name)), leaf) for name in leaf)
        elif isinstance(leaf, Tensor | np.generic | jax.ShapeDtypeStruct):
            entries.append(_Entry(path, leaf))
    return entries


def _nbytes(array: Any) -> int:
    return int(array.nbytes if is_qarray(array) else math.prod(array.shape) * array.dtype.itemsize)


def _bits(weights: int, nbytes: int) -> float | None:
    return 8 * nbytes / weights if weights else None


def _total(sizes: Sequence[tuple[int, int]]) -> Total:
    weights, nbytes = sum(size[0] for size in sizes), sum(size[1] for size in sizes)
    return Total(len(sizes), weights, _bits(weights, nbytes), nbytes)


def _nmse(name: str, array: Any, original: Any) -> float | None:
    if array.shape != original.shape:
        raise ValueError(
            f"{name!r} has the shape {array.shape}, but {original.shape} in the reference. Give "
            "the reference the same axes there, or None."
        )
    if not (_has_float_values(array) and _has_float_values(original)):
        return None
    with jax.ensure_compile_time_eval():
        pair = [dequantize(a, jnp.float32) if is_qarray(a) else a for a in (array, original)]
    pieces = np.nditer(
        [np.asarray(a) for a in pair],
        flags=["buffered", "external_loop", "zerosize_ok"],
        op_dtypes=[np.float64, np.float64],
        casting="same_kind",
        buffersize=_WEIGHTS_AT_ONCE,
    )
    error = norm = np.float64(0)
    with np.errstate(all="ignore"):
        for actual, expected in pieces:
            differs = actual != expected  # A mask has infinities.
            error += np.square(actual - expected)[differs].sum()
            norm += np.square(expected).sum()
        return float(error and error / norm)


def _has_float_values(array: Any) -> bool:
    abstract = jax.ShapeDtypeStruct | jax.core.Tracer
    is_abstract = any(isinstance(leaf, abstract) for leaf in jax.tree.leaves(array))
    return jnp.issubdtype(array.dtype, jnp.floating) and not is_abstract


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _html_table(table: _Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        sides = ["left"] * table.text_columns + ["right"] * (len(cells) - table.text_columns)
        return "".join(
            f'<{tag} style="text-align: {side}">{html.escape(printable(cell))}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )

    body = "\n".join(f"<tr>{line('td', row)}</tr>" for row in table.rows)
    # Without these classes, a notebook typesets what a name has between dollar signs.
    return (
        '<table class="tex2jax_ignore mathjax_ignore">\n'
        f"<thead><tr>{line('th', table.titles)}</tr></thead>\n<tbody>\n{body}\n</tbody>\n</table>"
    )
