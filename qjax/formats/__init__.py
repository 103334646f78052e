"""Quantization formats, and what it takes to declare one."""

from qjax.formats import kleidiai
from qjax.formats.affine_family import affine
from qjax.formats.field import Field, bits_from, float16, float32, packed
from qjax.formats.format import Format, Terms
from qjax.formats.registry import names, register

__all__ = [
    "Field",
    "Format",
    "Terms",
    "affine",
    "bits_from",
    "float16",
    "float32",
    "kleidiai",
    "names",
    "packed",
    "register",
]
