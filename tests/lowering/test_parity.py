"""The promised numerics and the hard inputs, on each backend that runs on a CPU.

Each case compiles a kernel, so the plain run takes a cross-section, and `-m slow` another.
`qjax check --full --backends cpu xla interpret` runs nearly every combination.
"""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.formats import registry
from qjax.testing import HARD_INPUTS, assert_parity, random_qarray
from tests.support import oracle
from tests.support.backends import VARIED, one_quick

FORMATS = (*qjax.formats.names(), "nvfp4_divided", "nvfp4_scaled", "nvfp4_multiplied")
FORMATS += ("mxfp8", "fp8_e5m2", "i2_s")
BACKENDS = ("cpu", "xla", "interpret")
MODES = (None, "int8")
FEW, MANY = 5, 65  # Rows of x, for which a backend has different kernels.
KERNELS = list(itertools.product((FEW, MANY), MODES))

VALUES = [case for case in HARD_INPUTS if case.name.startswith(("random", "x_", "w_"))]
SHAPES = [case for case in HARD_INPUTS if case not in VALUES]
CASES = {case.name: case for case in HARD_INPUTS}

COMMON = ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q4_k", "q6_k")


def param(*values, plain):
    name = "-".join(str(getattr(value, "__name__", value)) for value in values)
    return pytest.param(*values, id=name, marks=() if plain else pytest.mark.slow)


def nth(values, index):
    return values[index % len(values)]


def value_cases():
    for index, format in enumerate(FORMATS):
        for m, mode in KERNELS:
            is_its_turn = (m, mode) == nth(KERNELS, index)
            yield param(format, m, "cpu", mode, plain=is_its_turn and format in (*VARIED, *COMMON))
        for turn, backend in enumerate(BACKENDS[1:], index):
            m, mode = nth(KERNELS, turn)
            if backend == "xla" or format in VARIED:  # The interpreter runs the CPU's kernels.
                yield param(format, m, backend, mode, plain=format == "q5_1")


def reference(raw, format, k):
    """The weights that `raw` stands for, by code that shares nothing with qjax."""
    if format not in ("int8", "int4"):
        return oracle.dequantize(raw, format)
    codes = raw[:, 4:].view(np.int8)
    if format == "int4":
        codes = np.stack([codes << 4, codes], axis=-1).reshape(len(raw), -1) >> 4
    with np.errstate(invalid="ignore"):
        return raw[:, :4].copy().view(np.float32) * codes[:, :k]


def dense(w):
    return reference(qjax.to_bytes(w), w.format.name, w.shape[-1])


@functools.lru_cache(maxsize=2 * len(VALUES))
def operands(case, format, dtype):
    x, w = case.make(format, dtype=dtype)
    return x, w, dense(w)


def jit(fn, backend):
    # The interpreter's programs are long and run once: optimizing them costs more than it saves.
    quickly = {"xla_backend_optimization_level": 0} if backend == "interpret" else None
    return jax.jit(functools.partial(fn, backend=backend), compiler_options=quickly)


def check(cases, format, backend, activations, *, m=None, dtype=jnp.float32, config=None):
    options = {"activations": activations, "preferred_element_type": jnp.float32, "config": config}
    multiply = jit(functools.partial(qjax.qmatmul, **options), backend)
    for case in cases:
        x, w, weights = operands(dataclasses.replace(case, m=m or case.m), format, dtype)
        try:
            assert_parity(multiply(x, w), x, weights, activations)
        except AssertionError as error:
            error.add_note(f"The input is {case.name!r}.")
            raise


@pytest.mark.parametrize(("format", "m", "backend", "activations"), list(value_cases()))
def test_hard_values(format, m, backend, activations):
    check(VALUES, format, backend, activations, m=m)


