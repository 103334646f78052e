"""compressed-tensors, which llm-compressor writes: packed integers, int8, FP8 and FP4."""

import functools
import re
from collections.abc import Mapping

import numpy as np

from qjax._files.safetensors import floats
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
from qjax._files.safetensors.patterns import first_matches
from qjax.formats.affine_family import affine
from qjax.formats.qarray import streams
from qjax.formats.qarray.streams import Contents, Packing
from qjax.formats.rowwise import INT8

_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized",
)  # fmt: skip
_ZERO, _SCALE, _PACKED = ".weight_zero_point", ".weight_scale", ".weight_packed"
_MISTRALS_SCALE = ".qscale_weight"
_LAST_PADDED, _FIRST_STREAM = (0, 13), (0, 21)  # Releases known to pack odd widths so.


def compressed_tensors(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    settings.section("sparsity_config").one_of("format", ("dense",), "dense")
    groups = settings.section("config_groups")
    by_target = {
        str(target): group
        for group in map(groups.section, groups.values)
        for target in group.get("targets", list)
        if group.section("weights").values
    }
    layers = layers_with(entries, _PACKED, _SCALE, _ZERO, weight_types="I8 F8_E4M3")
    patterns = sorted(target for target in by_target if target.startswith("re:"))
    places = first_matches((target[3:] for target in patterns), layers)
    ignore = list(map(str, settings.get("ignore", list, [])))
    ignored = {*ignore, *first_matches((t[3:] for t in ignore if t.startswith("re:")), layers)}
    group_by_class = functools.cache(functools.partial(_group_by_class, by_target))

    def read(parts: Parts) -> Layer:
        if parts.name in ignored:
            raise ValueError("it is quantized, which contradicts the config's 'ignore'.")
        if parts.name in by_target:
            group = by_target[parts.name]
        elif parts.name in places:
            group = by_target[patterns[places[parts.name]]]
        else:
            group = group_by_class("embed" in parts.name.rsplit(".")[-1])
        format = (group if group.values.get("format") else settings).one_of("format", _FORMATS)
        return _layer(parts, group.section("weights"), format, settings.get("version", str, ""))

    return Scheme(layers, read)


def _group_by_class(by_target: Mapping[str, Settings], is_embedding: bool) -> Settings:
    """A file does not give a layer's class, so this must leave no choice."""
    classes = [target for target in by_target if target.isidentifier() and target[0].isupper()]
    if len(classes) > 1:
        classes = [c for c in classes if ("Embedding" in c) == is_embedding]
    groups = [by_target[target] for target in classes or by_target]
    if not groups or any(group != groups[0] for group in groups):
        raise ValueError(
            "it is quantized, but the config does not say which of its config_groups applies. "
            "Add the layer's name to the targets of one."
        )
    return groups[0]


def _layer(parts: Parts, weights: Settings, format: str, version: str) -> Layer:
    if format == "nvfp4-pack-quantized":
        return _nvfp4(parts, weights)
    if format == "mxfp4-pack-quantized":
        return _mxfp4(parts, weights)
    if format == "pack-quantized":
        weights.one_of("type", ("int",), "int")
        shape = tuple(parts.take(".weight_shape", "I64 I32", (2,), (3,)).read().tolist())
        if min(shape) < 1:
            raise ValueError(f"its weight_shape is {list(shape)}. Download it again.")
        bits = weights.one_of("num_bits", range(1, 9))
        packing = _packing(bits, shape[-1], parts.shape_of(_PACKED)[-1], version)
        codes = parts.take(_PACKED, "I32", (*shape[:-1], packing.words_for(shape[-1])))
        return _integers(parts, weights, _blocks(weights, shape), codes, packing)
    blocks = _blocks(weights, parts.shape_of(".weight"))
    if weights.one_of("type", ("int", "float"), "int") == "int":
        codes = parts.take(".weight", "I8")
        return _integers(parts, weights, blocks, codes, Packing.stream(8, signed=True))
    weights.one_of("num_bits", (8,))
    _check_floats_are_plain(parts, weights)
    codes, scale = parts.take(".weight", "F8_E4M3"), parts.first_of(_SCALE, _MISTRALS_SCALE)
    if parts[scale].type in floats.EXPONENTS.split() and (blocks.rows, blocks.columns) == (1, 32):
        return floats.microscaled(parts, codes, scale, blocks.shape, 8)
    scales = parts.take(scale, f"{FLOATS} {floats.EXPONENTS}", *blocks.scale_shapes)
    return floats.fp8(codes, blocks, lambda: floats.as_float32(scales))


def _blocks(weights: Settings, shape: tuple[int, ...]) -> Blocks:
    implied = {0: "tensor", -1: "channel"}.get(weights.get("group_size", int, 0), "group")
    match weights.one_of("strategy", ("tensor", "channel", "group", "block"), implied):
        case "tensor":
            return Blocks(shape, *shape[-2:])
        case "channel":
            return Blocks(shape, 1, shape[-1])
        case "group":
            return Blocks(shape, 1, weights.size("group_size"))
    return Blocks(shape, *weights.block("block_structure"))


def _packing(bits: int, k: int, words: int, version: str) -> Packing:
    """Where a width does not divide 32, old releases pad each word, and new ones write a stream."""
    stream, padded = Packing.stream(bits), Packing(bits, tuple(range(0, 33 - bits, bits)), 32)
    if not 32 % bits or padded.words_for(k) != words:
        return stream
    release = tuple(map(int, re.findall(r"\d{1,9}", version[:40])[:2]))
    if stream.words_for(k) != words or (0,) < release <= _LAST_PADDED:
        return padded
    if release < _FIRST_STREAM:
        raise ValueError(
            f"neither its shape nor the config's version, {version!r:.40}, tells how its "
            f"{bits}-bit codes are packed. Save it again with compressed-tensors 0.21 or later."
        )
    return stream


def _integers(
    parts: Parts, weights: Settings, blocks: Blocks, codes: Entry, packing: Packing
) -> Layer:
    scales = parts.take(_SCALE, FLOATS, *blocks.scale_shapes)
    is_symmetric, zeros, indices = weights.get("symmetric", bool, True), None, None
    *leading, n, groups = blocks.grid
    if not is_symmetric or _ZERO in parts:  # Old releases save a symmetric layer's too.
        if parts[_ZERO].type == "I32" and not packing.signed:
            zeros = parts.take(_ZERO, "I32", (*leading, packing.words_for(n), groups))
        else:
            zeros = parts.take(_ZERO, "I8", *blocks.scale_shapes)
    is_scattered = weights.values.get("actorder") in ("group", "dynamic", True)
    if is_scattered or ".weight_g_idx" in parts:
        indices = parts.take(".weight_g_idx", "I32 I64", blocks.shape[-1:])
    format = affine(packing.bits, blocks.group_size(), not is_symmetric, scale_dtype=scales.dtype)
    format = INT8 if is_symmetric and packing.signed and not blocks.group_size() else format

    def read() -> Contents:
        scale = scales.read().astype(format.fields[0].dtype, copy=False)
        fields = {"scale": blocks.by_group(scale)}
        zero = None if zeros is None else _zero_points(zeros.read(), packing, n)
        if zero is not None and not is_symmetric:
            fields["zero"] = blocks.by_group(zero)
        elif zero is not None and (zero != 2 ** (packing.bits - 1)).any():
            raise ValueError("it has zero points, which contradicts the config's 'symmetric'.")
        return Contents(codes.rows(blocks.all_rows), packing, fields, blocks.order_by(indices))

    return Layer(format, blocks.shape, read)


def _zero_points(stored: np.ndarray, packing: Packing, n: int) -> np.ndarray:
    """Unsigned, as the codes are."""
    if stored.dtype == np.int8:
        return stored.view(np.uint8) + np.uint8(2 ** (packing.bits - 1))
    along_n = stored.swapaxes(-1, -2)
    values = streams.unpack(along_n.reshape(-1, along_n.shape[-1]), packing, n)
    return values.reshape(*along_n.shape[:-1], n).swapaxes(-1, -2)


def _check_floats_are_plain(parts: Parts, weights: Settings) -> None:
    weights.one_of("symmetric", (True,), True)
    if ".weight_g_idx" in parts:
        raise ValueError("floats with act-order are a layout that qjax does not support.")
    if _ZERO in parts and parts.take(_ZERO, None).read().any():
        raise ValueError("it has zero points, which contradicts the config's 'symmetric'.")


def _mxfp4(parts: Parts, weights: Settings) -> Layer:
    weights.one_of("num_bits", (4,))
    _check_floats_are_plain(parts, weights)
    *outer, pairs = parts.shape_of(_PACKED)
    weights.one_of("group_size", (32,))
    return floats.microscaled(parts, parts.take(_PACKED, "U8"), _SCALE, (*outer, 2 * pairs), 4)


def _nvfp4(parts: Parts, weights: Settings) -> Layer:
    weights.one_of("num_bits", (4,))
    _check_floats_are_plain(parts, weights)
    *outer, pairs = parts.shape_of(_PACKED)
    blocks = Blocks((*outer, 2 * pairs), 1, weights.one_of("group_size", (16,)))
    whole = Blocks(blocks.shape, *blocks.shape[-2:])
    codes, scales = parts.take(_PACKED, "U8"), parts.take(_SCALE, "F8_E4M3", blocks.grid)
    divisor = parts.take(".weight_global_scale", "F32", *whole.scale_shapes)
    return floats.nvfp4(codes, scales, blocks, lambda: whole.by_group(divisor.read()), divides=True)
