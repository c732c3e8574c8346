"""The parts of a step that surround learning: sampling, logs, evaluations and checkpoints."""

import shlex
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any, Literal, Protocol, TypeVar

from steadyrl.audit.logs.detectors.advice import advice
from steadyrl.audit.logs.run import Symptom
from steadyrl.backends.backend import Backend
from steadyrl.core.episodes import Group
from steadyrl.core.errors import DivergedError, InputError, Interrupted, RunError, SteadyError
from steadyrl.core.files import remove_folder
from steadyrl.core.findings import Finding
from steadyrl.core.results import Evaluation, RunResult
from steadyrl.core.run_folder import RunFolder
from steadyrl.core.signals import StopRequest
from steadyrl.core.yaml_text import dump_yaml
from steadyrl.learning.advantages import Rollout
from steadyrl.learning.learner import Counters, UpdateMetrics
from steadyrl.model.policy import Policy
from steadyrl.model.quantization import weight_count
from steadyrl.training.callbacks import Callback, Callbacks, TrainedWeights
from steadyrl.training.checkpoints import Checkpoints, Progress
from steadyrl.training.evaluation import evaluate_policy
from steadyrl.training.monitor import RunMonitor
from steadyrl.training.provenance import evaluation_basis
from steadyrl.training.records import episode_records, logged_images, step_metrics
from steadyrl.training.setup import Setup
from steadyrl.training.sources import RolloutBatch, RolloutSource
from steadyrl.training.warm_start import WarmStartPhase

Batch = TypeVar("Batch")


class Phase(Protocol[Batch]):
    """A stretch of steps with one source of samples. A batch has them as `samples`."""

    @property
    def is_complete(self) -> bool: ...
    def next_batch(self) -> Batch: ...
    def log_step(self, batch: Batch, update: UpdateMetrics) -> None: ...
    def evaluate_and_save(self) -> None: ...


