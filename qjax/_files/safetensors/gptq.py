"""GPTQ and AWQ: integer codes and zero points, packed into words, in tensors that are `[K, N]`."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import (
    FLOATS,
    Blocks,
    Layer,
    Parts,
    Scheme,
    Settings,
    layers_with,
)
from qjax._files.safetensors.overrides import by_dynamic
from qjax.formats.affine_family import affine
from qjax.formats.qarray import streams
from qjax.formats.qarray.streams import Columns, Contents, Packing

# From the lowest, a word's nibbles are values 0, 2, 4, 6, 1, 3, 5, 7.
_INTERLEAVED = Packing(4, (0, 16, 4, 20, 8, 24, 12, 28), 32)
_QUARKS_KEY = "pack_method"
_ORDERS = {"reorder": _INTERLEAVED, "order": Packing(4, tuple(range(0, 32, 4)), 32)}
_AUTO_ROUND_V1 = ("auto_round:auto_gptq", "auto_gptq")


def gptq(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    def read(parts: Parts) -> Layer:
        own = settings_of(parts.name)
        return gptq_layer(parts, own, _is_v1(own))

    _is_v1(settings)  # Another layout's tensors have other names, so no layer would get to ask.
    layers = layers_with(entries, ".qweight", ".qzeros", ".g_idx")
    settings_of = by_dynamic(settings, layers)
    return Scheme(layers, read)


def awq(settings: Settings, entries: dict[str, Entry]) -> Scheme:
    def read(parts: Parts) -> Layer:
        _check_is_gemm(own := settings_of(parts.name))
        return awq_layer(parts, own)

    _check_is_gemm(settings)
    if _QUARKS_KEY in settings.values:
        _rename_dense(entries)
    layers = layers_with(entries, ".qweight", ".qzeros")
    settings_of = by_dynamic(settings, layers)
    return Scheme(layers, read)


def _is_v1(settings: Settings) -> bool:
    keys = [key for key in ("checkpoint_format", "format") if settings.values.get(key)]
    if len(versions := {settings.one_of(key, ("gptq", "gptq_v2")) for key in keys}) > 1:
        raise ValueError(
            "the config's checkpoint_format contradicts its format. Delete the wrong one."
        )
    if settings.get("is_marlin_format", bool, False):
        raise ValueError("Marlin is a layout that qjax does not support. Use the GPTQ checkpoint.")
    if is_v1 := "gptq_v2" not in versions:  # AutoRound's other packings are v2 under its own name.
        settings.one_of("packing_format", _AUTO_ROUND_V1, _AUTO_ROUND_V1[0])
    return is_v1


def _check_is_gemm(settings: Settings) -> None:
    for key in "version", "format", "checkpoint_format":
        settings.one_of(key, ("gemm",), "gemm")
    settings.one_of("bits", (4,))
    # By `zero_point: false` AutoRound and Quark mean symmetric weights, and store zero points too.
    makers = {"autoround_version", _QUARKS_KEY} & settings.values.keys()
    if not makers and settings.values.get("provider") != "auto-round":
        settings.one_of("zero_point", (True,), True)


def _rename_dense(entries: dict[str, Entry]) -> None:
    """Quark calls every module's weight `qweight`, even a norm's."""
    for layer in layers_with(entries, ".qweight"):
        is_alone = not any(f"{layer}.{end}" in entries for end in ("weight", "scales", "qzeros"))
        if is_alone and entries[f"{layer}.qweight"].type in FLOATS.split():
            entry = dataclasses.replace(entries.pop(f"{layer}.qweight"), name=f"{layer}.weight")
            entries[entry.name] = entry


def _blocks(settings: Settings, n: int, k: int) -> Blocks:
    is_by_row = settings.get("group_size", int) == -1
    return Blocks((n, k), 1, k if is_by_row else settings.size("group_size"))


def gptq_layer(
    parts: Parts, settings: Settings, is_v1: bool, widths: Sequence[int] = (2, 3, 4, 8)
) -> Layer:
    settings.one_of("pack_dtype", ("int32",), "int32")
    packing = Packing.stream(bits := settings.one_of("bits", widths))
    *_, words, n = parts.shape_of(".qweight")
    k = parts.shape_of(".g_idx", 1)[-1] if ".g_idx" in parts else words * 32 // bits
    blocks, is_symmetric = _blocks(settings, n, k), settings.get("sym", bool, False)
    groups = blocks.grid[-1]
    codes = parts.take(".qweight", "I32", (packing.words_for(k), n))
    zeros = parts.take(".qzeros", "I32", (groups, packing.words_for(n)))
    scales = parts.take(".scales", FLOATS, (groups, n))
    is_scattered = settings.get("desc_act", bool, False) and groups > 1
    is_scattered &= not settings.get("static_groups", bool, False)
    indices = parts.take(".g_idx", "I32 I64", (k,)) if is_scattered or ".g_idx" in parts else None

    def read_columns(first: int, count: int) -> np.ndarray:
        return (
            codes.rows(words)(packing.words_for(first), packing.words_for(count)).view(np.uint32).T
        )

    def read() -> Contents:
        zero = _zero_points(zeros.read().view(np.uint32), packing, n, is_v1)
        if is_symmetric and (zero == 2 ** (bits - 1) + (1 if is_v1 else -1)).all():
            raise ValueError(
                "its zero points are all one off the middle, which contradicts the config. Set "
                f"checkpoint_format to {'gptq_v2' if is_v1 else 'gptq'!r} there."
            )
        fields = {"scale": blocks.by_group(scales.read().T), "zero": blocks.by_group(zero.T)}
        return Contents(Columns(read_columns), packing, fields, blocks.order_by(indices))

    format = affine(bits, blocks.group_size(), zero_point=True, scale_dtype=scales.dtype)
    return Layer(format, (n, k), read)


def _zero_points(words: np.ndarray, packing: Packing, n: int, is_v1: bool) -> np.ndarray:
    if is_v1 and 32 % packing.bits:
        return (streams.unpack(words, packing, n) + 1) % 2**packing.bits
    # v1 takes one from every field of a word at once, so a zero borrows from its neighbour.
    ones = is_v1 * sum(1 << shift for shift in range(0, 32, packing.bits))
    return streams.unpack(words + np.uint32(ones), packing, n)


def awq_layer(parts: Parts, settings: Settings) -> Layer:
    *_, k, words = parts.shape_of(".qweight")
    blocks = _blocks(settings, n := 8 * words, k)
    codes = parts.take(".qweight", "I32", (k, words))
    zeros = parts.take(".qzeros", "I32", (blocks.grid[-1], words))
    scales = parts.take(".scales", FLOATS, (blocks.grid[-1], n))
    format = affine(4, blocks.group_size(), zero_point=True, scale_dtype=scales.dtype)
    packing = streams.as_stored(format.fields[-1], format.block_size)
    order = _ORDERS[settings.one_of(_QUARKS_KEY, list(_ORDERS), "reorder")]
    may_be_signed = _QUARKS_KEY in settings.values and not settings.get("zero_point", bool, True)

    def read() -> Contents:
        zero = streams.unpack(zeros.read(), order, n)
        is_signed = may_be_signed and not zero.any()  # Quark's int4 is two's complement.
        zero = zero + 8 if is_signed else zero

        def read_columns(first: int, count: int) -> np.ndarray:
            rows = codes.rows(k)(first, count)
            return streams.transpose(rows ^ 0x88 if is_signed else rows, order, packing)

        fields = {"scale": blocks.by_group(scales.read().T), "zero": blocks.by_group(zero.T)}
        return Contents(Columns(read_columns), packing, fields)

    return Layer(format, (n, k), read)
