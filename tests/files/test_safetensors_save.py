"""Any tree goes to a safetensors file, and comes back as it was."""

import dataclasses
import functools
import json
import socket
import sys
import zlib

import equinox as eqx
import gguf
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors

import qjax
from qjax._cli import main
from qjax.formats import Field, Format, Terms, float16, packed
from tests.support import trees
from tests.support.operands import normal, output_of, start_python, weights, with_permutation
from tests.support.trees import assert_same_leaf, assert_same_tree


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


def restored(path, tree, like=None):
    qjax.save_safetensors(path, tree)
    safetensors.deserialize(path.read_bytes())  # Raises unless the file is valid.
    return qjax.load_safetensors(path).restore(tree if like is None else like)


def shapes_of(tree):
    """A target with no values, formats or types."""

    def shape_of(leaf):
        return jax.ShapeDtypeStruct(getattr(leaf, "shape", ()), np.float32)

    return jax.tree.map(shape_of, tree, is_leaf=qjax.is_qarray)


QUICK_SEEDS = len(trees.FORMATS) // 4 + 1  # Enough for every format.
SEEDS = [pytest.param(s, marks=[pytest.mark.slow] * (s >= QUICK_SEEDS)) for s in range(40)]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_tree_comes_back_to_the_bit(path, seed):
    rng = np.random.default_rng(seed)
    formats = [trees.FORMATS[(4 * seed + i) % len(trees.FORMATS)] for i in range(4)]
    leaves = [trees.random_weights(rng, format) for format in formats]
    leaves += [trees.random_array(rng) for _ in range(4)]
    leaves += [trees.pick(rng, trees.PYTHON_VALUES), trees.pick(rng, leaves)]
    tree = trees.random_tree(rng, [leaves[i] for i in rng.permutation(len(leaves))])
    assert_same_tree(restored(path, tree, shapes_of(tree)), tree)


def test_every_kind_of_dense_leaf(path):
    rng = np.random.default_rng(0)
    assert {"bfloat16", "int4", "float8_e3m4", "complex128"} <= {t.name for t in trees.DTYPES}
    tree = {
        "arrays": [trees.random_bits(rng, dtype, (3, 5)) for dtype in trees.DTYPES],
        "jax": [jnp.arange(2).astype(t) for t in (jnp.int4, jnp.uint2, jnp.float8_e3m4, bool)],
        "python": trees.PYTHON_VALUES,
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), (2, 3))],
        "weak": [jnp.asarray(3), jnp.full((2, 3), 0.1), jnp.full(0, 1j)],
        "numpy": [np.float32(2), np.int64(2**40), np.float64(0.1)],
        "gradient": np.asarray(jax.grad(lambda count: 1.0, allow_int=True)(np.arange(3))),
    }
    assert_same_tree(restored(path, tree), tree)
    assert restored(path, np.arange(3, dtype=">i4")).tolist() == [0, 1, 2]


@pytest.mark.parametrize("tree", [None, {}, {"a": [(), None]}, 7, np.zeros(0, np.float32)])
def test_trees_with_next_to_nothing(path, tree):
    assert_same_tree(restored(path, tree), tree)


def test_the_library_finds_arrays_by_their_paths_and_ggmls_own_bytes(path):
    raw = gguf.quants.quantize(normal(2, 5, 64), gguf.GGMLQuantizationType.Q4_0)
    w = qjax.from_bytes(raw, "q4_0", shape=(2, 5, 64))
    qjax.save_safetensors(path, {"layers": [trees.Pair(w.mT, normal(3))], "step": 7})
    with safetensors.safe_open(path, "numpy") as file:
        assert set(file.keys()) == {"layers.0.first", "layers.0.second", "step"}
        np.testing.assert_array_equal(file.get_tensor("layers.0.first"), raw)
        np.testing.assert_array_equal(file.get_tensor("layers.0.second"), normal(3))
        assert (file.get_tensor("step"), file.metadata()["qjax.version"]) == (7, "1")
    assert path.read_bytes().index(np.int64(7).tobytes()) % 8 == 0


def test_a_batch_of_views_and_many_rows(path):
    stack, _ = with_permutation(*weights((3, 5, 64)))
    tree = [jax.vmap(lambda i: stack[i])(jnp.array([2, 0])), weights((1000, 1024), "q8_0")[0]]
    assert_same_tree(restored(path, tree), tree)


