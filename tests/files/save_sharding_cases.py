"""Saving on four devices, and the memory that it takes. test_safetensors_save.py runs these."""

import ctypes
import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import qjax
from benchmarks.support.loads import memory
from qjax.testing import random_qarray
from tests.support.operands import normal, weights, with_permutation
from tests.support.trees import assert_same_tree


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))


def on(mesh, *spec):
    return NamedSharding(mesh, jax.P(*spec))


def shardings(tree):
    return [(leaf.shape, leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_tree_restores_to_one_device_or_to_any_mesh(tmp_path, kind):
    whole = {
        "rows": weights((36, 128), "int8")[0],  # Each part ends in padding, and has its own scales.
        "kernel": weights((2, 64, 32))[0].mT,
        "order": with_permutation(*weights((32, 128)))[0],
        "dense": jnp.asarray(normal(4, 6)),
        "keys": jax.random.split(jax.random.key(0), 4),
    }
    mesh, path = mesh_of(kind), tmp_path / "tree.safetensors"
    specs = {"rows": ("a", "b"), "kernel": ("b", None, "a"), "order": (None, "a"), "dense": ("b",)}
    places = {name: on(mesh, *specs.get(name, ("a",))) for name in whole}
    split = {name: qjax.shard(whole[name], places[name]) for name in whole}
    qjax.save_safetensors(path, whole)
    unsharded = path.read_bytes()
    qjax.save_safetensors(path, split)
    assert path.read_bytes() == unsharded

    model = qjax.load_safetensors(path)
    assert_same_tree(model.restore(whole), whole)
    dense = {n: jax.ShapeDtypeStruct(whole[n].shape, np.float32, sharding=places[n]) for n in whole}
    for like in split, dense:
        found = model.restore(like)
        assert jax.tree.structure(found) == jax.tree.structure(split)
        assert shardings(found) == shardings(split)
        assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), found, split))


def test_a_target_from_eval_shape_takes_the_current_mesh(tmp_path):
    qjax.save_safetensors(path := tmp_path / "w.safetensors", weights((32, 64))[0])
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        like = jax.eval_shape(lambda: jnp.zeros((32, 64), out_sharding=jax.P("a")))
        found = qjax.load_safetensors(path).restore(like)
    assert all(part[0] * 2 == shape[0] for shape, part in shardings(found))


def test_views_of_a_sharded_stack_and_ties(tmp_path):
    mesh, stack = mesh_of(AxisType.Auto), weights((2, 32, 64))[0]
    split, path = qjax.shard(stack, on(mesh, "a", "b")), tmp_path / "tree.safetensors"
    qjax.save_safetensors(path, tree := [split[1], split, split.mT])
    found = qjax.load_safetensors(path).restore(tree)
    assert_same_tree(found, [stack[1], stack, stack.mT])
    assert all(part[0] * 2 == shape[0] for shape, part in shardings(found[0]))
    assert jax.tree.leaves(found[1])[0] is jax.tree.leaves(found[2])[0]


def test_one_device_and_a_split_that_cuts_a_block(tmp_path):
    qjax.save_safetensors(path := tmp_path / "w.safetensors", {"w": weights((32, 32))[0]})
    model, last = qjax.load_safetensors(path), jax.devices()[-1]
    found = model.restore({"w": jax.device_put(normal(32, 32), last)})
    assert {device for leaf in jax.tree.leaves(found) for device in leaf.devices()} == {last}
    with pytest.raises(ValueError, match=r"'w' to the devices of `like`.*cut a block"):
        model.restore({"w": jax.device_put(normal(32, 32), on(mesh_of(AxisType.Auto), None, "a"))})


def test_a_sharded_export(tmp_path):
    w = qjax.quantize(normal(36, 128), "affine4_g32_zero_f16")
    for name, each in ("whole", w), ("split", qjax.shard(w, on(mesh_of(AxisType.Auto), "a", "b"))):
        qjax.save_safetensors(tmp_path / name, {"up.weight": each}, "compressed-tensors")
    whole, split = (tmp_path / name / "model.safetensors" for name in ("whole", "split"))
    assert whole.read_bytes() == split.read_bytes()


def extra_bytes(function):
    """At the peak, beyond what the result takes."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    result = jax.block_until_ready(function())
    return memory("VmHWM") - before - sum(leaf.nbytes for leaf in jax.tree.leaves(result))


@pytest.mark.parametrize("scheme", [None, "compressed-tensors"])
@pytest.mark.parametrize("kind", ["packed", "sharded", "dense", "open"])
def test_extra_memory_is_under_twice_the_largest_tensor(tmp_path, scheme, kind):
    def make():
        w = random_qarray("affine4_g32_f16", (4096, 8192))
        leaves = [jax.tree.map(jnp.copy, w) for _ in range(5)]
        if kind == "dense":
            leaves[1:] = [jnp.full((1024, 4096), float(i)) for i in range(4)]
        if kind == "sharded":
            leaves[1] = jnp.zeros((1024, 4096), jnp.float32)
            leaves = [qjax.shard(leaf, on(mesh_of(AxisType.Auto), "a", "b")) for leaf in leaves]
        return jax.block_until_ready({f"{i}.weight": leaf for i, leaf in enumerate(leaves)})

    # By default glibc learns to keep large blocks that are freed, which would count as in use.
    ctypes.CDLL(None).mallopt(-3, 1 << 20)  # M_MMAP_THRESHOLD
    path, tree = tmp_path / "model.safetensors", make()
    qjax.save_safetensors(path, tree, scheme)  # Compiles, as does the next line.
    qjax.load_safetensors(path).restore(tree)
    largest, tree = tree["0.weight"].nbytes, make()
    source = qjax.load_safetensors(path) if kind == "open" else tree
    saving = extra_bytes(lambda: qjax.save_safetensors(path, source, scheme))
    loading = extra_bytes(lambda: qjax.load_safetensors(path).restore(tree))
    print(f"\n{kind}, {scheme}: {saving / largest:.2f} to save, {loading / largest:.2f} to load")
    assert max(saving, loading) < 2 * largest
