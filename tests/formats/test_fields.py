"""to_fields and from_fields for every format, and the affine formats."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.formats import Field, affine, packed
from qjax.pallas.microkernels.int8 import Int8Microkernel
from qjax.pallas.select import microkernel_for
from qjax.testing import HARD_INPUTS, assert_parity, nmse, random_qarray
from tests.support import oracle
from tests.support.backends import one_quick, problem_for
from tests.support.operands import normal, output_of, start_python

SHIFTS = {"plain": {}, "zero": {"zero_point": True}, "offset": {"offset": True}}


@pytest.mark.parametrize("format", one_quick(qjax.formats.names()))
def test_fields_make_the_same_leaves_again(format):
    w = random_qarray(format, (2, 19, 512 if format in oracle.BLOCKS else 51))
    fields = qjax.to_fields(w)
    assert set(fields) == {field.name for field in w.format.fields}
    for again in (
        qjax.from_fields(format, fields),
        jax.jit(lambda w: qjax.from_fields(format, qjax.to_fields(w)))(w),
    ):
        assert jax.tree.structure(again) == jax.tree.structure(w)
        np.testing.assert_array_equal(qjax.dequantize(again), qjax.dequantize(w))
        if format not in ("int4", "nf4"):  # Their random bytes go on after the last weight.
            np.testing.assert_array_equal(qjax.to_bytes(again), qjax.to_bytes(w))


def test_fields_are_what_the_file_holds():
    raw = oracle.quantize(normal(3, 64), "q4_0").reshape(3, 2, 18)
    fields = qjax.to_fields(qjax.from_bytes(raw, "q4_0", shape=(3, 64)))
    codes = np.dstack([raw[..., 2:] & 15, raw[..., 2:] >> 4]).reshape(3, 64)
    np.testing.assert_array_equal(fields["codes"], codes, strict=True)
    np.testing.assert_array_equal(
        fields["d"], raw[..., :2].copy().view(np.float16)[..., 0], strict=True
    )
    row = qjax.from_fields("int8", {"scale": [[0.5]], "codes": [[1, 128, 131]]})
    assert (
        qjax.to_bytes(row).tobytes() == np.float32(0.5).tobytes() + np.int8([-127, 0, 3]).tobytes()
    )


def random_affine(bits, group_size, shift, dtype, shape):
    """Weights from random fields, and their values by the formula."""
    rng, (n, k) = np.random.default_rng(bits), shape
    groups = (n, -(-k // (group_size or k)))
    fields = {
        "codes": rng.integers(2**bits, size=shape),
        "scale": rng.normal(size=groups).astype(dtype),
    }
    if shift != "plain":
        fields[shift] = (
            rng.integers(2**bits, size=groups)
            if shift == "zero"
            else rng.normal(size=groups).astype(dtype)
        )
    codes, scale, *other = (
        a if name == "codes" else a.repeat(group_size or k, 1)[:, :k] for name, a in fields.items()
    )
    codes, scale, other = (np.float32(a) for a in (codes, scale, (other or [2 ** (bits - 1)])[0]))
    values = scale * codes + other if shift == "offset" else scale * (codes - other)
    format = affine(bits, group_size, scale_dtype=dtype, **SHIFTS[shift])
    return qjax.from_fields(format, fields), fields, values


def settings(quick):
    """Each width with each kind of shift, and the group sizes and types by turns."""
    groups, types = (
        itertools.cycle([128, 16, None, 32, 256, 64, 128]),
        itertools.cycle([jnp.float16, jnp.bfloat16, jnp.float32, jnp.float16]),
    )
    for bits, shift in itertools.product(range(1, 9), SHIFTS):
        marks = () if (bits, shift) in quick else pytest.mark.slow
        yield pytest.param(bits, next(groups), shift, next(types), marks=marks)


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("bits", "group_size", "shift", "dtype"), list(settings([(3, "zero"), (8, "offset")]))
)
def test_affine_decodes_by_its_formula_and_multiplies_in_integers(bits, group_size, shift, dtype):
    w, fields, values = random_affine(bits, group_size, shift, dtype, (33, 600))
    if shift == "offset" and dtype == jnp.float32:  # XLA may round the product and the sum at once.
        assert nmse(qjax.dequantize(w), values) < 1e-14
    else:
        oracle.assert_same_bits(np.asarray(qjax.dequantize(w)), values)
    again = qjax.to_fields(qjax.from_bytes(qjax.to_bytes(w), w.format.name, shape=w.shape))
    assert again.keys() == fields.keys() and all(
        (np.asarray(again[name]) == fields[name]).all() for name in fields
    )
    assert isinstance(
        microkernel_for(problem_for(w.format, 1, 16, 256, activations="int8")), Int8Microkernel
    )
    for x, mode in (normal(2, 600), None), (normal(32, 600), "int8"):
        assert qjax.explain(x, w, activations=mode).backend == "cpu"
        assert_parity(qjax.qmatmul(x, w, activations=mode), x, values, mode)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["affine4_g128_zero_f16", "affine8_g32_offset_bf16"])
def test_affine_meets_the_hard_inputs(format):
    for case, mode in itertools.product(HARD_INPUTS, (None, "int8")):
        if case.name.startswith(("x_", "w_")):
            x, w = case.make(format)
            expected = oracle.dequantize(qjax.to_bytes(w), format)
            oracle.assert_same_bits(np.asarray(qjax.dequantize(w)), expected)
            assert_parity(qjax.qmatmul(x, w, activations=mode), x, w, mode)


def test_an_odd_width_takes_only_its_own_bits():
    for bits in range(1, 9):
        w = jax.eval_shape(lambda bits=bits: qjax.quantize(jnp.ones((16, 128)), affine(bits, 128)))
        assert 8 * w.nbytes / w.size == bits + 16 / 128


def rounded_between_extremes(weights, bits, group_size, shift):
    groups, top = weights.reshape(-1, group_size or weights.shape[1]), 2**bits - 1
    low, high = groups.min(1, keepdims=True), groups.max(1, keepdims=True)
    if shift == "plain":
        scale = np.where(-low > high, low, high) / -(2 ** (bits - 1))
        low = -scale * 2 ** (bits - 1)
    else:
        low, high = (low, high) if shift == "offset" else (low.clip(max=0), high.clip(0))
        scale = (high - low) / top
        low = low if shift == "offset" else np.round(low / scale) * scale
    return (np.round((groups - low) / scale).clip(0, top) * scale + low).reshape(weights.shape)


@pytest.mark.parametrize(("bits", "group_size", "shift", "dtype"), list(settings([(4, "zero")])))
def test_the_affine_quantizer_beats_plain_rounding(bits, group_size, shift, dtype):
    weights = normal(64, 768) / 50
    weights[0], weights[1], weights[2] = 0, weights[1] + 0.1, weights[2] - 0.1
    actual = qjax.dequantize(
        qjax.quantize(weights, affine(bits, group_size, scale_dtype=dtype, **SHIFTS[shift]))
    )
    assert not actual[0].any()
    expected = rounded_between_extremes(weights[1:], bits, group_size, shift)
    coarse_scales = 1.2 if dtype == jnp.bfloat16 and bits > 6 else 1
    assert nmse(actual[1:], weights[1:]) < nmse(expected, weights[1:]) * coarse_scales


@pytest.mark.parametrize("shift", SHIFTS)
def test_the_affine_quantizer_hides_no_bad_weight(shift):
    weights, format = normal(16, 64), affine(4, 32, **SHIFTS[shift])
    weights[1, 3], weights[2, 40], weights[3, 0] = np.nan, -np.inf, 1e9
    finite = np.isfinite(jax.jit(lambda w: qjax.dequantize(qjax.quantize(w, format)))(weights))
    assert np.argwhere(~finite.reshape(16, 2, 32).all(-1)).tolist() == [[1, 0], [2, 1], [3, 0]]


@pytest.mark.slow
def test_an_affine_name_needs_no_registering(tmp_path):
    w, _, values = random_affine(5, 64, "offset", jnp.bfloat16, (3, 64))
    (tmp_path / "w").write_bytes(pickle.dumps((w, values)))
    code = f"import pickle, qjax; w, v = pickle.load(open({str(tmp_path / 'w')!r}, 'rb'))\n"
    code += "print(w, (qjax.dequantize(w) == v).all())"
    assert "affine5_g64_offset_bf16, shape=(3, 64), bits=29.33) True" in output_of(
        start_python("-c", code)
    )


def test_under_jit_a_code_out_of_range_spoils_no_other():
    codes = np.tile(np.int32([16, 3, -1, 5]), (1, 8))
    w = jax.jit(lambda c: qjax.from_fields(affine(4, 32), {"codes": c, "scale": [[1.0]]}))(codes)
    np.testing.assert_array_equal(qjax.dequantize(w), codes.clip(0, 15) - 8)


def changed(format, **changes):
    fields = qjax.to_fields(random_qarray(format, (2, 256)))
    return qjax.from_fields(format, {n: a for n, a in (fields | changes).items() if a is not None})


CODES = np.zeros((2, 256), np.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: changed("q4_0", codes=CODES + np.eye(2, 256, 5, int) * 16),
            ValueError,
            r"codes\[0, 5\] is 16.*0 to 15",
        ),
        (lambda: changed("q4_0", codes=CODES + 2**32), ValueError, "4294967296"),
        (lambda: changed("q8_0", codes=jnp.int8(CODES - 3)), ValueError, "is -3.*Add 128"),
        (lambda: changed(affine(3, 32), codes=CODES + 8), ValueError, "0 to 7"),
        (lambda: changed("q4_0", codes=CODES * 1.0), TypeError, "unsigned integers, not float64"),
        (lambda: changed("q4_0", d=CODES[:, :8]), TypeError, "float16, not int64"),
        (lambda: changed("q4_0", d=np.full((2, 8), 1e5)), ValueError, "too large for float16"),
        (
            lambda: changed("q4_0", d=np.ones((8, 2))),
            ValueError,
            r"'d' must have the shape \(2, 8\)",
        ),
        (lambda: changed("q4_0", codes=CODES[:, :40]), ValueError, "K = 40"),
        (lambda: changed("q4_0", d=None), ValueError, r"\['d', 'codes'\], not \['codes'\]"),
        (lambda: changed("q4_0", zero=CODES), ValueError, "'zero'"),
        (lambda: changed("q4_0", permutation=CODES[0]), ValueError, "each of 0 to 255 once"),
        (lambda: changed("tq1_0", codes=CODES + 3), ValueError, "tq1_0 cannot hold"),
        (lambda: changed("iq2_xxs", signs=np.eye(2, 256, dtype=int)), ValueError, "cannot hold"),
        (lambda: qjax.to_fields(CODES), TypeError, "takes a QArray"),
        (lambda: affine(9, 32), ValueError, "1 to 8"),
        (lambda: affine(4, 48), ValueError, "not 48"),
        (lambda: affine(4, 32, zero_point=True, offset=True), ValueError, "not both"),
        (lambda: affine(4, 32, scale_dtype=jnp.int8), TypeError, "not int8"),
        (lambda: Field("d", packed(byte=0, bits=16), dtype=jnp.float32), TypeError, "16 bits"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
