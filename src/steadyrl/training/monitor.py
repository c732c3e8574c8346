"""Runs `diagnose`'s detectors on a run as it goes."""

from collections.abc import Iterable, Sequence
from typing import Any

from steadyrl.audit.logs.detectors.curves import Curve
from steadyrl.audit.logs.detectors.falls import sound_until
from steadyrl.audit.logs.detectors.verdict import Examination, examine
from steadyrl.audit.logs.json_rows import add_row
from steadyrl.audit.logs.recorder import Recorder
from steadyrl.audit.logs.run import Provenance, Symptom
from steadyrl.core.results import Evaluation


class RunMonitor:
    """It keeps no state but the metrics, so a resumed run sees what the unbroken one would."""

    def __init__(self, dtype: str, metrics: Iterable[dict[str, Any]], evaluations: Iterable[Evaluation]) -> None:
        self._recorder = Recorder("this run", "steadyrl")
        self._recorder.announce(Provenance(settings={"model.dtype": dtype}))
        self._told: dict[tuple[str, str], int] = {}  # the last step at which each rule and severity held
        self.examination = Examination("too-short", None, ())
        self._suspect_step: int | None = None
        for line in metrics:
            self.add_metrics(line)
        for evaluation in evaluations:
            self.add_evaluation(evaluation)

    def add_metrics(self, metrics: dict[str, Any]) -> None:
        add_row(dict(metrics), self._recorder)

    def add_evaluation(self, evaluation: Evaluation) -> None:
        if evaluation.reward is not None:
            self._recorder.add(evaluation.step or 0, [("eval/reward", evaluation.reward)])

    def new_symptoms(self, step: int) -> list[Symptom]:
        """The symptoms that have appeared since it was last asked."""
        run = self._recorder.current()
        if run is None:
            return []
        self.examination, reward = examine(run), Curve.of(run.series.get("reward"))
        self._suspect_step = sound_until(reward) if reward else None
        if self.examination.verdict == "too-short":
            return []
        present = [one for one in self.examination.symptoms if one.severity != "note" and one.step is not None]
        news = [one for one in present if (one.step or 0) > self._told.get((one.rule, one.severity), -1)]
        self._told |= {(one.rule, one.severity): step for one in present}
        return news

    def sound_step(self, saved_steps: Sequence[int]) -> int | None:
        return min(_from_before(saved_steps, self.examination.onset_step), default=None)

    def steps_to_keep(self, saved_steps: Sequence[int], is_complete: bool) -> set[int]:
        """A fall is certain only some steps after its onset, by when the checkpoint from before would be gone."""
        suspect = None if is_complete else self._suspect_step
        return _from_before(saved_steps, self.examination.onset_step) | _from_before(saved_steps, suspect)


def _from_before(saved_steps: Sequence[int], onset: int | None) -> set[int]:
    """The last checkpoint, and one more if that holds the very weights which sampled the onset's step."""
    earlier = [step for step in saved_steps if step < (onset or 0)]
    return set(earlier[-2:] if earlier and earlier[-1] + 1 == onset else earlier[-1:])
