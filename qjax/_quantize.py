"""From dense weights to a QArray: checks, chunking and packing around a format's quantizer."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from qjax.formats import registry
from qjax.formats.convert import dequantize
from qjax.formats.decode import decode_rows
from qjax.formats.format import Format
from qjax.formats.layout import TILE, pack_values, tiles_for
from qjax.formats.qarray import QArray, Structure, matrix_ids, stored_matrices

_CHUNK_WEIGHTS = 1 << 17  # Quantized at once, so that a search's temporaries stay in cache.
_SAFE_MAGNITUDE = float(np.finfo(np.float16).max)  # Smaller weights overflow no format's scale.


def quantize(
    weights: ArrayLike | QArray, format: str | Format, *, importance: ArrayLike | None = None
) -> QArray:
    """Quantizes `weights`, `[..., N, K]`, along K. A QArray is requantized.

    Args:
      weights: floating-point weights, or a QArray.
      format: one of `qjax.formats.names()`.
      importance: how much the squared error in each column counts, such as the mean square of
        the activations that it meets: `[K]`, or `[..., K]` with a row for each matrix of a stack.

    Raises:
      ValueError: if a weight is NaN, infinite or too large for the format. Under `jit`, where
        values are not known, its block decodes as non-finite instead.
    """
    format = registry.get(format)
    if format.quantize is None:
        raise ValueError(
            f"{format.name} declares no quantizer. Give its Format one, or use qjax.from_bytes."
        )
    if not isinstance(weights, QArray):
        weights = _refuse_gradient(_as_floats(weights))
    if weights.ndim < 2:
        raise ValueError(
            f"Weights must be [..., N, K], not {weights.shape}. A single row is (1, K)."
        )
    registry.check_row_length(format, weights.shape[-1])
    if importance is not None:
        importance = _refuse_gradient(_as_importance(importance, weights.shape))
    result, largest = _quantize(weights, importance, format)
    if not isinstance(largest, jax.core.Tracer) and not float(largest) <= _SAFE_MAGNITUDE:
        _check_representable(weights, result)
    return result


def fake_quantize(
    weights: ArrayLike, format: str | Format, *, importance: ArrayLike | None = None
) -> jax.Array:
    """`dequantize(quantize(weights))` in the dtype of `weights`, with the identity's gradient."""
    if isinstance(weights, QArray):
        raise TypeError("fake_quantize takes a dense array. qjax.quantize requantizes a QArray.")
    weights = _as_floats(weights)
    constant, importance = lax.stop_gradient((weights, importance))
    rounded = dequantize(quantize(constant, format, importance=importance), weights.dtype)
    return _straight_through(weights, rounded)


@jax.custom_jvp
def _straight_through(weights: jax.Array, rounded: jax.Array) -> jax.Array:
    return rounded


@_straight_through.defjvp
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _straight_through(*primals), tangents[0]


@jax.custom_jvp
def _refuse_gradient(values: jax.Array) -> jax.Array:
    """The identity. Without it, a gradient through the integer codes would silently be zero."""
    return values


@_refuse_gradient.defjvp
def _refuse_gradient_jvp(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "qjax.quantize has no gradient. Use qjax.fake_quantize for a straight-through one, or "
        "pass jax.lax.stop_gradient(weights) if the weights are frozen."
    )


def _as_floats(weights: ArrayLike) -> jax.Array:
    array = jnp.asarray(weights)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"Weights must be floating-point, not {array.dtype}. Cast them, or use "
            "qjax.from_bytes if they are quantized already."
        )
    return array


