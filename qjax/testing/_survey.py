"""What a format's fields mean, found by running its decode on samples.

A declaration does not say which bits are a float, so random bytes decode to NaNs and to weights
of any size. The survey finds the values of each field that give weights of a wanted size.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from qjax.formats.decode import decode, weight_at
from qjax.formats.field import EACH_BYTE, QUAD, Field
from qjax.formats.format import Format, Terms

_SAMPLE_BITS = 16  # Enough to try every float16.
_SAMPLES = 1 << _SAMPLE_BITS

# For each field, the values to draw from. Unsigned, as `decode` sees them.
Choices = Mapping[str, np.ndarray]


class _Parts(NamedTuple):
    """For each sample: `weight = scales[0] * factors[0] - scales[1] * factors[1]`."""

    scales: np.ndarray
    factors: np.ndarray

    @property
    def finite(self) -> np.ndarray:
        return np.logical_and.reduce(np.isfinite(self.scales) & np.isfinite(self.factors))


class _Sweep(NamedTuple):
    """A field's values that keep a typical weight finite, and the scales that they give."""

    values: np.ndarray
    scales: np.ndarray

    @property
    def moved(self) -> np.ndarray:
        """Which scales the field has a part in."""
        return np.ptp(self.scales, axis=1) > 0


@dataclasses.dataclass(frozen=True, eq=False)
class Survey:
    """See the module's docstring.

    Attributes:
      unit_scales: `[scales, 1]`: those that give weights of about 1.
      lowest, highest: one value of each field, which together give the extreme integer.
      nan: one value of each field, which together give NaN; None if the format has no NaN.
    """

    sweeps: Mapping[str, _Sweep]
    unit_scales: np.ndarray
    lowest: Choices
    highest: Choices
    nan: Choices | None

    def sets_scale(self, name: str) -> bool:
        return bool(self.sweeps[name].moved.any())

    @functools.cache  # noqa: B019 (`survey` keeps its results anyway)
    def choices(self, scale: float | None = None, *, octaves: float = 1.0) -> Choices:
        """Any codes, with scales of either sign within `octaves` of the nearest to `scale`."""
        target = self.unit_scales if scale is None else np.full_like(self.unit_scales, scale)
        choices = {}
        for name, sweep in self.sweeps.items():
            distance = _octaves(sweep.scales[sweep.moved], target[sweep.moved])
            choices[name] = sweep.values[distance <= distance.min() + octaves]
        return choices


@functools.cache
def survey(format: Format) -> Survey:
    rng = np.random.default_rng(0)
    samples = {field.name: rng.permutation(_all_values(field, rng)) for field in format.fields}
    parts = _evaluate(format, samples)
    factors = np.where(parts.finite, parts.factors, 0)
    unit_scales = 1 / np.sqrt(np.mean(factors**2, axis=1, keepdims=True))

    def sample(index: np.intp) -> Choices:
        return {name: values[[index]] for name, values in samples.items()}

    typical = sample(np.where(parts.finite, _octaves(parts.scales, unit_scales), np.inf).argmin())
    sweeps = {}
    for name, values in samples.items():
        values = np.unique(values)
        swept = _evaluate(format, {**typical, name: values})
        kept = np.flatnonzero(swept.finite[: len(values)])
        sweeps[name] = _Sweep(values[kept], swept.scales[:, kept])
    nan = np.isnan(parts.scales).any(axis=0)
    return Survey(
        sweeps,
        unit_scales,
        lowest=sample(factors[0].argmin()),
        highest=sample(factors[0].argmax()),
        nan=sample(nan.argmax()) if nan.any() else None,
    )


def _all_values(field: Field, rng: np.random.Generator) -> np.ndarray:
    """Every value of a field, or of its top bits if it is wide."""
    width = field.width
    low_bits = max(0, width - _SAMPLE_BITS)
    top = np.arange(_SAMPLES) % (1 << (width - low_bits))
    return (top << low_bits) | rng.integers(1 << low_bits, size=_SAMPLES)


def _octaves(scales: np.ndarray, target: np.ndarray) -> np.ndarray:
    """How far the worst of each sample's scales is from its target."""
    with np.errstate(divide="ignore"):
        return np.abs(np.log2(np.abs(scales) / target)).max(axis=0, initial=0)


def _evaluate(format: Format, values: Choices) -> _Parts:
    # Op by op and always in one shape, so that all formats share a few tiny compilations.
    def words(field: Field) -> jax.Array:
        spread = EACH_BYTE if field.count == format.block_size else 1
        column = values[field.name] * spread
        return jax.device_put(
            np.tile(column, pl.cdiv(_SAMPLES, len(column)))[:_SAMPLES].astype("i4")
        )

    def lookup(table: np.ndarray, index: jax.Array) -> jax.Array:
        return jnp.asarray(np.take(table, np.asarray(index), mode="clip"))

    with jax.ensure_compile_time_eval():
        quad = jax.device_put(np.arange(_SAMPLES, dtype=np.int32) % (format.block_size // QUAD))
        terms = decode(format, {field.name: words(field) for field in format.fields}, quad, lookup)
        level = weight_at(format, Terms(terms.codes, zero_point=terms.zero_point), 0, lookup)

    def host(term: jax.Array | None) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN.
            return np.broadcast_to(np.asarray(1 if term is None else term, np.float64), _SAMPLES)

    if terms.scale is None:  # The levels are the floats.
        pairs = [(host(level), host(terms.sub))]
    else:
        pairs = [(host(terms.scale), host(level) * host(terms.sub))]
    if terms.min_scale is not None:
        pairs.append((host(terms.min_scale), host(terms.submin)))
    return _Parts(*np.stack(pairs, axis=1))
