"""The records that travel from the data, through sampling and rewards, to the learner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Message = Mapping[str, Any]
TokenIds = tuple[int, ...]


@dataclass(frozen=True)
class Task:
    """One row of data. It knows no tokenizer."""

    index: int
    place: str  # for messages, as in "tasks.jsonl:12"
    prompt: str | list[Message]  # as the row gave it; this is what rewards receive
    messages: tuple[Message, ...]
    columns: Mapping[str, Any]


@dataclass(frozen=True)
class Prompt:
    """Messages as the model sees them."""

    text: str
    ids: TokenIds


@dataclass(frozen=True)
class Turn:
    """One reply, exactly as it was sampled."""

    prompt: Prompt
    sampled_ids: TokenIds
    logprobs: tuple[float, ...]
    stop_reason: Literal["stop", "length"]
    # How many tokens top-k, top-p and min-p left to choose from at each position; None where they were off.
    choices: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.sampled_ids) == len(self.logprobs) == len(self.choices or self.logprobs):
            raise ValueError("a turn holds at least one sampled id, and one log-prob for each")


@dataclass(frozen=True)
class Episode:
    """One rollout of a task. A `reward` of None means that it could not be scored, which is not a reward of 0."""

    turns: tuple[Turn, ...]
    text: str
    reward: float | None = None  # the weighted sum of the recipe's rewards
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.sampled_ids) for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return any(turn.stop_reason == "length" for turn in self.turns)

    @property
    def outcome(self) -> Literal["finished", "truncated", "unscored"]:
        return "unscored" if self.reward is None else "truncated" if self.truncated else "finished"


@dataclass(frozen=True)
class Group:
    """The rollouts of one task in one step."""

    task: Task
    episodes: tuple[Episode, ...]
    greedy: Episode | None = None  # ReMax's baseline; never trained on
