"""dot_general and einsum, with a QArray on either side."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from qjax._compat.rules import INLINE_WHEN_LOWERED
from qjax._ops.call import as_traced, resolve, static_options
from qjax._ops.contract import contract
from qjax.formats.qarray import QArray, is_qarray
from qjax.pallas.problem import Config

_Pair = tuple[Sequence[int], Sequence[int]]


def dot_general(
    lhs: Any,
    rhs: Any,
    dimension_numbers: tuple[_Pair, _Pair],
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    activations: str | None = None,
    backend: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """`lax.dot_general`, where one operand may be a QArray, which stays packed.

    The result then has the other operand's type, and the options are those of `qmatmul`.

    Raises:
      ValueError: if the product cannot run packed. The message says how to quantize instead.
    """
    if not is_qarray(lhs) and not is_qarray(rhs):
        return lax.dot_general(
            lhs,
            rhs,
            dimension_numbers,
            precision,
            preferred_element_type,
            out_sharding=out_sharding,
        )
    options = static_options(
        activations, precision, preferred_element_type, backend, config, (lhs, rhs)
    )
    numbers = tuple(
        tuple(tuple(map(operator.index, a)) for a in pair) for pair in dimension_numbers
    )
    y = _dot_general(lhs, rhs, numbers, options)
    return y if out_sharding is None else jax.reshard(y, out_sharding)


@functools.partial(jax.jit, static_argnums=(2, 3), inline=INLINE_WHEN_LOWERED)
def _dot_general(lhs: Any, rhs: Any, numbers: Any, options: tuple[Any, ...]) -> jax.Array:
    lhs, rhs = as_traced(lhs, rhs)
    x, w = (rhs, lhs) if is_qarray(lhs) else (lhs, rhs)
    call = resolve(x, w, options)
    product = functools.partial(lax.dot_general, dimension_numbers=numbers)
    jax.eval_shape(product, *map(_stand_in, (lhs, rhs)))  # For JAX's own errors.

    (left_summed, right_summed), (left_batch, right_batch) = numbers
    shared = dict(zip(right_summed + right_batch, left_summed + left_batch, strict=True))
    left = list(range(lhs.ndim))
    right = [shared.get(axis, lhs.ndim + axis) for axis in range(rhs.ndim)]
    result = [*left_batch, *(label for label in left + right if label not in shared.values())]
    of_x, of_w = (right, left) if is_qarray(lhs) else (left, right)
    return contract(call.narrowed(x), x, of_x, w, of_w, result).astype(call.dtype)


def einsum(
    subscripts: str,
    *operands: Any,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    activations: str | None = None,
    backend: str | None = None,
    config: Config | None = None,
) -> jax.Array:
    """`jnp.einsum`, where operands may be QArrays, which stay packed. See `dot_general`.

    With QArrays, the operands are multiplied two at a time, from the left.
    """
    if not any(map(is_qarray, operands)):
        return jnp.einsum(
            subscripts,
            *operands,
            precision=precision,
            preferred_element_type=preferred_element_type,
            out_sharding=out_sharding,
        )
    options = static_options(
        activations, precision, preferred_element_type, backend, config, operands
    )
    y = _einsum(subscripts, operands, options)
    return y if out_sharding is None else jax.reshard(y, out_sharding)


@functools.partial(jax.jit, static_argnums=(0, 2), inline=INLINE_WHEN_LOWERED)
def _einsum(subscripts: str, operands: tuple[Any, ...], options: tuple[Any, ...]) -> jax.Array:
    operands = as_traced(*operands)
    jax.eval_shape(functools.partial(jnp.einsum, subscripts), *map(_stand_in, operands))
    terms, result = _labels(subscripts, [operand.ndim for operand in operands])
    if len(operands) == 1:
        raise ValueError("einsum multiplies a QArray by an array. Alone, use w.transpose(...).")
    y, of_y = operands[0], terms[0]
    for place, (other, of_other) in enumerate(zip(operands[1:], terms[1:], strict=True), 2):
        later = dict.fromkeys(result + [label for term in terms[place:] for label in term])
        wanted = [label for label in later if label in of_y + of_other]
        y, of_y = _multiply(y, of_y, other, of_other, wanted, options), wanted
    return y


def _multiply(
    x: Any, of_x: list[int], w: Any, of_w: list[int], wanted: list[int], options: tuple[Any, ...]
) -> jax.Array:
    if is_qarray(x) and not is_qarray(w):
        x, of_x, w, of_w = w, of_w, x, of_x
    if not is_qarray(w):
        _, precision, dtype, *_ = options
        return jnp.einsum(
            x, of_x, w, of_w, wanted, precision=precision, preferred_element_type=dtype
        )
    call, in_w = resolve(x, w, options), dict(zip(of_w, w.shape, strict=True))
    # What only x has, and its diagonals, are XLA's work.
    needed = [label for label in dict.fromkeys(of_x) if label in wanted or in_w.get(label, 1) != 1]
    x = jnp.einsum(x, of_x, needed)
    in_x = dict(zip(needed, x.shape, strict=True))
    if len(in_w) < w.ndim or any(a not in wanted and in_x.get(a, 1) != in_w[a] for a in in_w):
        raise ValueError(
            f"einsum cannot take a diagonal of {w!r}, or sum over an axis that only it has. Use "
            "qjax.dequantize(w)."
        )
    return contract(call.narrowed(x), x, needed, w, of_w, wanted).astype(call.dtype)


def _labels(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[int]], list[int]]:
    """Each operand's labels and the result's, from valid subscripts. An ellipsis's are negative."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")

    def read(term: str, spanned: int) -> list[int]:
        before, dots, after = term.partition("...")
        return [*map(ord, before), *range(-spanned if dots else 0, 0), *map(ord, after)]

    pairs = zip(inputs.split(","), ranks, strict=True)
    terms = [read(term, rank - len(term.replace("...", ""))) for term, rank in pairs]
    if not arrow:
        output = "..." + "".join(
            sorted(c for c in inputs if c not in ",." and inputs.count(c) == 1)
        )
    spanned = -min(0, *(min(term, default=0) for term in terms))
    numbers = {label: number for number, label in enumerate(sorted(set().union(*terms)))}
    *terms, result = (
        [numbers[label] for label in term] for term in (*terms, read(output, spanned))
    )
    return terms, result


def _stand_in(operand: jax.Array | QArray) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(operand.shape, jnp.float32)
