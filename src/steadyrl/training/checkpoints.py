"""Saves and restores all that a step depends on. Random streams need no saving: each is derived from its step."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from torch.distributed.checkpoint.api import CheckpointException

from steadyrl.core.errors import InputError, RunError, first_line
from steadyrl.core.files import folder_written_atomically, remove_folder, to_json
from steadyrl.core.run_folder import RunFolder, read_versioned
from steadyrl.learning.learner import Counters
from steadyrl.model.weights import save_weights
from steadyrl.tasks.order import Cursor
from steadyrl.training.trainer import BaseTrainer

FORMAT_VERSION = 2


def checkpoint_path(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step:06d}"


def saved_steps(folder: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-(\d{6,})", path.name) for path in folder.checkpoints.glob("*"))
    return sorted(int(name[1]) for name in names if name)


def save_checkpoint(trainer: BaseTrainer, path: Path) -> None:
    state = {
        "format_version": FORMAT_VERSION,
        "step": trainer.steps_done,
        "cursor": asdict(trainer.cursor),
        "counters": asdict(trainer.counters),
        "trainer": trainer.setup.recipe.run.trainer,
    }
    with _writing(path) as draft:
        _save_weights(trainer, draft, merge_adapter=False)
        trainer.save_optimizer(draft)
        (draft / "state.json").write_text(to_json(state, indent=2) + "\n")


def save_final(trainer: BaseTrainer, path: Path) -> None:
    with _writing(path) as draft:
        _save_weights(trainer, draft, merge_adapter=trainer.setup.recipe.model.export == "merged")


def _save_weights(trainer: BaseTrainer, folder: Path, merge_adapter: bool) -> None:
    with trainer.whole_policy(only_trained=trainer.policy.adapter is not None and not merge_adapter) as policy:
        save_weights(policy, folder, merge_adapter)
    trainer.setup.chat.save(folder)


def restore_checkpoint(trainer: BaseTrainer, path: Path) -> None:
    state = read_versioned(path / "state.json", FORMAT_VERSION)
    if (began := state.get("trainer", "steadyrl")) != trainer.setup.recipe.run.trainer:
        raise InputError(
            f"{path} holds the optimiser of the {began} trainer. Resume with --trainer {began}, "
            f"or start a new run from its weights."
        )
    try:
        trainer.restore_weights(path)
        trainer.restore_optimizer(path, Counters(**state["counters"]))
    except (InputError, CheckpointException) as error:
        raise InputError(
            f"{path} is damaged, or does not fit this model: {_cause(error)}\n"
            "Resume with the model that the run began with, or remove that checkpoint to fall back on an earlier one."
        ) from None
    trainer.steps_done = state["step"]
    trainer.cursor = Cursor(state["cursor"]["drawn"], tuple(state["cursor"]["waiting"]))


def prune(folder: RunFolder, keep_last: int, kept_steps: Collection[int]) -> None:
    """A checkpoint that a link names stays too."""
    for path in (checkpoint_path(folder, step) for step in saved_steps(folder)[:-keep_last] if step not in kept_steps):
        if path.resolve() not in (folder.best.resolve(), folder.before_onset.resolve()):
            with folder.writing():
                remove_folder(path)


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
