"""What every way of making a QArray checks: the shape is not absurd, and no gradient is asked."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

MAX_ELEMENTS = 2**40


def check_extent(shape: Sequence[int]) -> None:
    """No data bounds the axes of an empty array, and XLA aborts if their product overflows."""
    if 0 in shape and math.prod(filter(None, map(int, shape))) > MAX_ELEMENTS:
        raise ValueError(
            f"The shape {tuple(shape)} is empty, but its other axes make over 2**40 elements, "
            "which is the limit. Check where it comes from."
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def refuse_gradient(values: Any, message: str) -> Any:
    """The identity. Without it, a gradient through the stored integers would silently be zero."""
    return values


@refuse_gradient.defjvp
def _refuse_gradient_jvp(message: str, primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(message)
