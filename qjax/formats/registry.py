"""Formats by name."""

import copyreg
import difflib
import warnings
import weakref

from qjax.formats import grids, k_quants, legacy, nonlinear, rowwise, ternary
from qjax.formats.affine_family import affine_named
from qjax.formats.format import Format
from qjax.formats.trial import check_decode, store_alike

_FORMATS = {
    format.name: format
    for family in (legacy, k_quants, nonlinear, grids, ternary, rowwise)
    for format in family.FORMATS
}
_BUILT_IN = tuple(_FORMATS.values())
_replaced: weakref.WeakSet[Format] = weakref.WeakSet()  # Weights made with these still work.


def names() -> tuple[str, ...]:
    """The names of all formats, registered ones included, but for those that `affine` makes."""
    return tuple(_FORMATS)


def is_built_in(format: Format) -> bool:
    return format in _BUILT_IN or affine_named(format.name) is format


def register(format: Format) -> Format:
    """Makes a format known by its name to every function and backend, and returns it.

    It replaces an earlier declaration of that name, unless that is built in.
    """
    if not isinstance(format, Format):
        raise TypeError(f"register takes a qjax.formats.Format, not {type(format).__name__}.")
    if (earlier := _FORMATS.get(format.name)) is format or is_built_in(format):
        return format
    if earlier and is_built_in(earlier):
        raise ValueError(
            f"A built-in format is already named {format.name!r}. Checkpoints and tuning results "
            "know a format by its name alone, so choose a new one."
        )
    check_decode(format)
    if earlier and not store_alike(earlier, format):
        warnings.warn(
            f"The format {format.name!r} now decodes differently. A checkpoint knows a format by "
            "its name alone, so if you have saved one, choose a new name.",
            stacklevel=2,
        )
    if earlier:
        _replaced.add(earlier)
    _FORMATS[format.name] = format
    return format


def stored_name(format: Format) -> str:
    """The name to store weights under. Raises if they would come back as others."""
    now = _FORMATS.get(format.name) or affine_named(format.name) or format
    if now is not format and not store_alike(now, format):
        raise ValueError(
            f"These weights have an earlier declaration of {format.name!r}, and would load as "
            "other values. Quantize them again, or register their own `.format` again first."
        )
    return format.name


def get(format: str | Format) -> Format:
    """The format of a name, in any case."""
    if isinstance(format, Format):
        return format if format in _replaced and format.name in _FORMATS else register(format)
    if not isinstance(format, str):
        raise TypeError(f"A format is given by its name, such as 'q4_k', not by {format!r}.")
    if format.lower() in _FORMATS:
        return _FORMATS[format.lower()]
    if spelled := affine_named(format.lower()):
        return spelled
    guess = difflib.get_close_matches(format.lower(), _FORMATS, n=1)
    hint = f" Did you mean {guess[0]!r}?" if guess else ""
    raise ValueError(f"Unknown format {format!r}.{hint} The formats are {', '.join(_FORMATS)}.")


def check_row_length(format: Format, k: int) -> None:
    """Raises unless rows of `k` weights fit `format`."""
    if k <= 0:
        raise ValueError(f"A row needs at least one weight, but K = {k}.")
    if not format.fits(k):
        fitting = ", ".join(name for name, other in _FORMATS.items() if other.fits(k))
        raise ValueError(
            f"K = {k} is not a whole number of {format.name} blocks of {format.block_size}. Pad K "
            f"to {k + -k % format.block_size}, or use a format that fits: {fitting}."
        )


# A declaration holds functions, so it is pickled and copied by name.
copyreg.pickle(Format, lambda format: (get, (stored_name(format),)))
