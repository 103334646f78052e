"""Weights of any rank: their views, types, updates and permutations, and how they are stored."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import lax

import qjax
from tests.support import oracle
from tests.support.backends import some_quick
from tests.support.operands import (
    abstract,
    assert_close,
    normal,
    products,
    routed,
    weights,
    with_permutation,
)

N, K = 33, 64
X = normal(5, K)


def assert_values(w, expected):
    assert qjax.is_qarray(w)
    np.testing.assert_array_equal(qjax.dequantize(w), np.float32(expected), strict=True)


def rounded(values, format="q4_0"):
    return oracle.dequantize(oracle.quantize(np.ascontiguousarray(values), format), format)


def test_a_view_has_the_same_leaves_and_one_form():
    w, _ = weights((2, 32, K))
    for view in w.mT, w.T, w.reshape(2, 4, 8, 2, 32), w[None], w.astype(jnp.float16):
        assert list(map(id, jax.tree.leaves(view))) == list(map(id, jax.tree.leaves(w)))
    assert w.T.T is w and w.reshape(2, 4, -1, K).T.T.reshape(w.shape) is w
    kernel = qjax.quantize(normal(K, N), "q4_0", axis=0)
    assert type(kernel) is qjax.TransposedQArray and kernel.mT.shape == (N, K)


def test_the_repr_has_the_bits_that_a_weight_takes_in_memory():
    w, _ = weights((32, K))
    assert repr(w) == repr(abstract("q4_0", (32, K))) == "QArray(q4_0, shape=(32, 64), bits=4.5)"
    padded = weights((N, K))[0].T.astype(jnp.bfloat16)  # 48 rows are stored.
    assert repr(padded) == "QArray(q4_0, shape=(64, 33), axis=0, dtype=bfloat16, bits=6.545)"
    assert repr(weights((0, K))[0]) == "QArray(q4_0, shape=(0, 64))"
    leaves, structure = jax.tree.flatten(w)
    assert repr(structure.unflatten([leaves[0], None])).startswith("QArray(q4_0, leaves=")


@pytest.mark.slow
def test_importance_has_the_shape_of_the_summed_axes():
    dense, importance = normal(2, 2, 32, 5), abs(normal(2, 2, 32, seed=2)) ** 3
    matrices = dense.reshape(2, K, 5).mT
    for given in importance, importance[0]:
        expected = qjax.quantize(matrices, "q4_0", importance=given.reshape(*given.shape[:-2], K))
        actual = qjax.quantize(dense, "q4_0", axis=(1, 2), importance=given)
        assert_values(actual, qjax.dequantize(expected).mT.reshape(dense.shape))
    dense[1, 0, 7, 3] = np.nan
    with pytest.raises(ValueError, match=r"weights\[1, 0, 7, 3\] is nan"):
        qjax.quantize(dense, "q4_0", axis=(1, 2))


def test_the_dtype_is_remembered():
    dense = normal(2, N, K)
    w = qjax.quantize(dense, "q4_0", dtype=jnp.bfloat16)
    assert qjax.quantize(dense.astype(jnp.bfloat16), "q4_0").dtype == jnp.float32
    again = pickle.loads(pickle.dumps(qjax.stack([w[0].T, w[1].T])))
    decoded = qjax.take(w[0], 1), w[1, 2], qjax.dequantize(w), *qjax.dequantize_tree([again])
    assert {a.dtype for a in (*decoded, w[:, :3], qjax.quantize(w, "q8_0"))} == {w.dtype}
    np.testing.assert_array_equal(qjax.dequantize(w), rounded(dense).astype(jnp.bfloat16))
    np.testing.assert_array_equal(qjax.dequantize(w, jnp.float32), rounded(dense))
    assert (X @ w.mT).dtype == jnp.float32


def test_products_on_either_side_and_over_either_axis():
    (w, dense), dy = weights((N, K)), normal(2, 5, N)
    assert_close(dy @ w, dy @ dense)
    assert_close(w.T @ dy[0, 0], dense.T @ dy[0, 0])
    assert_close(jax.grad(lambda dy: (dy @ w * X[None]).sum())(dy), [X @ dense.T] * 2)
    assert_close(X @ w.at[3].get(), X @ dense[3])
    assert_close(w.at[3].get() @ X.T, dense[3] @ X.T)
    with qjax.options(activations="int8"):
        assert_close(dy @ w, dy @ dense)
    stack, dense = weights((2, N, K))
    assert_close(dy[:, None] @ stack, dy[:, None] @ dense)
    numbers = ((2,), (2,)), ((0,), (1,))
    x = normal(5, 2, K)
    assert_close(qjax.dot_general(stack, x, numbers), np.einsum("enk,tek->ent", dense, x))


def test_axes_of_rows_are_one_product_or_a_batch():
    w, dense = weights((4 * 16, K))
    kernel, values = (a.T.reshape(K, 4, 16) for a in (w, dense))
    for subscripts, x, groups in ("td,dnh->tnh", X, 1), ("tnd,dnh->tnh", normal(5, 4, K), 4):
        [(_, problem)] = products(lambda x, w, s=subscripts: qjax.einsum(s, x, w), x, kernel)
        assert (problem.groups, problem.m, problem.transposed) == (groups, 5, False)
        assert_close(qjax.einsum(subscripts, x, kernel), np.einsum(subscripts, x, values))
    ids = np.int32([[3], [0], [1], [1], [2]])
    assert_close(
        qjax.gather_qmatmul(X, w.reshape(4, 16, K), ids), routed(X, dense.reshape(4, 16, K), ids)
    )


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("...k,...nk", [(3, 1, K), "w"]),
        ("enk, aak -> ne", ["w", (3, 3, K)]),
        ("ak,enk,enj,b->aj", [(3, K), "w", "w", (4,)]),
        ("ek,enk", [(2, K), "w"]),
    ],
)
def test_einsum_reads_subscripts_as_numpy_does(subscripts, shapes):
    w, dense = weights((2, N, K))
    operands = [dense if shape == "w" else normal(*shape) for shape in shapes]
    packed = [w if operand is dense else operand for operand in operands]
    for given in packed, map(jnp.float32, operands):
        assert_close(qjax.einsum(subscripts, *given), np.einsum(subscripts, *operands))


def test_a_product_that_cannot_run_says_how_to_quantize():
    dense, x = normal(5, 2, K), normal(2, K)
    with pytest.raises(ValueError, match=r"w.transpose\(1, 2, 0\) with axis=\(1,\)"):
        qjax.einsum("hd,chd->hc", x, qjax.quantize(dense, "q4_0"))
    mended = qjax.quantize(dense.transpose(1, 2, 0), "q4_0", axis=(1,)).transpose(2, 0, 1)
    assert_close(qjax.einsum("hd,chd->hc", x, mended), np.einsum("hd,chd->hc", x, rounded(dense)))
    with pytest.raises(ValueError, match=r"qjax.quantize\(w, 'q4_0', axis=2\)"):
        qjax.einsum("hd,hcd->hc", x[:, :32], weights((5, K))[0].reshape(5, 2, 32).swapaxes(0, 1))


def test_take_goes_by_the_logical_shape():
    w, dense = weights((N, 50), "int8")
    rows = np.int32([[49, 0], [-17, 50]])
    np.testing.assert_array_equal(
        qjax.take(w.T, rows), jnp.take(jnp.float32(dense.T), rows, axis=0)
    )
    stack, dense = weights((3, 1, K))
    np.testing.assert_array_equal(stack.reshape(3, K)[1:], dense[1:, 0])
    np.testing.assert_array_equal(stack[2].reshape(2, 32)[1], dense[2, 0, 32:])


def test_which_keys_give_dense_rows():
    (stack, dense), ids = weights((3, N, K)), np.int32([2, 0])
    rows = np.s_[0, :8], np.s_[0, :8, :], np.s_[1, ids, ...], np.s_[1, 2, 3:9], np.s_[0, :]
    for key in rows:
        np.testing.assert_array_equal(np.asarray(stack[key]), dense[key])
    for key in (
        np.s_[:, :8],
        np.s_[0, :, 32:],
        np.s_[0, :8, :32],
        np.s_[..., 0, :],
        np.s_[...],
        np.s_[ids, ids],
    ):
        assert_values(stack[key], dense[key])


def test_indices_out_of_range_are_clamped_or_dropped():
    (w, dense), new = weights((N, K)), normal(3, K)
    rows = jnp.array([N, -N - 1, -1])
    assert_values(w.at[rows].get(), dense[[-1, 0, -1]])
    assert_values(w.at[rows].set(new), np.vstack([dense[:-1], rounded(new)[2:]]))
    assert_values(w.at[jax.ds(N - 2, 3)].get(), dense[-3:])
    assert_values(w.at[jax.ds(N - 2, 3)].set(new), dense)
    assert_values(w.at[:2].set(0), np.vstack([0 * dense[:2], dense[2:]]))


def test_of_rows_that_are_set_twice_the_last_stays():
    (stack, dense), new = weights((2, N, K)), normal(4, K)
    expected = dense.copy()
    expected[[0, 1], [5, N - 1]] = rounded(new)[1:3]
    assert_values(stack.at[[1, 0, -1, 1], [N - 1, 5, -1, N]].set(new), expected)
    assert_values(stack.at[:, []].set(0), dense)


def test_fused_weights_are_as_if_quantized_together():
    (stack, dense), (w, values) = weights((2, 32, K)), weights((16, K))
    fused = qjax.concatenate([stack[1], w, stack[0]])
    assert_values(fused, np.vstack([dense[1], values, dense[0]]))
    assert jax.tree.structure(fused) == jax.tree.structure(weights((80, K))[0])


def test_a_traced_block_along_k():
    w, dense = weights((N, 128))
    swap = jax.jit(lambda w, i, j: w.at[:, i].set(w.at[:, j].get()))
    expected = np.hstack([dense[:, 96:], dense[:, 32:]]).reshape(N, 4, 32)
    assert_values(swap(w.reshape(N, 4, 32), 0, 3), expected)


@pytest.mark.parametrize("format", some_quick(["int4", "f16", "affine3_g64_zero_f16"], ["int4"]))
def test_rows_that_end_within_a_block(format):
    w, dense = weights((N, 150), format)
    left, right = qjax.split(w, [128], axis=1)
    assert_values(right, dense[:, 128:])
    assert_values(w.at[0].set(w.at[1].get()), dense[[1, *range(1, N)]])
    if format != "int4":
        assert_values(qjax.concatenate([left, left, right], -1), np.hstack([dense[:, :128], dense]))
    with pytest.raises(ValueError, match=r"whole blocks|scale"):
        qjax.concatenate([right, left], axis=1)


@pytest.mark.parametrize("rows", [1, 20])
def test_an_update_of_donated_weights_costs_the_rows(rows):
    cache = abstract("q8_0", (2, 8, 4096, 128))

    def update(cache, new, start):
        return cache.at[1, :, jax.ds(start, rows)].set(new)

    compiled = jax.jit(update, donate_argnums=0).lower(cache, normal(8, rows, 128), 0).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == cache.nbytes
    assert memory.temp_size_in_bytes < 64 * 8 * 128 * max(rows, 2) < cache.nbytes / 4
    assert not [
        line for line in compiled.as_text().splitlines() if " copy(" in line and ",256," in line
    ]


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -1, -4])
def test_stack_along_any_axis(axis):
    pairs = [weights((2, N, K), seed=seed) for seed in range(3)]
    for make in (lambda *pair: pair), with_permutation, (lambda w, dense: (w.T, dense.T)):
        ws, values = zip(*(make(*pair) for pair in pairs), strict=True)
        assert_values(qjax.stack(ws, axis), np.stack(values, axis))


def test_a_stack_along_a_leading_axis_can_be_scanned():
    (a, first), (b, second) = (weights((2, N, K), seed=seed) for seed in range(2))
    joined = qjax.stack([a, b], axis=1)
    np.testing.assert_array_equal(lax.map(qjax.dequantize, joined), np.stack([first, second], 1))
    with pytest.raises(ValueError, match="axis 4 is out of bounds"):
        qjax.stack([a, b], axis=4)


def test_mapping_over_a_view_is_right_or_raises():
    stack, dense = weights((2, 2, 32, K))
    heads, values = (a.reshape(2, 2, 2, 16, K).transpose(0, 1, 4, 2, 3) for a in (stack, dense))
    for axis in 0, 1:
        actual = jax.vmap(qjax.dequantize, axis)(heads)
        np.testing.assert_array_equal(actual, np.moveaxis(values, axis, 0))
    np.testing.assert_array_equal(lax.map(qjax.dequantize, heads), values)
    assert_values(jax.vmap(lambda w: w.T)(stack), dense.transpose(0, 3, 2, 1))
    deep = qjax.stack([stack, stack]).transpose(0, 2, 1, 3, 4)
    for view, axis in (
        (stack.swapaxes(0, 1), 0),
        (stack.T, 0),
        (stack[0][:].T, 0),
        (deep, 1),
        (deep, 2),
    ):
        with pytest.raises(ValueError, match=r"was cut|cuts a QArray"):
            jax.vmap(qjax.dequantize, axis)(view)
    with pytest.raises(ValueError, match="was cut"):
        lax.map(qjax.dequantize, stack.swapaxes(0, 1))
    with pytest.raises(ValueError, match="out_axes=1"):
        jax.vmap(lambda w: w.T, out_axes=1)(stack)


def test_a_checkpoint_restores_only_into_the_same_axes(tmp_path):
    w, dense = weights((K, K))
    permuted, _ = with_permutation(w, dense)
    views = [w, w.T, w.reshape(K, 2, 32), w.T.reshape(2, 32, K), w.reshape(2, 32, K).T, permuted]
    paths = [tuple(jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(v)) for v in views]
    assert len({path for each in paths for path in each}) == sum(map(len, paths))
    assert paths[1] == (".mT['q4_0_v1_d']", ".mT['q4_0_v1_codes']")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", views)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", jax.tree.map(jnp.zeros_like, views))
        for again, view in zip(restored, views, strict=True):
            assert_values(again, qjax.dequantize(view))
        with pytest.raises(ValueError, match="do not match"):
            checkpointer.restore(tmp_path / "saved", [*views[:2], views[3], views[2], *views[4:]])


def test_views_are_exported():
    w, dense = weights((32, K))
    views = w.T, w.astype(jnp.bfloat16).T.reshape(K, 2, 16)
    exported = jax.export.export(
        jax.jit(lambda a, b: X @ a + qjax.einsum("td,dnh", X, b).T.reshape(5, 32))
    )
    function = jax.export.deserialize(exported(*views).serialize())
    assert_close(function.call(*views), 2 * X @ dense.T)


def test_a_file_takes_views_whose_rows_come_last(tmp_path):
    w, dense = weights((32, K))
    qjax.save_gguf(tmp_path / "w.gguf", {"w": w.reshape(2, 16, K).swapaxes(0, 1)})
    assert_values(qjax.load_gguf(tmp_path / "w.gguf")["w"], dense.reshape(2, 16, K).swapaxes(0, 1))
    with pytest.raises(ValueError, match=r"tensor 'w'.*w.transpose\(1, 0\)"):
        qjax.save_gguf(tmp_path / "w.gguf", {"w": w.T})


@pytest.mark.slow
def test_a_permutation_of_columns_is_honoured():
    w, dense = with_permutation(*weights((3, N, K)))
    dy, ids = normal(5, N), np.int32([[0, 2]] * 5)
    assert_values(w, dense)
    assert_close(X[0] @ w.mT, X[0] @ dense.mT)
    assert_close(dy @ w[1], dy @ dense[1])
    assert_close(jax.grad(lambda x: (x @ w[2].T * dy).sum())(X), dy @ dense[2])
    assert_close(jax.vmap(lambda w: X @ w.T)(w), X @ dense.mT)
    assert_close(qjax.gather_qmatmul(X, w, ids), routed(X, dense, ids))
    np.testing.assert_array_equal(w[1][ids], dense[1][ids])
    np.testing.assert_array_equal(w[1].T[ids], dense[1].T[ids])
    for change in (
        lambda a: a[::-1, 3:20],
        lambda a: a[:, 4],
        lambda a: a.reshape(3, 3, 11, K).swapaxes(1, 2).reshape(1, 3, N, K),
        lambda a: pickle.loads(pickle.dumps(a[2])),
    ):
        assert_values(change(w), change(dense))
    assert_values(qjax.concatenate([w, w[:, :2]], axis=1), np.hstack([dense, dense[:, :2]]))
    assert_values(qjax.stack([w[2], w[0]]), dense[[2, 0]])
    assert_values(qjax.from_fields("q4_0", qjax.to_fields(w)), dense)
    assert_values(qjax.quantize(w, "q8_0"), rounded(dense.astype(np.float32), "q8_0"))
    order, new = np.asarray(qjax.to_fields(w)["permutation"][1]), normal(K)
    np.testing.assert_array_equal(w.at[:, 7].set(new)[1, 7][order], rounded(new[order]))


def permuted(*shape):
    return with_permutation(*weights(shape))[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w.reshape(-1), ValueError, "not merged with others"),
        (lambda w: w.reshape(N, 2, 32).mT.reshape(N, K), ValueError, "their own order"),
        (lambda w: w.reshape(7, -1), ValueError, "2112 weights"),
        (lambda w: w.transpose(0), ValueError, "each of its axes"),
        (lambda w: w.astype(jnp.int8), TypeError, "floating"),
        (lambda w: w[:, :40], ValueError, "whole blocks of 32"),
        (lambda w: w[:, 16:48], ValueError, "whole blocks of 32"),
        (lambda w: w[:, ::-1], ValueError, "whole blocks of 32"),
        (lambda w: w[:, np.arange(32)], ValueError, "no index array"),
        (lambda w: jax.jit(lambda i: w[:, jax.ds(i, 32)])(0), ValueError, r"\(blocks, 32\)"),
        (lambda w: jax.jit(lambda i: w.at[i : i + 1].get())(0), IndexError, "jax.ds"),
        (lambda w: w.at[jax.ds(0, 34)].get(), IndexError, "too short"),
        (lambda w: w.at[N].set(0), IndexError, "33 is out of range"),
        (lambda w: w.at[:2].set(X), ValueError, r"\(5, 64\) do not broadcast"),
        (lambda w: w.at[0].set(X[0] * np.inf), ValueError, "not finite"),
        (lambda w: w.at[:].set(weights((N, K), "q8_0")[0]), ValueError, "same format"),
        (
            lambda w: weights((K, K))[0].at[:].set(weights((K, K))[0].T),
            ValueError,
            "quantized axes",
        ),
        (lambda w: weights((N, K), "int8")[0].at[:, :32].set(0), ValueError, "set whole"),
        (lambda w: qjax.concatenate([w, X]), TypeError, "item 1 is a ndarray"),
        (lambda w: qjax.concatenate([w, w[:, :32]]), ValueError, "agree in their other axes"),
        (lambda w: qjax.concatenate([w, weights((K, K))[0].T]), ValueError, "other axes than"),
        (lambda w: qjax.split(w, 2), ValueError, "2 equal sections"),
        (lambda w: qjax.quantize(X, "q4_0", axis=(0, 1)), ValueError, "another for the rows"),
        (lambda w: qjax.quantize(X, "q4_0", axis=0), ValueError, "K = 5"),
        (lambda w: qjax.einsum("nk,t->n", w, X[0]), ValueError, "only it has"),
        (lambda w: qjax.einsum("nk->kn", w), ValueError, "transpose"),
        (lambda w: qjax.dot_general(X, w, (((1,), (0,)), ((), ()))), TypeError, "contracting"),
        (
            lambda w: qjax.gather_qmatmul(X, weights((K, 2, K))[0].transpose(1, 2, 0), [[0]] * 5),
            ValueError,
            "Transpose it back",
        ),
        (lambda w: qjax.to_fields(w.T), ValueError, "last axis"),
        (lambda w: qjax.kernels.block_spec(w.T, 16, abs), ValueError, "one whole matrix"),
        (
            lambda w: qjax.kernels.block_spec(permuted(N, K), 16, abs),
            ValueError,
            "one whole matrix",
        ),
        (lambda w: qjax.to_bytes(permuted(N, K)), ValueError, "no room"),
        (lambda w: permuted(N, K)[:, :32], ValueError, "another order"),
        (lambda w: permuted(3, N, K).reshape(-1, K), ValueError, "cannot become one"),
        (lambda w: permuted(3, N, K)[[0, 1], [0, 1]], ValueError, "cannot become one"),
        (lambda w: qjax.concatenate(list(permuted(3, N, K))), ValueError, "same order"),
        (lambda w: qjax.stack([w, permuted(N, K)]), ValueError, "only one"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(weights((N, K))[0])
