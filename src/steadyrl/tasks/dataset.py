"""A checked dataset. Rows wait in a temporary file, so they take no memory and later edits cannot reach a run."""

import hashlib
import json
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from steadyrl.core.episodes import Task
from steadyrl.core.errors import InputError, RunError, did_you_mean
from steadyrl.core.findings import Finding
from steadyrl.core.recipe import Data
from steadyrl.tasks.messages import TaskMaker
from steadyrl.tasks.rows import MAX_ROW_DEPTH, Row, folded
from steadyrl.tasks.sources import read_rows, source_folder


class TaskSet:
    def __init__(self, tasks: Iterable[Task]) -> None:
        with _writing_rows():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - lives as long as this object
        weakref.finalize(self, self._file.close)
        self._offsets = array("q", [0])
        # Each column, with the place of the first row that has no value for it.
        self.first_gaps: dict[str, str | None] = {}
        self.has_images = False
        self.doubts: list[Finding] = []  # about how the source was read; the first of each kind
        digest = hashlib.sha256()
        first_place = None
        for task in tasks:
            try:
                pickled = pickle.dumps(task)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise InputError(f"{task.place}: a value cannot be stored ({error}). Use plain data.") from None
            with _writing_rows():
                unwritten = memoryview(pickled)
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            self._offsets.append(self._offsets[-1] + len(pickled))
            content = [task.messages, task.columns, *(image.digest for image in task.images)]
            digest.update(json.dumps(content, default=_digest, skipkeys=True).encode())
            self.has_images |= bool(task.images)
            self._note_gaps(task, first_place)
            first_place = first_place or task.place
        self.fingerprint = digest.hexdigest()[:16]

    def _note_gaps(self, task: Task, first_place: str | None) -> None:
        for column in task.columns:
            self.first_gaps.setdefault(column, first_place)
        for column, gap in self.first_gaps.items():
            if gap is None and ((value := task.columns.get(column)) is None or (isinstance(value, str) and not value)):
                self.first_gaps[column] = task.place

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, position: int) -> Task:
        start, end = self._offsets[position], self._offsets[position + 1]
        task: Task = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return task

    def __iter__(self) -> Iterator[Task]:
        return (self[position] for position in range(len(self)))


@contextmanager
def _writing_rows() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot keep the rows in a temporary file: {error.strerror}. Free some space, or set TMPDIR to a folder "
            "with room for twice the data's size."
        ) from None


def load_tasks(source: str, data: Data, objects: Mapping[str, Any], agent: bool = False) -> TaskSet:
    """Read and check every row once."""
    make_task = TaskMaker(data, source_folder(source), agent)
    doubts: dict[str, Finding] = {}
    wanted = make_task.wanted_columns | ({"id"} if data.task_ids else set())

    def checked_tasks() -> Iterator[Task]:
        for index, row in enumerate(read_rows(source, data, wanted, objects, agent, make_task.typed_columns)):
            doubts.update({doubt.rule: doubt for doubt in reversed(row.doubts) if doubt.rule not in doubts})
            yield make_task(index, shallow(row))

    tasks = TaskSet(checked_tasks())
    tasks.doubts = list(doubts.values())
    if not tasks:
        raise InputError(f"{source} holds no rows. Add at least one task.")
    if data.image_column and folded(data.image_column) not in tasks.first_gaps:
        hint = did_you_mean(data.image_column, tasks.first_gaps)
        raise InputError(f"data.image_column is {data.image_column}, and {source} has no such column. {hint}")
    return tasks


def with_task_ids(tasks: TaskSet, data: Data) -> TaskSet:
    """Only those that `data.task_ids` names, if it names any."""
    if not data.task_ids:
        return tasks
    wanted, known = set(data.task_ids), {str(task.columns["id"]) for task in tasks if "id" in task.columns}
    missing = [one for one in data.task_ids if one not in known]
    if missing:
        hint = did_you_mean(missing[0], sorted(known)) or "Give the rows an `id` column."
        raise InputError(f"data.task_ids has {missing[0]}, and no task of {data.train} has that id. {hint}")
    chosen = TaskSet(task for task in tasks if str(task.columns.get("id")) in wanted)
    chosen.doubts = tasks.doubts
    return chosen


def shallow(row: Row) -> Row:
    level: list[Any] = [row.values]
    for _ in range(MAX_ROW_DEPTH):
        items = (item for nest in level for item in (nest.values() if isinstance(nest, dict) else nest))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return row
    raise InputError(f"{row.place}: nested over {MAX_ROW_DEPTH} levels deep. Flatten it.")


def _digest(value: Any) -> str:
    return hashlib.sha256(pickle.dumps(value)).hexdigest()