@pytest.mark.parametrize(
    ("case", "backend", "activations", "format"),
    [
        param(case, backend, nth(MODES, turn // 2), nth(VARIED, turn), plain=plain)
        for index, case in enumerate(SHAPES)
        for turn, backend, plain in [
            (index, "cpu", index % 3 == 0),
            (index + 1, nth(BACKENDS[1:], index), False),
        ]
    ],
)
def test_hard_shapes(case, backend, activations, format):
    check([case], format, backend, activations)


@pytest.mark.parametrize(
    ("backend", "dtype", "m", "activations"),
    [
        param(backend, dtype, m, mode, plain=(backend, m) == ("cpu", FEW))
        for backend, dtype in itertools.product(BACKENDS, (jnp.bfloat16, jnp.float16))
        for m, mode in [(FEW, "int8"), (MANY, None)]
    ],
)
def test_half_precision_x(backend, dtype, m, activations):
    check(VALUES, "q4_1", backend, activations, m=m, dtype=dtype)


@pytest.mark.parametrize(
    ("format", "activations", "backend"),
    [
        param(format, mode, backend, plain=backend == "cpu")
        for format, mode in [("int4", "int8_row"), ("int8", "uint8_tensor")]
        for backend in BACKENDS
    ]
    + [
        # With blocks, these modes take the float kernel, so a format hardly matters to them.
        param(format, nth(("int8_row", "uint8_tensor"), index), "cpu", plain=False)
        for index, format in enumerate(("q5_1", "q6_k"))
    ],
)
def test_asymmetric_activations(format, activations, backend):
    check(VALUES, format, backend, activations)


@pytest.mark.parametrize(
    ("backend", "size", "m", "activations", "format"),
    [
        param(backend, size, m, mode, nth(COMMON, turn), plain=turn == 0)
        for turn, (size, backend, (m, mode)) in enumerate(
            itertools.product((8, 16, 32, 64), BACKENDS, [(FEW, "int8"), (MANY, None)])
        )
        if backend == "cpu" or (m == FEW) == (size in (8, 64))
    ],
)
def test_subgroup_sizes(backend, size, m, activations, format):
    config = qjax.Config(subgroup_size=size)
    # With 209 rows there are 14 tiles, of which no more than two would ever go together.
    cases = [dataclasses.replace(case, n=250) for case in VALUES]
    check(cases, format, backend, activations, m=m, config=config)


@pytest.mark.parametrize(
    ("format", "backend"),
    [param("q5_1", backend, plain=True) for backend in BACKENDS]
    + [param(format, "cpu", plain=False) for format in VARIED if format != "q5_1"],
)
def test_the_gradient_with_very_unequal_scales(format, backend):
    x, w, weights = operands(CASES["w_unequal_scales"], format, jnp.float32)
    dy = np.random.default_rng(0).standard_normal((len(x), len(w)), np.float32)

    def loss(x, w, backend):
        return jnp.vdot(dy, qjax.qmatmul(x, w, backend=backend))

    assert_parity(jit(jax.grad(loss), backend)(x, w), dy, weights.T)


@pytest.mark.parametrize(
    ("format", "m", "backend"),
    [param("q5_1", 1, "cpu", plain=True), param("q4_0", 2, "interpret", plain=False)]
    + [param(format, 1 + turn % 4, "cpu", plain=False) for turn, format in enumerate(VARIED)],
)
def test_the_sum_over_rows_with_few_rows_of_x(format, m, backend):
    _, w, weights = operands(CASES["w_unequal_scales"], format, jnp.float32)
    x = np.random.default_rng(0).standard_normal((m, len(w)), np.float32)
    for scale in 1e-30, 1, 1e25:
        assert_parity(qjax.qmatmul(x * scale, w.T, backend=backend), x * scale, weights.T)


@pytest.mark.parametrize(
    ("format", "m"), [param("int8", 1, plain=False), param("int4", MANY, plain=False)]
)
def test_asymmetric_activations_in_integers(format, m):
    for activations in "int8_row", "uint8_tensor":
        check(VALUES, format, "cpu", activations, m=m)


@pytest.mark.optimized
@pytest.mark.parametrize("format", [param(format, plain=format == "q6_k") for format in FORMATS])
def test_decoding_is_exact_to_the_bit(format):
    rows = np.arange(CASES["random"].n)[::-1]
    decode = jax.jit(lambda w: (qjax.dequantize(w), qjax.take(w, rows)[::-1]))
    for case in VALUES:
        _, w, expected = operands(case, format, jnp.float32)
        for actual in map(np.asarray, decode(w)):
            oracle.assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("backend", "activations"),
    [param(*values, plain=values[0] == "cpu") for values in itertools.product(BACKENDS, MODES)],
)
class TestKnownAnswers:
    @staticmethod
    def multiply(x, blocks, format, backend, activations):
        raw = np.hstack([np.tile(np.float16([1]).view(np.uint8), (len(blocks), 1)), blocks])
        w = qjax.from_bytes(raw, format, shape=(len(blocks), 32))
        return np.asarray(qjax.qmatmul(np.float32(x), w, backend=backend, activations=activations))

    @pytest.mark.parametrize(("format", "minimum", "base"), [("q5_0", 0, -16), ("q5_1", 2, 0)])
    def test_a_high_bit_moves_its_own_weight(self, backend, activations, format, minimum, base):
        high = (np.uint32(1) << np.arange(32, dtype=np.uint32)).view(np.uint8).reshape(32, 4)
        blocks = np.pad(high, ((0, 0), (minimum, 16)))
        y = self.multiply(np.eye(32), blocks, format, backend, activations)
        np.testing.assert_allclose(y, base + 16 * np.eye(32), rtol=0, atol=1e-5)

    def test_the_lowest_code_times_minus_one(self, backend, activations):
        blocks = np.full((1, 32), 0x80, np.uint8)
        y = self.multiply(-np.ones((1, 32)), blocks, "q8_0", backend, activations)
        assert y.item() == pytest.approx(4096, rel=1e-6)

    def test_the_largest_level_does_not_saturate(self, backend, activations):
        blocks = np.uint8([[0xFF] * 16, [0x00] * 16])
        y = self.multiply(np.ones((1, 32)), blocks, "iq4_nl", backend, activations)
        np.testing.assert_allclose(y, [[32 * 113, 32 * -127]], rtol=1e-6)

    @pytest.mark.parametrize(("format", "k"), [("int4", 45), ("f16", 1)])
    def test_a_row_may_end_within_a_block(self, backend, activations, format, k):
        x = np.random.default_rng(0).standard_normal((FEW, k), np.float32)
        w = random_qarray(format, (209, k))
        y = qjax.qmatmul(x, w, backend=backend, activations=activations)
        assert_parity(y, x, dense(w), activations)

    def test_nans_in_the_matrices_on_either_side_have_no_effect(self, backend, activations):
        x, w, weights = operands(CASES["random"], "q4_1", jnp.float32)
        raw = qjax.to_bytes(w)
        nans = np.full_like(raw, 0xFF)
        stack = qjax.from_bytes(np.stack([nans, raw, nans]), "q4_1", shape=(3, *w.shape))
        y = qjax.qmatmul(x, stack[1], backend=backend, activations=activations)
        assert_parity(y, x, weights, activations)


@pytest.mark.parametrize("backend", BACKENDS)
def test_new_weights_at_an_old_address_are_used(backend):
    x, w = CASES["random"].make("q8_0")
    multiply = jax.jit(functools.partial(qjax.qmatmul, backend=backend))
    assert_parity(multiply(x, w), x, dense(w))
    w = jax.tree.map(jnp.copy, w)
    multiply(x, w).block_until_ready()

    # Donation puts the new bits in the very same buffers, where the allocator only might.
    def addresses(w):
        return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(w)]

    before, other = addresses(w), random_qarray("q8_0", w.shape, seed=1)
    overwrite = jax.jit(
        lambda w, new: jax.tree.map(lambda a, b: a.at[1:].set(b[1:]), w, new), donate_argnums=0
    )
    w = overwrite(w, other)
    assert addresses(w) == before
    assert_parity(multiply(x, w), x, dense(w))


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "format", "activations"),
    [("cpu", "q8_0", "int8"), ("cpu", "q1_0", None), ("xla", "q1_0", None)],
)
def test_the_last_row_of_over_two_billion_weights(backend, format, activations):
    k = 4096
    n = 2**31 // k + 17
    last = qjax.to_bytes(random_qarray(format, (33, k)))
    raw = np.zeros(
        (n, registry.find(format).row_bytes(k)), np.uint8
    )  # Untouched, it takes no room.
    raw[-33:] = last
    w = qjax.from_bytes(raw, format, shape=(n, k))
    x = np.random.default_rng(0).standard_normal((1, k), np.float32)
    y = np.asarray(qjax.qmatmul(x, w, backend=backend, activations=activations))
    assert not y[:, :-33].any()
    assert_parity(y[:, -33:], x, reference(last, format, k), activations)
    assert np.array_equal(qjax.take(w, n - 1), reference(last, format, k)[-1])


