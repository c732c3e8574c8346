"""What one rank does when it is told to. The leader has a worker too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from steadyrl.cluster.sharding import ShardedPasses, ShardedUpdater, Shards
from steadyrl.cluster.team import Team
from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.findings import Finding
from steadyrl.core.recipe import Constraint, Recipe, Sampling
from steadyrl.learning.batch import Row
from steadyrl.learning.gradients import Passes, RowLogprobs
from steadyrl.learning.updater import Backward, LocalUpdater
from steadyrl.model.card import read_card
from steadyrl.model.loading import choose_dtype, load_policy
from steadyrl.sampling.grammar import Grammar
from steadyrl.sampling.local import LocalSampler
from steadyrl.sampling.sampler import Request


@dataclass(frozen=True)
class Briefing:
    """All that a rank needs. Data, rewards and environments stay with the leader."""

    recipe: Recipe
    shows_images: bool
    stop_ids: frozenset[int]
    constraint: Constraint | None


class Worker:
    def __init__(self, team: Team) -> None:
        self._team = team
        self.findings: list[Finding] = []  # sent with the next reply
        self.shards: Shards | None = None

    def load(self, briefing: Briefing) -> None:
        recipe, notify = briefing.recipe, self.findings.append
        card = read_card(recipe.model, briefing.shows_images)
        if recipe.memory.shard:
            dtype = str(choose_dtype(recipe.model, self._team.device)).removeprefix("torch.")
            on_host = recipe.changed(model={"device": "cpu", "dtype": dtype}, memory={"gradient_checkpointing": False})
            self.shards = Shards(load_policy(on_host, card, notify), recipe, self._team)
            self.policy, sampled = self.shards.policy, self.shards.whole
            passes = ShardedPasses(self.shards, self._team, recipe, notify)
            self.updater: LocalUpdater = ShardedUpdater(self.policy, recipe, passes)
        else:
            self.policy = sampled = load_policy(recipe.changed(model={"device": str(self._team.device)}), card, notify)
            self.updater = LocalUpdater(self.policy, recipe, Passes(self.policy, recipe, notify))
        grammar = Grammar(briefing.constraint, card, briefing.stop_ids) if briefing.constraint else None
        self._sampler = LocalSampler(sampled, briefing.stop_ids, recipe.memory.sampling_batch, notify, grammar)

    def sees(self, path: Path) -> bool:
        return path.exists()

    def sample(self, requests: Sequence[Request], settings: Sampling) -> list[Turn]:
        """Without their prompts, which the leader has."""
        replies = self._sampler.sample(requests, settings) if requests else []
        return [replace(turn, prompt=Prompt("", ())) for turns in replies for turn in turns]

    def logprobs(self, rows: Sequence[Row], of_reference: bool) -> RowLogprobs:
        self.release()
        return _portable(self.updater.logprobs(rows, of_reference))

    def backward(self, rows: Sequence[Row], old: RowLogprobs | None, reference: RowLogprobs | None) -> Backward:
        self.release()
        backward = self.updater.backward(rows, old, reference)
        return replace(backward, logprobs=_portable(backward.logprobs))

    def share_of_norm(self) -> float:
        """Completes the gradient. The squares of the ranks' answers add up to that of its norm."""
        if self.shards:
            return self.updater.gradient_norm()
        gradients: list[Tensor] = []
        for weight in self.policy.trainable().values():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        self._team.add_up(gradients)
        return self.updater.gradient_norm() if self._team.rank == 0 else 0.0

    def apply(self, lr: float, gradient_norm: float) -> None:
        self.updater.apply(lr, gradient_norm)

    def discard(self) -> str | None:
        return self.updater.discard()

    def gather_for_sampling(self) -> None:
        assert self.shards
        self.shards.gather_for_sampling()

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
            self._team.copy_from_leader(weight for weight in weights if weight.requires_grad or not only_trained)

    def take_leaders_moments(self) -> None:
        self._team.copy_from_leader(self.updater.optimizer.state().values())

    def save_moments(self, folder: Path) -> None:
        self._team.save(self.updater.optimizer.state(), folder)

    def load_moments(self, folder: Path) -> None:
        self._team.load(self.updater.optimizer.state(), folder)


def _portable(logprobs: RowLogprobs) -> RowLogprobs:
    """Copies, since a pickled view takes all of its pass's values along."""
    return {key: values.to("cpu", copy=True) for key, values in logprobs.items()}
