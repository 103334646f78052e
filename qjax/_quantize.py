"""From dense weights to a QArray: checks, chunking and packing around a format's quantizer."""

import functools
import math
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
from qjax.formats.quantizers.groups import extreme

_CHUNK_WEIGHTS = 1 << 17  # Quantized at once, so that a search's temporaries stay in cache.
_SAFE_MAGNITUDE = 2.0**14  # Weights up to this overflow no float16 scale or minimum.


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
    if isinstance(weights, QArray) and weights._structure.spec:
        weights = dequantize(weights)
    if not isinstance(weights, QArray):
        weights = _refuse_gradient(_gathered(_as_floats(weights)))
    if weights.ndim < 2:
        raise ValueError(
            f"Weights must be [..., N, K], not {weights.shape}. A single row is (1, K)."
        )
    registry.check_row_length(format, weights.shape[-1])
    if importance is not None:
        importance = _refuse_gradient(_gathered(_as_importance(importance, weights.shape)))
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
    rounded = dequantize(quantize(constant, format, importance=importance))
    # Rounding can step just past the largest float16, which must not make a weight infinite.
    limit = min(float(jnp.finfo(weights.dtype).max), float(jnp.finfo(jnp.float32).max))
    rounded = jnp.where(jnp.isfinite(rounded), rounded.clip(-limit, limit), rounded)
    rounded = rounded.astype(weights.dtype)
    if any((sharding := jax.typeof(weights).sharding).spec):
        rounded = jax.reshard(rounded, sharding)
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


def _gathered(array: jax.Array) -> jax.Array:
    """`array`, no longer split over explicit mesh axes, which chunks would cut across."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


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
    segment_rows = weights._structure.segment_rows if isinstance(weights, QArray) else n
    tiles = n // segment_rows * tiles_for(segment_rows) if n else 0
    total = math.prod(leading) * tiles
    # Chunks are of one size, so that the search is compiled once. The last overlaps the one before.
    chunks = -(-total // max(1, _CHUNK_WEIGHTS // (TILE * k)))
    size = -(-total // max(1, chunks))

    def quantize_chunk(chunk: jax.Array, state: Any) -> Any:
        words, largest = state
        first = jnp.minimum(chunk * size, total - size)
        matrix, tile = jnp.divmod(first + jnp.arange(size, dtype=jnp.int32), tiles)
        if isinstance(weights, QArray):
            blocks = _in_blocks(format, _stored_rows(weights, matrix, tile))
        else:
            blocks = _in_blocks(format, _dense_rows(weights, matrix, tile))
        emphasis = None
        if importance is not None:
            by_row = importance.reshape(-1, k)
            by_row = by_row if len(by_row) == 1 else _take(by_row, matrix.repeat(TILE))
            emphasis = _in_blocks(format, by_row)
        words = {
            name: lax.dynamic_update_slice_in_dim(words[name], part, first, axis=0)
            for name, part in _quantize_blocks(format, blocks, emphasis).items()
        }
        peaks = extreme(blocks.reshape(-1, 32), axis=1)  # Short runs, which XLA fuses with loads.
        return words, abs(extreme(jnp.append(peaks, largest))[0])

    words, largest = _blank(weights, format, total)
    if total:
        state = words, largest
        words, largest = lax.fori_loop(jnp.int32(0), jnp.int32(chunks), quantize_chunk, state)
    words = {name: a.reshape(*leading, tiles, *a.shape[1:]) for name, a in words.items()}
    return QArray(Structure(format, segment_rows, -k % format.block_size), words), largest


def _blank(
    weights: jax.Array | QArray, format: Format, tiles: int
) -> tuple[dict[str, jax.Array], jax.Array]:
    """Zeros for each field of `tiles` tiles, and for the largest magnitude."""
    # An empty sum: a zero that lies on the weights' mesh, and under shard_map varies as they do.
    zero = jax.tree.leaves(weights)[0].ravel()[:0].astype(jnp.float32).sum()
    blocks = -(-weights.shape[-1] // format.block_size)
    words = {
        field.name: jnp.broadcast_to(
            zero.astype(field.dtype), (tiles, (1 if field.per_row else blocks) * field.words, TILE)
        )
        for field in format.fields
    }
    return words, zero


def _dense_rows(weights: jax.Array, matrix: jax.Array, tile: jax.Array) -> jax.Array:
    """Float32 `[tiles * TILE, K]`: consecutive tiles, by their matrix and their place in it."""
    *_, n, k = weights.shape
    row = (tile[:, np.newaxis] * TILE + jnp.arange(TILE, dtype=jnp.int32)[np.newaxis]).ravel()
    index = matrix.repeat(TILE) * n + row
    # On a CPU, XLA would widen the whole of a bfloat16 array to slice it, so it is sliced as
    # integers. The barrier keeps that view in the loop, where it copies nothing.
    weights, index = lax.optimization_barrier((weights, index))
    bits = weights.reshape(-1, k).view(f"uint{8 * weights.dtype.itemsize}")
    if n % TILE == 0:  # A slice is faster than a gather.
        bits = lax.dynamic_slice_in_dim(bits, index[0], len(index))
    else:
        bits = jnp.where(row[:, np.newaxis] < n, _take(bits, index), 0)
    return bits.view(weights.dtype).astype(jnp.float32)


def _stored_rows(weights: QArray, matrix: jax.Array, tile: jax.Array) -> jax.Array:
    """`_dense_rows` of a QArray."""
    ids = _take(matrix_ids(weights).ravel(), matrix)
    words = {name: a.at[ids, tile].get(mode="clip") for name, a in stored_matrices(weights).items()}
    columns = decode_rows(weights.format, words)[:, : weights.shape[-1]]
    return lax.collapse(columns.swapaxes(1, 2), 0, 2)


def _take(array: ArrayLike, indices: jax.Array) -> jax.Array:
    return jnp.take(array, indices, axis=0, mode="clip")


def _in_blocks(format: Format, rows: jax.Array) -> jax.Array:
    rows = jnp.pad(rows, ((0, 0), (0, -rows.shape[-1] % format.block_size)))
    return rows.reshape(len(rows), -1, format.block_size)


def _quantize_blocks(
    format: Format, blocks: jax.Array, importance: jax.Array | None
) -> dict[str, jax.Array]:
    """The stored arrays of float32 `[tiles * TILE, blocks, block size]`."""
    assert format.quantize is not None
    values = format.quantize(blocks, importance)
    expected = {
        field.name: (len(blocks), 1 if field.per_row else blocks.shape[1], field.count)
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
        mask = np.uint32(2**field.width - 1).view(np.int32)
        words[field.name] = pack_values(format, field, values[field.name].astype(jnp.int32) & mask)
    return words
