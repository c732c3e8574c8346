"""The training loop, with its logs, evaluations and checkpoints."""

import shlex
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Literal

from steadyrl.audit.logs.run import Symptom
from steadyrl.core.episodes import Group
from steadyrl.core.errors import DivergedError, Interrupted, RunError, SteadyError
from steadyrl.core.findings import Finding
from steadyrl.core.results import Evaluation, RunResult
from steadyrl.core.run_folder import RunFolder
from steadyrl.core.signals import StopRequest
from steadyrl.learning.advantages import Rollout
from steadyrl.learning.learner import Counters
from steadyrl.training.callbacks import Callback, Callbacks
from steadyrl.training.checkpoints import checkpoint_path, prune, save_checkpoint, save_final, saved_steps
from steadyrl.training.collection import Collected
from steadyrl.training.evaluation import evaluate_policy
from steadyrl.training.provenance import evaluation_basis
from steadyrl.training.records import episode_records, logged_images
from steadyrl.training.trainer import BaseTrainer, Stepped
from steadyrl.training.watch import Watch


class Loop(Callback):
    def __init__(self, trainer: BaseTrainer, folder: RunFolder, callbacks: Callbacks, resume_options: str) -> None:
        self._trainer, self._folder, self._callbacks = trainer, folder, callbacks
        self._recipe, self._plan = trainer.setup.recipe, trainer.setup.plan
        self._stop, self._resume_options = StopRequest(), resume_options
        # After a resume with other held-out tasks or settings, the earlier scores are no longer comparable.
        self._basis = evaluation_basis(trainer.setup)
        records = (record for record in folder.read("evaluations") if record.pop("basis") == self._basis)
        self._evaluations = [Evaluation.from_record(record) for record in records]
        self._step_in_hand = self._saved_step = trainer.steps_done
        self._logged_state: tuple[int, Counters] | None = self._state()  # None once there is nothing fit to save
        self._started = self._sampling_seconds = 0.0
        self._watch = Watch(trainer.setup.recipe.model.dtype)
        for metrics in folder.read("metrics"):
            self._watch.add_metrics(metrics)
        for evaluation in self._evaluations:
            self._watch.add_evaluation(evaluation)
        self._watch.news(trainer.steps_done)  # told before the resume
        callbacks.add(self)

    def run(self) -> RunResult:
        trainer = self._trainer
        with self._stop.listening():
            try:
                self._callbacks.tell(lambda callback: callback.on_start(self._folder.path, trainer.steps_done))
                self._evaluate_and_save()
                trainer.run(self)
            except Interrupted as stop:
                raise Interrupted(stop.signal_number, f"Stopped. {self._rescue()}") from None
            except SteadyError as error:
                if isinstance(error, DivergedError):
                    self._logged_state = None
                    with suppress(RunError):
                        self.on_finding(Finding("diverged", "error", str(error)))
                raise RunError(f"{error}\n{self._rescue()}") from error
            except (Exception, SystemExit) as error:
                error.add_note(self._rescue())
                raise
            if all(line.get("endings/env_failed") == line["rollouts"] for line in self._folder.read("metrics")):
                raise RunError("The environment failed in every episode, so nothing was learned. Mend it.")
            save_final(trainer, self._folder.final)
        return self._result()

    def _state(self) -> tuple[int, Counters]:
        """Differs from the logged state only while a step's updates are partly made, or made and not yet logged."""
        return self._trainer.steps_done, self._trainer.counters

    def begin_step(self) -> Collected:
        step = self._step_in_hand = self._trainer.steps_done + 1
        self._started = time.perf_counter()
        with self._stop.stoppable():
            collected = self._trainer.collect()
        self._sampling_seconds = time.perf_counter() - self._started
        self._callbacks.tell(lambda callback: callback.on_rollouts(step, collected.sampled))
        return collected

    def end_step(self, collected: Collected, stepped: Stepped) -> None:
        step = self._trainer.steps_done
        metrics = stepped.metrics | {
            "sampling_seconds": self._sampling_seconds,
            "step_seconds": time.perf_counter() - self._started,
        }
        self._write_episodes("step", collected.sampled, stepped.rollouts)
        self._folder.append("metrics", metrics)
        self._logged_state = self._state()
        self._watch.add_metrics(metrics)
        self._callbacks.tell(lambda callback: callback.on_step(step, metrics))
        self._evaluate_and_save()

    def _write_episodes(
        self, kind: Literal["step", "eval"], groups: Sequence[Group], rollouts: Sequence[Rollout]
    ) -> None:
        step, settings = self._trainer.steps_done, self._recipe.run
        logged = groups[: settings.logged_groups_per_step]
        self._folder.write_episodes(kind, step, episode_records(step, logged, rollouts))
        self._folder.write_images(logged_images(logged[: settings.image_groups_per_step]))

    def _evaluate_and_save(self) -> None:
        """Does whatever is due at this step and not yet done, so that a resumed run can pick up here."""
        step, settings, save_every = self._trainer.steps_done, self._recipe.eval, self._recipe.run.save_every
        last = step == self._plan.steps
        due = settings.at_start if step == 0 else last or (settings.every > 0 and step % settings.every == 0)
        tasks = self._trainer.setup.eval_tasks
        if tasks is not None and due and not (self._evaluations and self._evaluations[-1].step == step):
            with self._stop.stoppable():
                evaluation, groups = evaluate_policy(self._trainer.setup, self._trainer.synced_sampler(), tasks, step)
            self._write_episodes("eval", groups, ())
            self._folder.append("evaluations", asdict(evaluation) | {"basis": self._basis})
            self._evaluations.append(evaluation)
            self._watch.add_evaluation(evaluation)
            self._callbacks.tell(lambda callback: callback.on_evaluation(evaluation))
        news = self._watch.news(step)
        if last or step in (self._saved_step, self._best_step()) or (save_every and step % save_every == 0):
            self._save()
        if news:
            self._sound_the_alarm(news, may_stop=not last)

    def _sound_the_alarm(self, news: Sequence[Symptom], may_stop: bool) -> None:
        kept = self._mark_sound_checkpoint()
        for symptom in news:
            self._callbacks.notify(Finding(symptom.rule, "warning", symptom.message, symptom.fix))
        if kept is not None:
            message = f"The checkpoint of step {kept} is from before the onset, and is kept."
            fix = f"To go on from there, start a run with model.{'adapter' if self._recipe.model.lora else 'name'}="
            self._callbacks.notify(Finding("checkpoint-kept", "note", message, f"{fix}{self._folder.before_onset}"))
        stop_on = self._recipe.run.stop_on
        if may_stop and any(stop_on == "warning" or (stop_on == "failed" and one.severity == "error") for one in news):
            raise RunError(
                f"The run stops for {news[0].rule} from step {news[0].step}, since run.stop_on is {stop_on}."
            )

    def _mark_sound_checkpoint(self) -> int | None:
        if (step := self._watch.sound_step(saved_steps(self._folder))) is not None:
            self._folder.mark(self._folder.before_onset, checkpoint_path(self._folder, step))
        return step

    def _best_step(self) -> int | None:
        scored = [(one.reward, -one.step) for one in self._evaluations if one.step and one.reward is not None]
        return -max(scored)[1] if scored else None

    def _save(self) -> None:
        step, best = self._trainer.steps_done, self._best_step()
        path = checkpoint_path(self._folder, step)
        is_new = step > self._saved_step
        if is_new:
            self._logged_state = None  # if this save fails, a second attempt would fail too
            self._folder.sync_logs()  # a checkpoint must never be ahead of the logs, even after a power cut
            save_checkpoint(self._trainer, path)
            self._saved_step, self._logged_state = step, self._state()
        if best is not None:
            self._folder.mark(self._folder.best, checkpoint_path(self._folder, best))
        self._mark_sound_checkpoint()
        kept = self._watch.steps_to_keep(saved_steps(self._folder), is_over=step == self._plan.steps)
        prune(self._folder, self._recipe.run.keep_last, kept)
        if is_new:
            self._callbacks.tell(lambda callback: callback.on_checkpoint(step, path))

    def _rescue(self) -> str:
        """Save the last whole step if that is still possible, and say how to go on."""
        problem = ""
        if self._state() == self._logged_state and self._trainer.can_save:
            try:
                self._save()
            except RunError as error:
                problem = f"{error}\n"
        saved = f"Step {self._saved_step} is saved" if self._saved_step else "No step is saved yet"
        command = f"steadyrl train {shlex.quote(str(self._folder.path))} --resume{self._resume_options}"
        return f"{problem}{saved}. Continue with: {command}"

    def on_finding(self, finding: Finding) -> None:
        self._folder.append("findings", {"step": self._step_in_hand, **asdict(finding)})

    def _result(self) -> RunResult:
        was_told = any(symptom.rule == "zero-gradient" for symptom in self._watch.examination.symptoms)
        if not was_told and not any(metrics["grad_norm"] for metrics in self._folder.read("metrics")):
            message = "No step had a gradient, so the model learned nothing."
            fix = "A group's rewards must differ. Read the episodes, and check the reward and sampling.max_new_tokens."
            self._callbacks.notify(Finding("no-signal", "warning", message, fix))
        last_metrics = next(iter(deque(self._folder.read("metrics"), maxlen=1)), {})
        return RunResult(
            self._folder.path, self._folder.final, self._plan.steps, last_metrics, tuple(self._evaluations)
        )
