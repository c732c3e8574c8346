"""Training on many devices, with the loop that one device has."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import torch

from steadyrl.cluster.joining import join_launched, start_team
from steadyrl.cluster.leader import Leader
from steadyrl.cluster.orders import Orders, follow
from steadyrl.cluster.worker import Briefing, Worker
from steadyrl.core.errors import InputError, Interrupted, RunError
from steadyrl.core.findings import Notify
from steadyrl.core.launcher import launched
from steadyrl.core.recipe import Recipe
from steadyrl.core.results import RunResult
from steadyrl.learning.learner import Counters, Learner
from steadyrl.model.policy import Policy
from steadyrl.model.weights import restore_weights
from steadyrl.training.collection import Collected
from steadyrl.training.launch import Engine
from steadyrl.training.setup import Setup
from steadyrl.training.trainer import OPTIMIZER_FOLDER, BaseTrainer, Trainer


def train_as_a_team(recipe: Recipe, lead: Callable[[Engine], RunResult], notify: Notify) -> RunResult:
    """`lead` is the run, which only rank 0 makes. However it ends, every rank ends likewise."""
    if recipe.run.trainer == "trl":
        raise InputError("Training through TRL takes one device. Use --devices 1, or steadyrl's own trainer.")
    place = launched()
    with join_launched(place, recipe.model) if place else start_team(recipe.run.devices, recipe.model) as team:
        if team.rank:
            return follow(team)
        orders = Orders(team, notify)
        try:
            result = lead(_TeamEngine(orders))
        except BaseException as error:
            orders.dismiss(error)
            if isinstance(error, Interrupted) and team.pulse.failure:  # the launcher's signal was only a consequence
                raise RunError(f"{team.pulse.failure}\n{error}") from None
            raise
        orders.dismiss(result)
        return result


@dataclass(frozen=True)
class _TeamEngine(Engine):
    orders: Orders

    def load_trainer(self, setup: Setup, notify: Notify) -> "TeamTrainer":
        return TeamTrainer(setup, self.orders, notify)


class TeamTrainer(Trainer):
    def __init__(self, setup: Setup, orders: Orders, notify: Notify) -> None:
        constraint = setup.grammar.constraint if setup.grammar else None
        briefing = Briefing(setup.recipe, setup.card.images is not None, setup.chat.stop_ids, constraint)
        self._orders, self._leader, worker = orders, Leader(orders, briefing), orders.worker
        self._is_sharded = worker.shards is not None
        super().__init__(setup, worker.policy, notify, worker.updater)
        self.learner = Learner(self._leader, setup.recipe, setup.plan, notify)
        self._sampler = setup.servers or self._leader

    def collect(self) -> Collected:
        """No products are kept, since a rollout may be learned from on another rank than sampled it."""
        return BaseTrainer.collect(self)

    @property
    def can_save(self) -> bool:
        return not (self._is_sharded and self._orders.team.pulse.failure)

    def check_folder(self, path: Path) -> None:
        if self._is_sharded and not all(seen := self._orders.all(Worker.sees, path)):
            raise InputError(
                f"Rank {seen.index(False)} cannot see {path}, and each rank saves its own shards there. "
                "Set run.output to a folder that all nodes share."
            )

    def whole_policy(self, only_trained: bool, dtype: torch.dtype | None = None) -> AbstractContextManager[Policy]:
        return self._leader.whole_policy(only_trained, dtype)

    def restore_weights(self, checkpoint: Path) -> None:
        with self.whole_policy(only_trained=self.policy.adapter is not None) as policy:
            restore_weights(policy, checkpoint, self.setup.recipe.model.trust_remote_code)
            self._orders.all(Worker.take_leaders_weights, kind="joint")

    def save_optimizer(self, checkpoint: Path) -> None:
        if self._is_sharded:
            self._orders.all(Worker.save_moments, checkpoint / OPTIMIZER_FOLDER, kind="joint")
        else:
            super().save_optimizer(checkpoint)

    def restore_optimizer(self, checkpoint: Path, counters: Counters) -> None:
        if self._is_sharded:
            self._orders.all(Worker.load_moments, checkpoint / OPTIMIZER_FOLDER, kind="joint")
            self.learner.counters = counters
        else:
            super().restore_optimizer(checkpoint, counters)
            self._orders.all(Worker.take_leaders_moments, kind="joint")
