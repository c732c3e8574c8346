"""A run's folder: its lock, its description and its logs. docs/runs.md describes the format."""

import fcntl
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args

from steadyrl.core.errors import InputError, RunError
from steadyrl.core.files import PARTIAL, link_atomically, remove_leftovers, sync, to_json, write_atomically

FORMAT_VERSION = 3
Log = Literal["metrics", "evaluations", "findings", "warm_start"]
StepKind = Literal["step", "warm-start"]  # RL's, or those before it
_LOGS: tuple[Log, ...] = get_args(Log)
_LOCK = ".lock"
_held_locks: set[int] = set()


def _let_go_after_fork() -> None:
    """A forked child, such as one of a reward's pool, would otherwise hold the lock after the trainer's death."""
    while _held_locks:
        os.close(_held_locks.pop())


os.register_at_fork(after_in_child=_let_go_after_fork)


class DamagedFile(InputError):
    """Its message gives no advice, which depends on the file."""


def read_versioned(path: Path, newest_version: int, keys: Iterable[str]) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedFile(f"{path} is damaged ({error}).") from None
    if version > newest_version:
        raise InputError(f"{path} has format {version}, and this steadyrl reads up to {newest_version}. Upgrade it.")
    missing = [key for key in keys if content.get(key) is None]
    if missing:
        raise DamagedFile(f"{path} is damaged (it lacks {missing[0]}).")
    return content


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.final = path / "final"
        self.best = path / "best"
        self.before_onset = path / "before-onset"
        self.stop_file = path / "STOP"
        self._lock: int | None = None

    @property
    def holds_a_run(self) -> bool:
        return (self.path / "run.json").exists() or ((self.path / "recipe.yaml").exists() and self.checkpoints.is_dir())

    def checkpoint(self, step: int, kind: StepKind = "step") -> Path:
        return self.checkpoints / f"{kind}-{step:06d}"

    def saved_steps(self, kind: StepKind = "step") -> list[int]:
        names = (re.fullmatch(rf"{kind}-(\d{{6,}})", path.name) for path in self.checkpoints.glob("*"))
        return sorted(int(name[1]) for name in names if name)

    def take_stop_file(self) -> bool:
        """Whether someone has asked the run to stop."""
        is_there = self.stop_file.exists()
        self.stop_file.unlink(missing_ok=True)
        return is_there

    def check(self, resume: bool) -> None:
        """Refuse a folder that is in use or that holds anything to lose. Nothing is created."""
        if self.path.is_file():
            raise InputError(f"run.output is {self.path}, which is a file. Choose a folder.")
        if (self.path / _LOCK).exists():
            self._take_lock()
        if self.holds_a_run:
            if not resume:
                raise InputError(
                    f"{self.path} already exists. Add --resume to continue that run, or set another run.output."
                )
        elif any(entry.name != _LOCK and entry.suffix != PARTIAL for entry in self.path.glob("*")):
            raise InputError(f"{self.path} already exists and holds other files. Set run.output to a new folder.")

    def claim(self, resume: bool) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create {self.path}: {error.strerror}. Set another run.output.") from None
        self._take_lock()
        self.check(resume)
        for folder in (self.path, self.checkpoints):
            remove_leftovers(folder)

    def _take_lock(self) -> None:
        """The system drops the lock when its process ends, so a killed run leaves none behind."""
        if self._lock is not None:
            return
        with self.writing():
            descriptor = os.open(self.path / _LOCK, os.O_CREAT | os.O_RDWR, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise InputError(f"{self.path} is in use by another run. Stop it, or set another run.output.") from None
        self._lock = descriptor
        _held_locks.add(descriptor)

    def release(self) -> None:
        if self._lock is not None:
            _held_locks.discard(self._lock)
            os.close(self._lock)
            self._lock = None

    def read_description(self, required_keys: tuple[str, ...] = ()) -> dict[str, Any]:
        return read_versioned(self.path / "run.json", FORMAT_VERSION, required_keys)

    def describe(self, description: Mapping[str, Any], recipe_yaml: str) -> None:
        """run.json goes first, since it is what marks the folder as a run's."""
        content = {"format_version": None, **description} | {"format_version": FORMAT_VERSION}
        with self.writing():
            write_atomically(self.path / "run.json", to_json(content, indent=2) + "\n")
            write_atomically(self.path / "recipe.yaml", recipe_yaml)

    def mark(self, link: Path, checkpoint: Path) -> None:
        with self.writing():
            if checkpoint.exists():
                link_atomically(link, checkpoint)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write to {self.path}: {error.strerror}. Check its space and permissions."
            ) from error

    def _log_path(self, log: Log) -> Path:
        return self.path / f"{log}.jsonl"

    def append(self, log: Log, record: Mapping[str, Any]) -> None:
        with self.writing(), self._log_path(log).open("a", encoding="utf-8") as file:
            file.write(to_json(dict(record)) + "\n")

    def read(self, log: Log) -> Iterator[dict[str, Any]]:
        return (record for record, _ in self._whole_lines(log))

    def _whole_lines(self, log: Log) -> Iterator[tuple[dict[str, Any], int]]:
        """Each record with its size in bytes, up to a last line that a kill may have torn."""
        if not self._log_path(log).exists():
            return
        with self._log_path(log).open("rb") as file:
            for number, line in enumerate(file, start=1):
                try:
                    if line.endswith(b"\n"):
                        yield json.loads(line), len(line)
                except ValueError:
                    if file.read(1):
                        raise InputError(f"{self._log_path(log)}:{number} is damaged. Remove that line.") from None

    def write_episodes(self, kind: Literal["step", "eval"], step: int, records: Iterable[Mapping[str, Any]]) -> None:
        if text := "".join(to_json(dict(record)) + "\n" for record in records):
            with self.writing():
                (self.path / "episodes").mkdir(exist_ok=True)
                (self.path / "episodes" / f"{kind}-{step:06d}.jsonl").write_text(text, encoding="utf-8")

    def write_images(self, images: Mapping[str, bytes]) -> None:
        """By their names under episodes/, which follow from their content."""
        for name, content in images.items():
            path = self.path / "episodes" / name
            with self.writing():
                if not (path.exists() and path.stat().st_size == len(content)):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)

    def sync_logs(self) -> None:
        for path in filter(Path.exists, map(self._log_path, _LOGS)):
            with self.writing():
                sync(path)

    def cut_log(self, log: Log, last_step: int) -> None:
        if self._log_path(log).exists():
            size_bytes = sum(size for record, size in self._whole_lines(log) if record["step"] <= last_step)
            os.truncate(self._log_path(log), size_bytes)

    def rewind(self, step: int | None) -> None:
        """Forget what was logged after `step`, or everything, because those steps are about to be run again."""
        last = -1 if step is None else step
        for log in ("metrics", "evaluations", "findings"):
            self.cut_log(log, last)
        for path in self.path.glob("episodes/*-*.jsonl"):
            if (number := path.stem.rpartition("-")[2]).isdecimal() and int(number) > last:
                path.unlink()
