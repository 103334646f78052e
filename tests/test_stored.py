"""What a release wrote must open in every later one.

Each file in stored/ was written by the first release that had its layout. Never write them again:
for a new layout or file version, add files beside them.
"""

import hashlib
import pathlib
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import qjax
from tests.support import oracle
from tests.support.operands import assert_close, normal, output_of, start_python

STORED = pathlib.Path(__file__).with_name("stored")
ROW_BYTES = {"int8": lambda k: 4 + k, "int4": lambda k: 4 + (k + 1) // 2}
ROW_BYTES |= dict.fromkeys(["bf16", "f16"], lambda k: 2 * k)


def file_bytes(format):
    """Arbitrary rows that no release of NumPy can change, and their shape."""
    if format in ROW_BYTES:
        n, k, row_bytes = 17, 35, ROW_BYTES[format](35)
    else:
        n, k, row_bytes = 3, 2 * oracle.BLOCKS[format][0], 2 * oracle.BLOCKS[format][1]
    raw = np.frombuffer(hashlib.shake_128(format.encode()).digest(n * row_bytes), np.uint8)
    raw = raw.reshape(n, row_bytes).copy()
    if format == "int4":
        raw[:, -1] &= 15  # The nibble after the last weight.
    return raw, (n, k)


@pytest.mark.parametrize("format", [*oracle.BLOCKS, *ROW_BYTES])
def test_a_checkpoint_of_named_leaves_restores(format):
    raw, shape = file_bytes(format)
    target = qjax.from_bytes(np.zeros_like(raw), format, shape=shape)
    with np.load(STORED / "leaves-v1.npz") as leaves:
        w = jax.tree.map_with_path(lambda path, _: leaves[path[0].key], target)

    if format in ROW_BYTES:
        np.testing.assert_array_equal(qjax.to_bytes(w), raw)
    else:
        oracle.assert_same_bits(np.asarray(qjax.dequantize(w)), oracle.dequantize(raw, format))


def test_a_pickle_opens():
    w = pickle.loads((STORED / "q4_k-v1.pickle").read_bytes())
    np.testing.assert_array_equal(qjax.to_bytes(w), file_bytes("q4_k")[0])


STACK_BYTES = np.frombuffer(hashlib.shake_128(b"stack").digest(15 * 36), np.uint8).reshape(15, 36)
STACK_BYTES = STACK_BYTES & np.uint8(([0xFF, 0x3F] + [0xFF] * 16) * 2)  # Finite scales.
DENSE = oracle.dequantize(STACK_BYTES, "q4_0").reshape(3, 5, 64)
X = normal(2, 64)


def tree_of(raw, view, transposed_view):
    stack = qjax.from_bytes(raw, "q4_0", shape=(3, 5, 64))
    w = qjax.from_bytes(raw[:5], "q4_0", shape=(5, 64))
    views = {"view": stack[view], "transposed_view": stack[transposed_view].T}
    return {"matrix": w, "transposed": w.T, "stack": stack, **views}


def check_tree(tree):
    np.testing.assert_array_equal(qjax.dequantize(tree["stack"]), DENSE)
    assert_close(X @ tree["matrix"].T, X @ DENSE[0].T)
    assert_close(X @ tree["transposed"], X @ DENSE[0].T)
    assert_close(X @ tree["transposed_view"], X @ DENSE[1].T)
    assert_close(X @ tree["view"].T, X @ DENSE[2].T)


def test_pickled_views_and_transposes_open_and_pickle_again():
    tree = pickle.loads((STORED / "weights-v1.pickle").read_bytes())
    check_tree(tree)
    check_tree(pickle.loads(pickle.dumps(tree)))


def test_a_pickled_structure_config_and_format_open():
    structure, config, format = pickle.loads((STORED / "structure-v1.pickle").read_bytes())
    tree = tree_of(STACK_BYTES, 2, 1)
    check_tree(structure.unflatten(jax.tree.leaves(tree)))
    assert (config, format) == (qjax.Config(block_n=32), tree["stack"].format)


def test_pickled_functions_classes_and_results_open_in_a_process_without_qjax():
    code = f"""
import pickle, pkgutil
names, explanation, tuning = pickle.load(open({str(STORED / "names-v1.pickle")!r}, "rb"))
assert all(pkgutil.resolve_name(":".join(name)) is found for name, found in names.items())
print(len(names), explanation, tuning)
"""
    printed = output_of(start_python("-c", code))
    assert printed.startswith("40 ") and "xla" in printed and "block_n=48" in printed


def test_an_orbax_checkpoint_restores():
    with ocp.StandardCheckpointer() as checkpointer:
        target = tree_of(np.zeros_like(STACK_BYTES), 0, 0)
        check_tree(checkpointer.restore(STORED / "orbax-v1", target))


# The size of a group, and what the codes stand for. Row r's scale in group g is (r + 1) * (g + 1).
FAMILY_VALUES = {
    "affine3_g16_zero_bf16": (16, np.arange(8) - 3),
    "affine8_g32_f16": (32, np.arange(8) - 128),
    "fp8_e4m3_g16": (16, np.arange(8) / 512),
}


def test_a_saved_tree_opens_by_name_and_restores():
    model = qjax.load_safetensors(STORED / "tree-v1.safetensors")
    check_tree({name: model[f"views.{name}"] for name in tree_of(STACK_BYTES, 0, 0)})
    for format in [*oracle.BLOCKS, *ROW_BYTES]:
        raw, shape = file_bytes(format)
        w = model[f"formats.{format}"]
        assert (w.format.name, w.shape) == (format, shape)
        again = qjax.to_bytes(qjax.from_bytes(raw, format, shape=shape))  # Ternary ones have slack.
        np.testing.assert_array_equal(qjax.to_bytes(w), again)
    for format, (group, values) in FAMILY_VALUES.items():
        expected = np.outer([1, 2], np.resize(values, 64) * (1 + np.arange(64) // group))
        np.testing.assert_array_equal(qjax.dequantize(model[f"families.{format}"]), expected)

    assert model["heads"].dtype == jax.numpy.bfloat16
    heads = DENSE.reshape(3, 5, 2, 32).transpose(2, 0, 3, 1)
    np.testing.assert_array_equal(qjax.dequantize(model["heads"], np.float32), heads)
    np.testing.assert_array_equal(qjax.dequantize(model["permuted"]), np.roll(DENSE[0], 1, axis=1))
    tree = model.restore({name: model[name] for name in model})
    assert tree["tied"] is tree["dense"] and tree["dense"].tolist() == [0, 1, 2]
    assert [tree[f"python.{i}"] for i in range(7)] == [True, -3, 2**70, 0.1, 1j, "é", b"\xff"]
    assert (tree["int4"].dtype.name, tree["int4"].tolist()) == ("int4", [-8, 7])
    assert tree["weak"].weak_type and type(tree["scalar"]) is np.float16
    assert jax.random.key_data(tree["key"]).tolist() == [0, 7]


def test_an_exported_function_runs():
    # Of (x, w, view): `x @ w.T + x @ view.T`, and the gradient of the sum of `x @ w.T`.
    function = jax.export.deserialize(bytearray((STORED / "function-v1.export").read_bytes()))
    tree = tree_of(STACK_BYTES, 2, 1)
    y, gradient = function.call(X, tree["matrix"], tree["view"])
    assert_close(y, X @ (DENSE[0] + DENSE[2]).T)
    assert_close(gradient, np.ones((2, 5)) @ DENSE[0])


def test_a_tuning_result_opens():
    [(key, search)] = qjax.TuningResult.load(STORED / "tuning-v1.json").searches.items()
    assert (key.format, key.m, key.n, key.k) == ("q4_0", 4, 256, 64)
    assert (search.best.backend, search.best.config) == ("xla", qjax.Config(block_n=48))
