"""Reports what goes wrong in environments, and stops a run whose environment never works."""

from collections.abc import Sequence

from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.text import counted
from steadyrl.rollout.shared_state import SHARED_STATE_FIX, find_shared_state
from steadyrl.tasks.agents.agent_state import AgentEpisodeState
from steadyrl.tasks.agents.episode_state import EpisodeState
from steadyrl.tasks.agents.pool import EnvPool
from steadyrl.tasks.isolation import WorkerFailure

MAX_DEAD_BATCHES = 5  # an environment that fails in every episode this often in a row stops the run
MIN_DEAD_EPISODES = 32  # but not before this many episodes, however few run at once
REPLAY_SHARE, MIN_REPLAY_SECONDS = 0.05, 0.5  # of the first round's time, for the search for shared state


class EnvMonitor:
    def __init__(self, notify: Notify) -> None:
        self.notify = notify
        self._dead_batches = self._dead_episodes = 0
        self._told: set[object] = set()
        self._has_looked = False
        self.kept_episodes: list[EpisodeState] | None = (
            None  # if this is a list, a caller looks for shared state itself
        )

    def report(self, batch: Sequence[EpisodeState]) -> None:
        """Takes finished episodes in the order of their tasks, `env.workers` at a time."""
        self._report_failures(batch)
        for state in batch:
            for key, finding in state.doubts.items():
                if key not in self._told:
                    self._told.add(key)
                    self.notify(finding)

    def look_for_shared_state(self, pool: EnvPool, states: Sequence[EpisodeState], round_seconds: float) -> None:
        """Once. A tool's calls are not repeated unasked, and instances are apart by the recipe's word."""
        spec, is_first, self._has_looked = pool.spec, not self._has_looked, True
        if self.kept_episodes is not None:
            self.kept_episodes[:] = states
        elif is_first and spec.check_shared_state and spec.name and not (spec.is_native or spec.instances):
            problem = find_shared_state(pool, states, max(MIN_REPLAY_SECONDS, REPLAY_SHARE * round_seconds))
            if problem:
                raise RunError(f"{problem} {SHARED_STATE_FIX}")

    def _report_failures(self, batch: Sequence[EpisodeState]) -> None:
        failures = [(one.failure, one.task) for one in batch if one.failure and one.ending == "env_failed"]
        rewarded = [(one.failure, one.task) for one in batch if one.failure and one.ending != "env_failed"]
        subject = "The agent" if isinstance(batch[0], AgentEpisodeState) else "The environment"
        if rewarded:
            failure, task = rewarded[0]
            count = counted(len(rewarded), "episode")
            message = f"{subject} {failure.what}, on {task.place}. {count} got the recipe's reward for that."
            self.notify(Finding("failure-rewarded", "note", message))
        all_failed = len(failures) == len(batch)
        self._dead_batches = self._dead_batches + 1 if all_failed else 0
        self._dead_episodes = self._dead_episodes + len(batch) if all_failed else 0
        if not failures:
            return
        failure, task = failures[0]
        cause = f"{subject} {failure.what}, on {task.place}."
        if self._dead_batches >= MAX_DEAD_BATCHES and self._dead_episodes >= MIN_DEAD_EPISODES:
            raise RunError(f"{cause} It has failed in {self._dead_episodes} episodes in a row. Mend it.")
        message = f"{cause} It is restarted, and {counted(len(failures), 'episode')} had to be left out."
        self.notify(Finding("env-failed", "warning", message, _advice(failure)))


def _advice(failure: WorkerFailure) -> str:
    if failure.timed_out:
        return (
            "If it is only slow, raise env.timeout_seconds. If the model's action hangs it, set env.timeout_reward, "
            "or the model never learns to avoid that and the logged reward is too high."
        )
    if "'str' object has no attribute" in failure.what:
        return 'To be stepped with an Action in place of text, give it `actions = "gui"`.'
    return "If the model's action causes this, set env.crash_reward, so that it learns to avoid it."
