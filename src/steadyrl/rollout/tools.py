"""What all of a run's rollouts work with."""

from dataclasses import dataclass
from functools import cached_property

from steadyrl.model.chat import Chat
from steadyrl.model.tool_calls import ToolCallReader
from steadyrl.rollout.endpoint.server import EndpointServer
from steadyrl.rollout.env_monitor import EnvMonitor
from steadyrl.tasks.agents.pool import EnvPool
from steadyrl.tasks.rewards.scorer import Scorer


@dataclass(frozen=True)
class RolloutTools:
    chat: Chat
    scorer: Scorer
    pool: EnvPool | None  # None where a task is answered in one turn
    monitor: EnvMonitor
    server: EndpointServer | None  # for an agent

    @property
    def env(self) -> EnvPool:
        assert self.pool is not None
        return self.pool

    @cached_property
    def tool_calls(self) -> ToolCallReader:
        return ToolCallReader(self.chat)
