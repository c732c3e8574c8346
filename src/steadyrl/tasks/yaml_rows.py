"""Tasks written by hand: a folder with a YAML file for each, or one file with a list of them."""

from collections.abc import Iterator
from pathlib import Path

from steadyrl.core.errors import InputError
from steadyrl.core.recipe_file import DATA_SUFFIXES, TASK_SUFFIXES
from steadyrl.core.text import excerpt, read_text
from steadyrl.core.yaml_text import parse_yaml
from steadyrl.tasks.rows import Row


def task_files(folder: Path, agent: bool = False) -> list[Path]:
    """Empty for a dataset's folder, which may have a stray YAML file. An agent's tasks may have data beside them."""
    files = sorted(
        path
        for path in folder.rglob("*")
        if not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)
    )
    if not agent and any(path.suffix.lower() in (*DATA_SUFFIXES, ".arrow") for path in files):
        return []
    return [path for path in files if path.suffix.lower() in TASK_SUFFIXES]


def read_yaml(path: Path) -> Iterator[Row]:
    document = parse_yaml(read_text(path), str(path))
    if isinstance(value := document.value, list):
        for number, task in enumerate(value):
            yield _row(f"{path}:{document.lines[str(number)]}", task, path)
    elif isinstance(value, dict) and {"model", "data"} <= value.keys():
        raise InputError(f"{path} is a recipe, not a task. Keep the tasks in a folder of their own.")
    else:
        row = _row(str(path), value, path)
        yield Row(row.place, {"id": path.stem, **row.values}, row.folder)


def _row(place: str, task: object, path: Path) -> Row:
    if not (isinstance(task, dict) and task):
        raise InputError(f"{place}: a task should hold `key: value` lines, such as `prompt: ...`, not {excerpt(task)}.")
    return Row(place, {str(key): value for key, value in task.items()}, path.parent)
