"""Reports what goes wrong in environments, and stops a run whose environment never works."""

from collections.abc import Sequence

from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.text import counted
from steadyrl.tasks.agents.episode_state import EpisodeState
from steadyrl.tasks.isolation import WorkerFailure

MAX_DEAD_BATCHES = 5  # an environment that fails in every episode this often in a row stops the run
MIN_DEAD_EPISODES = 32  # but not before this many episodes, however few run at once


class EnvMonitor:
    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._dead_batches = self._dead_episodes = 0
        self._misspelt: set[tuple[str, str]] = set()

    def report(self, batch: Sequence[EpisodeState]) -> None:
        """Takes finished episodes in the order of their tasks, `env.workers` at a time."""
        self._report_failures(batch)
        for state in batch:
            if state.misspelt and state.misspelt not in self._misspelt:
                self._misspelt.add(state.misspelt)
                reported, meant = state.misspelt
                message = f"The environment reports the milestone {reported!r}, which {state.task.place} does not have."
                self._notify(Finding("unknown-milestone", "warning", message, f"Did you mean {meant!r}?"))

    def _report_failures(self, batch: Sequence[EpisodeState]) -> None:
        failures = [(state.failure, state.task) for state in batch if state.failure]
        all_failed = len(failures) == len(batch)
        self._dead_batches = self._dead_batches + 1 if all_failed else 0
        self._dead_episodes = self._dead_episodes + len(batch) if all_failed else 0
        if not failures:
            return
        failure, task = failures[0]
        cause = f"The environment {failure.what}, on {task.place}."
        if self._dead_batches >= MAX_DEAD_BATCHES and self._dead_episodes >= MIN_DEAD_EPISODES:
            raise RunError(f"{cause} It has failed in {self._dead_episodes} episodes in a row. Mend it.")
        message = f"{cause} It is restarted, and {counted(len(failures), 'episode')} had to be left out."
        self._notify(Finding("env-failed", "warning", message, _advice(failure)))


def _advice(failure: WorkerFailure) -> str | None:
    if failure.timed_out:
        return "If it is only slow, raise env.timeout_seconds."
    if "'str' object has no attribute" in failure.what:
        return 'To be stepped with an Action in place of text, give it `actions = "gui"`.'
    return None
