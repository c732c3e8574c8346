"""steadyrl's own learner, on one device."""

from pathlib import Path

from steadyrl.backends.backend import Backend, make_engine
from steadyrl.backends.config import BackendConfig
from steadyrl.backends.teacher import LocalTeacher
from steadyrl.learning.learner import UpdateMetrics, learn
from steadyrl.learning.optimizer import ClippedAdamW
from steadyrl.learning.samples import SampleBatch
from steadyrl.learning.updater import LocalUpdater
from steadyrl.model.policy import Policy

OPTIMIZER_FOLDER = "optimizer"


class LocalBackend(Backend):
    def __init__(self, config: BackendConfig, policy: Policy) -> None:
        info = config.teacher_info
        teacher = LocalTeacher(config.recipe, info, [policy.network], config.notify) if info else None
        super().__init__(config, policy, make_engine(config, policy), teacher)
        self.updater = self._own_updater = LocalUpdater(policy, config.recipe, config.notify)

    @property
    def optimizer(self) -> ClippedAdamW:
        return self._own_updater.optimizer

    def learn(self, batch: SampleBatch) -> UpdateMetrics:
        return learn(batch, self.updater, self.updates)

    def save_optimizer(self, checkpoint: Path) -> None:
        self.optimizer.save(checkpoint / OPTIMIZER_FOLDER)

    def restore_optimizer(self, checkpoint: Path) -> None:
        self.optimizer.load(checkpoint / OPTIMIZER_FOLDER)
