"""A folder with a file for each task, in YAML or JSON, perhaps with other data beside them."""

from collections.abc import Collection, Iterator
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
GOAL_COLUMNS = ("instruction", "goal", "name")  # an agent's prompt may be in one of these


@dataclass(frozen=True)
class TaskFolder:
    files: tuple[Path, ...]
    others: tuple[Path, ...]  # data files that hold no task
    prompt_column: str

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
        keys = {folded(prompt_column), *(GOAL_COLUMNS[:2] if agent else ())}  # a fixture often has a `name`
        if not agent and data and not any(_count_tasks(path, keys, prompt_column) for path in yaml):
            return None
        counts = {
            path: _count_tasks(path, keys, prompt_column) for path in data if path.suffix.lower() in _JSON_SUFFIXES
        }
        tasks = [path for path, count in counts.items() if count]
        if not yaml and not (tasks and all(counts[path] == 1 and path.suffix.lower() == ".json" for path in tasks)):
            return None
        return cls(tuple(sorted(yaml + tasks)), tuple(sorted(set(data) - set(tasks))), prompt_column)

    def rows(self, text_columns: Collection[str]) -> Iterator[Row]:
        doubts: tuple[Finding, ...] = ()
        if self.others:
            count = counted(len(self.others), "data file")
            message = f"{count} beside the tasks, such as {self.others[0]}, will not be read."
            fix = f"Only YAML files, and JSON files with a {self.prompt_column} or an instruction, count as tasks."
            doubts = (Finding("files-not-tasks", "warning", message, fix),)
        for path in self.files:
            is_yaml = path.suffix.lower() in TASK_SUFFIXES
            rows = list(read_yaml(path, text_columns) if is_yaml else read_json(path, self.prompt_column))
            for row in rows:
                values = {"id": path.stem, **row.values} if len(rows) == 1 and not is_yaml else row.values
                yield replace(row, values=values, folder=path.parent, doubts=row.doubts + doubts)


def _count_tasks(path: Path, keys: Collection[str], prompt_column: str) -> int:
    """0, 1, or 2 for more. A file that cannot be read is an error only if it looks meant as a task."""
    try:
        rows = list(
            islice(read_yaml(path, ()) if path.suffix.lower() in TASK_SUFFIXES else read_json(path, prompt_column), 2)
        )
    except InputError:
        with path.open("rb") as file:
            start = file.read(2**16)
        if any(f'"{key}"'.encode() in start for key in keys):
            raise
        return 0
    return len(rows) if rows and any(folded(name) in keys for name in rows[0].values) else 0
