"""What a user's environment implements and hands back, and what an agent is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Observation:
    text: str = ""
    image: Any = None  # a PIL image, a uint8 array, encoded bytes or a path; or a list of them
    goal: str | None = None  # from reset: the instruction, in place of the task's own
    reward: float | None = None  # an episode's rewards are summed
    done: bool = False
    milestones: Sequence[str] = ()  # the names of the task's milestones that hold now
    unparseable: bool = False  # the reply held no action that this environment knows


class Env(Protocol):
    """One instance plays one episode at a time, and is used again for the next.

    It may also have `actions = "gui"`, to be stepped with an Action in place of the reply's text; `guidance`, which
    tells the model how to reply; `pattern`, a regular expression of valid replies; and a method `score()`, whose
    result is added to the reward however the episode ends.
    """

    def reset(self, task: Mapping[str, Any], seed: int) -> Observation:
        """`task` is the row. A group's episodes get the same `seed`, and should then start alike."""

    def step(self, action: Any) -> Observation: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Endpoint:
    """What an agent's OpenAI client needs to reach the policy. The key is good for one episode."""

    base_url: str
    api_key: str = field(repr=False)
    model: str
