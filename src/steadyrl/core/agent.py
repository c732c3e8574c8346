"""The recipe's `env` section: where an agent acts, what it is shown, and when an episode ends."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from steadyrl.core.fields import ONE_OR_MANY, Args, Count, Real, Seconds, Section, Text, Whole, spelled

HISTORY_TURNS = 4
MAX_TURNS = 10_000
MAX_WORKERS = 1024
DEFAULT_AGENT_TURNS = 100  # an agent has its own limit, and this one only stops a runaway

ActionKind = Literal["text", "gui"]


class Wording(Section):
    """The fixed words of an agent's prompt. None takes the environment's own, and empty text leaves a part out."""

    system: str | None = None
    goal: str = "Goal: {instruction}"
    history: str = "Previous actions:\n{actions}"
    guidance: str | None = None
    unparseable: Text = "That reply held no valid action."

    @field_validator("goal")
    @classmethod
    def _names_the_instruction(cls, text: str) -> str:
        if "{instruction}" not in text:
            raise ValueError("should hold {instruction}, or the model would never learn its task")
        return text

    @field_validator("history")
    @classmethod
    def _names_the_actions(cls, text: str) -> str:
        if text and "{actions}" not in text:
            raise ValueError("should hold {actions}, or be empty")
        return text


class McpServer(Section):
    command: Text | None = None
    args: tuple[str, ...] = ()
    variables: Annotated[tuple[Text, ...], ONE_OR_MANY] = ()  # of the environment, that the command is given
    url: Text | None = None
    per_episode: bool = False

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either command, as in `{command: python, args: [server.py]}`, or url")
        return self


class EnvSpec(Section):
    name: Text | None = None
    tools: Annotated[tuple[Text, ...], ONE_OR_MANY] = ()
    mcp: Annotated[tuple[McpServer, ...], ONE_OR_MANY] = ()
    agent: Text | None = None
    tool_format: Annotated[Literal["text", "native"], spelled()] | None = None
    args: Args = Field(default_factory=dict)
    instances: Annotated[tuple[Args, ...], Field(max_length=MAX_WORKERS)] = ()
    weight: Real = 1.0
    actions: Annotated[ActionKind, spelled()] | None = None
    context: Annotated[Literal["transcript", "fresh"], spelled()] | None = None
    history_turns: Whole = HISTORY_TURNS
    max_turns: Annotated[Count, Field(le=MAX_TURNS)] = 10
    max_tool_rounds: Whole | None = None
    max_episode_tokens: Count | None = None
    stuck_turns: Whole = 3
    on_unparseable: Annotated[Literal["end", "continue"], spelled()] = "end"
    wording: Wording = Wording()
    workers: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    timeout_seconds: Seconds = 60.0
    timeout_reward: Real | None = None
    crash_reward: Real | None = None
    outage_seconds: Seconds = 600.0
    isolate: bool | None = None
    check_shared_state: bool = True

    @model_validator(mode="before")
    @classmethod
    def _more_turns_for_an_agent(cls, given: Any) -> Any:
        is_agent = isinstance(given, dict) and given.get("agent")
        return {"max_turns": DEFAULT_AGENT_TURNS} | given if is_agent else given

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        has_tools = self.tools or self.mcp
        if self.agent and (self.name or has_tools or self.tool_format == "text"):
            raise ValueError("an agent brings its own tools and prompts. Remove name, tools, mcp and tool_format")
        if not (self.agent or self.is_native) and (self.name is None) == (not has_tools):
            raise ValueError(
                "give either name, as in `name: env.py:MyEnv`, or tools, as in `tools: [tools.py:search]`, "
                "or agent, as in `agent: agent.py:run`"
            )
        if not self.has_own_reward and (self.args or self.instances or self.actions == "gui"):
            raise ValueError("args, instances and `actions: gui` are for an environment, not for tools. Remove them")
        return self

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        has_wording = self.wording != Wording(unparseable=self.wording.unparseable)
        if (self.agent or self.is_native) and (has_wording or self.actions == "gui" or self.context == "fresh"):
            raise ValueError(
                "wording, `actions: gui` and `context: fresh` shape steadyrl's own prompts, which an agent and "
                "native tools do not use. Remove them; data.system_prompt gives a system message"
            )
        if self.agent and (self.max_episode_tokens or self.max_tool_rounds is not None):
            raise ValueError("max_episode_tokens and max_tool_rounds do not act on an agent. Use max_turns")
        if self.instances and self.workers not in (None, len(self.instances)):
            raise ValueError(f"workers is {self.workers}, but each of the instances has one worker. Remove workers")
        if any(one and one in self.instances[:at] for at, one in enumerate(self.instances)):
            raise ValueError("instances lists one machine twice, so two episodes would share it. Remove the repeat")
        if self.agent and self.instances and (self.timeout_reward, self.crash_reward) != (None, None):
            raise ValueError(
                "with an agent, a dead instance cannot be told from a failure that the policy caused. "
                "Remove timeout_reward and crash_reward, and have the agent return that reward itself"
            )
        return self

    @field_validator("instances", "mcp")
    @classmethod
    def _no_password_in_a_url(cls, entries: Any) -> Any:
        if re.search(r"://[^/\s@]+@", str(entries)):
            raise ValueError("has a URL with a password, and the recipe is saved with the run. Read it from a variable")
        return entries

    @property
    def is_native(self) -> bool:
        """Whether tools are shown and called in the model's own format."""
        return not self.agent and (self.tool_format == "native" if self.tool_format else bool(self.mcp))

    @property
    def has_own_reward(self) -> bool:
        """Whether it may give one, so that a recipe needs no other."""
        return bool(self.name or self.agent)
