"""Mirrors a run's metrics to TensorBoard, Weights & Biases or MLflow. A tracker that fails never ends the run."""

import importlib.util
import os
import re
import textwrap
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from steadyrl.core.episodes import Group
from steadyrl.core.errors import InputError, first_line
from steadyrl.core.fields import flatten
from steadyrl.core.files import write_atomically
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Recipe, Run
from steadyrl.core.results import Evaluation, Example, RunResult
from steadyrl.core.text import without_secrets
from steadyrl.training.callbacks import Callback, Metrics, shown_examples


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
    def _show(self, step: int, examples: list[Example]) -> None: ...

    @abstractmethod
    def _finish(self, succeeded: bool) -> None: ...

    def on_start(self, folder: Path, steps_done: int) -> None:
        with self._guarded():
            self._start(folder, steps_done)
            self._open = True

    def on_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        examples = shown_examples(step, groups, self._recipe.run)
        if self._open and examples:
            with self._guarded():
                self._show(step, examples)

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

    def _project(self, variable: str) -> str:
        """The tracker's own variable counts unless the recipe names another project than the default."""
        project = self._recipe.run.project
        return os.environ.get(variable) or project if project == Run().project else project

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

    def _show(self, step: int, examples: list[Example]) -> None:
        # Indented, since TensorBoard reads Markdown and would take the model's tags for HTML.
        blocks = (
            f"reward {one.reward}\n\n" + textwrap.indent(f"{one.prompt}\n\n{one.completion}", "    ")
            for one in examples
        )
        self._writer.add_text("completions", "\n\n".join(blocks), step)

    def _finish(self, succeeded: bool) -> None:
        self._writer.close()


class WeightsAndBiases(Tracker):
    name = "wandb"

    def _start(self, folder: Path, steps_done: int) -> None:
        import wandb

        self._run: Any = wandb.run
        self._is_ours = self._run is None  # a run that the user has started is logged to, and left open
        self._defined: set[str] = set()
        if self._is_ours:
            run_id = self._run_id(folder, lambda: os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
            name = os.environ.get("WANDB_NAME") or folder.name
            self._run = wandb.init(
                project=self._project("WANDB_PROJECT"), name=name, id=run_id, resume="allow", dir=folder
            )
        self._run.config.update(self._settings, allow_val_change=True)

    def _log(self, step: int, values: Mapping[str, Any]) -> None:
        for name in values.keys() - self._defined:
            self._run.define_metric(name, step_metric="step")  # its own counter cannot go back after a resume
        self._defined.update(values)
        self._run.log({"step": step, **values})

    def _show(self, step: int, examples: list[Example]) -> None:
        import wandb

        table = wandb.Table(["prompt", "completion", "reward"], [list(astuple(example)) for example in examples])
        self._log(step, {"completions": table})

    def _finish(self, succeeded: bool) -> None:
        if self._is_ours:
            self._run.finish(exit_code=0 if succeeded else 1)


class MLflow(Tracker):
    name = "mlflow"

    def _start(self, folder: Path, steps_done: int) -> None:
        import mlflow

        self._client: Any = mlflow.MlflowClient()
        active = mlflow.active_run()
        self._is_ours = active is None  # as for W&B
        self._id = active.info.run_id if active else self._run_id(folder, lambda: self._create(folder.name))
        self._client.update_run(self._id, status="RUNNING")

    def _create(self, name: str) -> str:
        from mlflow.entities import Param

        client, project = self._client, self._project("MLFLOW_EXPERIMENT_NAME")
        found = client.get_experiment_by_name(project)
        run = client.create_run(found.experiment_id if found else client.create_experiment(project), run_name=name)
        params = {_mlflow_name(key): str(value)[:500] for key, value in self._settings.items()}
        client.log_batch(run.info.run_id, params=[Param(*pair) for pair in params.items()])
        return str(run.info.run_id)

    def _log(self, step: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now_ms = int(time.time() * 1000)
        metrics = [Metric(_mlflow_name(name), value, now_ms, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def _show(self, step: int, examples: list[Example]) -> None:
        self._client.log_dict(self._id, {"examples": list(map(asdict, examples))}, f"completions/step-{step:06d}.json")

    def _finish(self, succeeded: bool) -> None:
        if self._is_ours:
            self._client.set_terminated(self._id, "FINISHED" if succeeded else "FAILED")


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole batch for one name that is not a plain relative path."""
    parts = re.sub(r"[^\w\-. /]", "_", name.replace("@", "_at_"))[:250].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def make_trackers(recipe: Recipe, notify: Notify) -> list[Tracker]:
    wanted = [kind for kind in (TensorBoard, WeightsAndBiases, MLflow) if kind.name in recipe.run.trackers]
    for kind in wanted:
        spec = importlib.util.find_spec(kind.name)
        if spec is None or spec.origin is None:  # a folder of logs by that name has no origin
            raise InputError(f"run.trackers has {kind.name}, which is not installed. Run `pip install {kind.name}`.")
    return [kind(recipe, notify) for kind in wanted]
