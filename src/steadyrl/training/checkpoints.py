"""Saves and restores all that a step depends on. Random streams need no saving: each is derived from its step."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException

from steadyrl.backends.backend import Backend
from steadyrl.core.errors import InputError, RunError, first_line
from steadyrl.core.files import folder_written_atomically, remove_folder, to_json
from steadyrl.core.run_folder import RunFolder, read_versioned
from steadyrl.learning.learner import Counters
from steadyrl.model.weights import save_weights
from steadyrl.tasks.order import Cursor

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Progress:
    steps_done: int = 0
    cursor: Cursor = field(default_factory=Cursor)


class Checkpoints:
    def __init__(self, folder: RunFolder, backend: Backend) -> None:
        self._folder, self._backend, self._recipe = folder, backend, backend.config.recipe

    def save(self, progress: Progress) -> None:
        state = {
            "format_version": FORMAT_VERSION,
            "step": progress.steps_done,
            "cursor": asdict(progress.cursor),
            "counters": asdict(self._backend.updates.counters),
            "trainer": self._recipe.run.trainer,
        }
        with _writing(self._folder.checkpoint(progress.steps_done)) as draft:
            self._save_weights(draft, merge_adapter=False)
            self._backend.save_optimizer(draft)
            (draft / "state.json").write_text(to_json(state, indent=2) + "\n")

    def save_final(self) -> None:
        with _writing(self._folder.final) as draft:
            self._save_weights(draft, merge_adapter=self._recipe.model.export == "merged")

    def _save_weights(self, path: Path, merge_adapter: bool) -> None:
        only_trained = self._backend.policy.adapter is not None and not merge_adapter
        with self._backend.whole_policy(only_trained) as policy:
            save_weights(policy, path, merge_adapter)
        self._backend.config.chat.save(path)

    def restore_last(self) -> Progress:
        steps = self._folder.saved_steps()
        if not steps:
            return Progress()
        path = self._folder.checkpoint(steps[-1])
        state = read_versioned(path / "state.json", FORMAT_VERSION)
        trainer = state.get("trainer", "steadyrl")
        if trainer != self._recipe.run.trainer:
            raise InputError(
                f"{path} holds the optimiser of the {trainer} trainer. Resume with --trainer {trainer}, "
                f"or start a new run from its weights."
            )
        try:
            self._backend.restore_weights(path)
            self._backend.restore_optimizer(path)
        except (InputError, CheckpointException) as error:
            raise InputError(
                f"{path} is damaged, or does not fit this model: {_cause(error)}\n"
                "Resume with the model that the run began with, "
                "or remove that checkpoint to fall back on an earlier one."
            ) from None
        self._backend.updates.counters = Counters(**state["counters"])
        return Progress(state["step"], Cursor(state["cursor"]["drawn"], tuple(state["cursor"]["waiting"])))

    def prune(self, kept_steps: Collection[int]) -> None:
        """A checkpoint that a link names stays too."""
        folder = self._folder
        for step in folder.saved_steps()[: -self._recipe.run.keep_last]:
            is_linked = folder.checkpoint(step).resolve() in (folder.best.resolve(), folder.before_onset.resolve())
            if step not in kept_steps and not is_linked:
                with folder.writing():
                    remove_folder(folder.checkpoint(step))


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        with folder_written_atomically(path) as draft:
            yield draft
    except RunError:  # a lost rank
        raise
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
