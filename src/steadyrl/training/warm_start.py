"""The steps before RL, whose samples are demonstrations with an advantage of 1 for every token of their replies."""

import time
from dataclasses import dataclass

from steadyrl.audit.logs.detectors.warm_start import examine_warm_start
from steadyrl.backends.backend import Backend
from steadyrl.core.findings import Finding
from steadyrl.core.plan import as_warm_start
from steadyrl.core.run_folder import RunFolder
from steadyrl.core.seeds import derive_seed
from steadyrl.core.signals import StopRequest
from steadyrl.learning.learner import Counters, UpdateMetrics
from steadyrl.learning.samples import SampleBatch, make_samples
from steadyrl.rollout.demonstrations import DemonstrationPlayer
from steadyrl.tasks.demonstrations import Demonstration
from steadyrl.tasks.order import Cursor, TaskOrder
from steadyrl.training.callbacks import Callbacks
from steadyrl.training.checkpoints import Checkpoints, Progress
from steadyrl.training.setup import Setup


@dataclass(frozen=True)
class DemonstrationBatch:
    samples: SampleBatch
    cursor: Cursor  # after this step


class DemonstrationSource:
    def __init__(self, setup: Setup) -> None:
        assert setup.demonstrations is not None and setup.plan.warm_start
        self._rows, self._per_step = setup.demonstrations, setup.plan.warm_start.demonstrations_per_step
        self._player = DemonstrationPlayer(setup.tools)
        seed = derive_seed(setup.recipe.run.seed, "warm-start")
        self._order = TaskOrder(len(self._rows), setup.recipe.data.shuffle, seed)

    def next(self, cursor: Cursor) -> DemonstrationBatch:
        positions, cursor = self._order.take(cursor, self._per_step)
        played = [self._player.turns(Demonstration.of(self._rows[position])) for position in positions]
        played.sort(key=lambda turns: turns[0].prompt.ids)  # equal prompts meet, and are computed once
        rollouts = [
            make_samples(number, turns, [1.0] * sum(len(turn.sampled_ids) for turn in turns))
            for number, turns in enumerate(played)
        ]
        return DemonstrationBatch(SampleBatch(rollouts), cursor)


class WarmStartPhase:
    def __init__(
        self, setup: Setup, backend: Backend, folder: RunFolder, callbacks: Callbacks, stop: StopRequest
    ) -> None:
        """Goes on from its last checkpoint, if it has one."""
        assert setup.plan.warm_start
        self._plan, self._save_every = setup.plan.warm_start, setup.recipe.run.save_every
        self._backend, self._folder, self._callbacks, self._stop = backend, folder, callbacks, stop
        self._source, self._checkpoints = DemonstrationSource(setup), Checkpoints(folder, backend, "warm-start")
        backend.start_phase(*as_warm_start(setup.recipe, setup.plan))
        self.progress = self._checkpoints.restore_last()
        self.saved_step = self.progress.steps_done
        self._logged_counters: Counters | None = backend.updates.counters  # as in TrainingRun
        self._started = 0.0

    @property
    def has_all_steps(self) -> bool:
        return self.progress.steps_done >= self._plan.steps

    @property
    def is_complete(self) -> bool:
        return self.has_all_steps or self._callbacks.stop_requested

    def next_batch(self) -> DemonstrationBatch:
        self._started = time.perf_counter()
        if self._backend.config.vllm:
            self._backend.config.vllm.sleep()
        with self._stop.stoppable():
            return self._source.next(self.progress.cursor)

    def log_step(self, batch: DemonstrationBatch, update: UpdateMetrics) -> None:
        step, self._logged_counters = self.progress.steps_done + 1, None
        self.progress = Progress(step, batch.cursor)
        metrics = {
            "step": step,
            "epoch": (batch.cursor.drawn - len(batch.cursor.waiting)) / self._plan.demonstrations,
            "demonstrations": len(batch.samples.rollouts),
            "tokens": sum(len(sample.advantages) for samples in batch.samples.rollouts for sample in samples),
            **{name: getattr(update, name) for name in ("loss", "grad_norm", "lr", "nonfinite_updates")},
            "step_seconds": time.perf_counter() - self._started,
        }
        self._folder.append("warm_start", metrics)
        self._logged_counters = self._backend.updates.counters
        self._callbacks.tell(lambda callback: callback.on_warm_start_step(step, metrics))

    def evaluate_and_save(self) -> None:
        """The held-out tasks wait for the end of the warm start, which is RL's step 0."""
        self._callbacks.stop_requested |= self._folder.take_stop_file()
        if self.is_complete or (self._save_every > 0 and self.progress.steps_done % self._save_every == 0):
            self.save()
        symptom = examine_warm_start(self._folder.read("warm_start")) if self.has_all_steps else None
        if symptom and symptom.severity == "warning":
            self._callbacks.notify(Finding(symptom.rule, "warning", symptom.message, symptom.fix))

    def save(self) -> None:
        """Only the last checkpoint is kept. It does nothing while an update is partly made."""
        step = self.progress.steps_done
        if step == self.saved_step or self._backend.updates.counters != self._logged_counters:
            return
        self._logged_counters = None  # if this save fails, a second attempt would fail too
        self._folder.sync_logs()
        self._checkpoints.save(self.progress)
        self.saved_step, self._logged_counters = step, self._backend.updates.counters
        self._checkpoints.keep_only_last()
        self._callbacks.tell(lambda callback: callback.on_checkpoint(0, self._folder.checkpoint(step, "warm-start")))
