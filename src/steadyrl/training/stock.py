"""The slow and obvious computation that `verify` compares against: one whole sequence at a time, on the stock model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from steadyrl.core.episodes import Turn
from steadyrl.core.recipe import Recipe
from steadyrl.learning.batch import Row
from steadyrl.learning.gradients import RowLogprobs
from steadyrl.learning.objectives import Tokens, token_losses
from steadyrl.model.policy import Policy


@torch.no_grad()
def stock_logprobs(policy: Policy, rows: Sequence[Row], temperature: float) -> RowLogprobs:
    with policy.as_stock():
        return {row.key: _score(policy, row.turn, temperature)[0] for row in rows}


def stock_backward(
    policy: Policy, rows: Sequence[Row], old: RowLogprobs, reference: RowLogprobs | None, recipe: Recipe
) -> None:
    policy.network.model.zero_grad()
    with policy.as_stock():
        for row in rows:
            logprobs, entropy = _score(policy, row.turn, recipe.sampling.temperature)
            tokens = Tokens(
                lengths=[len(logprobs)],
                logprobs=logprobs,
                entropy=entropy,
                old_logprobs=old[row.key],
                sampler_logprobs=logprobs.new_tensor(row.turn.logprobs),
                reference_logprobs=reference[row.key] if reference else None,
                advantages=torch.full_like(logprobs, row.advantage),
            )
            (token_losses(tokens, recipe.algorithm).loss.sum() * row.token_weight).backward()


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
