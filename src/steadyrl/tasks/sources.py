"""Streams rows from wherever a recipe points: a file, a folder, a hub dataset or a Python object."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError, did_you_mean, first_line
from steadyrl.core.recipe import FROM_PYTHON, Data
from steadyrl.core.recipe_file import DATA_SUFFIXES, TASK_SUFFIXES
from steadyrl.core.text import excerpt
from steadyrl.tasks.fillers import frame_rows
from steadyrl.tasks.json_rows import read_json
from steadyrl.tasks.rows import Row
from steadyrl.tasks.tables import read_table
from steadyrl.tasks.task_folders import GOAL_COLUMNS, TaskFolder, unread_files
from steadyrl.tasks.yaml_rows import read_yaml

_FILE_SUFFIXES = DATA_SUFFIXES + TASK_SUFFIXES


def read_rows(
    source: str,
    data: Data,
    wanted: Collection[str],
    objects: Mapping[str, Any],
    agent: bool = False,
    typed: Collection[str] = (),
) -> Iterator[Row]:
    """`wanted` names the columns that make the prompt, of which the `typed` ones are more than printed.

    `objects` holds what was handed over from Python.
    """
    text_columns = {*wanted, data.answer_column, "ground_truth", "solution"}.difference(typed)
    if source.startswith(FROM_PYTHON):
        if source not in objects:
            raise InputError("This recipe's rows came from Python. Pass them again, or point data.train at a file.")
        rows, name = objects[source], "data" + source.removeprefix(FROM_PYTHON).replace(":", ".")
        if hasattr(rows, "iterrows"):  # a pandas frame iterates over its column names
            return _numbered(frame_rows(rows), name)
        rows = rows.with_format(None) if hasattr(rows, "with_format") else rows
        return _numbered(_undecoded(rows), name, is_padded=hasattr(rows, "cast_column"))
    path = Path(source)
    if path.suffix.lower() in _FILE_SUFFIXES and not path.is_dir():
        if agent and path.suffix.lower() == ".json" and path.is_file():
            return read_json(path, data.prompt_column, GOAL_COLUMNS)
        return _read_file(path, data, wanted, text_columns)
    if path.is_file():
        raise InputError(f"Cannot tell the format of {path}. Its name should end in {', '.join(_FILE_SUFFIXES)}.")
    tasks = TaskFolder.find(path, data.prompt_column, agent) if path.is_dir() else None
    if tasks:
        return tasks.rows(text_columns)
    files = _text_files(source, data.subset)
    if files:
        unread_suffixes = set(DATA_SUFFIXES) - {file.suffix.lower() for file in files}
        others = sorted(one for one in files[0].parent.iterdir() if one.suffix.lower() in unread_suffixes)
        doubts = unread_files(others, "A folder's rows come from files of one format. Convert the others.")
        rows = (row for file in files for row in _read_file(file, data, wanted, text_columns))
        return (replace(row, doubts=row.doubts + doubts) for row in rows)
    return _numbered(_undecoded(_load_dataset(source, data.subset)), source)


def _text_files(source: str, subset: str | None) -> list[Path]:
    """Those of a split in a local folder of CSV or JSON, whose types `datasets` would guess, reading `007` as 7.0."""
    import datasets

    name, _, split = source.rpartition("@") if "@" in Path(source).name else (source, "", "")
    if not Path(name).is_dir() or any(Path(name).rglob("*.arrow")):
        return []
    with suppress(Exception):  # it is reported when the dataset is loaded
        builder = datasets.load_dataset_builder(name, subset)
        files = [Path(file) for file in builder.config.data_files[split or "train"]]
        if builder.name in ("csv", "json") and all(file.suffix.lower() in DATA_SUFFIXES for file in files):
            return files
    return []


def source_folder(source: str) -> Path:
    """Where the relative paths in a source's rows start."""
    path = Path(source.rpartition("@")[0] if "@" in Path(source).name and not Path(source).exists() else source)
    return path.absolute() if path.is_dir() else path.absolute().parent if path.is_file() else Path.cwd()


def _undecoded(rows: Any) -> Any:
    """A dataset's images as their bytes or paths, so that a damaged one is met here, where its row is known."""
    if not (hasattr(rows, "cast_column") and rows.features):
        return rows
    import datasets

    def raw(feature: Any) -> Any:
        if isinstance(feature, datasets.Image):
            return datasets.Image(decode=False)
        if isinstance(getattr(feature, "feature", None), datasets.Image):
            return datasets.List(datasets.Image(decode=False))
        return feature

    changed = {name: raw(feature) for name, feature in rows.features.items() if raw(feature) is not feature}
    bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        for name, feature in changed.items():
            rows = rows.cast_column(name, feature)
    finally:
        if bars:
            datasets.enable_progress_bars()
    return rows


def _read_file(path: Path, data: Data, wanted: Collection[str], text_columns: Collection[str]) -> Iterator[Row]:
    if not path.is_file():
        beside = [other.name for other in path.parent.glob("*") if other.suffix.lower() in DATA_SUFFIXES]
        hint = did_you_mean(path.name, beside) or "Paths in a recipe are relative to the recipe."
        raise InputError(f"The data file {path} does not exist. {hint}")
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return read_table(path, wanted)
        case ".yaml" | ".yml":
            return read_yaml(path, text_columns)
        case ".parquet":
            return _numbered(_parquet_rows(path), str(path))
        case _:
            return read_json(path, data.prompt_column)


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    with _parquet(path) as file:
        for batch in file.iter_batches(batch_size=256):
            yield from batch.to_pylist()


def parquet_length(path: Path) -> int:
    with _parquet(path) as file:
        return int(file.metadata.num_rows)


@contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        yield pyarrow.parquet.ParquetFile(path)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)} Export it again.") from None


def _load_dataset(source: str, subset: str | None) -> Iterable[Any]:
    """`owner/name@split` from the hub, or a folder that the datasets library reads."""
    import datasets

    name, _, split = source.rpartition("@") if "@" in Path(source).name else (source, "", "")
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(f"{name} is not a folder of data. A file's name ends in {', '.join(DATA_SUFFIXES)}.")
    saved = any((Path(name) / file).is_file() for file in ("state.json", "dataset_dict.json"))
    try:
        loaded = datasets.load_from_disk(name) if saved else datasets.load_dataset(name, subset, split=split or "train")
    except Exception as error:  # the library raises many kinds, all of which mean that this source cannot be had
        raise InputError(
            f"Cannot load the dataset {source}: {first_line(error)}\n"
            "Give a data file, or a hub dataset as owner/name@split, with data.subset if it has several."
        ) from None
    if isinstance(loaded, Mapping):
        if (split := split or "train") not in loaded:
            raise InputError(f"{name} has no split called {split}. {did_you_mean(split, loaded)}")
        loaded = loaded[split]
    rows: Iterable[Any] = loaded
    return rows


def _numbered(rows: Iterable[Any], source: str, is_padded: bool = True) -> Iterator[Row]:
    for number, values in enumerate(rows, start=1):
        if not isinstance(values, Mapping) or not all(isinstance(key, str) for key in values):
            raise InputError(f"{source} row {number}: a row should be a dict of columns, not {excerpt(values)}.")
        yield Row(f"{source} row {number}", dict(values), is_padded=is_padded)