def test_tied_leaves_are_stored_once_and_stay_tied(path):
    stack, dense = weights((2, 64, 256))[0], jnp.asarray(normal(64, 64))
    w, shared = weights((64, 256))[0], {"dense": dense}
    tree = {"a": w, "b": w, "c": w.T.astype(jnp.bfloat16), "d": shared, "e": shared}
    found = restored(path, tree | {"views": [stack[0], stack[1]]})
    assert_same_tree(found, tree | {"views": [stack[0], stack[1]]})
    assert path.stat().st_size < 3 * w.nbytes + dense.nbytes + 2000
    assert found["a"] is found["b"] and found["d"] is found["e"]
    assert jax.tree.leaves(found["c"])[0] is jax.tree.leaves(found["a"])[0]
    assert_same_leaf(qjax.load_safetensors(path)["c"], tree["c"])


def test_an_equinox_model_with_its_optimizer(path):
    def make(seed):
        mlp = eqx.nn.MLP(32, 8, 32, 1, functools.partial(jax.nn.gelu), key=jax.random.key(seed))
        return mlp, eqx.nn.Dropout(0.1 * seed), optax.adam(0.1).init(eqx.filter(mlp, eqx.is_array))

    mlp, *rest = make(1)
    mlp = qjax.quantize_tree(mlp, lambda _, w: "q8_0" if w.ndim == 2 else None)
    found = restored(path, (mlp, *rest), eqx.filter_eval_shape(make, 2))
    np.testing.assert_array_equal(found[0](normal(32)), mlp(normal(32)))
    assert_same_tree(found[1:], tuple(rest))


def test_a_linen_model_from_quantize_params(path):
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)
    layer, x = nn.DenseGeneral((4, 40)), normal(2, 160)
    params = layer.init(jax.random.key(0), x)
    packed = qjax.quantize_params(layer.apply, params, x, format="q8_0")
    assert qjax.is_qarray(packed["params"]["kernel"])
    assert_same_tree(restored(path, packed, jax.eval_shape(lambda: params)), packed)


