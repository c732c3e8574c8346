"""Finds the metrics among whatever else was printed: the consoles of all five trainers, and JSON lines."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from steadyrl.audit.logs import dumps
from steadyrl.audit.logs.json_rows import add_row
from steadyrl.audit.logs.names import meaning_of
from steadyrl.audit.logs.recorder import Recorder
from steadyrl.audit.logs.run import Provenance
from steadyrl.audit.logs.trl_console import TrlConsole

MAX_IDLE_PARENTS = MAX_IDLE_KEYS = 300
_RAY = re.compile(r"(?:\[\d+m)?\([\w. ]{0,80}pid=\d+[^)]{0,80}\)(?:\[0m)? ?")
_VERL = re.compile(r"(?<![\w/])step:(\d{1,15}) - ")
_EASYR1 = re.compile(r"Step (\d{1,15})")
_EASYR1_ENTRY = re.compile(r"( *)([\w@./-]+):(?: (\S+))?")
_NEMO_BANNER = re.compile(r"={5} (Step|Epoch) (\d{1,15})/")
_NEMO_BULLETS = {
    **dict.fromkeys(("Avg Reward", "Avg Total Reward"), "train/reward"),  # and not the filtered one, which flatters
    "Loss": "train/loss",
    "Generation KL Error": "train/gen_kl_error",
    "Mean Generation Length": "train/mean_gen_tokens_per_sample",
    "Accuracy": "validation/accuracy",
}
_NEMO_BULLET = re.compile(rf" ({'|'.join(_NEMO_BULLETS)}): (\S+)")
_OURS = re.compile(r"step +(\d{1,15})/\d+  reward ")
_OUR_KEYS = {"reward": "reward", "length": "completion_length", "grad norm": "grad_norm"}


def read_console(lines: Iterable[str], recorder: Recorder) -> None:
    console = _ConsoleParser(recorder)
    for line in lines:
        console.read(line)
    console.finish()


class _ConsoleParser:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._trl = recorder, TrlConsole(recorder)
        self._speaker = ""  # Ray's prefix of the process whose block of lines is being read
        self._dump: list[str] = []
        self._block_step: int | None = None
        self._block_path: list[str] = []
        self._block: list[tuple[str, float]] = []
        # Most of a block's lines mean nothing here, and are known again by all that precedes their value.
        self._idle_by_parent: dict[tuple[str, ...], set[str]] = {}
        self._idle: set[str] = set()
        self._nemo_step: int | None = None
        self._nemo_offset = 0
        self._was_wiped = False

    def read(self, line: str) -> None:
        if self._idle and line.rpartition(": ")[0] in self._idle:
            return
        speaker = ""
        if "%|" in line:
            self._trl.note_bar(line, self._was_wiped)
            self._was_wiped = False
            if "{" not in line and "pid=" not in line and "step:" not in line:
                return
        elif line.isspace():
            self._was_wiped = True
            return
        if "pid=" in line and (prefixes := list(_RAY.finditer(line, 0, 2000))):
            speaker, line = prefixes[-1][0], line[prefixes[-1].end() :]
        if (self._dump or self._block_step is not None) and speaker == self._speaker and self._continues(line):
            return

        if "step:" in line and (found := _VERL.search(line)):
            pairs = (pair.rpartition(":") for pair in line[found.end() :].split(" - "))
            self._recorder.add(int(found[1]), _numbers((key, text) for key, _, text in pairs))
        elif "{" in line and "}" in line and "actor_rollout_ref" not in line:
            self._row(line[line.index("{") : line.rindex("}") + 1])
        elif "tep " in line or "Epoch " in line:
            self._heading(line.strip(), speaker)
        elif self._nemo_step is not None and (bullet := _NEMO_BULLET.search(line, 0, 200)):
            self._recorder.framework = "nemo-rl"
            self._recorder.add(self._nemo_step, _numbers([(_NEMO_BULLETS[bullet[1]], bullet[2])]))
        elif ("onfig" in line or "actor_rollout_ref" in line) and dumps.starts_a_dump(line):
            self._end_blocks()
            self._dump, self._speaker = [line], speaker

    def finish(self) -> None:
        self._end_blocks()
        self._trl.finish()

    def _row(self, text: str) -> None:
        if text.startswith(('{"', '{ "')):
            with suppress(ValueError, RecursionError):
                if add_row(json.loads(text), self._recorder):
                    return
        if "loss" in text or "reward" in text:
            self._trl.read_row(text)

    def _heading(self, line: str, speaker: str) -> None:
        if found := _EASYR1.fullmatch(line):
            self._end_blocks()
            self._block_step, self._speaker = int(found[1]), speaker
        elif found := _NEMO_BANNER.search(line):
            number = int(found[2])
            if found[1] == "Step":
                self._nemo_step = self._nemo_offset + number
            else:  # the banner's steps start again in each epoch
                self._nemo_offset = (self._nemo_step or 0) * (number > 1)
        elif found := re.search(r"Starting validation at step (\d{1,15})", line):
            self._nemo_step = int(found[1])
        elif found := _OURS.match(line):
            pairs = (part.rpartition(" ") for part in line.split("  "))
            self._recorder.framework = "steadyrl"
            self._recorder.add(int(found[1]), _numbers((_OUR_KEYS.get(name, ""), text) for name, _, text in pairs))

    def _continues(self, line: str) -> bool:
        if self._dump and dumps.continues_a_dump(self._dump, line):
            self._dump.append(line)
            return True
        if self._block_step is not None and (entry := _EASYR1_ENTRY.fullmatch(line.rstrip())):
            path = self._block_path
            path[len(entry[1]) // 2 :] = [entry[2]]
            if len(self._idle_by_parent) > MAX_IDLE_PARENTS:
                self._idle_by_parent.clear()
            self._idle = self._idle_by_parent.setdefault(tuple(path[:-1] if entry[3] else path), set())
            if entry[3] and meaning_of(key := "/".join(path)):
                self._block += _numbers([(key, entry[3])])
            elif entry[3] and len(self._idle) < MAX_IDLE_KEYS:
                self._idle.add(f"{self._speaker}{entry[1]}{entry[2]}")
            return True
        if self._dump or not line.startswith(" "):
            self._end_blocks()
        return False

    def _end_blocks(self) -> None:
        if self._block and self._block_step is not None:
            self._recorder.framework = "easyr1"
            self._recorder.add(self._block_step, self._block)
        if self._dump and (read := dumps.read_dump(self._dump))[1]:
            self._trl.finish()
            self._recorder.announce(Provenance(settings=read[1]))
        self._dump, self._block_step, self._block_path, self._block = [], None, [], []
        self._idle = set()


def _numbers(pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, float]]:
    """Also as numpy and YAML spell them: np.float64(0.5), .nan"""
    for key, text in pairs:
        if meaning_of(key):
            try:
                yield key, float(text)
            except ValueError:
                if number := re.match(r"(?:[\w.]+\()?(-?)\.?(nan|inf|(?<!\.)\d[\d.]*(?:e[-+]?\d+)?)", text.strip()):
                    with suppress(ValueError):
                        yield key, float(number[1] + number[2])
