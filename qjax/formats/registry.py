"""Formats by name."""

import copyreg
import difflib
import warnings
import weakref

from qjax.formats import float_family, grids, k_quants, legacy, nonlinear, rowwise, ternary
from qjax.formats.affine_family import affine_named
from qjax.formats.format import Format
from qjax.formats.scaled import SUFFIX, scaled
from qjax.formats.trial import check_decode, store_alike

# No other format may take these names.
_RESERVED = {
    format.name: format
    for family in (legacy, k_quants, nonlinear, grids, ternary, rowwise)
    for format in family.FORMATS
}
# Users' formats had every other name first. So the other built-in ones yield theirs, and are stored
# with this before it, which no identifier starts with.
_MARK = "qjax-"
_FORMATS = _RESERVED | {format.name: format for format in float_family.FORMATS}
_VARIANTS = {
    format.name: format for format in (*nonlinear.VARIANTS, float_family.MXFP8, ternary.I2_S)
}
_replaced: weakref.WeakSet[Format] = weakref.WeakSet()  # Weights made with these still work.


def names() -> tuple[str, ...]:
    """The names of all formats, registered ones included, but for those that spell parameters."""
    return tuple(_FORMATS)


def _yielding(name: str) -> Format | None:
    """The built-in format of a name that a user's may take."""
    if name.endswith(SUFFIX) and (plain := _RESERVED.get(name.removesuffix(SUFFIX))):
        return scaled_variant(plain)
    return _VARIANTS.get(name) or affine_named(name) or float_family.float_named(name)


def scaled_variant(format: Format) -> Format | None:
    """`format` under a float32 scale for each row, if it is one of ggml's block formats."""
    is_ggmls = _RESERVED.get(format.name) is format and format not in rowwise.FORMATS
    return scaled(format) if is_ggmls else None


def is_built_in(format: Format) -> bool:
    return (_RESERVED.get(format.name) or _yielding(format.name)) is format


def register(format: Format) -> Format:
    """Makes a format known by its name to every function and backend, and returns it.

    It replaces an earlier declaration of that name, unless that is one of ggml's, int8 or int4.
    """
    if not isinstance(format, Format):
        raise TypeError(f"register takes a qjax.formats.Format, not {type(format).__name__}.")
    if (earlier := _FORMATS.get(format.name)) is format or is_built_in(format):
        return format
    if format.name in _RESERVED:
        raise ValueError(
            f"A built-in format is already named {format.name!r}. Checkpoints and tuning results "
            "know a format by its name alone, so choose a new one."
        )
    check_decode(format)
    if earlier and not is_built_in(earlier):
        if not store_alike(earlier, format):
            warnings.warn(
                f"The format {format.name!r} now decodes differently. A checkpoint knows a format "
                "by its name alone, so if you have saved one, choose a new name.",
                stacklevel=2,
            )
        _replaced.add(earlier)
    _FORMATS[format.name] = format
    return format


def label(format: Format) -> str:
    """What checkpoints, pickles and tuning results call a format."""
    is_marked = format.name not in _RESERVED and is_built_in(format)
    return _MARK * is_marked + format.name


def name_of(label: str) -> str:
    return label.removeprefix(_MARK)


def stored_name(format: Format) -> str:
    """The `label` to store weights under. Raises if they would come back as others."""
    now = _FORMATS.get(format.name, format)
    if now is not format and not is_built_in(format) and not store_alike(now, format):
        raise ValueError(
            f"These weights have an earlier declaration of {format.name!r}, and would load as "
            "other values. Quantize them again, or register their own `.format` again first."
        )
    return label(format)


def get(stored: str) -> Format:
    """The format of a `label`. Users' pickles name this function."""
    name = name_of(stored)
    format = _FORMATS.get(name) if name == stored else _yielding(name)
    if format is not None and label(format) == stored:
        return format
    if name != stored:
        raise ValueError(f"Unknown format {name!r}, which a later qjax has stored. Upgrade qjax.")
    raise ValueError(
        f"Unknown format {name!r}. These weights were stored with a format of your own by that "
        "name, so pass it to qjax.formats.register before you load them."
    )


def find(format: str | Format) -> Format:
    """The format of a name, in any case."""
    if isinstance(format, Format):
        return format if format in _replaced and format.name in _FORMATS else register(format)
    if not isinstance(format, str):
        raise TypeError(f"A format is given by its name, such as 'q4_k', not by {format!r}.")
    if found := _FORMATS.get(format.lower()) or _yielding(format.lower()):
        return found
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
