"""The training loop, for one device or many."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor

from steadyrl.backends.local import LocalBackend
from steadyrl.core.results import RunResult
from steadyrl.training.run import TrainingRun

if TYPE_CHECKING:
    from steadyrl.backends.trl.backend import TrlBackend


def train(run: TrainingRun, backend: LocalBackend) -> RunResult:
    with run.guarded():
        for phase in run.phases():  # any warm start, and then RL
            phase.evaluate_and_save()
            while not phase.is_complete:
                batch = phase.next_batch()
                update = backend.learn(batch.samples)
                phase.log_step(batch, update)
                phase.evaluate_and_save()
    return run.finish()


def train_on_trl(run: TrainingRun, backend: "TrlBackend") -> RunResult:
    """TRL owns this loop. It draws one micro-batch's loss at a time, and the same parts run between its updates."""

    def micro_batch_losses() -> Iterator[Tensor]:
        while not run.is_complete:
            batch = run.next_batch()
            update = yield from backend.learn(batch.samples)
            run.log_step(batch, update)
            run.evaluate_and_save()

    with run.guarded():
        run.evaluate_and_save()
        backend.train(micro_batch_losses(), run.progress.steps_done)
    return run.finish()
