"""What a format's name means to quantize_params: that for the bulk, and what is safe elsewhere."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from qjax._ops.lift.roles import Access, Flows
from qjax.formats import registry
from qjax.formats.fallbacks import fitting
from qjax.formats.format import Format
from qjax.formats.qarray import is_qarray
from qjax.formats.qarray.layout import TILE

ADAPTER = "They are an adapter's factors."
NO_FORMAT = "Their rows are no multiple of 32 weights. A rule can give them 'int8' or 'int4'."
NONE_FITS = "Their rows are no whole blocks of any of the formats that bits chooses from."

_PRECISE = registry.find("q8_0")
_THIN = 128  # A matrix with a side of no more than this matters only if many are alike.
_SMALL_SHARE = 0.01
_VOCABULARY_RATIO = 16  # An MLP has fewer rows than this for each column, and an output layer more.
_WIDEST_MODEL = 20_000  # A longer input is a one-hot token, if a last product is as long.
_MASKED = 1e4  # What masks add to a score, at least. No embedding comes near.


def kept_dense(flows: Flows, leaves: Mapping[int, Any]) -> dict[int, str]:
    """Which of these leaves, all multiplied or looked up, are no weights to quantize, and why."""
    reasons: dict[int, str] = {}
    for numbers, reason in _exemptions(flows, leaves):
        reasons = dict.fromkeys(numbers & leaves.keys(), reason) | reasons
    return reasons


def _exemptions(flows: Flows, leaves: Mapping[int, Any]) -> Iterator[tuple[set[int], str]]:
    products = {access for access in flows.accesses if not access.is_lookup}
    tables = leaves.keys() - _leaves(products)
    adapters = (pair for pair in flows.chained if _is_adapter(*pair, flows.accesses, leaves))
    yield _leaves(access for pair in adapters for access in pair), ADAPTER
    yield _leaves(flows.angles), "They give angles."
    routers = (a for a in flows.choices & products if 2 * a.rows <= a.columns)
    yield _leaves(routers), "They are routers, whose results are ranked."
    embeddings = _leaves(flows.fed | flows.returned)
    yield tables - embeddings, "They are tables that only shift or scale other results."
    yield {number for number in tables if _is_mask(leaves[number])}, "They hold a mask's values."

    by_shape = collections.Counter[tuple[int, ...]]()
    for leaf in leaves.values():
        by_shape[leaf.shape] += leaf.size
    small = _SMALL_SHARE * by_shape.total()
    rare = {number for number, leaf in leaves.items() if by_shape[leaf.shape] < small}
    wide = _leaves(a for a in products if min(a.rows, a.columns) > _THIN)
    tall = _leaves(a for a in flows.accesses if a.rows >= TILE)
    yield (rare - wide) | (leaves.keys() - tall), "They are too small."


def _is_adapter(
    a: Access, b: Access, accesses: Iterable[Access], leaves: Mapping[int, Any]
) -> bool:
    """Whether `b` of `a` is a bottleneck, beside a larger matrix that takes such inputs too."""

    def size(*accesses: Access) -> int:
        return sum(leaves[number].size for number in _leaves(accesses))

    def inputs(access: Access) -> int:
        return access.rows if access.is_lookup else access.columns

    rank = min(a.columns if a.is_lookup else a.rows, b.columns)
    bases = (c for c in accesses if c.is_lookup == a.is_lookup and inputs(c) % inputs(a) == 0)
    return 2 * rank <= inputs(a) and any(size(base) >= size(a, b) for base in bases)


def _leaves(accesses: Iterable[Access]) -> set[int]:
    return {number for access in accesses for number in access.leaves}


def _is_mask(table: Any) -> bool:
    if is_qarray(table) or isinstance(table, jax.core.Tracer):
        return False
    with jax.ensure_compile_time_eval():
        return float(jnp.min(table)) <= -_MASKED


def output_layers(flows: Flows) -> set[int]:
    """The leaves that give logits. Their errors reach the result undamped, times large inputs."""
    lookups = {access for access in flows.accesses if access.is_lookup}
    tied = _leaves(lookups) & _leaves(flows.accesses - lookups)
    return _leaves(_giving_logits(flows)) | tied


def logit_counts(flows: Flows) -> set[int]:
    """How many logits the model has for a token."""
    return {access.rows for access in _giving_logits(flows)}


def _giving_logits(flows: Flows) -> set[Access]:
    lookups = {access for access in flows.accesses if access.is_lookup}
    products, vocabularies = flows.accesses - lookups, {access.rows for access in lookups}
    width = max((access.columns for access in lookups), default=math.inf)
    vocabularies |= {access.columns for access in products if access.columns >= _WIDEST_MODEL}

    def gives_logits(a: Access) -> bool:
        widens = a.rows > max(a.columns, width)
        return widens or a.rows in vocabularies or a.rows >= _VOCABULARY_RATIO * a.columns

    return set(filter(gives_logits, products - flows.fed))


def formats_for(bulk: Format, k: int, is_output: bool) -> list[Format]:
    """Those that hold rows of `k` weights in place of `bulk`, the best first."""
    if is_output and bulk.bits_a_weight < _PRECISE.bits_a_weight:
        bulk = _PRECISE
    smaller_blocks = fitting(bulk, _PRECISE.block_size)
    return [
        each for each in dict.fromkeys([bulk, smaller_blocks, _PRECISE]) if each and each.fits(k)
    ]
