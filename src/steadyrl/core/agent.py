"""The recipe's `env` section: where an agent acts, what it is shown, and when an episode ends."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from steadyrl.core.fields import ONE_OR_MANY, Args, Count, Real, Seconds, Section, Text, Whole, spelled

HISTORY_TURNS = 4
MAX_TURNS = 10_000
MAX_WORKERS = 1024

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


class EnvSpec(Section):
    name: Text | None = None
    tools: Annotated[tuple[Text, ...], ONE_OR_MANY] = ()
    args: Args = Field(default_factory=dict)
    weight: Real = 1.0
    actions: Annotated[ActionKind, spelled()] | None = None
    context: Annotated[Literal["transcript", "fresh"], spelled()] | None = None
    history_turns: Whole = HISTORY_TURNS
    max_turns: Annotated[Count, Field(le=MAX_TURNS)] = 10
    stuck_turns: Whole = 3
    on_unparseable: Annotated[Literal["end", "continue"], spelled()] = "end"
    wording: Wording = Wording()
    workers: Annotated[Count, Field(le=MAX_WORKERS)] | None = None
    timeout_seconds: Seconds = 60.0
    isolate: bool | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.name is None) == (not self.tools):
            raise ValueError("give either name, as in `name: env.py:MyEnv`, or tools, as in `tools: [tools.py:search]`")
        if self.tools and (self.args or self.actions == "gui"):
            raise ValueError("args and `actions: gui` are for an environment, not for tools. Remove them")
        return self
