"""A layer of codes and scales, whose types and shapes tell which kind it is.

The makers of FP8 and FP4 checkpoints mix kinds in one model and export to each other's layouts,
and their configs seldom list what each layer has.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from qjax._files.safetensors import floats
from qjax._files.safetensors.floats import EXPONENTS, FP8, Read
from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import FLOATS, Blocks, Layer, Parts, Scheme, layers_with
from qjax.formats.qarray.streams import Contents, Packing
from qjax.formats.rowwise import INT8

# By the name of the codes, those of their scales. A parameter that is no module's `weight`, such as
# a stack of experts, has its scale beside it.
_MODULES = ".weight_scale", ".weight_scale_inv", ".qscale_weight", ".scale_weight"
_SCALES = {
    ".weight": (*_MODULES, ".scale"),
    ".weight_packed": _MODULES,
    "": ("_scale_inv", "_scale", "_weight_scale"),
}
_PAIRS = "U8 I8"  # Bytes of two FP4 codes.


@dataclasses.dataclass(frozen=True)
class Layout:
    """What only a config can tell of a layer.

    Attributes:
      scale: the maker's name for it, for the error if there is none.
      block: the rows and columns of FP8 codes that share a scale, if not a row or a matrix.
      divides: the scales of FP8 codes divide them.
      bytes: what I8 codes are under float scales: "int8", "fp4", or None if they cannot occur.
    """

    scale: str = ".weight_scale"
    block: tuple[int, int] | None = None
    divides: bool = False
    bytes: str | None = None


def scheme(entries: Mapping[str, Entry], layout_of: Callable[[str], Layout]) -> Scheme:
    """All the layers that have such codes or scales."""
    layers = find_layers(entries)
    swapped = set(_swapped_stacks(entries, layers))
    return Scheme(layers, lambda p: read_layer(p, layout_of(p.name), p.name in swapped))


def find_layers(entries: Mapping[str, Entry]) -> list[str]:
    layers = layers_with(entries, ".weight_packed", *_MODULES, weight_types=FP8)
    for name, entry in entries.items():
        if len(entry.shape) < 2 or entry.type not in f"{FP8} {_PAIRS}".split():
            continue
        if name.endswith(".weight"):
            layer = name.removesuffix(".weight")
            layers += [layer] * (f"{layer}.scale" in entries)
        elif any(name + suffix in entries for suffix in _SCALES[""]) or (
            entry.type in FP8.split() and "scale" not in name.rpartition(".")[2]
        ):
            layers.append(name)
    return list(dict.fromkeys(layers))


def _names(parts: Parts, usual_scale: str) -> tuple[str, str]:
    """What follows the layer's name in those of its codes and its scales."""
    weight = parts.first_of(".weight", ".weight_packed", "")
    scales = sorted(_SCALES[weight], key=lambda name: name != usual_scale)
    return weight, parts.first_of(*scales)


def _swapped_stacks(entries: Mapping[str, Entry], layers: list[str]) -> Iterator[str]:
    """The stacks of experts that are `[E, K, N]`, as Llama 4, gpt-oss and Qwen3-VL keep theirs.

    No config says so, and one stack may be square. But the gate and up projections together have
    twice the outputs that the down projection has inputs, which fits only one order.
    """

    def matrix(layer: str) -> tuple[int, ...] | None:
        weight, scale = _names(parts := Parts(layer, entries), "")  # type: ignore[arg-type]
        if weight not in parts or len((codes := parts[weight]).shape) != 3:
            return None
        _, rows, columns = codes.shape
        if codes.type not in _PAIRS.split() or scale not in parts or len(parts[scale].shape) != 3:
            return rows, columns
        return (2 * rows, columns) if _is_packed_down(codes, parts[scale]) else (rows, 2 * columns)

    for layer in layers:
        experts, _, leaf = layer.rpartition(".")
        if leaf in ("gate_up_proj", "down_proj"):
            up, down = (matrix(f"{experts}.{name}") for name in ("gate_up_proj", "down_proj"))
            if up and down and up == (down[1], 2 * down[0]):
                yield layer


def _is_packed_down(codes: Entry, scales: Entry) -> bool:
    """Whether groups, and so the pairs of FP4 codes, run down the columns of a stack."""
    return len(codes.shape) > 2 and scales.shape[-1:] == codes.shape[-1:]


