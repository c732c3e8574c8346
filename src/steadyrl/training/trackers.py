"""Mirrors a run's metrics to TensorBoard, Weights & Biases or MLflow. A tracker that fails never ends the run."""

import importlib.util
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError, first_line
from steadyrl.core.fields import flatten
from steadyrl.core.files import write_atomically
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Recipe
from steadyrl.core.results import Evaluation, RunResult
from steadyrl.core.text import without_secrets
from steadyrl.training.callbacks import Callback, Metrics


class Tracker(Callback, ABC):
    name: str

    def __init__(self, recipe: Recipe, notify: Notify) -> None:
        self._recipe, self._notify = recipe, notify
        self._settings = flatten(recipe.model_dump(mode="json"))
        self._open = False

    @abstractmethod
    def _start(self, folder: Path, steps_done: int) -> None: ...

    @abstractmethod
    def _log(self, step: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def _finish(self, succeeded: bool) -> None: ...

    def on_start(self, folder: Path, steps_done: int) -> None:
        with self._guarded():
            self._start(folder, steps_done)
            self._open = True

    def on_step(self, step: int, metrics: Metrics) -> None:
        self._send(step, {name: value for name, value in metrics.items() if name != "step"})

    def on_evaluation(self, evaluation: Evaluation) -> None:
        values = {"reward": evaluation.reward, "standard_error": evaluation.standard_error}
        values |= {"truncated_share": evaluation.truncated_share}
        values |= {f"pass_at_{k}": share for k, share in evaluation.pass_at.items()}
        values |= {f"rewards/{name}": value for name, value in evaluation.rewards.items()}
        self._send(evaluation.step or 0, {f"eval/{name}": value for name, value in values.items()})

    def on_end(self, result: RunResult | None) -> None:
        if self._open:
            with self._guarded():
                self._finish(result is not None)

    def _send(self, step: int, values: Mapping[str, float | None]) -> None:
        if self._open:
            with self._guarded():
                self._log(step, {name: value for name, value in values.items() if value is not None})

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = without_secrets(f"The {self.name} tracker failed: {first_line(error)}")
            self._notify(Finding("tracker-failed", "warning", message, "The run goes on; metrics.jsonl is complete."))

    def _run_id(self, folder: Path, create: Callable[[], str]) -> str:
        """Kept in the run folder, so that a resumed run continues the same tracked one."""
        path = folder / f"{self.name}-id.txt"
        if not path.exists():
            write_atomically(path, create())
        return path.read_text().strip()


class TensorBoard(Tracker):
    name = "tensorboard"

    def _start(self, folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1 if steps_done else 0)

    def _log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def _finish(self, succeeded: bool) -> None:
        self._writer.close()


class WeightsAndBiases(Tracker):
    name = "wandb"

    def _start(self, folder: Path, steps_done: int) -> None:
        import wandb

        run_id = self._run_id(folder, lambda: uuid.uuid4().hex[:12])
        project = self._recipe.run.project
        self._run = wandb.init(project=project, name=folder.name, id=run_id, resume="allow", dir=folder)
        self._run.config.update(self._settings, allow_val_change=True)  # type: ignore[no-untyped-call]
        self._run.define_metric("*", step_metric="step")  # its own counter cannot go back after a resume

    def _log(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step, **values})

    def _finish(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)


class MLflow(Tracker):
    name = "mlflow"

    def _start(self, folder: Path, steps_done: int) -> None:
        from mlflow import MlflowClient

        self._client: Any = MlflowClient()
        self._id = self._run_id(folder, lambda: self._create(folder.name))
        self._client.update_run(self._id, status="RUNNING")

    def _create(self, name: str) -> str:
        from mlflow.entities import Param

        client, project = self._client, self._recipe.run.project
        found = client.get_experiment_by_name(project)
        run = client.create_run(found.experiment_id if found else client.create_experiment(project), run_name=name)
        client.log_batch(
            run.info.run_id, params=[Param(key, str(value)[:500]) for key, value in self._settings.items()]
        )
        return str(run.info.run_id)

    def _log(self, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now_ms = int(time.time() * 1000)
        self._client.log_batch(self._id, metrics=[Metric(name, value, now_ms, step) for name, value in values.items()])

    def _finish(self, succeeded: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if succeeded else "FAILED")


def make_trackers(recipe: Recipe, notify: Notify) -> list[Tracker]:
    wanted = [kind for kind in (TensorBoard, WeightsAndBiases, MLflow) if kind.name in recipe.run.trackers]
    for kind in wanted:
        spec = importlib.util.find_spec(kind.name)
        if spec is None or spec.origin is None:  # a folder of logs by that name has no origin
            raise InputError(f"run.trackers has {kind.name}, which is not installed. Run `pip install {kind.name}`.")
    return [kind(recipe, notify) for kind in wanted]
