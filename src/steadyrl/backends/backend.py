"""What the loop asks of whatever holds the models."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from steadyrl.backends.config import BackendConfig
from steadyrl.backends.teacher import ServedTeacher, TeacherModel
from steadyrl.core.episodes import Turn
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe
from steadyrl.inference.engine import AsyncEngine, Engine
from steadyrl.inference.local import LocalCore
from steadyrl.inference.token_sampler import TokenSampler
from steadyrl.learning.learner import UpdateCounter
from steadyrl.learning.samples import make_samples
from steadyrl.learning.updater import Updater
from steadyrl.model.policy import Policy
from steadyrl.model.weights import restore_weights


def make_engine(config: BackendConfig, policy: Policy) -> Engine:
    sampler = TokenSampler(config.chat.stop_ids, config.grammar, config.chat.replies.spell)
    return config.vllm or AsyncEngine(LocalCore(policy, config.recipe, sampler, config.notify))


class Backend(ABC):
    updater: Updater  # TRL's backend has none, and takes no vLLM, warm start or teacher

    def __init__(
        self, config: BackendConfig, policy: Policy, engine: Engine, teacher: TeacherModel | None = None
    ) -> None:
        self.config, self.policy, self.engine = config, policy, engine
        self.teacher = ServedTeacher(config.teacher_server) if config.teacher_server else teacher
        self.updates = UpdateCounter(config.recipe, config.plan, policy.network.compute_dtype, config.notify)
        self.publish_seconds = 0.0
        self._published_step: int | None = None

    def start_phase(self, recipe: Recipe, plan: Plan) -> None:
        """Learn as a new run would that starts from the weights as they are now."""
        self.updater.start_phase(recipe)
        self.updates = UpdateCounter(recipe, plan, self.policy.network.compute_dtype, self.config.notify)

    def publish(self, steps_done: int) -> None:
        """Give the engine the weights as they are now. A local engine reads the learner's own, and needs nothing."""
        vllm = self.config.vllm
        if vllm is None:
            return
        started = time.perf_counter()
        vllm.wake()
        if self._published_step != steps_done:
            dtype = None if self.policy.adapter else self.policy.network.compute_dtype
            with self.whole_policy(self.policy.saves_only_trained, dtype) as policy:
                vllm.publish(policy)
            vllm.prove_weights(self.score)
            self._published_step, self.publish_seconds = steps_done, time.perf_counter() - started

    def score(self, turns: Sequence[Turn]) -> list[float]:
        """The learner's log-prob of each sampled token."""
        samples = [one for at, turn in enumerate(turns) for one in make_samples(at, [turn], [0.0] * len(turn.logprobs))]
        logprobs = self.updater.logprobs(samples)
        return [value for sample in samples for value in logprobs[sample.key].tolist()]

    @property
    def can_save(self) -> bool:
        return True

    def check_folder(self, path: Path) -> None:  # noqa: B027 - most backends can save anywhere
        """Refuse a run folder in which a checkpoint could not be made."""

    def whole_policy(self, only_trained: bool, dtype: torch.dtype | None = None) -> AbstractContextManager[Policy]:
        """One whose weights this process holds. The arguments say what would be enough, if they must be fetched."""
        return nullcontext(self.policy)

    def restore_weights(self, checkpoint: Path) -> None:
        restore_weights(self.policy, checkpoint, self.config.recipe.model.trust_remote_code)

    @abstractmethod
    def save_optimizer(self, checkpoint: Path) -> None: ...

    @abstractmethod
    def restore_optimizer(self, checkpoint: Path) -> None: ...
