"""The slow and obvious computation that `verify` compares against: one whole sequence at a time, on the stock model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.episodes import Turn
from steadyrl.core.recipe import Recipe
from steadyrl.learning.losses import token_losses
from steadyrl.learning.micro_batches import Logprobs, loss_inputs
from steadyrl.learning.samples import Sample
from steadyrl.model.policy import Policy
from steadyrl.model.scoring import TokenScores


@torch.no_grad()
def stock_logprobs(policy: Policy, samples: Sequence[Sample], temperature: float) -> Logprobs:
    with policy.as_stock():
        return {sample.key: _score_turns(policy, sample, temperature).logprobs for sample in samples}


def stock_backward(
    policy: Policy, samples: Sequence[Sample], old: Logprobs, reference: Logprobs | None, recipe: Recipe, scale: float
) -> None:
    policy.network.model.zero_grad()
    with policy.as_stock():
        for sample in samples:
            inputs = loss_inputs([sample], _score_turns(policy, sample, recipe.sampling.temperature), old, reference)
            (token_losses(inputs, recipe.algorithm).loss.sum() * sample.token_weight * scale).backward()
    _unscale(policy, scale)


def stock_cross_entropy(policy: Policy, turns: Sequence[Turn], scale: float) -> float:
    """The mean over the turns' replies, as supervised training has it. Its gradient is left in the weights."""
    tokens, total = sum(len(turn.sampled_ids) for turn in turns), 0.0
    policy.network.model.zero_grad()
    with policy.as_stock():
        for turn in turns:
            loss = -_score(policy, turn, temperature=1.0)[0].sum() / tokens
            (loss * scale).backward()
            total += loss.item()
    _unscale(policy, scale)
    return total


def _unscale(policy: Policy, scale: float) -> None:
    for weight in policy.trainable().values():
        if weight.grad is not None:
            weight.grad.div_(scale)


def _score_turns(policy: Policy, sample: Sample, temperature: float) -> TokenScores:
    """Each turn from its own prompt, so that a fault in merging them would show."""
    logprobs, entropy = zip(*(_score(policy, turn, temperature) for turn in sample.sequence.turns), strict=True)
    return TokenScores(torch.cat(logprobs), torch.cat(entropy))


def _score(policy: Policy, turn: Turn, temperature: float) -> tuple[Tensor, Tensor]:
    ids = torch.tensor([turn.prompt.ids + turn.sampled_ids], device=policy.network.device)
    logits = policy.network.stock_logits(ids, [turn.prompt])[0, len(turn.prompt.ids) - 1 : -1]
    logits, targets = logits / temperature, ids[0, len(turn.prompt.ids) :, None]
    if policy.network.ban is not None:
        logits = logits.masked_fill(policy.network.ban < 0, -1e30)
    if turn.allowed:
        bits = np.unpackbits(np.array([list(mask) for mask in turn.allowed], np.uint8), axis=1, bitorder="little")
        logits = logits.masked_fill(torch.tensor(bits[:, : logits.shape[1]] == 0, device=logits.device), -1e30)
    if turn.choices:
        ranks = logits.scatter(1, targets, torch.inf).argsort(dim=-1, descending=True).argsort(dim=-1)
        logits = logits.masked_fill(ranks >= ranks.new_tensor(turn.choices)[:, None], -1e30)
    logprobs = logits.log_softmax(dim=-1)
    return logprobs.gather(1, targets)[:, 0], -(logprobs.exp() * logprobs).sum(dim=-1)
