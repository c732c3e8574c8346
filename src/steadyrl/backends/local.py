"""steadyrl's own learner, on one device."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from steadyrl.backends.backend import Backend, BackendConfig
from steadyrl.learning.learner import Counters, Learner, UpdateMetrics
from steadyrl.learning.micro_batches import MicroBatchRunner
from steadyrl.learning.samples import SampleBatch
from steadyrl.learning.updater import LocalUpdater
from steadyrl.model.policy import Policy

OPTIMIZER_FOLDER = "optimizer"


class LocalBackend(Backend):
    def __init__(self, config: BackendConfig, policy: Policy) -> None:
        super().__init__(config, policy, config.make_engine(policy))
        updater = LocalUpdater(policy, config.recipe, MicroBatchRunner(policy, config.recipe, config.notify))
        self.optimizer = updater.optimizer
        self.learner = Learner(updater, config.recipe, config.plan, config.notify)

    def learn(self, batch: SampleBatch) -> UpdateMetrics:
        return self.learner.learn(batch)

    @property
    def counters(self) -> Counters:
        return self.learner.counters

    def save_optimizer(self, checkpoint: Path) -> None:
        with _single_process():
            save(self.optimizer.state(), checkpoint_id=checkpoint / OPTIMIZER_FOLDER, no_dist=True)

    def restore_optimizer(self, checkpoint: Path, counters: Counters) -> None:
        with _single_process():
            load(self.optimizer.state(), checkpoint_id=checkpoint / OPTIMIZER_FOLDER, no_dist=True)
        self.learner.counters = counters


@contextmanager
def _single_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
        yield
