"""The events of a run. The terminal display and the trackers are callbacks like any of the user's."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyrl.core.episodes import Group, Prompt, Task
from steadyrl.core.errors import InputError, StopTraining, did_you_mean
from steadyrl.core.findings import Finding
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe, Run
from steadyrl.core.results import Evaluation, Example, RunResult
from steadyrl.core.text import excerpt

Metrics = Mapping[str, float | None]


@dataclass(frozen=True)
class ModelPlan:
    """The part of the plan that takes the model's config and tokenizer, though not its weights."""

    device: str
    dtype: str
    plain_reason: str | None
    first_prompt: Prompt
    sees_images: bool = False


@dataclass(frozen=True)
class TrainedWeights:
    count: int
    total: int
    adapted: tuple[str, ...]  # the kinds of module that have an adapter, or that it trains whole


def shown_examples(step: int, groups: Sequence[Group], run: Run) -> list[Example]:
    """The best and the worst rollout of each group in turn, at the first step and every `run.show_every` steps."""
    if step > 1 and step % run.show_every:
        return []
    examples = []
    for group in groups[: run.shown_completions]:
        ranked = sorted(group.episodes, key=lambda episode: -math.inf if episode.reward is None else episode.reward)
        examples += [Example.of(group.task, episode) for episode in ranked[-1:] + ranked[:-1][:1]]
    return examples[: run.shown_completions]


class Callback:
    """Subclass this and override the events that you want. An exception in one ends the run, after a checkpoint."""

    def on_plan(self, recipe: Recipe, plan: Plan) -> None:
        """The recipe, data and rewards have been checked."""

    def on_model_plan(self, model_plan: ModelPlan) -> None:
        """The weights are about to load."""

    def on_model_loaded(self, model: Any, tokenizer: Any) -> None:
        """`model` is the transformers model that is being trained, with any adapter set into it."""

    def on_weights_counted(self, trained: TrainedWeights) -> None:
        """Says which of the loaded weights are trained."""

    def on_start(self, folder: Path, steps_done: int) -> None:
        """Training is about to begin, or to resume after `steps_done` steps."""

    def on_warm_start_step(self, step: int, metrics: Metrics) -> None:
        """`metrics` is the step's line in warm_start.jsonl."""

    def on_before_collect(self, step: int, task: Task) -> None:
        """This task's group is about to be sampled. It comes for all groups of a round before any of them starts."""

    def on_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        """A step's groups are scored, and not yet learned from. Those that dynamic sampling drops are included."""

    def on_step(self, step: int, metrics: Metrics) -> None:
        """`metrics` is the step's line in metrics.jsonl."""

    def on_evaluation(self, evaluation: Evaluation) -> None:
        """The held-out tasks have been scored."""

    def on_checkpoint(self, step: int, path: Path) -> None:
        """A checkpoint is whole on disk. One from the warm start has the step 0."""

    def on_finding(self, finding: Finding) -> None:
        """Something deserves attention, and the run goes on."""

    def on_end(self, result: RunResult | None) -> None:
        """Always the last event. `result` is None if the run failed or was stopped."""


class Callbacks:
    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._callbacks, self.stop_requested = list(callbacks), False
        for callback in self._callbacks:
            if not isinstance(callback, Callback):
                raise InputError(
                    f"{excerpt(callback)} is not a callback. Pass an instance of a steadyrl.Callback subclass."
                )

        events = [name for name in vars(Callback) if name.startswith("on_")]
        for callback in self._callbacks:
            for name in (name for name in dir(callback) if name.startswith("on_") and name not in events):
                message = f"{type(callback).__name__}.{name} is none of steadyrl's events, and is never called."
                self.notify(Finding("unknown-event", "warning", message, did_you_mean(name, events)))

    def announce_group(self, step: int, task: Task) -> None:
        self.tell(lambda callback: callback.on_before_collect(step, task))

    def add(self, callback: Callback) -> None:
        self._callbacks.append(callback)

    def tell(self, event: Callable[[Callback], None]) -> None:
        for callback in self._callbacks:
            try:
                event(callback)
            except StopTraining:
                self.stop_requested = True

    def notify(self, finding: Finding) -> None:
        self.tell(lambda callback: callback.on_finding(finding))
