"""Makes one step's updates from its samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe
from steadyrl.learning.micro_batches import Logprobs, LossSums
from steadyrl.learning.optimizer import learning_rate
from steadyrl.learning.samples import Sample, SampleBatch, make_samples, make_update
from steadyrl.learning.updater import Updater


@dataclass(frozen=True)
class Counters:
    updates: int = 0
    nonfinite_in_a_row: int = 0


@dataclass(frozen=True)
class UpdateMetrics:
    """A step's updates, in the names under which they are logged. docs/metrics.md explains each."""

    updates: int
    nonfinite_updates: int
    lr: float
    loss: float
    grad_norm: float
    kl: float | None
    clip_low_share: float
    clip_high_share: float
    ratio_clamped_share: float
    importance_capped_share: float
    logprob_gap: float | None
    logprob_gap_mean: float | None = None


class Learner:
    def __init__(self, updater: Updater, recipe: Recipe, plan: Plan, notify: Notify) -> None:
        self._updater, self._recipe, self._plan, self._notify = updater, recipe, plan, notify
        self.counters = Counters()

    def learn(self, batch: SampleBatch) -> UpdateMetrics:
        algorithm, max_new_tokens = self._recipe.algorithm, self._recipe.sampling.max_new_tokens
        parts = [batch.rollouts[part.start : part.stop] for part in self._plan.update_slices(len(batch.rollouts))]
        updates = [make_update(part, algorithm, max_new_tokens) for part in parts if any(part)]
        samples = list({sample.key: sample for update in updates for sample in update.samples}.values())

        reference = self._updater.logprobs(samples, of_reference=True) if algorithm.kl_coef else None
        if not samples and batch.witness:
            samples = list(make_samples(-1, [batch.witness], [0.0] * len(batch.witness.sampled_ids)))
        # The first update's own pass gives the old log-probs of its samples, so one update needs no pass for them.
        in_first_update = {sample.key for update in updates[:1] for sample in update.samples}
        old = self._updater.logprobs([sample for sample in samples if sample.key not in in_first_update])

        updates_before, sums, norms = self.counters.updates, [], []
        lr = learning_rate(self._recipe.optimizer, self._plan, updates_before)
        for number, update in enumerate(updates):
            backward = self._updater.backward(update.samples, old if number else None, reference)
            old = backward.logprobs | old
            sums.append(backward.sums)
            norms.append(self._step_optimizer(backward.sums))

        made = self.counters.updates - updates_before
        total, gaps = LossSums.total(sums), sampler_gaps(samples, old) if samples else None
        tokens = max(1, sum(update.tokens for update in updates))
        return UpdateMetrics(
            updates=made,
            nonfinite_updates=len(updates) - made,
            lr=lr,
            loss=total.loss / max(1, len(updates)),
            grad_norm=sum(norms) / max(1, len(updates)),
            kl=None if reference is None else total.kl / tokens,
            clip_low_share=total.clipped_low / tokens,
            clip_high_share=total.clipped_high / tokens,
            ratio_clamped_share=total.clamped / tokens,
            importance_capped_share=total.capped / tokens,
            logprob_gap=None if gaps is None else float(gaps.max()),
            logprob_gap_mean=None if gaps is None else float(gaps.mean()),
        )

    def _step_optimizer(self, sums: LossSums) -> float:
        """Apply the gradient if it is finite, and return its norm before clipping."""
        norm = self._updater.gradient_norm()
        if math.isfinite(norm):
            lr = learning_rate(self._recipe.optimizer, self._plan, self.counters.updates)
            self.counters = Counters(self.counters.updates + 1)  # first, so that a half-made update shows
            self._updater.apply(lr, norm)
        else:
            culprit = self._updater.discard()
            self.counters = skip_nonfinite(self.counters, sums.loss, culprit, self._recipe, self._notify)
        return norm


def skip_nonfinite(counters: Counters, loss: float, culprit: str | None, recipe: Recipe, notify: Notify) -> Counters:
    """Say why an update is skipped, or stop the run if too many have been."""
    in_a_row = counters.nonfinite_in_a_row + 1
    if not math.isfinite(loss):
        cause = f"the loss itself is {loss}"
    elif culprit:
        cause = f"the loss is finite, but the gradient of {culprit} is not"
    else:
        cause = "its norm overflows"
    fix = "Check the size of the rewards, lower optimizer.lr, or set model.dtype: float32."
    if in_a_row >= recipe.optimizer.max_nonfinite_updates:
        raise RunError(f"The gradient was not finite in {in_a_row} updates in a row: {cause}. {fix}")
    notify(Finding("nonfinite-gradient", "warning", f"Skipped a non-finite gradient: {cause}.", fix))
    return Counters(counters.updates, in_a_row)


def sampler_gaps(samples: Sequence[Sample], logprobs: Logprobs) -> Tensor:
    """How far each token's log-prob is from the sampler's."""
    learner = torch.cat([logprobs[sample.key] for sample in samples])
    return (learner - learner.new_tensor([value for sample in samples for value in sample.sampler_logprobs])).abs()
