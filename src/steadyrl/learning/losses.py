"""The loss of each token. Nothing here averages over rows, so nothing depends on which rows share a pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steadyrl.core.algorithm import Algorithm

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """Turns laid end to end, with no padding. Every tensor is [tokens]."""

    lengths: Sequence[int]
    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None
    advantages: Tensor


@dataclass(frozen=True)
class TokenLosses:
    loss: Tensor
    kl: Tensor
    clipped_low: Tensor
    clipped_high: Tensor
    clamped: Tensor  # the log-ratio hit its bound
    capped: Tensor  # the importance weight hit its cap


def token_losses(tokens: LossInputs, algorithm: Algorithm) -> TokenLosses:
    log_ratio = tokens.logprobs - tokens.old_logprobs
    token_ratio = _bounded(log_ratio).exp()
    if algorithm.ratio == "sequence":
        log_ratio = _per_row(log_ratio, tokens.lengths, mean=True)
    ratio = _bounded(log_ratio).exp()
    loss, clipped_low, clipped_high = _policy_loss(ratio, tokens, algorithm)
    importance, capped = _importance(tokens, algorithm)
    loss = loss * importance

    kl = torch.zeros_like(loss)
    if tokens.reference_logprobs is not None:
        kl = kl_estimate(tokens.reference_logprobs - tokens.logprobs, algorithm)
        loss = loss + algorithm.kl_coef * (kl * token_ratio if algorithm.kl_times_ratio else kl)
    if algorithm.entropy_coef:
        loss = loss - algorithm.entropy_coef * tokens.entropy
    return TokenLosses(loss, kl, clipped_low, clipped_high, log_ratio.abs() > MAX_LOG_RATIO, capped)


def _policy_loss(ratio: Tensor, tokens: LossInputs, algorithm: Algorithm) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and where each end of the clip range acted."""
    advantage, low, high = tokens.advantages, 1 - algorithm.clip_low, 1 + algorithm.clip_high
    never = torch.zeros_like(ratio, dtype=torch.bool)
    match algorithm.clipping:
        case "hard":
            loss = -torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage)
            if algorithm.dual_clip is not None:
                loss = torch.where(advantage < 0, torch.minimum(loss, -algorithm.dual_clip * advantage), loss)
            return loss, (ratio < low) & (advantage < 0), (ratio > high) & (advantage > 0)
        case "weight":  # CISPO
            loss = -ratio.clamp(low, high).detach() * advantage * tokens.logprobs
            return loss, (ratio < low) & (advantage != 0), (ratio > high) & (advantage != 0)
        case "soft":  # SAPO
            tau = torch.full_like(ratio, algorithm.soft_tau_negative).masked_fill(
                advantage > 0, algorithm.soft_tau_positive
            )
            return -advantage * (4 / tau) * torch.sigmoid(tau * (ratio - 1)), never, never
        case "none":
            return -ratio * advantage, never, never


def _importance(tokens: LossInputs, algorithm: Algorithm) -> tuple[Tensor, Tensor]:
    """The weight that corrects for a sampler whose distribution is not quite the learner's, and where it was capped."""
    log_weight = tokens.old_logprobs - tokens.sampler_logprobs
    if algorithm.importance_sampling == "none":
        log_weight = torch.zeros_like(log_weight)
    elif algorithm.importance_sampling.startswith("sequence"):
        log_weight = _per_row(log_weight, tokens.lengths, mean=False)
    weight = _bounded(log_weight).exp()
    capped = weight > algorithm.importance_cap
    return weight.masked_fill(
        capped, 0 if algorithm.importance_sampling.endswith("mask") else algorithm.importance_cap
    ), capped


def kl_estimate(difference: Tensor, algorithm: Algorithm) -> Tensor:
    """`difference` is the reference's log-prob less the policy's."""
    match algorithm.kl_estimator:
        case "k1":
            return -difference
        case "k2":
            return difference.square() / 2
        case "k3":
            difference = difference.clamp(max=MAX_LOG_RATIO)
            return difference.expm1() - difference
        case "abs":
            return difference.abs()


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def _per_row(values: Tensor, lengths: Sequence[int], mean: bool) -> Tensor:
    """Each row's mean or sum, repeated over its tokens."""
    return torch.cat([(row.mean() if mean else row.sum()).expand_as(row) for row in values.split(list(lengths))])
