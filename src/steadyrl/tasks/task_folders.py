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
        tasks = [path for path, count in counts.items() if count]
        if not yaml and not (tasks and all(counts[path] == 1 and path.suffix.lower() == ".json" for path in tasks)):
            return None
        return cls(tuple(sorted(yaml + tasks)), tuple(sorted(set(data) - set(tasks))), keys)

    def rows(self, text_columns: Collection[str]) -> Iterator[Row]:
        doubts: tuple[Finding, ...] = ()
        if self.others:
            count = counted(len(self.others), "data file")
            message = f"{count} beside the tasks, such as {self.others[0]}, will not be read."
            fix = f"Only YAML files, and JSON files with a {' or '.join(self.keys)}, count as tasks."
            doubts = (Finding("files-not-tasks", "warning", message, fix),)
        for path in self.files:
            is_json = path.suffix.lower() in _JSON_SUFFIXES
            rows = list(_read(path, self.keys, text_columns))
            for row in rows:
                values = {"id": path.stem, **row.values} if len(rows) == 1 and is_json else row.values
                yield replace(row, values=values, folder=path.parent, doubts=row.doubts + doubts)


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
    return len(rows) if rows and set(map(folded, rows[0].values)) & set(map(folded, keys)) else 0
