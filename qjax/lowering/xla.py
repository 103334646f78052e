"""The product as plain StableHLO, for any device: a loop over chunks of the weight.

It keeps to the operations and types that the Metal plugins have. There are two steps. With a
`subgroup_size`, a chunk is multiplied and added elementwise, which a compiler can fuse with the
decode. Without one, the chunk is decoded to memory and goes to `dot_general`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.format import Format
from qjax.formats.layout import TILE
from qjax.lowering import hardware, xla_steps
from qjax.lowering.backend import Device, check_multiple, with_defaults
from qjax.lowering.tiling import cdiv, check_powers_of_two
from qjax.pallas import shells
from qjax.pallas.problem import Config, Problem, given

_FEW_ROWS = 4  # Of x. Up to here, decoding again for each row can beat a dot.
_FUSING = ("cuda", "rocm", "oneapi")  # Where XLA can make one kernel of the decode and the sum.
_NARROW_DOTS = ("cuda", "rocm", "tpu")  # Where a bfloat16 dot can sum in float32.

# The weight is cut into at least this many chunks. With few rows of x, a chunk is all the memory
# that a call takes. With many, an accelerator needs large dots, a CPU chunks that stay cached.
_CHUNKS_FOR_FEW_ROWS, _CHUNKS_ON_CPU, _CHUNKS = 128, 32, 8
_SMALLEST_CHUNK, _LARGEST_CPU_CHUNK = TILE * 256, 1 << 18


def refusal(problem: Problem, device: Device) -> str | None:
    return None


def configure(problem: Problem, device: Device, config: Config) -> Config:
    weights = max(_chunk_size(problem, device), _SMALLEST_CHUNK)
    block_size = problem.format.block_size
    defaults = {
        "block_n": _even_part(problem.n, weights // problem.k, TILE),
        "block_k": _even_part(problem.k, weights // TILE, block_size),
    }
    if _fuses(problem, device) or config.subgroup_size:
        defaults["subgroup_size"] = hardware.identify(device).subgroup_size
    config = with_defaults("xla", config, **defaults)
    check_multiple("xla", config, "block_n", TILE, "rows are stored in tiles")
    check_multiple("xla", config, "block_k", block_size, "a block of this format")
    if config.subgroup_size:
        check_powers_of_two("xla", config, subgroup_size=(1, 128))
    return config


def _fuses(problem: Problem, device: Device) -> bool:
    return device.platform in _FUSING and problem.m <= _FEW_ROWS and not problem.transposed


def _chunk_size(problem: Problem, device: Device) -> int:
    """The most weights in a chunk, by default."""
    weights, on_cpu = problem.n * problem.k, device.platform == "cpu"
    if _fuses(problem, device):
        return weights
    if problem.m <= _FEW_ROWS and not problem.transposed:
        weights //= _CHUNKS_FOR_FEW_ROWS
    else:
        weights //= _CHUNKS_ON_CPU if on_cpu else _CHUNKS
    return min(weights, _LARGEST_CPU_CHUNK) if on_cpu else weights


def _even_part(size: int, most: int, unit: int) -> int:
    """A multiple of `unit`, within `most` if it can be, that covers `size` with little overlap."""
    parts = cdiv(size // unit, max(1, most // unit))
    return cdiv(size // unit, parts) * unit


def candidates(problem: Problem, device: Device) -> Iterable[Config]:
    default = configure(problem, device, Config())
    rows = given(default)["block_n"]
    configs = [
        dataclasses.replace(default, block_n=_even_part(problem.n, most, TILE))
        for most in (rows, rows * 2, rows // 2, rows * 4)
    ]
    if problem.m <= _FEW_ROWS:
        width = hardware.identify(device).subgroup_size
        widths = (width, min(2 * width, 128), width // 2)
        configs += [dataclasses.replace(default, subgroup_size=size) for size in widths]
    return list(dict.fromkeys(configs))


def run(
    problem: Problem,
    device: Device,
    config: Config,
    x: jax.Array,
    ids: jax.Array,
    words: Mapping[str, jax.Array],
) -> jax.Array:
    sizes = given(config)
    rows, columns = min(sizes["block_n"], problem.n), min(sizes["block_k"], problem.k)
    narrow = device.platform in _NARROW_DOTS and not config.subgroup_size
    dtype = shells.operand_dtype(problem) if narrow else np.dtype(np.float32)
    x = shells.prepare(problem, x, dtype)
    multiply: Callable[[Problem, jax.Array, xla_steps.Words], jax.Array] = xla_steps.dot
    if config.subgroup_size:
        step = xla_steps.fused_multiply_add if _fuses(problem, device) else xla_steps.multiply_add
        multiply = functools.partial(step, width=config.subgroup_size)
    # The axis of the weight that is kept and the one that is summed, as (size, size of a chunk).
    axes = (problem.n, rows), (problem.k, columns)
    (outputs, width), (terms, depth) = axes[::-1] if problem.transposed else axes
    chunks = cdiv(outputs, width)

    # The last chunk of an axis is moved back to fit, so it overlaps the one before.
    def write_chunk(index: jax.Array, y: jax.Array) -> jax.Array:
        group, chunk = lax.div(index, jnp.int32(chunks)), lax.rem(index, jnp.int32(chunks))
        output = jnp.minimum(chunk * width, outputs - width)
        matrix = jnp.maximum(lax.dynamic_index_in_dim(ids, group, keepdims=False), 0)

        def add_chunk(step: jax.Array, sums: jax.Array) -> jax.Array:
            term = jnp.minimum(step * depth, terms - depth)
            part = _slice(x, (group, 0, term), (1, problem.m, depth))[0]
            if terms % depth:
                position = term + lax.broadcasted_iota(jnp.int32, part.shape, 1)
                part = jnp.where(position >= step * depth, part, 0)
            row, column = (term, output) if problem.transposed else (output, term)
            chunk = _chunk(problem.format, words, (matrix, row, column), rows, columns)
            return sums + multiply(problem, part, chunk)

        sums = _loop(cdiv(terms, depth), add_chunk, jnp.zeros((problem.m, width), jnp.float32))
        return lax.dynamic_update_slice(y, sums[np.newaxis], (group, jnp.int32(0), output))

    y = jnp.zeros((problem.groups, problem.m, outputs), jnp.float32)
    return _loop(problem.groups * chunks, write_chunk, y)


def _loop(
    count: int, body: Callable[[jax.Array, jax.Array], jax.Array], state: jax.Array
) -> jax.Array:
    if count == 1:
        return body(jnp.int32(0), state)
    return lax.fori_loop(np.int32(0), np.int32(count), body, state)


def _slice(
    array: jax.Array, starts: tuple[jax.Array | int, ...], sizes: tuple[int, ...]
) -> jax.Array:
    indices = [jnp.asarray(start, jnp.int32) for start in starts]
    return lax.dynamic_slice(array, indices, sizes, allow_negative_indices=False)


def _chunk(
    format: Format,
    words: Mapping[str, jax.Array],
    corner: tuple[jax.Array, jax.Array, jax.Array],
    rows: int,
    columns: int,
) -> dict[str, jax.Array]:
    """The words of some rows and columns, from the matrix, row and column at `corner`."""
    matrix, row, column = corner
    tile, block = lax.div(row, np.int32(TILE)), lax.div(column, np.int32(format.block_size))
    chunk = {}
    for field in format.fields:
        first, blocks = (0, 1) if field.per_row else (block, columns // format.block_size)
        starts = matrix, tile, first * field.words, 0
        sizes = 1, rows // TILE, blocks * field.words, TILE
        chunk[field.name] = _slice(words[field.name], starts, sizes)[0]
    return chunk
