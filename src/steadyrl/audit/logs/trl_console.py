"""TRL's console. Its rows carry no step, and reach the file late if standard output is buffered, while the progress
bar on standard error does not. So the bar gives the interval between rows and where they start, and rows are counted.
"""

import re
from array import array
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from steadyrl.audit.logs.names import meaning_of
from steadyrl.audit.logs.recorder import Recorder

_PAIR = re.compile(r"""['"]([^'"]{1,200})['"]: (?:[\w.]{1,20}\(|['"])?([-+.\w]+)""")
_BAR = re.compile(r"(?:^|[\])}]|(?i:train\w*):) *\d+%\|[^|]*\| *(\d{1,12})/(\d{1,12}) ")
_BOOKKEEPING = {"epoch", "num_tokens", "step", "global_step", "train_runtime", "train_steps_per_second"}


@dataclass
class _Bar:
    total: int
    at: int = 0
    first: int | None = None  # its first position above 0, which is far above after a resume
    redrawn: list[int] = field(default_factory=list)  # tqdm wipes it for each row, and draws it again


class TrlConsole:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._bars: dict[int, _Bar] = {}
        self._seen: dict[int, _Bar] = {}  # since the last row
        self._is_wanted: dict[str, bool] = {}
        self._start()

    def _start(self) -> None:
        self._bar: _Bar | None = None
        self._progress = (0.0, 0.0)  # epoch and tokens
        self._layouts: dict[tuple[str, ...], tuple[tuple[str, ...], bool]] = {}
        self._rows: list[tuple[tuple[str, ...], bool]] = []  # the keys, and whether it is an evaluation
        self._values, self._positions, self._epochs = array("d"), array("q"), array("d")

    def note_bar(self, line: str, was_wiped: bool) -> None:
        for match in _BAR.finditer(line):
            at, total = int(match[1]), int(match[2])
            if (bar := self._bars.get(total)) is None or at < bar.at:
                bar = self._bars[total] = _Bar(total)
            if at and (was_wiped or at == bar.at) and len(bar.redrawn) < 200 and bar.redrawn[-1:] != [at]:
                bar.redrawn.append(at)
            bar.at, bar.first, self._seen[total] = at, bar.first or at or None, bar

    def read_row(self, text: str) -> None:
        row, is_wanted = {}, self._is_wanted
        for key, value in _PAIR.findall(text):
            if (wanted := is_wanted.get(key)) is None:
                wanted = is_wanted[key] = key in _BOOKKEEPING or meaning_of(key) is not None
            if wanted:
                with suppress(ValueError):
                    row[key] = float(value)
        if "train_runtime" in row:
            self.finish(row["train_runtime"] * row.get("train_steps_per_second", 0))
            self._recorder.end_run()
        elif (step := row.get("step", row.get("global_step"))) is not None and 0 <= step < 1e15:
            self._recorder.add(int(step), row.items())
        elif "eval_reward" in row:
            self._keep({"eval_reward": row["eval_reward"]}, is_evaluation=True)
        elif ("loss" in row or "reward" in row) and len(row) > 1:
            self._training_row(row)

    def _training_row(self, row: dict[str, float]) -> None:
        epoch, tokens = row.pop("epoch", self._progress[0]), row.pop("num_tokens", 0.0)
        if tokens and (epoch, tokens) == self._progress and not self._seen:
            return  # printed twice
        was_reset = self._bar is not None and self._bars[self._bar.total] is not self._bar
        if was_reset or epoch < self._progress[0] or 0 < tokens < self._progress[1]:
            self.finish()
        if self._bar is None and self._seen:  # other bars, such as an evaluation's, are over or began later
            self._bar = max(self._seen.values(), key=lambda bar: (bar.at < bar.total, len(bar.redrawn)))
        self._progress, self._seen = (epoch, tokens), {}
        self._positions.append(self._bar.at if self._bar else 0)
        self._epochs.append(epoch)
        self._keep(row, is_evaluation=False)

    def _keep(self, row: dict[str, float], is_evaluation: bool) -> None:
        self._rows.append(self._layouts.setdefault(keys := tuple(row), (keys, is_evaluation)))
        self._values.extend(row.values())

    def finish(self, total_steps: float = 0) -> None:
        """Numbers the rows of one process."""
        if self._rows:
            interval, first, follows_bar = self._spacing(total_steps)
            places, values, step = zip(self._positions, self._strides(), strict=True), iter(self._values), None
            for keys, is_evaluation in self._rows:
                if not is_evaluation:
                    position, stride = next(places)
                    reached = position // interval * interval * follows_bar
                    step = first if step is None else max((step // interval + stride) * interval, reached)
                self._recorder.add(max(0, first - interval) if step is None else step, zip(keys, values, strict=False))
            if self._bar is None and not total_steps and self._positions:
                message = "The log has no progress bar and no step numbers, so each logged row counts as one step."
                self._recorder.remark("steps-counted", message, "Give trainer_state.json, or keep standard error too.")
        self._start()

    def _strides(self) -> list[int]:
        """1 for each row, or more where the epoch shows that rows before it are missing from the log."""
        gains = [0.0, *(later - earlier for earlier, later in pairwise(self._epochs))][: len(self._epochs)]
        usual = median(gains or [0])
        plain = [gain for gain in gains[1:] if gain <= 2.5 * usual]
        if not (usual > 0 and plain and min(plain) > 0):  # old versions round the epoch too coarsely
            return [1] * len(gains)
        mean = sum(plain) / len(plain)
        return [round(gain / mean) if 2.5 * usual < gain < 1e9 * usual else 1 for gain in gains]

    def _spacing(self, total_steps: float) -> tuple[int, int, bool]:
        """The steps between rows, the first row's step, and whether the rows kept pace with the bar."""
        bar, count = self._bar, max(1, sum(self._strides()))
        if bar is None or bar.first is None:
            interval = max(1, round(total_steps / count)) if 0 < total_steps < 1e12 else 1
            return interval, interval, False
        advances = [later - earlier for earlier, later in pairwise(self._positions[:2000])]
        follows_bar = bool(advances) and sum(map(bool, advances)) >= 0.8 * len(advances)
        gaps = Counter(later - earlier for earlier, later in pairwise(bar.redrawn))
        if follows_bar:
            interval, first = max(1, round(median(advances))), self._positions[0]
        elif gaps:
            interval, first = gaps.most_common(1)[0][0], bar.redrawn[0]
        else:
            start = bar.first - 1 if bar.at - bar.first + 1 >= count else 0
            interval = max(1, round((bar.at - start) / count))
            first = start + 1 + (interval > 1)
        return interval, 1 if first == 1 else max(1, -(-first // interval)) * interval, follows_bar
