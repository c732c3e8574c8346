"""Runs samples through the policy in micro-batches: for their log-probs, or for the gradient of an update's loss."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import starmap
from typing import TypeVar

import torch
from torch import Tensor

from steadyrl.core.findings import Notify
from steadyrl.core.recipe import Recipe
from steadyrl.learning.losses import LossInputs, token_losses
from steadyrl.learning.samples import Sample, SampleKey
from steadyrl.model.attention_backend import ForwardPass
from steadyrl.model.memory import BatchLimit, Estimator
from steadyrl.model.policy import Policy
from steadyrl.model.scoring import TokenScores, score_tokens

Logprobs = dict[SampleKey, Tensor]
ScoredPass = tuple[list[Sample], TokenScores]
T = TypeVar("T")


@dataclass(frozen=True)
class LossSums:
    """Totals over an update's tokens. Shares are made from them only at the end, so no split shows in a log."""

    loss: float = 0.0
    kl: float = 0.0
    clipped_low: float = 0.0
    clipped_high: float = 0.0
    clamped: float = 0.0
    capped: float = 0.0
    rerouted: float = 0.0
    routed: float = 0.0  # the tokens whose routing is known from both the sampler and the learner

    @classmethod
    def total(cls, parts: Iterable["LossSums"]) -> "LossSums":
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))


@dataclass(frozen=True)
class Backward:
    sums: LossSums
    logprobs: Logprobs


class MicroBatchRunner:
    def __init__(self, policy: Policy, recipe: Recipe, notify: Notify) -> None:
        self._policy, self._algorithm, self._temperature = policy, recipe.algorithm, recipe.sampling.temperature
        self._keeps_activations = not recipe.memory.recomputes_activations
        self._estimator = Estimator(policy)
        self._update_limit = BatchLimit("update_micro_batch", recipe.memory.update_micro_batch, notify)
        self._experience_limit = BatchLimit("experience_micro_batch", recipe.memory.experience_micro_batch, notify)

    def logprobs(self, samples: Sequence[Sample]) -> Logprobs:
        estimate = self._estimator.sequences_per_pass([one.sequence for one in samples], keeps_activations=False)
        return self._within(self._experience_limit, partial(self._logprobs, samples), len(samples), estimate)

    def backward(
        self, samples: Sequence[Sample], old: Logprobs | None, reference: Logprobs | None, scale: float = 1.0
    ) -> Backward:
        """Leaves the gradient in the weights. Before a step's first update the old policy is the policy, and None."""
        estimate = self._estimator.sequences_per_pass([one.sequence for one in samples], self._keeps_activations)
        work = partial(self._backward, samples, old, reference, scale)
        return self._within(self._update_limit, work, len(samples), estimate)

    def _within(self, limit: BatchLimit, work: Callable[[int], T], samples: int, estimate: int) -> T:
        return limit.run(work, samples, estimate)

    def _scored(self, samples: Sequence[Sample], per_pass: int, with_entropy: bool) -> Iterator[ScoredPass]:
        network, sequences = self._policy.network, [sample.sequence for sample in samples]

        def score(forward: ForwardPass) -> ScoredPass:
            part = [samples[index] for index in forward.indices]
            turns = [turn for sample in part for turn in sample.sequence.turns]
            scores = score_tokens(network, forward.hidden, turns, self._temperature, with_entropy)
            return part, replace(scores, rerouted=forward.rerouted)

        return map(score, self._policy.passes(sequences, per_pass) if samples else ())

    def _running(self) -> AbstractContextManager[None]:
        return self._policy.network.learning(self._keeps_activations)

    @torch.no_grad()
    def _logprobs(self, samples: Sequence[Sample], per_pass: int) -> Logprobs:
        found: Logprobs = {}
        with self._running():
            for part, scores in self._scored(samples, per_pass, with_entropy=False):
                found |= _by_sample(part, scores.logprobs)
        return found

    @torch.enable_grad()
    def _backward(
        self, samples: Sequence[Sample], old: Logprobs | None, reference: Logprobs | None, scale: float, per_pass: int
    ) -> Backward:
        self._policy.network.model.zero_grad()  # an attempt that ran out of memory has left a part of the gradient
        with self._running():
            # A loop's variables would keep each pass's graph during the next, in pieces all over the freed memory.
            scored = self._scored(samples, per_pass, with_entropy=self._algorithm.entropy_coef > 0)
            done = list(starmap(partial(self._backward_of_pass, old, reference, scale), scored))
        for weight in self._policy.trainable().values() if scale != 1 else ():
            if weight.grad is not None:
                weight.grad.div_(scale)
        found = {key: values for _, logprobs in done for key, values in logprobs.items()}
        return Backward(LossSums.total(LossSums(*totals.tolist()) for totals, _ in done), found)

    def _backward_of_pass(
        self, old: Logprobs | None, reference: Logprobs | None, scale: float, samples: list[Sample], scores: TokenScores
    ) -> tuple[Tensor, Logprobs]:
        logprobs = scores.logprobs
        losses = token_losses(loss_inputs(samples, scores, old, reference), self._algorithm)
        weights = logprobs.new_tensor([sample.token_weight for sample in samples for _ in sample.advantages])
        loss = (losses.loss * weights).sum()
        (loss * scale).backward()
        rerouted = logprobs[:0] if scores.rerouted is None else scores.rerouted
        summed = (loss, losses.kl, losses.clipped_low, losses.clipped_high, losses.clamped, losses.capped)
        totals = torch.stack(
            [values.detach().sum().to(loss.dtype) for values in (*summed, rerouted, torch.ones_like(rerouted))]
        )
        return totals, _by_sample(samples, logprobs.detach())


def loss_inputs(
    samples: Sequence[Sample], scores: TokenScores, old: Logprobs | None, reference: Logprobs | None
) -> LossInputs:
    logprobs = scores.logprobs

    def joined(by_sample: Logprobs) -> Tensor:
        return torch.cat([by_sample[sample.key] for sample in samples]).to(logprobs.device)

    return LossInputs(
        lengths=[len(turn.sampled_ids) for sample in samples for turn in sample.sequence.turns],
        logprobs=logprobs,
        entropy=scores.entropy,
        old_logprobs=logprobs.detach() if old is None else joined(old),
        sampler_logprobs=logprobs.new_tensor([value for sample in samples for value in sample.sampler_logprobs]),
        reference_logprobs=None if reference is None else joined(reference),
        advantages=logprobs.new_tensor([value for sample in samples for value in sample.advantages]),
    )


def _by_sample(samples: Sequence[Sample], values: Tensor) -> Logprobs:
    parts = values.split([len(sample.advantages) for sample in samples])
    return {sample.key: part for sample, part in zip(samples, parts, strict=True)}