def read_layer(parts: Parts, layout: Layout, swap: bool = False) -> Layer:
    """`swap` says that the file has the layer as `[..., K, N]`."""
    weight, scale = _names(parts, layout.scale)
    shape, kind = parts.shape_of(weight), parts[weight].type
    has_exponents = parts[scale].type in EXPONENTS.split()
    if kind == "U8" and parts[scale].type == "F8_E4M3":
        layer = _nvfp4(parts, parts.take(weight, kind), scale, swap)
    elif kind in _PAIRS.split() and (has_exponents or layout.bytes == "fp4"):
        codes, shape = parts.take(weight, kind), (*shape[:-1], 2 * shape[-1])
        if has_exponents:
            layer = floats.microscaled(parts, codes, scale, shape, 4)._replace(transposed=swap)
        else:
            layer = floats.fp4(parts, codes, scale, shape)._replace(transposed=swap)
    elif kind == "F8_E4M3" and has_exponents and parts[scale].shape == Blocks(shape, 1, 32).grid:
        layer = floats.microscaled(parts, parts.take(weight, kind), scale, shape, 8)
        layer = layer._replace(transposed=swap)
    elif kind == "I8" and layout.bytes == "int8":
        layer = _int8(parts, parts.take(weight, kind), scale)._replace(transposed=swap)
    else:
        layer = _fp8(parts, parts.take(weight, FP8), scale, layout, swap)
    return layer


def _fp8(parts: Parts, codes: Entry, scale: str, layout: Layout, swap: bool) -> Layer:
    blocks, scales = _scales(parts, scale, codes.shape, layout.block, swap)
    factors = (lambda: 1 / scales()) if layout.divides else scales
    if len(codes.shape) > 3 and math.prod(blocks.grid[-2:]) == 1 and codes.name.endswith(".weight"):
        # A convolution, whose last axes are far too short for tiles.
        return Layer(None, codes.shape, lambda: codes.read().astype(np.float32) * factors())
    if not swap or blocks.rows == 1:  # Groups along N can only be kept as they are.
        return floats.fp8(codes, blocks, factors)._replace(transposed=swap)
    return floats.fp8(codes, blocks.swapped, lambda: factors().swapaxes(-1, -2), swap)


def _int8(parts: Parts, codes: Entry, scale: str) -> Layer:
    blocks, scales = _scales(parts, scale, codes.shape)

    def read() -> Contents:
        fields = {"scale": blocks.by_group(scales())}
        return Contents(codes.rows(blocks.all_rows), Packing.stream(8, signed=True), fields)

    return Layer(INT8, codes.shape, read)


def _nvfp4(parts: Parts, codes: Entry, scale: str, swap: bool) -> Layer:
    _refuse_tiled_scales(codes)
    is_down = _is_packed_down(codes, parts[scale])
    *stack, n, pairs = Blocks(codes.shape, 1, 1).swapped.shape if is_down else codes.shape
    groups = parts.shape_of(scale)[-2 if is_down else -1]
    blocks = Blocks((*stack, n, 2 * pairs), 1, 32 if pairs == 16 * groups else 16)
    scales = parts.take(scale, "F8_E4M3", (blocks.swapped if is_down else blocks).grid)
    second = parts.first_of(f"{scale}_2", ".weight_global_scale")
    parts_of_rows, values = _scales(parts, second, blocks.shape)
    divides = second == ".weight_global_scale"
    layer = floats.nvfp4(
        codes, scales, blocks, lambda: parts_of_rows.by_group(values()), divides, is_down
    )
    return layer._replace(transposed=swap and not is_down)


def _refuse_tiled_scales(codes: Entry) -> None:
    """ModelOpt's pass for ComfyUI may reorder them, and its only trace is this key."""
    if isinstance(codes.metadata, dict) and "quantization_config" in codes.metadata:
        raise ValueError(
            "its file was rewritten for ComfyUI, which may have tiled its scales for cuBLAS, a "
            "layout that qjax does not support. Use the plain export."
        )


def _scales(
    parts: Parts,
    suffix: str,
    shape: tuple[int, ...],
    block: tuple[int, int] | None = None,
    swap: bool = False,
) -> tuple[Blocks, Read]:
    """The weights that share each scale, and what reads the scales as their float32 `grid`."""
    *stack, n, k = shape
    whole, given = Blocks(shape, n, k), parts[suffix].shape
    forms: dict[tuple[int, ...], Blocks] = {}
    for blocks in *([Blocks(shape, *block)] if block else []), whole, Blocks(shape, 1, k):
        *_, rows, columns = blocks.grid
        forms.setdefault(blocks.grid, blocks)
        forms.setdefault((*stack, rows, 1, columns, 1), blocks)
    if math.prod(given) == 1:
        forms[given] = whole
    forms.setdefault(tuple(stack), whole)
    forms.setdefault((*stack, k if swap else n), Blocks(shape, *((n, 1) if swap else (1, k))))
    if swap:
        forms.setdefault((*stack, 1, k), Blocks(shape, n, 1))
    elif stack and n % 2 == 0 and "_bias" not in parts:  # gpt-oss interleaves gate and up instead.
        forms.setdefault((*stack, 2), Blocks(shape, n // 2, k))
    scales = parts.take(suffix, f"{FLOATS} {EXPONENTS}", *forms)
    grid = (blocks := forms[given]).grid

    def read() -> np.ndarray:
        values = floats.as_float32(scales)
        return np.full(grid, values.ravel()[0]) if values.size == 1 else values.reshape(grid)

    return blocks, read
