"""The code of docs/porting.md."""

import re
from pathlib import Path

import gguf
import numpy as np
from flax.traverse_util import flatten_dict

import qjax
from tests.support.gguf_files import Type, build, normal, rounded, tensor, uint32

PAGE = (Path(__file__).parents[2] / "docs/porting.md").read_text("utf-8")
SHAPES = {
    "input_layernorm": (64,), "post_attention_layernorm": (64,), "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64), "self_attn.v_proj": (32, 64), "self_attn.o_proj": (64, 64),
    "mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96),
}  # fmt: skip


def test_the_parameters_are_those_that_the_file_was_made_from(tmp_path):
    shapes = {f"model.layers.0.{name}": shape for name, shape in SHAPES.items()}
    shapes |= {"model.embed_tokens": (48, 64), "model.norm": (64,)}
    names, tensors, expected = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1), [], {}
    for seed, (name, shape) in enumerate(shapes.items()):
        w = normal(*shape, seed=seed)
        expected[name] = rounded(w, Type.Q8_0) if w.ndim == 2 else w
        if name.endswith(("q_proj", "k_proj")):  # Heads of 16 rows, as llama.cpp orders them.
            w = w[[row // 16 * 16 + row % 16 // 2 + row % 2 * 8 for row in range(len(w))]]
        kind = Type.Q8_0 if w.ndim == 2 else Type.F32
        tensors.append(tensor(f"{names.get_name(name)}.weight", w, kind))
    about = {"block_count": 1, "attention.head_count": 4, "attention.head_count_kv": 2}
    metadata = [(f"llama.{key}", uint32(value)) for key, value in about.items()]
    (path := tmp_path / "tiny.gguf").write_bytes(build(tensors, metadata))

    exec(re.search(r"^```python\n(.*?)^```", PAGE, re.M | re.S)[1], page := {})
    params = flatten_dict(page["parameters_of"](qjax.load_gguf(path))["params"], sep=".")
    expected["lm_head"] = expected["model.embed_tokens"]
    assert len(params) == len(expected)
    for name, w in params.items():
        layer, _, leaf = name.rpartition(".")
        assert qjax.is_qarray(w) == (w.ndim == 2)
        values = qjax.dequantize(w) if w.ndim == 2 else w
        np.testing.assert_array_equal(values.T if leaf == "kernel" else values, expected[layer])
