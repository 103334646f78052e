"""A trial of a user's decode, for the promises that the kernels rely on without checking."""

import jax
import jax.numpy as jnp
import numpy as np

from qjax.formats import decode
from qjax.formats.field import QUAD
from qjax.formats.format import Format

_ROWS = 4096
_SUB_RANGE = (-128, 255)
_TYPES = dict.fromkeys(["scale", "min_scale"], "float32")
_TYPES |= dict.fromkeys(["sub", "submin", "zero_point"], "int32")


def _random_words(format: Format) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    words = {
        field.name: random.integers(0, 2**32, (field.words, _ROWS)).astype(field.word_dtype)
        for field in format.fields
    }
    for field in format.fields:  # Stored values may be wider than the file's, with zeros on top.
        used = sum((2**field.width - 1) << int(at) for at in field.shifts(format.block_size))
        words[field.name] &= np.int64(used).astype(field.word_dtype)
    return words


def store_alike(first: Format, second: Format) -> bool:
    """Whether each would read the other's stored words as the same weights."""
    layouts = [
        [(field.name, field.word_dtype, field.words, field.per_row) for field in format.fields]
        for format in (first, second)
    ]
    if layouts[0] != layouts[1]:
        return False
    with jax.ensure_compile_time_eval():
        words = jax.device_put(_random_words(first))
        one, other = (np.asarray(decode.decode_rows(format, words)) for format in (first, second))
    return np.array_equal(one, other, equal_nan=True)


def check_decode(format: Format) -> None:
    """Decodes random words, and raises if a term has the wrong type or leaves its range."""
    words = _random_words(format)
    with jax.ensure_compile_time_eval():
        terms = decode.decode_blocks(format, jax.device_put(words))
        if not all(
            jnp.issubdtype(word.dtype, jnp.integer) for word in jax.tree.leaves(terms.codes)
        ):
            raise TypeError(
                f"{format.name}: decode must give codes as int32 words. Say what the codes stand "
                "for in `zero` or `levels`."
            )
        largest = max(int(decode.code_at(terms, place).max()) for place in range(QUAD))

    for name, dtype in _TYPES.items():
        term = getattr(terms, name)
        if term is not None and (np.ndim(term) == 0 or term.dtype != dtype):
            raise TypeError(
                f"{format.name}: decode must give {name} as {dtype}, computed from the fields. "
                "Put a constant factor into `levels`."
            )
    # A transcoding may never produce some of the values that its fields could hold.
    if largest > format.max_code and not format.transcoding:
        raise ValueError(
            f"{format.name}: decode can give the code {largest}, but max_code is {format.max_code}."
        )
    low, high = _SUB_RANGE
    if (
        terms.sub is not None
        and not low <= np.min(sub := np.asarray(terms.sub)) <= sub.max() <= high
    ):
        raise ValueError(
            f"{format.name}: sub ranges from {sub.min()} to {sub.max()}, beyond [{low}, {high}]. "
            "Multiply it into `scale` instead."
        )
