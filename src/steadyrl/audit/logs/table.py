"""A tracker's CSV export: a column for each metric, or for each run and metric, or a row for each value."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from steadyrl.audit.logs.json_rows import STEP_KEYS
from steadyrl.audit.logs.names import NAMES, meaning_of
from steadyrl.audit.logs.recorder import MAX_RUNS, Recorder
from steadyrl.audit.logs.run import LoggedRun
from steadyrl.core.errors import InputError
from steadyrl.core.text import excerpt

MAX_LINES_ABOVE_HEADER = 50
_RUN_COLUMNS = ("run", "run_name", "run name", "run_id", "run id", "run_uuid")
_KEY_COLUMNS = ("key", "tag", "metric", "metric_name", "name")
_EMPTY = ("", "null", "none", "n/a", "na", "-", "undefined")


@dataclass(frozen=True)
class Header:
    line_index: int
    separator: str
    cells: tuple[str, ...]

    def column(self, names: Sequence[str]) -> int | None:
        folded = [cell.lower() for cell in self.cells]
        return next((folded.index(name) for name in names if name in folded), None)


def find_header(lines: Sequence[str]) -> Header | None:
    """The first line with a step's column and something to read; whatever stands above it is a title."""
    for index, line in enumerate(lines[: MAX_LINES_ABOVE_HEADER + 1]):
        for separator in ",;\t|" if "step" in line.lower() and len(line) < 130_000 else "":
            cells = next(csv.reader([line.replace("\0", "")], delimiter=separator, skipinitialspace=True))
            header = Header(index, separator, tuple(cell.strip() for cell in cells))
            has_values = header.column(["value"]) is not None or any(meaning_of(_split(one)[1]) for one in header.cells)
            if has_values and header.column(STEP_KEYS) is not None:
                return header
    return None


def read_table(lines: Iterator[str], header: Header, name: str) -> list[LoggedRun]:
    step_at, run_at, key_at, value_at = map(header.column, (STEP_KEYS, _RUN_COLUMNS, _KEY_COLUMNS, ["value"]))
    columns: dict[str, list[tuple[int, str]]] = defaultdict(list)  # by the run that W&B names in them
    for at, (run, key) in enumerate(map(_split, header.cells)):
        if meaning_of(key):
            columns[run].append((at, key))
    is_long = not columns
    if is_long:
        columns[""] = [(value_at or 0, "" if key_at is not None else _key_in_the_name(name))]

    recorders: dict[str, Recorder] = {}
    for line_number, cells in _rows(lines, header, name):
        try:
            if not (step := cells[step_at or 0].strip()) or step == header.cells[step_at or 0]:
                continue
            for run, listed in columns.items():
                if is_long and key_at is not None:
                    listed = [(listed[0][0], cells[key_at])] if meaning_of(cells[key_at]) else []
                try:
                    values = [(key, float(cell)) for at, key in listed if (cell := cells[at])]
                except ValueError:
                    values = [
                        (key, _number(cells[at])) for at, key in listed if cells[at].strip().lower() not in _EMPTY
                    ]
                label = run if run_at is None else cells[run_at]
                if label not in recorders:
                    recorders[label] = Recorder(f"{name}: {label}" if label else name, is_sorted=False)
                recorders[label].add(int(step) if step.isdecimal() else _step(step), values)
        except (ValueError, OverflowError) as error:
            raise InputError(f"{name}, row {line_number}: {error}. Mend or remove that row.") from None
        if len(recorders) > MAX_RUNS:
            raise InputError(f"{name} holds over {MAX_RUNS:,} runs. Export fewer.")
    return [run for recorder in recorders.values() for run in recorder.runs()]


def _rows(lines: Iterator[str], header: Header, name: str) -> Iterator[tuple[int, list[str]]]:
    """A short row is one that was cut off."""
    csv.field_size_limit(max(csv.field_size_limit(), 10_000_000))
    reader = csv.reader(islice(lines, header.line_index + 1, None), delimiter=header.separator, skipinitialspace=True)
    width = len(header.cells) - next(at for at, cell in enumerate(reversed(header.cells)) if cell)
    try:
        for cells in reader:
            if len(cells) > width and any(map(str.strip, cells[len(header.cells) :])):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {width}")
            if len(cells) >= width:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{name}, row {reader.line_num}: {error}. Check its quotes and separators.") from None


def _split(cell: str) -> tuple[str, str]:
    run, _, key = cell.rpartition(" - ")
    return run, key.removeprefix("metrics.")


def _key_in_the_name(name: str) -> str:
    """TensorBoard exports one tag, and puts it in the file's name."""
    stem = re.sub(r"[^a-z0-9]+", "_", name.lower().rpartition("/")[2].removesuffix(".csv"))
    known = [key for table in NAMES.values() for keys in table.values() for key in keys.split()]
    if fitting := [key for key in known if f"_{stem}".endswith("_" + key.replace("/", "_"))]:
        return max(fitting, key=len)
    raise InputError(f"{name} does not say which metric its values are. Rename the column Value, as to reward.")


def _number(cell: str) -> float:
    text = cell.strip().replace("\u2212", "-")
    try:
        return float(text.removesuffix("%").replace(",", "." if "." not in text else ",")) / (100 if "%" in text else 1)
    except ValueError:
        raise ValueError(f"{excerpt(cell)} is not a plain number") from None


def _step(cell: str) -> int:
    """Steps are whole, so a mark before three digits groups thousands."""
    grouped = re.fullmatch(r"[1-9]\d{0,2}([,. \xa0\u202f']\d{3})+", cell)
    return int(re.sub(r"\D", "", cell)) if grouped else int(_number(cell))
