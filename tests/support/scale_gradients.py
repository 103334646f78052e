"""The gradient of the scales in float64, from differences of the oracle's decode."""

import functools

import jax
import numpy as np

import qjax
from qjax.testing import random_qarray
from tests.support import oracle
from tests.support.operands import assert_close, normal


def decode(raw, format):
    """The oracle's weights in float64, also for the formats that start with a row's scale."""
    if format not in ("int8", "int4") and not format.endswith("_scaled"):
        return oracle.dequantize(raw, format).astype(np.float64)
    scale, rest = raw[..., :4].copy().view(np.float32).astype(np.float64), raw[..., 4:].copy()
    if format == "int4":
        nibbles = np.stack([rest << 4, rest], -1).view(np.int8) >> 4
        return scale * nibbles.reshape(*rest.shape[:-1], -1)
    return scale * (rest.view(np.int8) if format == "int8" else decode(rest, format[:-7]))


class Case:
    """Weights `w`, their `dense` values, and each weight's derivative by each float field."""

    def __init__(self, w):
        self.w, self.fields = w, jax.device_get(qjax.to_fields(w))
        self.dense = self._decode()
        floats = [field for field in w.format.fields if field.float_dtype is not None]
        self.slopes = {field.name: self._slope(field.name, field.float_dtype) for field in floats}

    def _decode(self, **changes):
        fields = {name: a for name, a in (self.fields | changes).items() if name != "permutation"}
        raw = qjax.to_bytes(qjax.from_fields(self.w.format, fields))
        return decode(raw, self.w.format.name)[..., : self.w.shape[-1]]

    def _span(self, name):
        [field] = [field for field in self.w.format.fields if field.name == name]
        return self.w.shape[-1] if field.per_row else self.w.format.block_size // field.count

    def _slope(self, name, dtype):
        """On either side of zero, the weights are linear in each field but a divisor."""
        given = self.fields[name]  # The floats, or their bits.
        values = given.view(dtype).astype(np.float64)
        each = values.repeat(self._span(name), -1)[..., : self.w.shape[-1]]
        if name == "divisor":
            return -self.dense / each
        one, zero = (
            self._decode(**{name: np.copysign(size, values).astype(dtype).view(given.dtype)})
            for size in (1, 0)
        )
        return (one - zero) * np.copysign(1, each)

    def by_field(self, of_weights):
        """The gradient of the scales from that of the weights, whose columns are as stored."""
        starts = {name: np.arange(0, self.w.shape[-1], self._span(name)) for name in self.slopes}
        return {n: np.add.reduceat(of_weights * a, starts[n], -1) for n, a in self.slopes.items()}

    def expected(self, loss, *arrays):
        """The scales' gradient of `loss(w, *arrays)`, which must take dense weights too."""
        with jax.enable_x64():
            wide = [np.asarray(a, np.float64) for a in arrays]
            return self.by_field(np.asarray(jax.jit(jax.grad(loss))(self.dense, *wide)))


@functools.cache
def case(format, shape):
    return Case(random_qarray(format, shape))


def loss_of(fn):
    """A number that depends on each result of `fn` in its own way."""

    def loss(*args):
        y = fn(*args)
        return (y * normal(*y.shape, seed=7).astype(y.dtype)).sum()

    return loss


def gradient(loss, w, *arrays):
    def of_scales(scales, w, *arrays):
        return loss(qjax.with_scales(w, scales), *arrays)

    return jax.jit(jax.grad(of_scales))(qjax.scales(w), w, *arrays)


def assert_same_gradient(found, expected, tolerance=1e-9):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name].dtype == np.float32 and np.any(values)
        assert_close(found[name], values, tolerance)


def check(case, fn, *arrays, dense_fn=None, w=None, tolerance=1e-9):
    """Compares the gradient through `fn(w, *arrays)` with that through `dense_fn`, or the same."""
    found = gradient(loss_of(fn), case.w if w is None else w, *arrays)
    assert_same_gradient(found, case.expected(loss_of(dense_fn or fn), *arrays), tolerance)