def test_an_nnx_model_and_its_state(path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from qjax.nnx import quantize_linears

    def make(seed):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(32, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        return quantize_linears(nnx.Sequential(*layers), "q4_0")

    model, other = make(0), make(1)
    assert_same_tree(restored(path, model, other), model)
    nnx.update(other, restored(path, nnx.state(model), nnx.state(other)))
    np.testing.assert_array_equal(other(normal(4, 32)), model(normal(4, 32)))


def test_an_open_model_is_saved_and_restores(path, tmp_path):
    tensors = {"blk.0.w": weights((5, 64))[0], "blk.0.b": jnp.ones(5)}
    qjax.save_gguf(tmp_path / "m.gguf", tensors)
    model, nested = qjax.load_gguf(tmp_path / "m.gguf"), {"w": tensors["blk.0.w"], "b": jnp.ones(5)}
    assert_same_tree(model.restore(shapes_of({"blk": [nested]})), {"blk": [nested]})
    assert_same_tree(restored(path, model, shapes_of(tensors)), tensors)
    assert_same_tree(restored(path, qjax.load_safetensors(path), tensors), tensors)  # Over itself.


def test_the_commands_and_summary_take_such_a_file(path, capsys):
    qjax.save_safetensors(path, {"kernel": weights((48, 64))[0].T, "name": "x", "step": 1})
    assert main(["inspect", str(path)]) == 0
    assert "kernel q4_0 [64, 48] 4.50 1,728" in " ".join(capsys.readouterr().out.split())
    model = qjax.load_safetensors(path)
    assert [shape for _, shape in qjax._cli.common.by_kind(model, "")] == [(48, 64)]
    assert "kernel" in str(qjax.summary(model))


def test_a_config_beside_it_does_not_apply(path):
    path.with_name("config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    tree = {"up": {"qweight": np.ones((2, 2), np.int32), "weight": weights((5, 64))[0]}}
    assert_same_tree(restored(path, tree), tree)


def own_format(bits):
    fields = Field("d", packed(byte=0, bits=16)), Field("q", packed(byte=2, count=32, bits=bits))
    return Format(
        name="own_saved",
        block_size=32,
        fields=fields,
        decode=lambda f: Terms(f.q, float16(f.d)),
        max_code=2**bits - 1,
    )


def test_a_format_of_ones_own_must_be_registered(path, monkeypatch):
    def forget(formats=qjax.formats.registry._FORMATS):
        monkeypatch.setattr(qjax.formats.registry, "_FORMATS", dict(formats))

    forget()
    w = qjax.testing.random_qarray(own_format(2), (5, 64))
    qjax.save_safetensors(path, {"up": w, "bias": normal(5)})
    forget()
    model = qjax.load_safetensors(path)
    np.testing.assert_array_equal(model["bias"], normal(5))
    with pytest.raises(ValueError, match=r"'up' of .*Unknown format 'own_saved'.*formats.register"):
        model["up"]
    qjax.formats.register(own_format(4))
    with pytest.raises(ValueError, match=r"'up' of .*20 bytes, which are not 64 weights of own_"):
        model["up"]
    forget()
    qjax.formats.register(w.format)
    assert_same_leaf(model["up"], w)


@dataclasses.dataclass
class Unregistered:
    w: np.ndarray

    def __call__(self, x):
        return x @ self.w


def deleted():
    (array := jnp.ones(3)).delete()
    return array


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: {"a.b": 1, "a": {"b": 2}}, ValueError, r"\['a'\]\['b'\] and \['a.b'\] would both"),
        (
            lambda: {"w": with_permutation(*weights((5, 64)))[0], "w.permutation": 1},
            ValueError,
            "both it and 'w' need a tensor named 'w.permutation'",
        ),
        (lambda: {"__metadata__": 1}, ValueError, "allows no tensor of that name"),
        (lambda: {"\ud800": 1}, ValueError, "allows no tensor of that name"),
        (lambda: {"m": Unregistered(normal(2))}, TypeError, "'m': it is a Unregistered.*Register"),
        (lambda: {"f": functools.partial(jnp.dot, normal(2))}, TypeError, "'f': it is a partial"),
        (lambda: {"a": np.array([None])}, TypeError, "'a': its dtype is object"),
        (lambda: {"a": np.zeros((1,) * 17)}, ValueError, "'a': .*17 axes; the limit is 16"),
        (lambda: {"a": deleted()}, ValueError, "'a': it has been deleted"),
        (lambda: jax.eval_shape(dict, w=weights((5, 64))[0]), TypeError, "'w': .*no values"),
        (
            lambda: {"w": jax.tree.map(lambda a: a.astype(np.int16), weights((5, 64))[0])},
            ValueError,
            "'w': The leaf .*Do not cast",
        ),
    ],
)
def test_what_cannot_be_saved_leaves_the_old_file(path, make, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        qjax.save_safetensors(path, make())
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_wrong_arguments(path):
    with pytest.raises(TypeError, match="a path and then a tree"):
        qjax.save_safetensors({"a": 1}, path)
    with pytest.raises(ValueError, match="scheme is None or 'compressed-tensors', not 'gptq'"):
        qjax.save_safetensors(path, {}, "gptq")
    with pytest.raises(TypeError, match=r"'a': it is traced.*outside jit"):
        jax.jit(lambda a: qjax.save_safetensors(path, {"a": a}))(1.0)
    with pytest.raises(ValueError, match="a shard of a larger model"):
        qjax.save_safetensors(path.with_name("m-00001-of-00002.safetensors"), {"a": 1})
    with pytest.raises(OSError, match="not a regular file"):
        qjax.save_safetensors(path.parent, {"a": 1})
    assert not list(path.parent.iterdir())


def test_a_failure_halfway_leaves_the_old_file(path):
    class Shrinking(qjax.Model):
        sizes = iter([4, 4, 4, 3])

        def _read(self, name):
            return np.zeros(next(self.sizes))

    path.write_bytes(b"old")
    with pytest.raises(ValueError, match="'b': it changed its size"):
        qjax.save_safetensors(path, Shrinking({}, {"a": 0, "b": 0}))
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def small_tree():
    return {"up": with_permutation(*weights((2, 32)))[0].T, "bias": normal(2), "step": 3}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"down": 1, "upp": 1, "up": None},
            r"lacks 'down', 'upp', and `like` has no leaf for 'up'",
        ),
        ({"biass": 1, "bias": None}, r"Is 'biass' the file's 'bias'\?"),
        ({"step": None}, "`like` has no leaf for 'step'"),
        ({"more": [1] * 5}, "lacks 'more.0', 'more.1', 'more.2' and 2 more"),
        ({"up": normal(2, 32)}, r"'up': its shape is \(32, 2\) in the file, and \(2, 32\) in"),
        ({"bias": 1.0}, r"'bias': its shape is \(2,\) in the file, and \(\) in"),
    ],
)
def test_a_like_that_does_not_fit(path, change, message):
    with pytest.raises(ValueError, match=message):
        restored(path, small_tree(), small_tree() | change)


