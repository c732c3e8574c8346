"""Saves and restores all that a step depends on. Random streams need no saving: each is derived from its step."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException

from steadyrl.backends.backend import Backend
from steadyrl.core.errors import InputError, RunError, SteadyError, first_line
from steadyrl.core.files import file_checksum, folder_written_atomically, remove_folder, to_json
from steadyrl.core.findings import Finding
from steadyrl.core.run_folder import DamagedFile, RunFolder, StepKind, read_versioned
from steadyrl.learning.learner import Counters
from steadyrl.model.export import ModelDifference, export
from steadyrl.model.weights import save_weights
from steadyrl.tasks.order import Cursor

FORMAT_VERSION = 3
NOTABLE_ROUNDING = 1e-3


@dataclass(frozen=True)
class Progress:
    steps_done: int = 0
    cursor: Cursor = field(default_factory=Cursor)


class Checkpoints:
    def __init__(self, folder: RunFolder, backend: Backend, kind: StepKind = "step") -> None:
        self._folder, self._backend, self._recipe = folder, backend, backend.config.recipe
        self._kind = kind

    def save(self, progress: Progress) -> None:
        state = {
            "format_version": FORMAT_VERSION,
            "step": progress.steps_done,
            "cursor": asdict(progress.cursor),
            "counters": asdict(self._backend.updates.counters),
            "trainer": self._recipe.run.trainer,
            "optimizer": self._recipe.optimizer.name,
        }
        backend, chat = self._backend, self._backend.config.chat
        with _writing(self._folder.checkpoint(progress.steps_done, self._kind)) as draft:
            with backend.whole_policy(backend.policy.saves_only_trained) as policy:
                save_weights(policy, draft, chat.stop_ids)
            chat.save(draft)
            backend.save_optimizer(draft)
            # The optimiser's index holds a random id, which would make the state.json of two equal runs differ.
            files = (path for path in sorted(draft.rglob("*")) if path.is_file() and path.name != ".metadata")
            state["checksums"] = {str(path.relative_to(draft)): file_checksum(path) for path in files}
            (draft / "state.json").write_text(to_json(state, indent=2) + "\n")

    def save_final(self) -> None:
        config, final = self._backend.config, self._folder.final
        with _writing(final) as draft, self._backend.whole_policy(only_trained=False) as policy:
            comparison = export(policy, self._recipe.model, config.info, config.chat, draft)
            if comparison.problem:
                raise RunError(
                    f"What was written as {final} does not load as the model that was trained: {comparison.problem}. "
                    f"It is removed. The trained weights are whole in {self._folder.checkpoints}. To export them "
                    "otherwise, add --resume and change model.export or model.export_dtype."
                )
        if config.info.is_quantized:
            config.notify(_about_quantized_export(self._recipe.model.export, comparison))
        elif self._recipe.model.export_dtype and comparison.error > NOTABLE_ROUNDING:
            message = f"Rounding to model.export_dtype moves the logits of {final.name}/ by {comparison.error:.1%}."
            config.notify(Finding("export-rounded", "note", message, "The last checkpoint has the exact weights."))

    def restore_last(self, with_optimizer: bool = True) -> Progress:
        steps = self._folder.saved_steps(self._kind)
        if not steps:
            return Progress()
        path = self._folder.checkpoint(steps[-1], self._kind)
        try:
            state = read_versioned(path / "state.json", FORMAT_VERSION, ("step", "cursor", "counters"))
            for name, checksum in state.get("checksums", {}).items():  # formats 1 and 2 have none
                if not (path / name).is_file() or file_checksum(path / name) != checksum:
                    raise DamagedFile(f"{path} is damaged: {name} is not as it was written.")
        except DamagedFile as error:
            fallback = f"to go on from step {steps[-2]}" if len(steps) > 1 else "to start again from step 0"
            raise InputError(f"{error} Restore it from a copy, or remove {path} {fallback}.") from None
        trainer = state.get("trainer", "steadyrl")
        if trainer != self._recipe.run.trainer:
            raise InputError(
                f"{path} holds the optimiser of the {trainer} trainer. Resume with --trainer {trainer}, "
                f"or start a new run from its weights."
            )
        optimizer = state.get("optimizer", "adamw")
        if optimizer != self._recipe.optimizer.name:
            raise InputError(
                f"{path} holds the state of {optimizer}. Resume with optimizer.name={optimizer}, "
                "or start a new run from its weights."
            )
        try:
            self._backend.restore_weights(path)
            if with_optimizer:
                self._backend.restore_optimizer(path)
        except RunError:  # a lost rank
            raise
        except (Exception, CheckpointException) as error:
            raise InputError(
                f"{path} is damaged, or does not fit this model: {_cause(error)}\n"
                "Resume with the model that the run began with, "
                "or remove that checkpoint to fall back on an earlier one."
            ) from None
        self._backend.updates.counters = Counters(**state["counters"])
        return Progress(state["step"], Cursor(state["cursor"]["drawn"], tuple(state["cursor"]["waiting"])))

    def keep_only_last(self) -> None:
        for step in self._folder.saved_steps(self._kind)[:-1]:
            with self._folder.writing():
                remove_folder(self._folder.checkpoint(step, self._kind))

    def prune(self, kept_steps: Collection[int]) -> None:
        """A checkpoint that a link names stays too."""
        folder = self._folder
        for step in folder.saved_steps()[: -self._recipe.run.keep_last]:
            is_linked = folder.checkpoint(step).resolve() in (folder.best.resolve(), folder.before_onset.resolve())
            if step not in kept_steps and not is_linked:
                with folder.writing():
                    remove_folder(folder.checkpoint(step))


def _about_quantized_export(kind: str, comparison: ModelDifference) -> Finding:
    distance = f"Its logits differ from the trained policy's by {comparison.error:.2%}"
    if kind == "merged":
        message = f"final/ holds the 4-bit weights at full size, with the adapter merged in. {distance}."
        return Finding("export-quantized", "note", message, "Quantising it again would round much of the adapter away.")
    if comparison.error_unquantized is not None:
        distance += f" there, and by {comparison.error_unquantized:.1%} on the unquantised base"
    message = f"final/ is an adapter for the base in 4 bits. {distance}."
    return Finding(
        "export-quantized",
        "note",
        message,
        "Load the base in 4 bits and in the run's dtype, or set model.export: merged.",
    )


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        with folder_written_atomically(path) as draft:
            yield draft
    except SteadyError as error:  # such as a lost rank
        raise RunError(str(error)) from error
    except (Exception, CheckpointException) as error:  # each library has its own way of reporting a full disk
        raise RunError(
            f"Cannot write {path}: {_cause(error)}\nEarlier checkpoints are whole. Free some space, then add --resume."
        ) from error


def _cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    if isinstance(error.__context__, OSError):  # torch.save hides it behind a complaint about a file position
        error = error.__context__
    return first_line(error)
