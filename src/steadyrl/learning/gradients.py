"""Runs rows through the policy in passes: for their log-probs, or for the gradient of an update's loss."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from functools import partial
from itertools import starmap
from typing import TypeVar

import torch
from torch import Tensor

from steadyrl.core.findings import Notify
from steadyrl.core.recipe import Recipe
from steadyrl.learning.batch import Row
from steadyrl.learning.objectives import Tokens, token_losses
from steadyrl.model.memory import BatchLimit, Estimator
from steadyrl.model.path import Pass
from steadyrl.model.policy import Policy
from steadyrl.model.scoring import TokenScores, score_tokens

RowLogprobs = dict[tuple[int, int], Tensor]  # by Row.key
ScoredPass = tuple[list[Row], TokenScores]
T = TypeVar("T")


@dataclass(frozen=True)
class Sums:
    """Totals over an update's tokens. Shares are made from them only at the end, so no split shows in a log."""

    loss: float = 0.0
    kl: float = 0.0
    clipped_low: float = 0.0
    clipped_high: float = 0.0
    clamped: float = 0.0
    capped: float = 0.0

    @classmethod
    def total(cls, parts: Iterable["Sums"]) -> "Sums":
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))


class Passes:
    def __init__(self, policy: Policy, recipe: Recipe, notify: Notify) -> None:
        self._policy, self._algorithm, self._temperature = policy, recipe.algorithm, recipe.sampling.temperature
        self._keeps_activations = not recipe.memory.gradient_checkpointing
        self._estimator = Estimator(policy.network, policy.path.shares_prefix)
        self._update_limit = BatchLimit("update_micro_batch", recipe.memory.update_micro_batch, notify)
        self._experience_limit = BatchLimit("experience_micro_batch", recipe.memory.experience_micro_batch, notify)

    def logprobs(self, rows: Sequence[Row]) -> RowLogprobs:
        return self._within(self._experience_limit, partial(self._logprobs, rows), rows, keeps_activations=False)

    def backward(
        self, rows: Sequence[Row], old: RowLogprobs | None, reference: RowLogprobs | None
    ) -> tuple[Sums, RowLogprobs]:
        """Leave the loss's gradient in the weights, and return the rows' log-probs too.

        Before a step's first update the old policy is the policy, and `old` is None.
        """
        work = partial(self._backward, rows, old, reference)
        try:
            return self._within(self._update_limit, work, rows, self._keeps_activations)
        finally:
            self._policy.network.replay.clear()  # the weights are about to change

    def _within(self, limit: BatchLimit, work: Callable[[int], T], rows: Sequence[Row], keeps_activations: bool) -> T:
        self._policy.path.forget()  # it takes room, and the weights are about to change
        estimate = self._estimator.turns_per_pass([row.turn for row in rows], keeps_activations)
        return limit.run(work, len(rows), estimate)

    def _scored(self, rows: Sequence[Row], turns_per_pass: int, with_entropy: bool) -> Iterator[ScoredPass]:
        def score(one_pass: Pass) -> ScoredPass:
            part = [rows[position] for position in one_pass.turns]
            turns = [row.turn for row in part]
            return part, score_tokens(self._policy.network, one_pass.hidden, turns, self._temperature, with_entropy)

        return map(score, self._policy.path.passes([row.turn for row in rows], turns_per_pass) if rows else ())

    def _running(self) -> AbstractContextManager[None]:
        return self._policy.network.learning(self._keeps_activations)

    @torch.no_grad()
    def _logprobs(self, rows: Sequence[Row], turns_per_pass: int) -> RowLogprobs:
        found: RowLogprobs = {}
        with self._running():
            for part, scores in self._scored(rows, turns_per_pass, with_entropy=False):
                found |= _by_row(part, scores.logprobs)
        return found

    @torch.enable_grad()
    def _backward(
        self, rows: Sequence[Row], old: RowLogprobs | None, reference: RowLogprobs | None, turns_per_pass: int
    ) -> tuple[Sums, RowLogprobs]:
        self._policy.network.model.zero_grad()  # an attempt that ran out of memory has left a part of the gradient
        with self._running():
            # A loop's variables would keep each pass's graph during the next, in pieces all over the freed memory.
            scored = self._scored(rows, turns_per_pass, with_entropy=self._algorithm.entropy_coef > 0)
            done = list(starmap(partial(self._backward_of_pass, old, reference), scored))
        found = {key: values for _, logprobs in done for key, values in logprobs.items()}
        return Sums.total(Sums(*totals.tolist()) for totals, _ in done), found

    def _backward_of_pass(
        self, old: RowLogprobs | None, reference: RowLogprobs | None, rows: list[Row], scores: TokenScores
    ) -> tuple[Tensor, RowLogprobs]:
        turns, logprobs = [row.turn for row in rows], scores.logprobs
        tokens = Tokens(
            lengths=[len(turn.sampled_ids) for turn in turns],
            logprobs=logprobs,
            entropy=scores.entropy,
            old_logprobs=logprobs.detach() if old is None else _joined(rows, old, logprobs),
            sampler_logprobs=logprobs.new_tensor([value for turn in turns for value in turn.logprobs]),
            reference_logprobs=None if reference is None else _joined(rows, reference, logprobs),
            advantages=_per_token(rows, (row.advantage for row in rows), logprobs),
        )
        losses = token_losses(tokens, self._algorithm)
        loss = (losses.loss * _per_token(rows, (row.token_weight for row in rows), logprobs)).sum()
        loss.backward()
        summed = (loss, losses.kl, losses.clipped_low, losses.clipped_high, losses.clamped, losses.capped)
        totals = torch.stack([values.detach().sum().to(loss.dtype) for values in summed])
        return totals, _by_row(rows, logprobs.detach())


def _by_row(rows: Sequence[Row], values: Tensor) -> RowLogprobs:
    return dict(zip((row.key for row in rows), values.split([len(row.turn.sampled_ids) for row in rows]), strict=True))


def _joined(rows: Sequence[Row], values: Mapping[tuple[int, int], Tensor], like: Tensor) -> Tensor:
    return torch.cat([values[row.key] for row in rows]).to(like.device)


def _per_token(rows: Sequence[Row], values: Iterable[float], like: Tensor) -> Tensor:
    return like.new_tensor([value for row, value in zip(rows, values, strict=True) for _ in row.turn.sampled_ids])