class TrainingRun(Callback):
    def __init__(
        self, setup: Setup, backend: Backend, folder: RunFolder, callbacks: Callbacks, description: dict[str, Any]
    ) -> None:
        """Claims the folder, and goes on from its last checkpoint if it has one."""
        self._setup, self._backend, self._folder, self._callbacks = setup, backend, folder, callbacks
        self._source, self._checkpoints = RolloutSource(setup, backend), Checkpoints(folder, backend)
        self.resume_flags = ""  # that the command which continues the run needs
        folder.claim(resume=bool(description["restarts"]))
        backend.check_folder(folder.path)
        if setup.vllm:
            setup.vllm.log_path = folder.path / "vllm.log"
        self._stop = StopRequest()
        self._warm_start: WarmStartPhase | None = None  # until it is over
        if setup.plan.warm_start and not folder.saved_steps():
            self._warm_start = WarmStartPhase(setup, backend, folder, callbacks, self._stop)
        elif setup.plan.warm_start and setup.recipe.algorithm.kl_coef:
            self._restore_reference()
        self.progress = progress = self._checkpoints.restore_last()
        self._rewind_and_describe(description)
        # After a resume with other held-out tasks or settings, the earlier scores are no longer comparable.
        self._basis = evaluation_basis(setup)
        records = (record for record in folder.read("evaluations") if record.pop("basis") == self._basis)
        self._evaluations = [Evaluation.from_record(record) for record in records]
        self._monitor = RunMonitor(setup.recipe.model.dtype, folder.read("metrics"), self._evaluations)
        self._monitor.new_symptoms(progress.steps_done)  # these were told before the resume
        self._current_step = self._saved_step = progress.steps_done
        # The backend's differ from these while a step's updates are partly made. None if nothing is fit to be saved.
        self._logged_counters: Counters | None = backend.updates.counters
        self._started = self._sampling_seconds = 0.0
        callbacks.add(self)

    def _restore_reference(self) -> None:
        if not self._folder.saved_steps("warm-start"):
            raise InputError(
                f"{self._folder.checkpoints} has lost the warm start's checkpoint, which is the KL reference. "
                "Restore it, or start a new run from the last checkpoint's weights."
            )
        Checkpoints(self._folder, self._backend, "warm-start").restore_last(with_optimizer=False)
        self._backend.start_phase(self._setup.recipe, self._setup.plan)

    def _rewind_and_describe(self, description: dict[str, Any]) -> None:
        folder, step, policy = self._folder, self.progress.steps_done, self._backend.policy
        with folder.writing():
            folder.rewind(step or None)
            if self._warm_start:
                folder.cut_log("warm_start", self._warm_start.saved_step)
            goes_on = step < self._setup.plan.steps or (self._warm_start and not self._warm_start.has_all_steps)
            if goes_on and folder.final.exists():  # so this is final no more
                aside = folder.path / f"final-step-{step:06d}"
                remove_folder(aside)
                folder.final.rename(aside)
        recipe = self._setup.recipe.model_dump(mode="json")
        recipe["run"]["output"] = str(folder.path)
        loaded = {"device": str(policy.network.device), "shares_prefix": policy.shares_prefix}
        folder.describe(description | loaded, dump_yaml(recipe))

    def phases(self) -> Iterator[Phase[Any]]:
        if self._warm_start:
            yield self._warm_start
            if not self._warm_start.has_all_steps:  # it was asked to stop
                return
            self._backend.start_phase(self._setup.recipe, self._setup.plan)
            self._warm_start, self._logged_counters = None, self._backend.updates.counters
        yield self

    @property
    def is_complete(self) -> bool:
        return self.progress.steps_done >= self._setup.plan.steps or self._callbacks.stop_requested

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """However the run ends within this block, its last whole step is saved if that is still possible."""
        with self._stop.listening():
            try:
                trained = _trained_weights(self._backend.policy)
                model, tokenizer = self._backend.policy.network.model, self._setup.chat.tokenizer
                self._callbacks.tell(lambda callback: callback.on_model_loaded(model, tokenizer))
                self._callbacks.tell(lambda callback: callback.on_weights_counted(trained))
                self._callbacks.tell(lambda callback: callback.on_start(self._folder.path, self.progress.steps_done))
                yield
            except Interrupted as stop:
                raise Interrupted(stop.signal_number, f"Stopped. {self._rescue()}") from None
            except SteadyError as error:
                if isinstance(error, DivergedError):
                    self._logged_counters = None
                    with suppress(RunError):
                        self.on_finding(Finding("diverged", "error", str(error)))
                raise RunError(f"{error}\n{self._rescue()}") from error
            except (Exception, SystemExit) as error:
                error.add_note(self._rescue())
                raise
            finally:
                self._source.close()

    def next_batch(self) -> RolloutBatch:
        step = self._current_step = self.progress.steps_done + 1
        self._started = time.perf_counter()
        with self._stop.stoppable():
            batch = self._source.next(self.progress.steps_done, self.progress.cursor)
        self._sampling_seconds = time.perf_counter() - self._started
        self._callbacks.tell(lambda callback: callback.on_rollouts(step, batch.sampled))
        return batch

    def log_step(self, batch: RolloutBatch, update: UpdateMetrics) -> None:
        step, self._logged_counters = self._current_step, None
        self.progress = Progress(step, batch.cursor)
        metrics = step_metrics(step, batch, update, self._backend)
        metrics |= {"sampling_seconds": self._sampling_seconds, "step_seconds": time.perf_counter() - self._started}
        self._log_episodes("step", batch.sampled, batch.credit.rollouts)
        self._folder.append("metrics", metrics)
        self._logged_counters = self._backend.updates.counters
        self._monitor.add_metrics(metrics)
        if self._setup.vllm and update.logprob_gap_mean is not None and not batch.was_ahead:
            self._setup.vllm.watch_gap(step, update.logprob_gap_mean)
        self._callbacks.tell(lambda callback: callback.on_step(step, metrics))

    def evaluate_and_save(self) -> None:
        """Does whatever is due at this step and not yet done, so that a resumed run can pick up here."""
        step, save_every = self.progress.steps_done, self._setup.recipe.run.save_every
        self._callbacks.stop_requested |= self._folder.take_stop_file()
        self._evaluate_if_due(step)
        symptoms = self._monitor.new_symptoms(step)
        is_scheduled = save_every > 0 and step % save_every == 0
        if self.is_complete or is_scheduled or step in (self._saved_step, self._best_step()):
            self._save()
        if symptoms:
            self._report_findings(symptoms)

    def finish(self) -> RunResult:
        folder, step, notify = self._folder, self.progress.steps_done, self._callbacks.notify
        failed = {line.get("endings/env_failed") == line["rollouts"] for line in folder.read("metrics")}
        if failed == {True}:
            raise RunError("The environment failed in every episode, so nothing was learned. Mend it.")
        with self._stop.listening():
            self._checkpoints.save_final()
        if self._warm_start or step < self._setup.plan.steps:
            when = "in the warm start" if self._warm_start else f"after step {step} of {self._setup.plan.steps}"
            notify(Finding("stopped-early", "note", f"The run stops {when}, as asked. --resume continues it."))
        was_told = any(symptom.rule == "zero-gradient" for symptom in self._monitor.examination.symptoms)
        if not was_told and {bool(metrics["grad_norm"]) for metrics in folder.read("metrics")} == {False}:
            message = "No step had a gradient, so the model learned nothing."
            fix = "A group's rewards must differ. Read the episodes, and check the reward and sampling.max_new_tokens."
            if all(line["groups_all_wrong"] == line["prompts"] for line in folder.read("metrics")):
                fix += f" {advice('all-wrong', 'steadyrl')}"
            notify(Finding("no-signal", "warning", message, fix))
        last_metrics = next(iter(deque(folder.read("metrics"), maxlen=1)), {})
        return RunResult(folder.path, folder.final, step, last_metrics, tuple(self._evaluations))

    def on_finding(self, finding: Finding) -> None:
        self._folder.append("findings", {"step": self._current_step, **asdict(finding)})

    def _evaluate_if_due(self, step: int) -> None:
        settings, tasks = self._setup.recipe.eval, self._setup.eval_tasks
        is_scheduled = settings.every > 0 and step % settings.every == 0
        is_due = (self.is_complete or is_scheduled) if step else settings.at_start or not self._setup.plan.steps
        if tasks is None or not is_due or (self._evaluations and self._evaluations[-1].step == step):
            return
        with self._stop.stoppable():
            self._source.publish(step)
            evaluation, groups = evaluate_policy(self._setup, self._backend.engine, tasks, step)
        self._log_episodes("eval", groups, ())
        self._folder.append("evaluations", asdict(evaluation) | {"basis": self._basis})
        self._evaluations.append(evaluation)
        self._monitor.add_evaluation(evaluation)
        self._callbacks.tell(lambda callback: callback.on_evaluation(evaluation))

    def _log_episodes(self, kind: Literal["step", "eval"], groups: Sequence[Group], scored: Sequence[Rollout]) -> None:
        step, settings = self.progress.steps_done, self._setup.recipe.run
        logged = groups[: settings.logged_groups_per_step]
        self._folder.write_episodes(kind, step, episode_records(step, logged, scored))
        self._folder.write_images(logged_images(logged[: settings.image_groups_per_step]))

    def _report_findings(self, symptoms: Sequence[Symptom]) -> None:
        recipe, kept_step = self._setup.recipe, self._mark_sound_checkpoint()
        for symptom in symptoms:
            self._callbacks.notify(Finding(symptom.rule, "warning", symptom.message, symptom.fix))
        if kept_step is not None:
            message = f"The checkpoint of step {kept_step} is from before the onset, and is kept."
            fix = f"To go on from there, start a run with model.{'adapter' if recipe.model.uses_adapter else 'name'}="
            self._callbacks.notify(Finding("checkpoint-kept", "note", message, f"{fix}{self._folder.before_onset}"))
        stop_on, first = recipe.run.stop_on, symptoms[0]
        has_failed = any(symptom.severity == "error" for symptom in symptoms)
        if not self.is_complete and (stop_on == "warning" or (stop_on == "failed" and has_failed)):
            raise RunError(f"The run stops for {first.rule} from step {first.step}, since run.stop_on is {stop_on}.")

    def _mark_sound_checkpoint(self) -> int | None:
        step = self._monitor.sound_step(self._folder.saved_steps())
        if step is not None:
            self._folder.mark(self._folder.before_onset, self._folder.checkpoint(step))
        return step

    def _best_step(self) -> int | None:
        lowest = min([0.0, *(min(one.lowest_reward or 0.0, one.reward or 0.0) for one in self._evaluations)])
        kept = {*self._folder.saved_steps(), self.progress.steps_done} - {0}
        scored = [
            (one.rank(lowest), -(one.step or 0))
            for one in self._evaluations
            if one.step in kept and one.reward is not None
        ]
        return -max(scored)[1] if scored else None

    def _save(self) -> None:
        step, best_step, folder = self.progress.steps_done, self._best_step(), self._folder
        is_new = step > self._saved_step
        if is_new:
            self._logged_counters = None  # if this save fails, a second attempt would fail too
            folder.sync_logs()  # a checkpoint must never be ahead of the logs, even after a power cut
            self._checkpoints.save(self.progress)
            self._saved_step, self._logged_counters = step, self._backend.updates.counters
        if best_step is not None:
            folder.mark(folder.best, folder.checkpoint(best_step))
        self._mark_sound_checkpoint()
        self._checkpoints.prune(self._monitor.steps_to_keep(folder.saved_steps(), self.is_complete))
        if is_new:
            self._callbacks.tell(lambda callback: callback.on_checkpoint(step, folder.checkpoint(step)))

    def _rescue(self) -> str:
        """Save the last whole step if that is still possible, and say how to go on."""
        problem, warm_start = "", self._warm_start
        try:
            if warm_start and self._backend.can_save:
                warm_start.save()
            elif self._backend.updates.counters == self._logged_counters and self._backend.can_save:
                self._save()
        except RunError as error:
            problem = f"{error}\n"
        saved = f"Step {self._saved_step} is saved" if self._saved_step else "No step is saved yet"
        if not self._saved_step and self._folder.saved_steps("warm-start"):
            saved = f"Step {self._folder.saved_steps('warm-start')[-1]} of the warm start is saved"
        command = f"steadyrl train {shlex.quote(str(self._folder.path))} --resume{self.resume_flags}"
        return f"{problem}{saved}. Continue with: {command}"


def _trained_weights(policy: Policy) -> TrainedWeights:
    trained, total = policy.trainable(), sum(map(weight_count, policy.network.model.parameters()))
    kinds: list[str] = []
    if policy.adapter:
        from steadyrl.model.adapters import trained_kinds

        kinds = trained_kinds(policy.network.model)
    return TrainedWeights(sum(weight.numel() for weight in trained.values()), total, tuple(kinds))
