"""When a product's kernel does not compile, whether jax has changed or the format is at fault."""

import contextlib
import functools
from collections.abc import Iterator

import jax
from jax.extend.core import Primitive

from qjax import _compat
from qjax.formats import decode, registry
from qjax.formats.format import Format
from qjax.formats.qarray.layout import TILE, word_types
from qjax.lowering.compiler.rules import NoRule


@contextlib.contextmanager
def jax_unless_declared(format: Format) -> Iterator[None]:
    """Turns a missing rule into `Drift`, unless a user's decode calls for that primitive."""
    try:
        yield
    except NoRule as error:
        if registry.is_built_in(format) or error.args[1] not in _primitives_of(format):
            raise _compat.Drift(f"has a new primitive, `{error.primitive}`") from error
        raise


def _primitives_of(format: Format) -> set[Primitive]:
    words = word_types(format, (TILE, format.block_size))
    traced = jax.make_jaxpr(functools.partial(decode.decode_rows, format))(words)
    return {equation.primitive for equation in _compat.equations_within(traced.jaxpr)}
