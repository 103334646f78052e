"""What scales reads, and what with_scales stores."""

import pickle

import jax
import numpy as np
import pytest

import qjax
from qjax.formats import registry
from tests.support.backends import some_quick
from tests.support.operands import normal, products
from tests.support.scale_gradients import case

N, K = 40, 64
X = normal(3, K)


def matrix():
    return case("q4_1", (N, K))


def assert_same_leaves(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), a, b)


def times(factor, tree):
    return jax.tree.map(lambda a: np.asarray(a) * np.float32(factor), tree)


def test_scales_has_the_trees_structure():
    w = matrix().w
    tree = {"a": [w, X], "b": w.T.reshape(2, 32, N), "c": qjax.testing.random_qarray("f16", (1, 4))}
    floats = {name: matrix().fields[name].astype(np.float32) for name in ("d", "m")}
    assert_same_leaves(qjax.scales(tree), {"a": [floats, None], "b": floats, "c": {}})
    assert_same_leaves(qjax.with_scales(tree, qjax.scales(tree)), tree)


@pytest.mark.parametrize(
    "format", some_quick(["q4_1", "nvfp4_divided", "affine8_g16_offset_bf16", "tq1_0"], ["q4_1"])
)
def test_any_bits_come_back_as_they_were(format):
    """Among random ones are NaNs, infinities and subnormals."""
    size = registry.find(format).row_bytes(512)
    raw = np.random.default_rng(0).integers(256, size=(77, size), dtype=np.uint8)
    w = qjax.from_bytes(raw, format, shape=(77, 512))
    assert_same_leaves(qjax.with_scales(w, qjax.scales(w)), w)


@pytest.mark.parametrize("change", [qjax.with_scales, jax.jit(qjax.with_scales)])
def test_values_are_rounded_and_the_rest_stays(change):
    w, d = matrix().w, normal(N, 2)
    expected = qjax.to_bytes(w).reshape(N, 2, 20).copy()
    expected[..., :2] = d.astype(np.float16)[..., np.newaxis].view(np.uint8)
    for _ in range(2):  # jit has another path for later calls.
        changed = change({"w": w, "left": w}, {"w": {"d": d, "m": None}, "left": None})
        np.testing.assert_array_equal(qjax.to_bytes(changed["w"]), expected.reshape(N, 40))
        assert_same_leaves(changed["left"], w)
    for plain in qjax.with_scales(changed, None), pickle.loads(pickle.dumps(changed)):
        assert_same_leaves(plain["w"], qjax.from_bytes(expected, "q4_1", shape=(N, K)))


def test_the_forward_pass_is_the_packed_product_of_the_rounded_scales():
    w, scales = matrix().w, times(1.0001, qjax.scales(matrix().w))

    def forward(scales):
        return jax.vjp(lambda s: X @ qjax.with_scales(w, s).T, scales)[0]

    assert len(products(forward, scales)) == 1
    np.testing.assert_array_equal(jax.jit(forward)(scales), X @ qjax.with_scales(w, scales).T)


def test_shared_weights_stay_shared():
    w = matrix().w
    tree = [w, w, w.T, w]
    scales = [*times(2, qjax.scales(tree[:3])), times(3, qjax.scales(w))]
    first, second, transposed, other = qjax.with_scales(tree, scales)
    assert first is second is transposed.mT and other is not first


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([None], ValueError, r"tree has \['b'\], \['w'\], but scales has \[0\]"),
        ({"b": None, "w": 1.0}, ValueError, r"tree\['w'\] has \[0\], but scales\['w'\] is a float"),
        ({"b": X, "w": None}, ValueError, r"tree\['b'\] is not a QArray"),
        ({"codes": X}, ValueError, r"scales\['w'\]\[0\] must be .* \['d', 'm'\], not \['codes'\]"),
        ({"d": X}, ValueError, r"scales\['w'\]\[0\]\['d'\] must have the shape \(40, 2\)"),
        ({"d": np.ones((N, 2), int)}, TypeError, r"\[0\]\['d'\] must be a floating array, not int"),
        ({"m": np.full((N, 2), np.nan)}, ValueError, r"\['m'\]\[0, 0\] is nan, and must be finite"),
        ({"d": np.eye(N, 2, -3) * 7e4}, ValueError, r"\[3, 0\] is 70000.0, too large for float16"),
    ],
)
def test_bad_scales_are_named(given, error, message):
    is_whole = isinstance(given, list) or "w" in given
    with pytest.raises(error, match=message):
        qjax.with_scales(
            {"b": X, "w": [matrix().w]}, given if is_whole else {"b": None, "w": [given]}
        )


@pytest.mark.slow
def test_what_a_jit_returns_is_saved_as_any_other(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    tree = {"w": matrix().w}
    scales = times(2, qjax.scales(tree))
    trained, expected = jax.jit(qjax.with_scales)(tree, scales), qjax.with_scales(tree, scales)
    np.testing.assert_array_equal(X @ trained["w"].T, X @ expected["w"].T)
    qjax.save_safetensors(tmp_path / "a.safetensors", trained)
    assert_same_leaves(qjax.load_safetensors(tmp_path / "a.safetensors")["w"], expected["w"])
    qjax.save_gguf(tmp_path / "a.gguf", trained, {"general.architecture": "test"})
    assert_same_leaves(qjax.load_gguf(tmp_path / "a.gguf")["w"], expected["w"])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", qjax.with_scales(trained, None))
        checkpointer.wait_until_finished()
        assert_same_leaves(checkpointer.restore(tmp_path / "orbax", tree), expected)
