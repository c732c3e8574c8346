"""One step of training, in two halves: collecting, which changes nothing, and learning."""

from dataclasses import asdict, dataclass

from steadyrl.core.findings import Notify
from steadyrl.learning.advantages import Rollout, estimate_advantages
from steadyrl.learning.learner import Learner
from steadyrl.model.policy import Policy
from steadyrl.sampling.local import LocalSampler
from steadyrl.tasks.order import Cursor
from steadyrl.training.collection import Collected, Collector
from steadyrl.training.records import sampling_metrics
from steadyrl.training.setup import Setup


@dataclass(frozen=True)
class Stepped:
    metrics: dict[str, float | None]
    rollouts: list[Rollout]


class Trainer:
    def __init__(self, setup: Setup, policy: Policy, notify: Notify) -> None:
        self.setup, self.policy = setup, policy
        self.sampler = LocalSampler(policy, setup.chat.stop_ids, setup.recipe.memory.sampling_batch, notify)
        self.learner = Learner(policy, setup.recipe, setup.plan, notify)
        self._collector = Collector(setup, self.sampler, notify)
        self.steps_done = 0
        self.cursor = Cursor()

    def collect(self) -> Collected:
        return self._collector.collect(self.steps_done + 1, self.cursor)

    def learn(self, collected: Collected) -> Stepped:
        recipe, plan = self.setup.recipe, self.setup.plan
        rollouts = estimate_advantages(
            collected.kept, recipe.algorithm, recipe.sampling.max_new_tokens, plan.overlong_buffer_tokens
        )
        learned = self.learner.learn(rollouts, witness=collected.sampled[0].episodes[0].turns[0])
        self.sampler.sync(self.policy)
        self.steps_done, self.cursor = self.steps_done + 1, collected.cursor
        progress = {"step": self.steps_done, "epoch": (self.cursor.drawn - len(self.cursor.waiting)) / plan.tasks}
        return Stepped(progress | sampling_metrics(collected) | asdict(learned), rollouts)
