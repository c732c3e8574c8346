"""A folder with a file for each task, in YAML or JSON, perhaps with other data beside them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding
from steadyrl.core.recipe_file import DATA_SUFFIXES, TASK_SUFFIXES
from steadyrl.core.text import counted
from steadyrl.tasks.json_rows import read_json
from steadyrl.tasks.rows import Row, folded
from steadyrl.tasks.yaml_rows import read_yaml

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
GOAL_COLUMNS = ("instruction", "goal")  # that mark an agent's task. `name` does not, since any data may have one


@dataclass(frozen=True)
class TaskFolder:
    files: tuple[Path, ...]
    others: tuple[Path, ...]  # data files that hold no task
    keys: tuple[str, ...]  # of which a task has one, with the prompt's column first

    @classmethod
    def find(cls, folder: Path, prompt_column: str, agent: bool) -> "TaskFolder | None":
        """None for a dataset's folder, which may have a stray YAML file."""
        paths = sorted(
            path
            for path in folder.rglob("*")
            if not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts) and path.is_file()
        )
        yaml = [path for path in paths if path.suffix.lower() in TASK_SUFFIXES]
        data = [path for path in paths if path.suffix.lower() in (*DATA_SUFFIXES, ".arrow")]
        keys = (prompt_column, *(GOAL_COLUMNS if agent else ()))
        if not agent and data and not any(_count_tasks(path, keys) for path in yaml):
            return None
        counts = {path: _count_tasks(path, keys) for path in data if path.suffix.lower() in _JSON_SUFFIXES}
        single = [path for path, count in counts.items() if count == 1 and path.suffix.lower() == ".json"]
        if not yaml and (not single or any(path.stem == "train" for path in data)):
            return None
        homes = {folder, *(path.parent for path in (*yaml, *single))}  # a list elsewhere is likely a fixture
        tasks = [path for path, count in counts.items() if count and path.parent in homes]
        return cls(tuple(sorted(yaml + tasks)), tuple(sorted(set(data) - set(tasks))), keys)

    def rows(self, text_columns: Collection[str]) -> Iterator[Row]:
        doubts = unread_files(self.others, f"Only YAML, and JSON with a {' or '.join(self.keys)}, counts as a task.")
        has_goals = any(_count_tasks(path, self.keys) for path in self.files)
        for path in self.files:
            is_json = path.suffix.lower() in _JSON_SUFFIXES
            rows = list(_read(path, self.keys, text_columns))
            for row in rows:
                values = {"id": path.stem, **row.values} if len(rows) == 1 and is_json else row.values
                own = row.doubts
                if has_goals and not _has_goal(row, self.keys):
                    message = f"{row.place} is taken for a task, though unlike others it has no {self.keys[0]}."
                    own += (Finding("task-without-prompt", "warning", message, "If it is none, move it away."),)
                yield replace(row, values=values, folder=path.parent, doubts=own + doubts)


def unread_files(paths: Sequence[Path], fix: str) -> tuple[Finding, ...]:
    if not paths:
        return ()
    message = f"{counted(len(paths), 'data file')} beside the tasks, such as {paths[0]}, will not be read."
    return (Finding("files-not-tasks", "warning", message, fix),)


def _has_goal(row: Row, keys: Sequence[str]) -> bool:
    return not set(map(folded, keys)).isdisjoint(map(folded, row.values))


def _read(path: Path, keys: Sequence[str], text_columns: Collection[str] = ()) -> Iterator[Row]:
    return read_yaml(path, text_columns) if path.suffix.lower() in TASK_SUFFIXES else read_json(path, keys[0], keys)


def _count_tasks(path: Path, keys: Sequence[str]) -> int:
    """0, 1, or 2 for more. A file that cannot be read is an error only if it looks meant as a task."""
    try:
        rows = list(islice(_read(path, keys), 2))
    except InputError:
        with path.open("rb") as file:
            start = file.read(2**16)
        if any(f'"{key}"'.encode() in start for key in keys):
            raise
        return 0
    return len(rows) if rows and _has_goal(rows[0], keys) else 0
