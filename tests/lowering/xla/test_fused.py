"""The fused product of the MLX plugins, as far as it can be seen without one. See test_mlx.py."""

import dataclasses

import numpy as np
import pytest

import qjax
from qjax import Config
from qjax._tuning.search import Search, Trial
from qjax.formats import registry
from qjax.lowering import dispatch, tuned, xla
from qjax.testing import assert_parity, random_qarray
from tests.support import oracle, own_formats
from tests.support.backends import APPLE, H100, METALJAX, normal, problem_for, simulate

on_both = pytest.mark.parametrize("device", [APPLE, METALJAX], ids=lambda device: device.platform)


def plan_for(format, device, config=None, k=1024, **options):
    return dispatch.plan(problem_for(format, 1, 64, k, **options), device, None, config)


@on_both
@pytest.mark.parametrize(
    ("format", "options", "reason"),
    [
        ("q6_k", {}, "a scale for each 16 weights"),
        ("nf4", {}, "not among 256 evenly spaced"),
        ("fp8_e4m3", {}, "levels are a function"),
        ("q4_0", {"transposed": True}, "sum is over the weight's rows"),
    ],
)
def test_what_cannot_be_fused_says_why(format, options, reason, device):
    plan = plan_for(format, device, **options)
    assert plan.config.algorithm == "dot" and reason in plan.reason
    with pytest.raises(ValueError, match=reason):
        plan_for(format, device, Config(algorithm="fused"), **options)


def test_only_jax_mps_fuses_experts():
    assert plan_for("q4_0", APPLE, matrices=8, groups=2).config.algorithm == "fused"
    assert "would repack" in plan_for("q4_0", METALJAX, matrices=8, groups=2).reason


def test_other_platforms_have_no_use_for_a_group_size():
    with pytest.raises(ValueError, match="no use for group_size"):
        dispatch.plan(problem_for("q4_0", 1, 64, 1024), H100, "xla", Config(group_size=32))


@on_both
@pytest.mark.parametrize(
    ("format", "k", "sizes"),
    [
        ("q4_k", 1024, [32]),
        ("affine4_g64_f16", 1024, [64, 32]),
        ("tq2_0", 1024, [128, 64, 32]),
        ("int8", 1024, [128, 64, 32]),
        ("int8", 576, [64, 32]),
    ],
)
def test_group_sizes(format, k, sizes, device):
    assert plan_for(format, device, k=k).config.group_size == sizes[0]
    configs = xla.candidates(problem_for(format, 1, 64, k), device)
    assert [config.group_size for config in configs if config.algorithm == "fused"] == sizes
    assert "dot" in {config.algorithm for config in configs}
    with pytest.raises(ValueError, match=f"group_size to be {sizes[0]}.*, not {2 * sizes[0]}"):
        plan_for(format, device, Config(group_size=2 * sizes[0]), k=k)


@on_both
def test_a_tuning_result_for_the_dense_product_still_holds(device, tmp_path, monkeypatch):
    monkeypatch.setenv("QJAX_CACHE_DIR", str(tmp_path))
    problem, config = problem_for("q4_0", 1, 64, 1024), Config(algorithm="dot", block_k=512)
    trials = [Trial(tuned.Choice("xla", c), 1e-3, 0.5) for c in (Config(), config)]
    qjax.TuningResult({tuned.key_of(problem, device, None): Search(tuple(trials), 1)}).apply()
    plan = dispatch.plan(problem, device, None, None, tuning=True)
    assert plan.config == dataclasses.replace(config, block_n=64) and "tuning" in plan.reason


@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize(
    ("format", "group_size"), [("q5_1", 32), ("mxfp4", 32), ("affine8_g128_offset_bf16", 64)]
)
def test_the_pattern_is_right_where_nothing_matches_it(format, group_size, precision):
    x, stack = normal(2, 3, 256), random_qarray(format, (3, 75, 256))
    config = Config(group_size=group_size, block_n=48)
    y = simulate("xla", METALJAX, x[:1], stack, ids=[2], config=config, precision=precision)
    dense = oracle.dequantize(qjax.to_bytes(stack), format)[2]
    assert_parity(y[0], x[0], dense, precision="highest")


@pytest.mark.parametrize("name", own_formats.NAMES)
def test_a_users_format_gets_the_pattern(name, monkeypatch):
    monkeypatch.setattr(registry, "_FORMATS", {})
    x, (w, dense) = normal(3, 256), own_formats.weights(name, 40, 256)
    assert_parity(simulate("xla", METALJAX, x, w, config=Config(algorithm="fused")), x, dense)


def test_a_table_that_is_not_finite_is_decoded(monkeypatch):
    monkeypatch.setattr(registry, "_FORMATS", {**registry._FORMATS})
    format = dataclasses.replace(registry.find("iq4_nl"), name="odd", levels=[np.nan, *range(15)])
    assert "evenly spaced" in plan_for(format, METALJAX).reason
