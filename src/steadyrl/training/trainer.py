"""One step of training, in two halves: collecting, which changes nothing, and learning."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from steadyrl.core.episodes import Turn
from steadyrl.core.findings import Notify
from steadyrl.learning.advantages import Rollout, estimate_advantages
from steadyrl.learning.learner import Counters, Learned, Learner
from steadyrl.model.policy import Policy
from steadyrl.tasks.order import Cursor
from steadyrl.training.collection import Collected, Collector
from steadyrl.training.records import sampling_metrics
from steadyrl.training.setup import Setup


@dataclass(frozen=True)
class Stepped:
    metrics: dict[str, float | None]
    rollouts: Sequence[Rollout]


class Steps(Protocol):
    """What surrounds each step: timing, logs, evaluations and checkpoints."""

    def begin_step(self) -> Collected: ...
    def end_step(self, collected: Collected, stepped: Stepped) -> None: ...


class BaseTrainer(ABC):
    """All that comes before the loss. It exists once, so our updates and TRL's learn from the same rollouts."""

    def __init__(self, setup: Setup, policy: Policy, notify: Notify) -> None:
        self.setup, self.policy = setup, policy
        self.sampler = setup.make_sampler(policy, notify)
        self._collector = Collector(setup, self.sampler, notify)
        self.steps_done = 0
        self.cursor = Cursor()

    def collect(self) -> Collected:
        return self._collector.collect(self.steps_done + 1, self.cursor)

    def advantages(self, collected: Collected) -> list[Rollout]:
        recipe, plan = self.setup.recipe, self.setup.plan
        return estimate_advantages(
            collected.kept, recipe.algorithm, recipe.sampling.max_new_tokens, plan.overlong_buffer_tokens
        )

    def conclude(self, collected: Collected, rollouts: Sequence[Rollout], learned: Learned) -> Stepped:
        self.sampler.sync(self.policy)
        self.steps_done, self.cursor = self.steps_done + 1, collected.cursor
        epoch = (self.cursor.drawn - len(self.cursor.waiting)) / self.setup.plan.tasks
        return Stepped(
            {"step": self.steps_done, "epoch": epoch} | sampling_metrics(collected) | asdict(learned), rollouts
        )

    @property
    @abstractmethod
    def counters(self) -> Counters: ...

    @abstractmethod
    def run(self, steps: Steps) -> None:
        """Make the plan's remaining steps."""

    @abstractmethod
    def save_optimizer(self, checkpoint: Path) -> None: ...

    @abstractmethod
    def restore_optimizer(self, checkpoint: Path, counters: Counters) -> None: ...


class Trainer(BaseTrainer):
    def __init__(self, setup: Setup, policy: Policy, notify: Notify) -> None:
        super().__init__(setup, policy, notify)
        self.learner = Learner(policy, setup.recipe, setup.plan, notify)

    def run(self, steps: Steps) -> None:
        while self.steps_done < self.setup.plan.steps:
            collected = steps.begin_step()
            steps.end_step(collected, self.learn(collected))

    def learn(self, collected: Collected) -> Stepped:
        rollouts = self.advantages(collected)
        return self.conclude(collected, rollouts, self.learner.learn(rollouts, witness=first_turn(collected)))

    @property
    def counters(self) -> Counters:
        return self.learner.counters

    def save_optimizer(self, checkpoint: Path) -> None:
        with _single_process():
            save(self.learner.optimizer.state(), checkpoint_id=checkpoint / "optimizer", no_dist=True)

    def restore_optimizer(self, checkpoint: Path, counters: Counters) -> None:
        with _single_process():
            load(self.learner.optimizer.state(), checkpoint_id=checkpoint / "optimizer", no_dist=True)
        self.learner.counters = counters


def first_turn(collected: Collected) -> Turn | None:
    return next((turn for group in collected.sampled for episode in group.episodes for turn in episode.turns), None)


@contextmanager
def _single_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
        yield
