"""Makes one step's updates from its samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe
from steadyrl.learning.loss_scale import FIRST_SCALE, ScaledBackward, backward_within_range, next_scale
from steadyrl.learning.micro_batches import Logprobs, LossSums
from steadyrl.learning.optimizer import learning_rate
from steadyrl.learning.samples import Sample, SampleBatch, make_samples, make_update
from steadyrl.learning.updater import Updater


@dataclass(frozen=True)
class Counters:
    updates: int = 0
    nonfinite_in_a_row: int = 0
    loss_scale: float | None = None  # in float16, once an update has been made
    updates_at_scale: int = 0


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
    logprob_gap_mean: float | None
    rerouted_share: float | None
    loss_scale: float | None = None
    overflows: int | None = None

    @classmethod
    def of(
        cls, sums: Sequence[LossSums], norms: Sequence[float], tokens: int, lr: float, has_kl: bool, gaps: Tensor
    ) -> "UpdateMetrics":
        """`norms` has one for each update that was tried."""
        total, made, tokens = LossSums.total(sums), sum(map(math.isfinite, norms)), max(1, tokens)
        return cls(
            updates=made,
            nonfinite_updates=len(norms) - made,
            lr=lr,
            loss=total.loss / max(1, len(norms)),
            grad_norm=sum(norms) / max(1, len(norms)),
            kl=total.kl / tokens if has_kl else None,
            clip_low_share=total.clipped_low / tokens,
            clip_high_share=total.clipped_high / tokens,
            ratio_clamped_share=total.clamped / tokens,
            importance_capped_share=total.capped / tokens,
            logprob_gap=float(gaps.max()) if len(gaps) else None,
            logprob_gap_mean=float(gaps.mean()) if len(gaps) else None,
            rerouted_share=total.rerouted / total.routed if total.routed else None,
        )


class UpdateCounter:
    """Counts a run's updates, for its schedule and its checkpoints."""

    def __init__(self, recipe: Recipe, plan: Plan, compute_dtype: torch.dtype, notify: Notify) -> None:
        self.recipe, self.plan, self._notify = recipe, plan, notify
        self._scales_loss = compute_dtype == torch.float16
        self.counters = Counters()

    @property
    def loss_scale(self) -> float | None:
        return (self.counters.loss_scale or FIRST_SCALE) if self._scales_loss else None

    @property
    def next_lr(self) -> float:
        return learning_rate(self.recipe.optimizer, self.plan, self.counters.updates)

    def count(self, done: ScaledBackward | None = None) -> None:
        """Call it before the weights change, so that a half-made update shows."""
        scale = next_scale(done, self.counters.updates_at_scale) if done else ()
        self.counters = Counters(self.counters.updates + 1, 0, *scale)

    def skip(self, loss: float, culprit: str | None) -> None:
        """Say why a gradient that is not finite is skipped, or stop the run if too many have been."""
        in_a_row = self.counters.nonfinite_in_a_row + 1
        cause = f"the loss is finite, but the gradient of {culprit} is not" if culprit else "its norm overflows"
        if not math.isfinite(loss):
            cause = f"the loss itself is {loss}"
        fix = "Check the size of the rewards, lower optimizer.lr, or set model.dtype: float32."
        if in_a_row >= self.recipe.optimizer.max_nonfinite_updates:
            raise RunError(f"The gradient was not finite in {in_a_row} updates in a row: {cause}. {fix}")
        self._notify(Finding("nonfinite-gradient", "warning", f"Skipped a non-finite gradient: {cause}.", fix))
        self.counters = replace(self.counters, nonfinite_in_a_row=in_a_row)


def learn(batch: SampleBatch, updater: Updater, counter: UpdateCounter) -> UpdateMetrics:
    algorithm, max_new_tokens = counter.recipe.algorithm, counter.recipe.sampling.max_new_tokens
    parts = [batch.rollouts[part.start : part.stop] for part in counter.plan.update_slices(len(batch.rollouts))]
    updates = [make_update(part, algorithm, max_new_tokens) for part in parts if any(part)]
    samples = list({sample.key: sample for update in updates for sample in update.samples}.values())

    reference = None
    if algorithm.has_kl_loss:  # the reference model chooses its own experts
        reference = updater.reference_logprobs(
            [replace(one, sequence=one.sequence.without_routes()) for one in samples]
        )
    if not samples and batch.witness:
        samples = list(make_samples(-1, [batch.witness], [0.0] * len(batch.witness.sampled_ids)))
    # The first update's own pass gives the old log-probs of its samples, so one update needs no pass for them.
    in_first_update = {sample.key for update in updates[:1] for sample in update.samples}
    old = updater.logprobs([sample for sample in samples if sample.key not in in_first_update])

    first_lr, sums, norms, overflows = counter.next_lr, [], [], 0
    for number, update in enumerate(updates):
        backward = partial(updater.backward, update.samples, old if number else None, reference)
        done = backward_within_range(backward, updater.gradient_norm, counter.loss_scale)
        old = done.backward.logprobs | old
        sums.append(done.backward.sums)
        norms.append(done.gradient_norm)
        overflows += done.overflows
        if math.isfinite(done.gradient_norm):
            lr = counter.next_lr
            counter.count(done)
            updater.apply(lr, done.gradient_norm)
        else:
            counter.skip(done.backward.sums.loss, updater.discard())
    tokens = sum(update.tokens for update in updates)
    metrics = UpdateMetrics.of(sums, norms, tokens, first_lr, reference is not None, sampler_gaps(samples, old))
    return replace(metrics, loss_scale=counter.loss_scale, overflows=overflows) if counter.loss_scale else metrics


def sampler_gaps(samples: Sequence[Sample], logprobs: Logprobs) -> Tensor:
    """How far each token's log-prob is from the sampler's."""
    learner = torch.cat([logprobs[sample.key] for sample in samples] or [torch.empty(0)])
    return (learner - learner.new_tensor([value for sample in samples for value in sample.sampler_logprobs])).abs()
