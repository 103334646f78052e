"""Seeded trees of everything that a model's state may hold, and their comparison to the bit."""

import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np

import qjax
from qjax.testing import random_qarray

DTYPES = [
    np.dtype(kind)
    for name in dir(jnp)
    if isinstance(kind := getattr(getattr(jnp, name), "dtype", None), np.dtype)
    and kind.name == name
]
PYTHON_VALUES = [
    True, 0, -(2**63), 2**63, -(2**127) - 1, 1e-320, -0.0, float("nan"), 1.5 - 2j, "", "é\ud800\0",
    b"", b"\0\xff",
]  # fmt: skip
FORMATS = [
    *qjax.formats.names(), "affine3_g16_zero_bf16", "affine8_row_offset_f32", "affine5_g128_f16",
    "fp8_e4m3_g4", "fp4", "mxfp4_signed", "nvfp4_divided", "q4_k_scaled",
]  # fmt: skip
_ONLY_NUMPY = re.compile("float6_|complex32")  # No device has them.
Pair = collections.namedtuple("Pair", "first second")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Block:
    inner: object
    label: str = dataclasses.field(default="static", metadata={"static": True})


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_bits(rng, dtype, shape):
    """Any values of a type, NaNs with their payloads among them."""
    raw = rng.integers(256, size=(*shape, dtype.itemsize), dtype=np.uint8)
    bits = 1 if dtype.name == "bool" else jax.dtypes.itemsize_bits(dtype)
    return (raw & np.uint8(2 ** min(bits, 8) - 1)).view(dtype).reshape(shape)


def random_array(rng):
    dtype = pick(rng, DTYPES)
    array = random_bits(rng, dtype, pick(rng, [(), (0,), (3,), (2, 0, 5), (4, 3)])).T
    is_jaxs = dtype == jax.dtypes.canonicalize_dtype(dtype) and not _ONLY_NUMPY.search(dtype.name)
    return jax.device_put(array) if is_jaxs and rng.random() < 0.7 else array


def random_weights(rng, format):
    """A stack or a matrix, perhaps permuted, as one of its views."""
    format = qjax.formats.registry.find(format)
    k = pick(rng, [format.block_size, 2 * format.block_size] + [36] * format.fits(36))
    stack, n = pick(rng, [(), (), (3,), (2, 2), (0,)]), pick(rng, [1, 6, 6, 34, 0])
    w = random_qarray(format, (*stack, n, k), seed=int(rng.integers(1000)))
    if w.size and rng.random() < 0.2:
        orders = rng.permuted(np.tile(np.arange(k), (*stack, 1)), axis=-1)
        w = qjax.from_fields(format, qjax.to_fields(w) | {"permutation": orders})
    views = [lambda: w, lambda: w.mT, lambda: w.transpose(*rng.permutation(w.ndim).tolist())]
    if w.size:
        views.append(lambda: w.reshape(*stack, n, 2, k // 2).swapaxes(0, -1))
        views.append(lambda: w.reshape(*stack, 1, n, k))
        views.append(lambda: w[len(w) - 1].mT if stack else w.at[0].get())
    return pick(rng, views)().astype(pick(rng, [jnp.float32, jnp.bfloat16, jnp.float16]))


def random_tree(rng, leaves):
    """The leaves within containers of all kinds, beside some that are empty."""
    if len(leaves) == 1 and rng.random() < 0.7:
        return leaves[0]
    if not leaves:
        return pick(rng, [None, (), {}, []])
    middle = rng.integers(len(leaves) + 1)
    a, b = random_tree(rng, leaves[:middle]), random_tree(rng, leaves[middle:])
    ordered = collections.OrderedDict(z=a, a=b)
    return pick(
        rng, [[a, b], Pair(a, b), {"w/é\n": a, "": b}, {7: a, -1: b}, ordered, Block((a, b))]
    )


def assert_same_leaf(found, saved):
    if qjax.is_qarray(saved):
        assert repr(found).partition(", bits")[0] == repr(saved).partition(", bits")[0]
        assert found.format is saved.format
        # The decode reads the words on the device, and shares no code with the files.
        found, saved = (qjax.dequantize(w, jnp.float32) for w in (found, saved))
    elif not hasattr(saved, "dtype"):
        assert (type(found), repr(found)) == (type(saved), repr(saved))
        return
    assert (type(found), found.dtype, found.shape) == (type(saved), saved.dtype, saved.shape)
    assert getattr(found, "weak_type", False) == getattr(saved, "weak_type", False)
    if jax.dtypes.issubdtype(saved.dtype, jax.dtypes.prng_key):
        found, saved = map(jax.random.key_data, (found, saved))
    assert np.asarray(found).tobytes() == np.asarray(saved).tobytes()


def assert_same_tree(found, saved):
    (leaves, structure), (wanted, expected) = (
        jax.tree.flatten(tree, is_leaf=qjax.is_qarray) for tree in (found, saved)
    )
    assert structure == expected
    for pair in zip(leaves, wanted, strict=True):
        assert_same_leaf(*pair)
