"""One step of training, in two halves: collecting, which changes nothing, and learning."""

import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from steadyrl.core.episodes import Turn
from steadyrl.core.findings import Notify
from steadyrl.learning.advantages import Rollout, estimate_advantages
from steadyrl.learning.gradients import Passes
from steadyrl.learning.learner import Counters, Learned, Learner
from steadyrl.learning.updater import LocalUpdater
from steadyrl.model.memory import Estimator
from steadyrl.model.policy import Policy
from steadyrl.model.weights import restore_weights
from steadyrl.sampling.sampler import Sampler
from steadyrl.tasks.order import Cursor
from steadyrl.training.collection import Collected, Collector
from steadyrl.training.records import sampling_metrics
from steadyrl.training.setup import Setup

OPTIMIZER_FOLDER = "optimizer"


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
        self._sampler = setup.make_sampler(policy, notify)
        self._collector = Collector(setup, notify)
        self._synced_step: int | None = None
        self._sync_seconds = 0.0
        self.steps_done = 0
        self.cursor = Cursor()

    def synced_sampler(self) -> Sampler:
        """With the weights as they are now, and with nothing else in hand."""
        self._collector.wait()
        if self._synced_step != self.steps_done:
            started, only_trained = time.perf_counter(), self.policy.adapter is not None
            dtype = None if only_trained else self.policy.network.compute_dtype
            with self.whole_policy(only_trained, dtype) if self.setup.servers else nullcontext(self.policy) as policy:
                self._sampler.sync(policy)
            self._synced_step, self._sync_seconds = self.steps_done, time.perf_counter() - started
        return self._sampler

    def collect(self) -> Collected:
        return self._collector.collect(self.synced_sampler(), self.steps_done + 1, self.cursor)

    def advantages(self, collected: Collected) -> list[Rollout]:
        recipe, plan = self.setup.recipe, self.setup.plan
        return estimate_advantages(
            collected.kept, recipe.algorithm, recipe.sampling.max_new_tokens, plan.overlong_buffer_tokens
        )

    def conclude(self, collected: Collected, rollouts: Sequence[Rollout], learned: Learned) -> Stepped:
        self.steps_done, self.cursor = self.steps_done + 1, collected.cursor
        epoch = (self.cursor.drawn - len(self.cursor.waiting)) / self.setup.plan.tasks
        metrics = {"step": self.steps_done, "epoch": epoch} | sampling_metrics(collected) | asdict(learned)
        if self.setup.servers:
            metrics |= {"stale_steps": int(collected.was_ahead), "sync_seconds": self._sync_seconds}
        else:
            del metrics["logprob_gap_mean"]
        return Stepped(metrics, rollouts)

    @property
    def can_save(self) -> bool:
        return True

    def check_folder(self, path: Path) -> None:  # noqa: B027 - most trainers can save anywhere
        """Refuse a run folder in which a checkpoint could not be made."""

    def whole_policy(self, only_trained: bool, dtype: torch.dtype | None = None) -> AbstractContextManager[Policy]:
        """One whose weights this process holds. The arguments say what would be enough, if they must be fetched."""
        return nullcontext(self.policy)

    def restore_weights(self, checkpoint: Path) -> None:
        restore_weights(self.policy, checkpoint, self.setup.recipe.model.trust_remote_code)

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
    def __init__(self, setup: Setup, policy: Policy, notify: Notify, updater: LocalUpdater | None = None) -> None:
        super().__init__(setup, policy, notify)
        self.updater = updater or LocalUpdater(policy, setup.recipe, Passes(policy, setup.recipe, notify))
        self.learner = Learner(self.updater, setup.recipe, setup.plan, notify)

    def collect(self) -> Collected:
        network, memory = self.policy.network, self.setup.recipe.memory
        # Only a first update can use the sampler's products, and whoever sets a memory size has none to spare.
        is_roomy = memory.update_micro_batch == memory.sampling_batch == "auto" and not memory.gradient_checkpointing
        replays = is_roomy and self.setup.plan.updates_per_step == 1
        with network.replay.recording(Estimator(network, shares_prefix=True).replay_tokens() if replays else 0):
            return super().collect()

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
            save(self.updater.optimizer.state(), checkpoint_id=checkpoint / OPTIMIZER_FOLDER, no_dist=True)

    def restore_optimizer(self, checkpoint: Path, counters: Counters) -> None:
        with _single_process():
            load(self.updater.optimizer.state(), checkpoint_id=checkpoint / OPTIMIZER_FOLDER, no_dist=True)
        self.learner.counters = counters


def first_turn(collected: Collected) -> Turn | None:
    return next((turn for group in collected.sampled for episode in group.episodes for turn in episode.turns), None)


@contextmanager
def _single_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
        yield
