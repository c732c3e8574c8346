"""An episode of a user's agent, which makes its own prompts and ends when it returns."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from steadyrl.core.episodes import Ending, Episode, Exchange
from steadyrl.tasks.agents.episode_state import EpisodeState, PromptView
from steadyrl.tasks.agents.requests import CheckedObservation
from steadyrl.tasks.agents.tool_state import row_as_given
from steadyrl.tasks.isolation import WorkerFailure

_REFUSAL = re.compile(r"env\.max_turns|context.?(length|window)", re.IGNORECASE)


class AgentEpisodeState(EpisodeState):
    def restart(self) -> None:
        super().restart()
        self.refusal: Ending | None = None  # the limit that its latest call met, if it met one

    def _row(self) -> dict[str, Any]:
        return row_as_given(self.task)

    def view(self) -> PromptView:
        """The row's own prompt, which is the best guess at the agent's first."""
        return PromptView(self.task.messages, self.task.images, False)

    def conclude(
        self, exchanges: Sequence[Exchange], last_content: str, seen: CheckedObservation | WorkerFailure
    ) -> None:
        for exchange in exchanges:
            self._exchanges.append(replace(exchange, reward=self._earn(CheckedObservation(exchange.observation))))
        if isinstance(seen, CheckedObservation) and exchanges:
            self._earn(seen)
            self._reply, self.ending = last_content if seen.answer is None else seen.answer, self.refusal or "done"
        elif isinstance(seen, CheckedObservation):
            self.fail(WorkerFailure("got no reply from the endpoint. Give its client endpoint.base_url", False))
        elif self.refusal and exchanges and _REFUSAL.search(seen.what):  # it has passed that on, and earned nothing
            self._rewards.append(0.0)
            self.ending = self.refusal
        else:
            self.fail(seen, by_the_policy=bool(exchanges))

    def result(self) -> Episode:
        return replace(super().result(), text=self._reply)
