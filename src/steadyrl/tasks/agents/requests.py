"""What passes between the trainer and the worker that hosts an environment, tools or an agent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from steadyrl.core.agent import ActionKind
from steadyrl.core.episodes import Images, Message, ToolCall, ToolSchema
from steadyrl.tasks.agents.gui import Action
from steadyrl.tasks.agents.protocol import Endpoint


@dataclass(frozen=True)
class ResetRequest:
    task: Mapping[str, Any]
    seed: int
    round_number: int = 0  # rewards have seen all episodes of earlier rounds


@dataclass(frozen=True)
class StepRequest:
    action: Action | str


@dataclass(frozen=True)
class CallRequest:
    calls: tuple[ToolCall, ...]
    offered: frozenset[str]  # the names of the tools that the task was shown


@dataclass(frozen=True)
class ScoreRequest:
    """Asks for the environment's final score."""


@dataclass(frozen=True)
class AgentRequest:
    task: Mapping[str, Any]
    seed: int
    endpoint: Endpoint


EnvRequest = ResetRequest | StepRequest | CallRequest | ScoreRequest | AgentRequest


@dataclass(frozen=True)
class EnvTraits:
    actions: ActionKind = "text"
    guidance: str | None = None
    pattern: str | None = None
    scores: bool = False
    # Native tools, by the name of the environment that has them. None stands for the only one.
    schemas: Mapping[str | None, tuple[ToolSchema, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class CheckedObservation:
    """An Observation, checked."""

    text: str = ""
    images: Images = ()
    goal: str | None = None
    reward: float | None = None
    done: bool = False
    milestones: tuple[str, ...] = ()
    unparseable: bool = False
    messages: tuple[Message, ...] = ()  # with native tools, the text and the images as the model is shown them
    answer: str | None = None  # that an agent returned
    environment: Any = field(default=None, compare=False)  # as in Episode


class Host(Protocol):
    def traits(self) -> EnvTraits: ...
    def answer(self, request: Any) -> CheckedObservation: ...
    def close(self) -> None: ...
