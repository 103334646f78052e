"""MLX's fused `quantized_matmul`, as each of the two plugins that run on MLX reaches it."""

import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.formats.decode import gather
from qjax.formats.field import QUAD
from qjax.formats.format import Format
from qjax.formats.qarray.layout import TILE, Words
from qjax.lowering.backend import Device, disabled_reason
from qjax.lowering.operands import dense_dot
from qjax.lowering.xla import affine
from qjax.lowering.xla.platforms import platform_of
from qjax.pallas.problem import Config, Problem, given


def unsupported_reason(problem: Problem, device: Device) -> str | None:
    platform = platform_of(device)
    if not platform.quantized_matmul:
        return f"it needs metaljax or jax-mps, not {device.platform}"
    if device.exporting:
        return "an exported program must run on any version of the plugin"
    if problem.transposed:
        return "the sum is over the weight's rows, and its groups lie along the columns"
    if platform.repacks and problem.groups > 1 and problem.matrices > 1:
        return "metaljax would repack the matrices whenever others are chosen"
    return affine.unsupported_reason(problem.format) or disabled_reason(device)


def group_size_for(problem: Problem, config: Config) -> int:
    sizes = affine.group_sizes(problem.format, problem.k)
    if config.group_size not in (None, *sizes):
        raise ValueError(
            f"For rows of {problem.k} weights in {problem.format.name}, the xla backend needs "
            f"group_size to be {' or '.join(map(str, sizes))}, not {config.group_size}."
        )
    return config.group_size or sizes[0]


def describe(problem: Problem, device: Device, config: Config) -> str:
    """Which way runs and why, on a platform that has both."""
    platform = platform_of(device)
    if not platform.quantized_matmul:
        return ""
    if config.algorithm != "fused":
        reason = unsupported_reason(problem, device) or "a config or a tuning result asks for that"
        return f"decodes the weights for a dense product, since {reason}"
    how = "fused: MLX's quantized_matmul takes the codes, with a scale and a bias for each group"
    if platform.repacks:
        how += (
            "; but metaljax decodes them within scan or a nested jit, and for stack[i] unless i is "
            "a constant within jit"
        )
    return how


def by_pattern(
    problem: Problem, config: Config, x: jax.Array, ids: jax.Array, words: Words
) -> jax.Array:
    """The product by one matrix as `dot(x, (codes - zero) * scale)`, which metaljax replaces.

    Left alone, that is still right. The chunks are in no loop, whose slices would not match.
    """
    sizes = given(config)
    group_size, tiles, step = sizes["group_size"], problem.n // TILE, sizes["block_n"] // TILE
    # metaljax skips all that only its matches use, and fails if it then gives up one of two that
    # share an operation. So the operands get one more use, and constants stay in other functions.
    x, *_ = lax.optimization_barrier((lax.collapse(x, 0, 2), ids, words))
    parts = []
    for first in range(0, tiles, step):
        chunk = _Chunk(problem.format, group_size, problem.precise, first, min(first + step, tiles))
        codes, zero, scale = _factors(chunk, ids, words)
        steps = codes.astype(jnp.float32) if zero is None else codes.astype(jnp.float32) - zero
        y = dense_dot(x, lax.collapse(steps * scale, 1), axes=(1, 1))
        # Zeros must be whole numbers, so a minimum takes a small dot of its own.
        if problem.format.has_minimum and (minimum := _minimum(chunk, ids, words)) is not None:
            y -= dense_dot(x.reshape(len(x), -1, group_size).sum(axis=2), minimum, axes=(1, 1))
        parts.append(y)
    return lax.concatenate(parts, 1).reshape(problem.groups, problem.m, problem.n)


class _Chunk(NamedTuple):
    """Some tiles of a matrix, and the groups in which they are handed over."""

    format: Format
    group_size: int
    precise: bool
    start: int
    stop: int

    def affine(self, ids: jax.Array, words: Words) -> affine.Affine:
        def cut(stack: jax.Array) -> jax.Array:
            if self.stop - self.start < stack.shape[1]:
                stack = lax.slice_in_dim(stack, self.start, self.stop, axis=1)
            return lax.squeeze(stack if len(stack) == 1 else gather(stack, ids[:1]), [0])

        terms = affine.affine_of(self.format, jax.tree.map(cut, words), self.group_size)
        return terms.centred(affine.levels_of(self.format).max_code) if self.precise else terms


@functools.partial(jax.jit, static_argnums=0)
def _factors(chunk: _Chunk, ids: jax.Array, words: Words) -> tuple[Any, Any, Any]:
    """The codes `[rows, groups, group_size]`, and any zero and the scale, to broadcast to those."""
    (codes, scale, zero, _), levels = chunk.affine(ids, words), affine.levels_of(chunk.format)
    if levels.table:
        codes = affine.look_up(np.array(levels.table, np.uint8), codes)
    is_largest = chunk.group_size == affine.group_sizes(chunk.format, codes.shape[1])[0]
    codes, scale = codes.reshape(*scale.shape, -1), scale[..., np.newaxis]
    zero = zero if isinstance(zero, int) else zero[..., np.newaxis]
    if not is_largest:
        # metaljax would join neighbours whose scales are equal, so every other one counts down.
        is_odd, top = np.arange(codes.shape[1]).reshape(1, -1, 1) % 2 == 1, levels.max_code
        codes, scale = jnp.where(is_odd, top - codes, codes), jnp.where(is_odd, -scale, scale)
        zero = jnp.where(is_odd, top - zero, zero)
    return codes, None if isinstance(zero, int) and not zero else jnp.float32(zero), scale


@functools.partial(jax.jit, static_argnums=0)
def _minimum(chunk: _Chunk, ids: jax.Array, words: Words) -> jax.Array | None:
    return chunk.affine(ids, words).minimum


def by_call(problem: Problem, x: jax.Array, words: Words, *, group_size: int) -> jax.Array:
    """A chunk's product by the custom call of jax-mps, whose words hold a row's codes in order."""
    format, table = problem.format, affine.levels_of(problem.format).table
    codes, scale, zero, minimum = affine.affine_of(format, words, group_size)
    rows, bits = len(scale), 8
    if field := affine.nibble_field(format):
        # The stored words serve. Their nibbles alternate between two quads, so x does too.
        codes = words[field.name].swapaxes(1, 2).reshape(rows, -1)
        x = x.reshape(len(x), -1, 2, QUAD).swapaxes(2, 3).reshape(x.shape)
        if table:
            entries = np.resize(np.array(table, np.uint16), 16)
            pairs = (entries[:, np.newaxis] << 8 | entries).ravel()
            codes = affine.look_up(pairs, lax.bitcast_convert_type(codes, jnp.uint8))
        else:
            bits = 4
    elif table:
        codes = affine.look_up(np.array(table, np.uint8), codes)
    bias = scale * -zero if minimum is None else scale * -zero - minimum
    call = jax.ffi.ffi_call(
        "mps.quantized_matmul",
        jax.ShapeDtypeStruct((len(x), rows), jnp.float32),
        vmap_method="broadcast_all",
        custom_call_api_version=2,
        legacy_backend_config=json.dumps({"transpose": 1, "group_size": group_size, "bits": bits}),
    )
    return call(x, _as_uint32(codes, rows), scale, bias)


def _as_uint32(codes: jax.Array, rows: int) -> jax.Array:
    per_word = 4 // codes.dtype.itemsize
    shape = (rows, -1, per_word) if per_word > 1 else (rows, -1)
    return lax.bitcast_convert_type(codes.reshape(shape), jnp.uint32)
