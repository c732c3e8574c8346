"""The work of an update, apart from deciding what it learns from: on one device here, and on many in `cluster`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

from steadyrl.core.errors import RunError
from steadyrl.core.recipe import Recipe
from steadyrl.learning.batch import Row
from steadyrl.learning.gradients import Passes, RowLogprobs, Sums
from steadyrl.learning.optimizer import Optimizer, gradient_norm, nonfinite_weight
from steadyrl.model.memory import is_out_of_memory
from steadyrl.model.policy import Policy


@dataclass(frozen=True)
class Backward:
    sums: Sums
    logprobs: RowLogprobs


class Updater(Protocol):
    def logprobs(self, rows: Sequence[Row], of_reference: bool = False) -> RowLogprobs: ...

    def backward(self, rows: Sequence[Row], old: RowLogprobs | None, reference: RowLogprobs | None) -> Backward:
        """Leave the loss's gradient in the weights."""

    def gradient_norm(self) -> float: ...

    def apply(self, lr: float, gradient_norm: float) -> None:
        """Step the optimiser, and free the gradient's memory for sampling."""

    def discard(self) -> str | None:
        """Drop the gradient, and name a weight whose gradient was not finite."""


class LocalUpdater:
    def __init__(self, policy: Policy, recipe: Recipe, passes: Passes) -> None:
        """The policy as it is now becomes the KL reference, so a checkpoint is restored only afterwards."""
        self._policy, self._passes = policy, passes
        try:
            self._reference = policy.snapshot() if recipe.algorithm.kl_coef else {}
            self.optimizer = Optimizer(policy.trainable(), recipe.optimizer)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                "Out of memory for the optimiser's state. Set model.lora, or memory.shard with more devices."
            ) from None

    def logprobs(self, rows: Sequence[Row], of_reference: bool = False) -> RowLogprobs:
        with self._as_reference() if of_reference else nullcontext():
            return self._passes.logprobs(rows)

    def _as_reference(self) -> AbstractContextManager[None]:
        return self._policy.with_weights(self._reference)

    def backward(self, rows: Sequence[Row], old: RowLogprobs | None, reference: RowLogprobs | None) -> Backward:
        return Backward(*self._passes.backward(rows, old, reference))

    def gradient_norm(self) -> float:
        return gradient_norm(self._policy.trainable())

    def apply(self, lr: float, gradient_norm: float) -> None:
        try:
            self.optimizer.step(lr, gradient_norm)
        finally:
            self._policy.network.model.zero_grad()

    def discard(self) -> str | None:
        name = nonfinite_weight(self._policy.trainable())
        self._policy.network.model.zero_grad()
        return name
