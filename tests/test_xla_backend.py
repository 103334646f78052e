"""The xla backend: its chunks and steps, its memory, and what it asks of a plugin."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import Config
from qjax.testing import assert_parity, random_qarray
from tests.backends import (
    APPLE,
    FORMATS,
    H100,
    HARD_VALUES,
    normal,
    one_quick,
    simulate,
    weights_like,
)

# What the Metal plugins run.
ALLOWED_OPS = {
    *("abs", "add", "divide", "maximum", "minimum", "multiply", "negate", "remainder", "subtract"),
    *("and", "not", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("bitcast_convert", "clamp", "compare", "convert", "round_nearest_even", "select", "sign"),
    *("broadcast_in_dim", "concatenate", "constant", "iota", "pad", "reshape", "transpose"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "slice"),
    *("dot_general", "reduce", "return", "while"),
}
ALLOWED_TYPES = {"i1", "ui8", "ui16", "i32", "ui32", "f16", "bf16", "f32"}


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("subgroup_size", [None, 8, 16, 32, 64])
def test_chunks_that_divide_neither_axis(subgroup_size, transposed):
    w = random_qarray("q5_1", (75, 17 * 32))
    dense = np.asarray(qjax.dequantize(w))
    dense = dense.T if transposed else dense
    x = normal(15, dense.shape[1])
    config = Config(block_n=48, block_k=96, subgroup_size=subgroup_size)
    assert_parity(simulate("xla", APPLE, x, w, config=config, transposed=transposed), x, dense)


@pytest.mark.parametrize("format", one_quick(FORMATS))
def test_the_step_that_a_gpu_fuses(format):
    for case in HARD_VALUES:
        x, w = case.make(format)
        x = np.asarray(x)[[0, 1, 2, -1]]
        assert_parity(simulate("xla", H100, x, w), x, w)


def test_a_gpu_multiplies_in_bfloat16_unless_asked_for_more():
    x, w = normal(16, 256), random_qarray("q4_k", (80, 256))
    assert assert_parity(simulate("xla", H100, x, w), x, w, tolerance=5e-5) > 1e-7
    assert_parity(simulate("xla", H100, x, w, precise=True), x, w, tolerance=1e-10)


def test_groups_read_their_own_matrices():
    x, w = normal(4, 2, 77), random_qarray("int4", (3, 40, 77))
    y = simulate("xla", APPLE, x, w, ids=[1, -1, 0, 99], config=Config(block_n=32, block_k=64))
    for group, matrix in (0, 1), (2, 0), (3, 2):
        assert_parity(y[group], x[group], np.asarray(qjax.dequantize(w))[matrix])


def temporaries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("format", "n", "k"), [("q4_0", 16 * 257, 4096), ("q6_k", 16, 65536), ("q5_0", 576, 576)]
)
def test_temporaries_for_one_row(format, n, k):
    x, stack = jax.ShapeDtypeStruct((1, k), jnp.float32), weights_like(format, 4, n, k)
    size = temporaries(lambda x, w, i: qjax.qmatmul(x, w[i], backend="xla"), x, stack, 1)
    assert size < 0.05 * 4 * n * k


def test_temporaries_of_the_gradient():
    def loss(x, w):
        return jnp.sum(qjax.qmatmul(x, w, backend="xla") ** 2)

    x, w = jax.ShapeDtypeStruct((64, 4096), jnp.float32), weights_like("q4_k", 4096, 4096)
    assert temporaries(jax.grad(loss), x, w) < 0.25 * 4 * w.size


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config(block_n=24), "block_n to be a multiple of 16"),
        (Config(block_k=32), "block_k to be a multiple of 256"),
        (Config(subgroup_size=24), "subgroup_size to be a power of two"),
    ],
)
def test_bad_sizes_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        qjax.explain(normal(1, 256), weights_like("q4_k", 32, 256), backend="xla", config=config)


def types_in(text):
    return set(re.findall(r"tensor<(?:\d+x)*(\w+)>", text))


def foreign_to_metal(function, *arguments):
    """The operations and types that `function` needs and a Metal plugin lacks."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("mps",)).as_text()
    ops = set(re.findall(r"\b(?:stablehlo|chlo)\.(\w+)\b(?!<)", text))
    assert {"convert", "return"} & ops
    dots = re.findall(r"dot_general.*: (.*)", text)
    mixed = {dot for dot in dots if types_in(dot) != {"f32"}}
    return (ops - ALLOWED_OPS) | (types_in(text) - ALLOWED_TYPES) | mixed


@pytest.mark.parametrize("format", FORMATS)
def test_metal_has_all_that_is_lowered_for_it(format):
    def everything(x, w, indices):
        y, backward = jax.vjp(lambda x: qjax.qmatmul(x, w, activations="int8"), x)
        by_lanes = qjax.qmatmul(x[:1], w, config=Config(subgroup_size=32))
        return y, backward(y), by_lanes, qjax.take(w, indices)

    x = jax.ShapeDtypeStruct((9, 768), jnp.bfloat16)
    indices = jax.ShapeDtypeStruct((5,), jnp.int32)
    assert not foreign_to_metal(everything, x, weights_like(format, 100, 768), indices)


def test_the_metal_check_sees_what_it_should():
    def product(x):
        return jnp.matmul(x, jnp.sin(x), preferred_element_type=jnp.float32).astype(jnp.int4)

    found = foreign_to_metal(product, jax.ShapeDtypeStruct((8, 8), jnp.bfloat16))
    assert len(found) == 3 and {"sine", "i4"} < found