def test_no_damaged_byte_is_misread(path):
    qjax.save_safetensors(path, tree := small_tree())
    good, messages = path.read_bytes(), []
    data = 8 + int.from_bytes(good[:8], "little")
    for at in [*range(0, data, 3), *range(data, len(good), 16)]:
        path.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        try:
            found = qjax.load_safetensors(path).restore(tree)
        except ValueError as error:
            messages += [str(error)] * (at >= data)
        else:
            assert_same_tree(found, tree)
    for name in "step", "up.permutation", "up":
        assert any(f"tensor {name!r} do not match their checksum" in each for each in messages)
    path.write_bytes(good[:-1])
    with pytest.raises(ValueError, match="cut short: tensor 'up'"):
        qjax.load_safetensors(path)


def edit_header(path, edit):
    """As another writer might: with the right checksum for what it says of the leaves."""
    raw = path.read_bytes()
    header = json.loads(raw[8 : (data := 8 + int.from_bytes(raw[:8], "little"))])
    metadata = header["__metadata__"]
    leaves, checksums = (json.loads(metadata[key]) for key in ("qjax.leaves", "qjax.checksums"))
    edit(header, leaves)
    metadata["qjax.leaves"] = json.dumps(leaves)
    checksums["__metadata__"] = f"{zlib.crc32(json.dumps(leaves).encode()):08x}"
    metadata["qjax.checksums"] = json.dumps(checksums)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + raw[data:])


def test_an_unknown_version(path):
    qjax.save_safetensors(path, small_tree())
    edit_header(path, lambda header, _: header["__metadata__"].update({"qjax.version": "2"}))
    with pytest.raises(ValueError, match=r"leaves, such as 'bias', .*version '2'.*Upgrade qjax"):
        qjax.load_safetensors(path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("up", {"order": [0, 0]}),
        ("up", {"rows": [3]}),
        ("up", {"rows": [2.0]}),
        ("up", {"columns": []}),
        ("up", {"columns": [2**62, 2**62], "order": [0, 1, 2]}),
        ("up", {"dtype": "int8"}),
        ("up", {"format": "q8_0"}),
        ("up", {"format": "qjax-from_the_future"}),
        ("up", {"permutation": "bias"}),
        ("up", {"permutation": ["bias"]}),
        ("up", {"tensor": "nothing"}),
        ("bias", {"dtype": "object"}),
        ("bias", {"dtype": "int4"}),
        ("bias", {"type": "float"}),
        ("bias", {"type": "key"}),
        ("bias", {"type": "sparse"}),
    ],
)
def test_a_record_that_does_not_suit_its_tensor(path, name, change):
    qjax.save_safetensors(path, small_tree())
    edit_header(path, lambda _, leaves: leaves[name].update(change))
    with pytest.raises(ValueError, match=f"Cannot read {name!r} of"):
        qjax.load_safetensors(path)[name]


_QUICK = "any_mesh or packed or sharded-None"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("cases", [_QUICK, pytest.param(f"not ({_QUICK})", marks=pytest.mark.slow)])
def test_sharded_trees_and_memory_in_a_process_with_four_devices(cases):
    arguments = "tests/files/save_sharding_cases.py", "-k", cases, "-p", "no:cacheprovider"
    assert " passed" in output_of(start_python("-m", "pytest", *arguments, JAX_NUM_CPU_DEVICES="4"))


_WORKER = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1],
                           cluster_detection_method="deactivate")
from tests.files.save_sharding_cases import *

whole, mesh = {"w": weights((36, 128), "int8")[0], "b": normal(4, 6)}, mesh_of(AxisType.Auto)
split = {name: qjax.shard(leaf, on(mesh, "a", "b")) for name, leaf in whole.items()}
qjax.save_safetensors(sys.argv[3], split)
model = qjax.load_safetensors(sys.argv[3])
assert_same_tree(dict(model), whole | {"b": jnp.asarray(whole["b"])})
for found, saved in zip(*map(jax.tree.leaves, (model.restore(split), split)), strict=True):
    assert found.sharding == saved.sharding and (found == saved).all()
print("restored on", jax.process_count(), "processes")
"""


@pytest.mark.slow
def test_two_processes_save_one_file(path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {"JAX_NUM_CPU_DEVICES": "2", "no_grpc_proxy": "127.0.0.1"}
    workers = [start_python("-c", _WORKER, address, i, path, **environment) for i in range(2)]
    try:
        assert all("restored on 2 processes" in output_of(worker) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


def test_a_masked_array_is_refused(tmp_path):
    with pytest.raises(TypeError, match="'a': its mask would be lost"):
        qjax.save_safetensors(tmp_path / "tree", {"a": np.ma.array([1, 2], mask=[0, 1])})
