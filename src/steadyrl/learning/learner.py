"""Makes one step's updates from its rollouts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import torch
from torch import nn

from steadyrl.core.episodes import Turn
from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe
from steadyrl.learning.advantages import Rollout
from steadyrl.learning.batch import Row, make_batch
from steadyrl.learning.gradients import Passes, RowLogprobs, Sums
from steadyrl.learning.optimizer import Optimizer, gradient_norm, learning_rate
from steadyrl.model.memory import is_out_of_memory
from steadyrl.model.policy import Policy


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


class Learner:
    def __init__(self, policy: Policy, recipe: Recipe, plan: Plan, notify: Notify) -> None:
        """The policy as it is now becomes the KL reference, so a checkpoint is restored only afterwards."""
        self._policy, self._recipe, self._plan, self._notify = policy, recipe, plan, notify
        self._passes = Passes(policy, recipe, notify)
        try:
            self._reference = policy.snapshot() if recipe.algorithm.kl_coef else None
            self.optimizer = Optimizer(policy.trainable(), recipe.optimizer)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError("Out of memory for the optimiser's state. Set model.lora, or use a smaller model.") from None
        self.counters = Counters()

    def learn(self, rollouts: Sequence[Rollout], witness: Turn | None) -> Learned:
        """`witness` is scored to measure the gap to the sampler if no rollout has anything to teach."""
        algorithm, max_new_tokens = self._recipe.algorithm, self._recipe.sampling.max_new_tokens
        slices = self._plan.update_slices(len(rollouts))
        batches = [make_batch(rollouts, members, algorithm, max_new_tokens) for members in slices]
        batches = [batch for batch in batches if batch.tokens]
        rows = {row.key: row for batch in batches for row in batch.rows}

        reference = None
        if self._reference is not None:
            with self._policy.with_weights(self._reference):
                reference = self._passes.logprobs(list(rows.values()))
        # The first update's own pass gives the old log-probs of its rows, so one update needs no pass for them.
        first = {row.key for batch in batches[:1] for row in batch.rows}
        if not rows and witness is not None:
            rows = {(-1, 0): Row((-1, 0), witness, 0.0, 0.0)}
        old = self._passes.logprobs([row for key, row in rows.items() if key not in first])

        updates_before, sums, norms = self.counters.updates, [], []
        lr = learning_rate(self._recipe.optimizer, self._plan, updates_before)
        for number, batch in enumerate(batches):
            update_sums, logprobs = self._passes.backward(batch.rows, old if number else None, reference)
            old = logprobs | old
            sums.append(update_sums)
            norms.append(self._update(update_sums))

        updates = self.counters.updates - updates_before
        total = Sums(*(sum(getattr(one, field.name) for one in sums) for field in fields(Sums)))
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
            logprob_gap=largest_gap(list(rows.values()), old) if rows else None,
        )

    def _update(self, sums: Sums) -> float:
        """Apply the gradient if it is finite, and return its norm before clipping."""
        norm = gradient_norm(weights := self._policy.trainable())
        try:
            if math.isfinite(norm):
                lr = learning_rate(self._recipe.optimizer, self._plan, self.counters.updates)
                self.counters = Counters(self.counters.updates + 1)  # first, so that a half-made update shows
                self.optimizer.step(lr, norm)
            else:
                self.counters = skip_nonfinite(self.counters, sums.loss, weights, self._recipe, self._notify)
        finally:
            self._policy.network.model.zero_grad()  # frees the gradient's memory for sampling
        return norm


def skip_nonfinite(
    counters: Counters, loss: float, weights: Mapping[str, nn.Parameter], recipe: Recipe, notify: Notify
) -> Counters:
    """Say why an update is skipped, or stop the run if too many have been."""
    in_a_row = counters.nonfinite_in_a_row + 1
    if not math.isfinite(loss):
        cause = f"the loss itself is {loss}"
    elif name := next((n for n, w in weights.items() if w.grad is not None and not w.grad.isfinite().all()), None):
        cause = f"the loss is finite, but the gradient of {name} is not"
    else:
        cause = "its norm overflows"
    fix = "Check the size of the rewards, lower optimizer.lr, or set model.dtype: float32."
    if in_a_row >= recipe.optimizer.max_nonfinite_updates:
        raise RunError(f"The gradient was not finite in {in_a_row} updates in a row: {cause}. {fix}")
    notify(Finding("nonfinite-gradient", "warning", f"Skipped a non-finite gradient: {cause}.", fix))
    return Counters(counters.updates, in_a_row)


def largest_gap(rows: Sequence[Row], logprobs: RowLogprobs) -> float:
    learner = torch.cat([logprobs[row.key] for row in rows])
    return float((learner - learner.new_tensor([value for row in rows for value in row.turn.logprobs])).abs().max())
