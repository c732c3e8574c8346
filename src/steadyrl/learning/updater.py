"""The work of an update, apart from deciding what it learns from."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from steadyrl.core.findings import Notify
from steadyrl.core.recipe import Recipe
from steadyrl.learning.micro_batches import Backward, Logprobs, MicroBatchRunner
from steadyrl.learning.optimizer import gradient_norm, make_optimizer, nonfinite_weight
from steadyrl.learning.samples import Sample
from steadyrl.model.memory import out_of_memory_as
from steadyrl.model.policy import Policy


class Updater(Protocol):
    def start_phase(self, recipe: Recipe) -> None:
        """Learn by this recipe from now on, with a new optimiser, and with the policy as it is as the KL reference."""

    def logprobs(self, samples: Sequence[Sample]) -> Logprobs: ...

    def reference_logprobs(self, samples: Sequence[Sample]) -> Logprobs: ...

    def backward(
        self, samples: Sequence[Sample], old: Logprobs | None, reference: Logprobs | None, scale: float
    ) -> Backward:
        """Leave the loss's gradient in the weights. It is `scale` times as large only on its way there."""

    def gradient_norm(self) -> float: ...

    def apply(self, lr: float, gradient_norm: float) -> None:
        """Step the optimiser, and free the gradient's memory for sampling."""

    def discard(self) -> str | None:
        """Drop the gradient, and name a weight whose gradient was not finite."""


class LocalUpdater(MicroBatchRunner):
    def __init__(self, policy: Policy, recipe: Recipe, notify: Notify) -> None:
        """The policy as it is now becomes the KL reference, so a checkpoint is restored only afterwards."""
        super().__init__(policy, recipe, notify)
        self.start_phase(recipe)

    def start_phase(self, recipe: Recipe) -> None:
        self._algorithm, self._temperature = recipe.algorithm, recipe.sampling.temperature
        self._reference: dict[str, Tensor] = {}
        vars(self).pop("optimizer", None)  # its memory is needed
        with out_of_memory_as("for the optimiser's state. Set model.lora, optimizer.name: adamw-8bit, or memory.shard"):
            self._reference = self._policy.snapshot() if recipe.algorithm.kl_coef else {}
            self.optimizer = make_optimizer(self._policy, recipe.optimizer)

    def reference_logprobs(self, samples: Sequence[Sample]) -> Logprobs:
        with self._policy.with_weights(self._reference):
            return self.logprobs(samples)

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
