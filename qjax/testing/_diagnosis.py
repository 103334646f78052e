"""Where a product went wrong, in words."""

from typing import Any

import numpy as np

from qjax.formats.qarray.layout import TILE

_SAMPLE = 128  # The rows, and the columns, of y that are searched for the block at fault.


def diagnose(
    y: np.ndarray,
    reference: np.ndarray,
    bound: np.ndarray,
    x: np.ndarray,
    w: np.ndarray,
    block_size: int,
) -> str:
    """The worst element of `y` `[M, N]`, the pattern of those beyond `bound`, the likely block."""
    error = y - reference
    with np.errstate(divide="ignore", invalid="ignore"):
        excess = np.where(np.isfinite(error), np.nan_to_num(np.abs(error) / bound), np.inf)
    row, column = np.unravel_index(excess.argmax(), excess.shape)
    wrong = excess > 1
    lines = [
        f"Worst: row {row} of x by row {column} of w is {y[row, column]:.7g}, "
        f"not {reference[row, column]:.7g} +- {bound[row, column]:.2g}.",
        f"Pattern: {_pattern(y, wrong)}.",
    ]
    if np.isfinite(error).all():
        rows, columns = (np.argsort(-excess.max(axis=axis))[:_SAMPLE] for axis in (1, 0))
        block = _culprit(error[np.ix_(rows, columns)], x[rows], w[columns], block_size)
        lines.append(f"Along K: {block}.")
    return "\n".join(lines)


def _pattern(y: np.ndarray, wrong: np.ndarray) -> str:
    if not wrong.any():
        return "no element stands out, so the precision is too low throughout"
    rows = _which(wrong.any(axis=1), "row")
    columns = _which(wrong.any(axis=0), "column")
    text = f"{wrong.sum()} of {wrong.size} elements are wrong, in {rows} and {columns}"
    if not y[wrong].any():
        return f"{text}; they are all zero"
    if not np.isfinite(y[wrong]).any():
        return f"{text}; none of them is finite"
    return text


def _which(wrong: Any, noun: str) -> str:
    """Names the positions that are set."""
    found, size = np.flatnonzero(wrong), len(wrong)
    first, last = found[0], found[-1]
    if len(found) == size:
        return f"every {noun}"
    if len(found) == 1:
        return f"the last {noun} only" if last == size - 1 else f"{noun} {first} only"
    if noun == "column" and size > TILE and first >= (size - 1) // TILE * TILE:
        return f"the last tile only (columns {first} to {last})"
    if len(found) == last - first + 1:
        return f"{noun}s {first} to {last} only"
    if len(found) > 2 and (period := np.gcd.reduce(np.diff(found))) > 1:
        return f"only {noun}s that are {first % period} modulo {period}"
    return f"{len(found)} of {size} {noun}s"


def _culprit(error: np.ndarray, x: np.ndarray, w: np.ndarray, block_size: int) -> str:
    """The block of K that best explains `error`, and how well."""
    starts = np.arange(0, x.shape[1], block_size)
    energy = np.sum(error**2)
    shares = np.stack([x[:, k : k + block_size] @ w[:, k : k + block_size].T for k in starts])

    tails = np.cumsum(shares[::-1], axis=0)[::-1]
    for missing, words in (shares, "block {} is"), (tails, "blocks {} to the last are"):
        left = np.sum((error + missing) ** 2, axis=(1, 2))
        if left.min() < 0.01 * energy:
            return f"of {len(starts)} blocks, {words.format(left.argmin())} missing from the sum"

    # A wrong weight in column k adds a multiple of x[:, k] to a column of y.
    tiny = np.finfo(np.float64).tiny
    by_column = np.sum((x.T @ error) ** 2, axis=1) / (np.sum(x**2, axis=0) + tiny)
    if len(x) > 3 and by_column.max() > 0.99 * energy:
        block, place = divmod(int(by_column.argmax()), block_size)
        return f"the error follows weight {place} of block {block}"

    by_block = np.tensordot(shares, error) ** 2 / (np.sum(shares**2, axis=(1, 2)) + tiny)
    share = by_block.max() / energy
    return f"the worst is block {by_block.argmax()}, which explains {share:.0%} of the error"
