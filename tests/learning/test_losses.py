"""Worked examples of the loss of single tokens."""

import math

import pytest
import torch

from steadyrl.core.algorithm import PRESETS, Algorithm
from steadyrl.learning.losses import LossInputs, token_losses


def losses(log_ratios, advantages, sampler_gap=0.0, reference_gap=None, **options):
    logprobs = torch.full((len(log_ratios),), -1.0, requires_grad=True)
    old = logprobs.detach() - torch.tensor(log_ratios)
    reference = None if reference_gap is None else logprobs.detach() + reference_gap
    tokens = LossInputs([len(old)], logprobs, old * 0, old, old - sampler_gap, reference, torch.tensor(advantages))
    result = token_losses(tokens, Algorithm(**options))
    return result, torch.autograd.grad(result.loss.sum(), logprobs)[0]


def test_the_two_ends_of_the_clip_range_are_separate():
    ratios = [1.25, 1.3, 0.75, 0.85, 1.3, 0.75]
    result, gradient = losses([math.log(r) for r in ratios], [1.0, 1.0, -1.0, -1.0, -1.0, 1.0], clip_high=0.28)
    assert result.loss.tolist() == pytest.approx([-1.25, -1.28, 0.8, 0.85, 1.3, -0.75])
    assert gradient.tolist() == pytest.approx([-1.25, 0, 0, 0.85, 1.3, -0.75])
    assert result.clipped_high.tolist() == [False, True, False, False, False, False]
    assert result.clipped_low.tolist() == [False, False, True, False, False, False]


def test_dual_clip_bounds_a_negative_advantage():
    result, gradient = losses([math.log(5), math.log(2)], [-2.0, -2.0], dual_clip=3)
    assert (result.loss.tolist(), gradient.tolist()) == (pytest.approx([6, 4]), pytest.approx([0, 4]))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("log_ratio", [100.0, -100.0])
def test_huge_log_ratios_stay_finite_and_are_counted(preset, log_ratio):
    options = {"preset": preset, "kl_coef": 0.1, "kl_times_ratio": True, "importance_sampling": "sequence-truncate"}
    result, gradient = losses([log_ratio] * 2, [1.0, -1.0], log_ratio, log_ratio, **options)
    assert result.loss.isfinite().all() and gradient.isfinite().all()
    assert result.clamped.all()


@pytest.mark.parametrize(("estimator", "value"), [("k1", 2), ("k2", 2), ("k3", math.exp(-2) + 1), ("abs", 2)])
def test_kl_estimators(estimator, value):
    result, _ = losses([0.0], [0.0], reference_gap=-2.0, kl_coef=0.5, kl_estimator=estimator)
    assert (result.kl.item(), result.loss.item()) == pytest.approx((value, value / 2))


@pytest.mark.parametrize(
    ("mode", "weight", "capped"),
    [("token-truncate", math.exp(0.005), 0), ("sequence-truncate", 2, 300), ("sequence-mask", 0, 300), ("none", 1, 0)],
)
def test_a_small_gap_over_a_long_answer_is_never_dropped_in_silence(mode, weight, capped):
    result, gradient = losses([0.0] * 300, [1.0] * 300, sampler_gap=0.005, importance_sampling=mode)
    assert gradient.tolist() == pytest.approx([-weight] * 300)
    assert result.capped.sum() == capped
