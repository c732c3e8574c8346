"""`diagnose`: a verdict on each run in a log."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from steadyrl.audit.logs.detectors.verdict import Verdict, examine
from steadyrl.audit.logs.reader import read_runs
from steadyrl.audit.logs.run import LoggedRun, Symptom

if TYPE_CHECKING:
    from steadyrl.audit.logs.baseline import Comparison

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Diagnosis:
    run: LoggedRun
    verdict: Verdict
    onset_step: int | None
    findings: tuple[Symptom, ...]
    comparison: "Comparison | None" = None


def diagnose(log: Place, *, baseline: Place | None = None, repository: Place | None = None) -> list[Diagnosis]:
    """Say whether each run in a log or a folder went wrong, at which step, and what to try.

    Each is compared with the last run in `baseline`. `repository` holds their commits, if it is not found by itself.
    """
    runs = read_runs(Path(log).expanduser())
    good = None if baseline is None else read_runs(Path(baseline).expanduser())[-1]
    return [_diagnosis(run, os.fspath(log), good, None if repository is None else Path(repository)) for run in runs]


def _diagnosis(run: LoggedRun, file: str, good: LoggedRun | None, repository: Path | None) -> Diagnosis:
    examination, comparison = examine(run), None
    if good:
        from steadyrl.audit.logs.baseline import compare_runs

        comparison = compare_runs(good, run, repository)
    findings = tuple(replace(symptom, file=file) for symptom in examination.symptoms)
    return Diagnosis(run, examination.verdict, examination.onset_step, findings, comparison)
