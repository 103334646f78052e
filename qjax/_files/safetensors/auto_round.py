"""Intel's AutoRound, whose own format holds the tensors of GPTQ, AWQ or compressed-tensors."""

from collections.abc import Mapping

from qjax._files.safetensors import gptq, scaled
from qjax._files.safetensors.header import Entry
from qjax._files.safetensors.layer import Layer, Parts, Scheme, Settings, layers_with
from qjax._files.safetensors.overrides import by_extra_config
from qjax._files.safetensors.scaled import Layout

_V1 = ("auto_round:auto_gptq", "auto_round:gptq", "auto_gptq", "auto")
_V2 = ("auto_round", "auto_round:gptqmodel")
_AWQ = ("auto_round:auto_awq", "auto_round:awq")
_FLOATS = ("auto_round:llm_compressor", "auto_round:fp8", "auto_round:fp8_static")
# Its MXINT4, and its NVFP4 under E5M3 scales, have the very tensors of MXFP4.
_FLOAT_TYPES = (
    "fp", "fp8", "fp8_e4m3", "fp8_e5m2", "mx_fp", "mx_fp_rceil", "mx_fp4", "mx_fp4_rceil",
    "mx_fp4e2m1", "mx_fp8", "mx_fp8_rceil", "mx_fp8e4m3", "nv_fp", "nv_fp4",
    "nv_fp4_with_static_gs",
)  # fmt: skip


def auto_round(settings: Settings, entries: Mapping[str, Entry]) -> Scheme:
    layers = [*layers_with(entries, ".qweight", ".qzeros"), *scaled.find_layers(entries)]
    packing = _packing(settings)
    settings_of = by_extra_config(settings, layers)

    def read(parts: Parts) -> Layer:
        own = settings_of(parts.name)
        if ".qweight" not in parts and ".qzeros" not in parts:
            own.one_of("data_type", _FLOAT_TYPES)
            return scaled.read_layer(parts, Layout(block=_block(own)))
        if not (kind := own.get("data_type", str, "int")).startswith("int"):
            raise ValueError(f"its codes are integers, which contradicts data_type = {kind!r:.80}.")
        if settings.one_of("packing_format", (*_V1, *_V2, *_AWQ), packing) in _AWQ:
            own.one_of("bits", (4,))
            return gptq.awq_layer(parts, own)
        return gptq.gptq_layer(parts, own, packing in _V1, range(2, 9))

    return Scheme(list(dict.fromkeys(layers)), read)


def _packing(settings: Settings) -> str:
    if settings.values.get("packing_format") is not None:
        return settings.one_of("packing_format", (*_V1, *_V2, *_AWQ, *_FLOATS))
    # Early releases name a backend, such as "auto_round:gptq:exllamav2".
    backend = settings.get("backend", str, "auto")
    if backend == "auto" or ("gptq" in backend and "gptqmodel" not in backend):
        return _V1[0]
    return _AWQ[0] if "awq" in backend else _V2[0]


def _block(settings: Settings) -> tuple[int, int] | None:
    return settings.block("group_size") if type(settings.values.get("group_size")) is list else None
