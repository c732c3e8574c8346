"""What one rank does when it is told to. The leader has a worker too."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steadyrl.backends.distributed.process_group import ProcessGroup
from steadyrl.backends.distributed.sharding import ShardedPolicy, ShardedUpdater
from steadyrl.backends.probe import check_on_device, load_policy
from steadyrl.backends.teacher import LocalTeacher
from steadyrl.core.episodes import Prompt
from steadyrl.core.findings import Finding
from steadyrl.core.recipe import TOKENIZER_OBJECT, Constraint, Recipe
from steadyrl.inference.engine import Request, StepResult
from steadyrl.inference.grammar import Grammar
from steadyrl.inference.local import LocalCore
from steadyrl.inference.token_sampler import TokenSampler
from steadyrl.learning.micro_batches import Backward, Logprobs
from steadyrl.learning.samples import Sample
from steadyrl.learning.updater import LocalUpdater
from steadyrl.model.info import read_model_info
from steadyrl.model.precision import choose_dtype, dtype_name, prepare_device
from steadyrl.model.teacher_info import read_teacher_info

PASSES_PER_CALL = 8  # more would keep a new request waiting, and fewer would have the ranks wait for each other


@dataclass(frozen=True)
class WorkerConfig:
    """All that a rank needs. Data, rewards and environments stay with the leader."""

    recipe: Recipe
    shows_images: bool
    stop_ids: frozenset[int]
    constraint: Constraint | None
    tokenizer: Any
    teacher_sees_images: bool


class Worker:
    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self.findings: list[Finding] = []  # sent with the next reply
        self.shards: ShardedPolicy | None = None
        self._sampling = ExitStack()

    def load(self, config: WorkerConfig) -> None:
        recipe, notify = config.recipe, self.findings.append
        info = read_model_info(recipe.model, config.shows_images, {TOKENIZER_OBJECT: config.tokenizer})
        prepare_device(self._group.device)
        if recipe.memory.shard:
            dtype = dtype_name(choose_dtype(recipe, self._group.device, info.config))
            unwrapped = {"gradient_checkpointing": False, "offload_activations": False}
            on_host = recipe.changed(model={"device": "cpu", "dtype": dtype}, memory=unwrapped)
            self.shards = ShardedPolicy(load_policy(on_host, info, notify), recipe, self._group)
            self.policy, sampled = self.shards.policy, self.shards.whole
        else:
            self.policy = sampled = load_policy(recipe.changed(model={"device": str(self._group.device)}), info, notify)
        if recipe.teacher_model:
            teacher_info = read_teacher_info(recipe, info, config.teacher_sees_images)
            networks = list(dict.fromkeys([self.policy.network, sampled.network]))
            self._teacher = LocalTeacher(recipe, teacher_info, networks, notify)
        if self.shards:
            self.updater: LocalUpdater = ShardedUpdater(self.shards, self._group, recipe, notify)
        else:
            self.updater = LocalUpdater(self.policy, recipe, notify)
        grammar = Grammar(config.constraint, info, config.stop_ids) if config.constraint else None
        spell: Any = partial(info.tokenizer.decode, clean_up_tokenization_spaces=False)
        self._core = LocalCore(sampled, recipe, TokenSampler(config.stop_ids, grammar, spell), notify)

    def sees(self, path: Path) -> bool:
        return path.exists()

    def start_sampling(self) -> None:
        self._sampling.enter_context(self._core.sampling())

    def sample(self, added: Mapping[int, Request], released: Sequence[int]) -> StepResult:
        """The turns come without their prompts, which the leader has."""
        results = [self._core.step(added, released)]
        while len(results) < PASSES_PER_CALL and not self._core.is_idle:
            results.append(self._core.step({}, ()))
        finished = {key: replace(turn, prompt=Prompt("", ())) for one in results for key, turn in one.finished.items()}
        return StepResult(finished, sum(result.recomputed_tokens for result in results))

    def stop_sampling(self) -> None:
        self._sampling.close()

    def start_phase(self, recipe: Recipe) -> None:
        self.updater.start_phase(recipe)

    def teacher_logprobs(self, samples: Sequence[Sample]) -> Logprobs:
        self.release()
        return _portable(self._teacher.logprobs(samples))

    def logprobs(self, samples: Sequence[Sample], of_reference: bool) -> Logprobs:
        self.release()
        return _portable(self.updater.reference_logprobs(samples) if of_reference else self.updater.logprobs(samples))

    def backward(
        self, samples: Sequence[Sample], old: Logprobs | None, reference: Logprobs | None, scale: float
    ) -> Backward:
        self.release()
        backward = self.updater.backward(samples, old, reference, scale)
        return replace(backward, logprobs=_portable(backward.logprobs))

    def share_of_norm(self) -> float:
        """Completes the gradient. The squares of the ranks' answers add up to that of its norm."""
        if self.shards:
            return self.updater.gradient_norm()
        gradients: list[Tensor] = []
        for weight in self.policy.trainable().values():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        self._group.all_reduce(gradients)
        return self.updater.gradient_norm() if self._group.rank == 0 else 0.0

    def apply(self, lr: float, gradient_norm: float) -> None:
        self.updater.apply(lr, gradient_norm)

    def discard(self) -> str | None:
        return self.updater.discard()

    def gather_for_sampling(self) -> None:
        assert self.shards
        self.shards.gather_for_sampling()

    def check_gathered(self) -> None:
        assert self.shards
        check_on_device(self.shards.whole)

    def whole_gradient(self) -> dict[str, Tensor]:
        """On the leader's host, once `share_of_norm` has completed it."""
        gradient: dict[str, Tensor] = {}
        for name, weight in self.policy.trainable().items():
            if weight.grad is not None:
                whole = self._group.whole(weight.grad) if self.shards else weight.grad
                gradient |= {name: whole.to("cpu", copy=True)} if self._group.rank == 0 else {}
        return gradient

    def gather_on_leader(self, only_trained: bool, dtype: torch.dtype | None) -> None:
        assert self.shards
        self.shards.gather_on_leader(only_trained, dtype)

    def release(self) -> None:
        if self.shards:
            self.shards.release()

    def take_leaders_weights(self) -> None:
        only_trained = self.policy.adapter is not None
        if self.shards:
            self.shards.spread_from_leader(only_trained)
        else:
            weights = self.policy.network.model.parameters()
            self._group.broadcast(weight for weight in weights if weight.requires_grad or not only_trained)

    def take_leaders_optimizer_state(self) -> None:
        self._group.broadcast(self.updater.optimizer.state().values())

    def save_optimizer_state(self, folder: Path) -> None:
        self.updater.optimizer.save(folder, is_sharded=True)

    def load_optimizer_state(self, folder: Path) -> None:
        self.updater.optimizer.load(folder, is_sharded=True)


def _portable(logprobs: Logprobs) -> Logprobs:
    """Copies, since a pickled view takes all of its pass's values along."""
    return {key: values.to("cpu", copy=True) for key, values in logprobs.items()}
