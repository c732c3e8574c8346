"""Makes one step's updates from its rollouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steadyrl.core.episodes import Turn
from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe
from steadyrl.learning.advantages import Rollout
from steadyrl.learning.batch import Row, make_batch
from steadyrl.learning.gradients import RowLogprobs, Sums
from steadyrl.learning.optimizer import learning_rate
from steadyrl.learning.updater import Updater


@dataclass(frozen=True)
class Counters:
    updates: int = 0
    nonfinite_in_a_row: int = 0


@dataclass(frozen=True)
class Learned:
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

    def learn(self, rollouts: Sequence[Rollout], witness: Turn | None) -> Learned:
        """`witness` is scored to measure the gap to the sampler if no rollout has anything to teach."""
        algorithm, max_new_tokens = self._recipe.algorithm, self._recipe.sampling.max_new_tokens
        slices = self._plan.update_slices(len(rollouts))
        batches = [make_batch(rollouts, members, algorithm, max_new_tokens) for members in slices]
        batches = [batch for batch in batches if batch.tokens]
        rows = {row.key: row for batch in batches for row in batch.rows}

        reference = self._updater.logprobs(list(rows.values()), of_reference=True) if algorithm.kl_coef else None
        # The first update's own pass gives the old log-probs of its rows, so one update needs no pass for them.
        first = {row.key for batch in batches[:1] for row in batch.rows}
        if not rows and witness is not None:
            rows = {(-1, 0): Row((-1, 0), witness, 0.0, 0.0)}
        old = self._updater.logprobs([row for key, row in rows.items() if key not in first])

        updates_before, sums, norms = self.counters.updates, [], []
        lr = learning_rate(self._recipe.optimizer, self._plan, updates_before)
        for number, batch in enumerate(batches):
            backward = self._updater.backward(batch.rows, old if number else None, reference)
            old = backward.logprobs | old
            sums.append(backward.sums)
            norms.append(self._update(backward.sums))

        updates = self.counters.updates - updates_before
        total, gaps = Sums.total(sums), sampler_gaps(list(rows.values()), old) if rows else None
        tokens = max(1, sum(batch.tokens for batch in batches))
        return Learned(
            updates=updates,
            nonfinite_updates=len(batches) - updates,
            lr=lr,
            loss=total.loss / max(1, len(batches)),
            grad_norm=sum(norms) / max(1, len(batches)),
            kl=None if reference is None else total.kl / tokens,
            clip_low_share=total.clipped_low / tokens,
            clip_high_share=total.clipped_high / tokens,
            ratio_clamped_share=total.clamped / tokens,
            importance_capped_share=total.capped / tokens,
            logprob_gap=None if gaps is None else float(gaps.max()),
            logprob_gap_mean=None if gaps is None else float(gaps.mean()),
        )

    def _update(self, sums: Sums) -> float:
        """Apply the gradient if it is finite, and return its norm before clipping."""
        if math.isfinite(norm := self._updater.gradient_norm()):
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


def sampler_gaps(rows: Sequence[Row], logprobs: RowLogprobs) -> Tensor:
    """How far each token's log-prob is from the sampler's."""
    learner = torch.cat([logprobs[row.key] for row in rows])
    return (learner - learner.new_tensor([value for row in rows for value in row.turn.logprobs])).abs()