def _as_importance(importance: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    array = jnp.asarray(importance, jnp.float32)
    allowed = dict.fromkeys([shape[-1:], shape[:-2] + shape[-1:]])
    if array.shape not in allowed:
        raise ValueError(
            f"importance has a value for each column, so for weights of shape {shape} its shape "
            f"is {' or '.join(map(str, allowed))}, not {array.shape}."
        )
    if not isinstance(array, jax.core.Tracer):
        values = np.asarray(array)
        if at := _first(~np.isfinite(values) | (values < 0)):
            raise ValueError(
                f"importance{list(at)} is {values[at]}. It must be finite and not negative."
            )
    return array


def _first(mask: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element, or () if there is none."""
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))) if mask.any() else ()


def _check_representable(weights: jax.Array | QArray, result: QArray) -> None:
    values = np.asarray(dequantize(weights))
    if at := _first(faults := ~np.isfinite(values)):
        raise ValueError(
            f"weights{list(at)} is {values[at]}, the first of {faults.sum()} that are not finite. "
            "Mend them first, for example with jnp.nan_to_num."
        )
    if (overflowed := ~np.isfinite(dequantize(result))).any():
        magnitudes = np.abs(values) * overflowed
        at = _first(magnitudes == magnitudes.max())
        raise ValueError(
            f"weights{list(at)} is {values[at]:g}, too large for {result.format.name}. Scale the "
            "weights down, or use a format with float32's range: int8, int4, mxfp4 or bf16."
        )


@functools.partial(jax.jit, static_argnames="format")
def _quantize(
    weights: jax.Array | QArray, importance: jax.Array | None, format: Format
) -> tuple[QArray, jax.Array]:
    """The QArray, made a few tiles at a time, and the largest magnitude among the weights."""
    *leading, n, k = weights.shape
    if isinstance(weights, QArray):
        segment_rows = weights._structure.segment_rows
        tiles, read = _stored_tiles(weights)
    else:
        segment_rows = n
        tiles, read = _dense_tiles(weights)
    total = math.prod(leading) * tiles

    def quantize_tiles(ids: jax.Array) -> tuple[dict[str, jax.Array], jax.Array]:
        matrix, tile = jnp.divmod(ids, max(tiles, 1))
        rows = read(matrix, tile) if total else jnp.zeros((TILE, k), jnp.float32)
        emphasis = importance
        if emphasis is not None and emphasis.ndim > 1:
            emphasis = (
                _take(emphasis.reshape(-1, k), matrix).repeat(TILE, axis=0) if total else None
            )
        return _quantize_rows(format, rows, emphasis), jnp.abs(rows).max()

    # Chunks of equal size, so that the search is compiled once. The last may repeat a tile.
    chunks = max(1, -(-total // max(1, _CHUNK_WEIGHTS // (TILE * k))))
    ids = jnp.arange(chunks * max(1, -(-total // chunks)), dtype=jnp.int32).reshape(chunks, -1)
    words, largest = lax.map(quantize_tiles, jnp.minimum(ids, total - 1))
    words = {
        name: lax.collapse(array, 0, 2)[:total].reshape(*leading, tiles, *array.shape[2:])
        for name, array in words.items()
    }
    return QArray(Structure(format, segment_rows, -k % format.block_size), words), largest.max()


# Gives float32 `[tiles * TILE, K]`, from the number of each tile's matrix and its place there.
_TileReader = Callable[[jax.Array, jax.Array], jax.Array]


def _dense_tiles(weights: jax.Array) -> tuple[int, _TileReader]:
    """The number of tiles in a matrix, and their reader."""
    *_, n, k = weights.shape

    def read(matrix: jax.Array, tile: jax.Array) -> jax.Array:
        row = (tile[:, np.newaxis] * TILE + jnp.arange(TILE, dtype=jnp.int32)[np.newaxis]).ravel()
        rows = _take(weights.reshape(-1, k), matrix.repeat(TILE) * n + row).astype(jnp.float32)
        return jnp.where(row[:, np.newaxis] < n, rows, 0) if n % TILE else rows

    return tiles_for(n), read


def _stored_tiles(weights: QArray) -> tuple[int, _TileReader]:
    """The number of tiles in a matrix, and their reader."""
    words, ids = stored_matrices(weights), matrix_ids(weights)

    def read(matrix: jax.Array, tile: jax.Array) -> jax.Array:
        stored = _take(ids.ravel(), matrix)
        picked = {name: array.at[stored, tile].get(mode="clip") for name, array in words.items()}
        columns = decode_rows(weights.format, picked)[:, : weights.shape[-1]]
        return lax.collapse(columns.swapaxes(1, 2), 0, 2)

    return next(iter(words.values())).shape[1], read


def _take(array: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take(array, indices, axis=0, mode="clip")


def _quantize_rows(
    format: Format, rows: jax.Array, importance: jax.Array | None
) -> dict[str, jax.Array]:
    """The stored arrays of float32 `[tiles * TILE, K]`."""

    def in_blocks(array: jax.Array) -> jax.Array:
        array = jnp.atleast_2d(array)
        array = jnp.pad(array, ((0, 0), (0, -array.shape[1] % format.block_size)))
        return array.reshape(len(array), -1, format.block_size)

    assert format.quantize is not None
    blocks = in_blocks(rows)
    values = format.quantize(blocks, None if importance is None else in_blocks(importance))
    expected = {
        field.name: (len(rows), 1 if field.per_row else blocks.shape[1], field.count)
        for field in format.fields
    }
    if (shapes := {name: jnp.shape(array) for name, array in values.items()}) != expected:
        raise ValueError(
            f"For weights of shape {blocks.shape}, {format.name}'s quantizer must return arrays of "
            f"shapes {expected}, not {shapes}."
        )
    words = {}
    for field in format.fields:
        if jnp.issubdtype(values[field.name].dtype, jnp.floating):
            raise TypeError(
                f"{format.name}'s quantizer returned {values[field.name].dtype} for "
                f"{field.name!r}. Fields hold integers: cast codes, and view a float as its bits."
            )
        # Whatever a NaN became must not spill into the values that share its word.
        mask = np.uint32(2 ** field.source.shape[1] - 1).view(np.int32)
        words[field.name] = pack_values(format, field, values[field.name].astype(jnp.int32) & mask)
    return words