@pytest.mark.parametrize(
    ("format", "backend"),
    [param(name, "cpu", plain=name == "q8_0") for name in (*VARIED, "q4_0", "mxfp4", "nvfp4")]
    + [param(name, "xla", plain=False) for name in ("q5_1", "q6_k", "nvfp4")],
)
def test_the_promises_hold_at_both_ends_of_the_range_of_x(format, backend):
    rng = np.random.default_rng(0)
    w = qjax.quantize(
        np.float32(rng.normal(size=(1024, 256)) * np.geomspace(0.02, 1, 1024)[:, None]), format
    )
    for m, activations, size in itertools.product((1, 20), ("float", "int8"), (1e-33, 1e-19, 1e30)):
        x = np.float32(rng.normal(size=(m, 256)) * size)
        assert_parity(
            qjax.qmatmul(x, w, activations=activations, backend=backend), x, w, activations
        )


@pytest.mark.parametrize("format", one_quick((*VARIED, "q3_k", "nf4")))
def test_the_sum_over_rows_holds_at_both_ends_of_the_range_of_x(format):
    rng = np.random.default_rng(0)
    w = qjax.quantize(
        np.float32(rng.normal(size=(128, 1024)) * np.geomspace(0.02, 1, 1024)), format
    )
    dense = reference(qjax.to_bytes(w), format, 1024)
    for size in 1e-33, 1e30:
        x = np.float32(rng.normal(size=(2, 128)) * size)
        y, expected = np.float64(x @ w) / size, np.float64(x) @ dense / size
        assert qjax.testing.nmse(y[:, :64], expected[:, :64]) < 1e-10  # The smallest weights.
        assert qjax.testing.nmse(y, expected) < 1e-10


@pytest.mark.parametrize("format", one_quick(VARIED))
def test_the_wide_tiles_of_a_matrix_with_many_rows(format):
    w = qjax.testing.random_qarray(format, (2048, 512))
    dense = reference(qjax.to_bytes(w), format, 512)
    for m, activations in (1, "float"), (1, "int8"), (66, "int8"):
        x = np.float32(np.random.default_rng(0).integers(-127, 128, (m, 512)))
        x[:, ::32] = 127  # So rounding changes nothing, and the result is as exact as with floats.
        y = qjax.qmatmul(x, w, activations=activations, config=qjax.Config(algorithm="vector"))
        assert_parity(y, x, dense)
