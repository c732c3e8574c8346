"""What passes between the trainer and a reward function, in either direction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol


class Reward(Protocol):
    """A reward function, called as TRL calls it. It may also be async, or leave out what it does not use."""

    def __call__(self, prompts: list[Any], completions: list[Any], **columns: Any) -> Sequence[float | None]: ...


@dataclass(frozen=True)
class RewardInput:
    prompt: str | list[Mapping[str, Any]]
    completion: str
    completion_ids: tuple[int, ...]
    truncated: bool
    columns: Mapping[str, Any]
    prefill: str = ""  # the start of the reply that the prompt already holds, such as <think>
    message: Mapping[str, Any] | None = None  # these three as in Episode
    conversation: tuple[Mapping[str, Any], ...] = ()
    environment: Any = None
    task_index: int = 0
    # Only for a judge or a reward model: the first prompt as the policy saw it, and all that followed, as text.
    shown_prompt: tuple[Mapping[str, Any], ...] = ()
    shown_replies: tuple[Mapping[str, Any], ...] = ()


@dataclass(frozen=True)
class Call:
    samples: tuple[RewardInput, ...]
    steps_done: int = 0
    total_steps: int = 1
    seed: int | None = 0  # None goes on with the random numbers of the call before
    epochs_done: float = 0.0

    def cut_to(self, indices: Sequence[int]) -> "Call":
        return replace(self, samples=tuple(self.samples[index] for index in indices))


@dataclass(frozen=True)
class Score:
    value: float | None
    parts: Mapping[str, float] = field(default_factory=dict)  # further numbers, logged but not trained on
    notes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    """In place of a call's scores, or of one of them. `what` completes the sentence "The reward ..."."""

    what: str
    fix: str
    sample_index: int | None = None
    one_sample_can_cause: bool = True
    may_pass: bool = False  # so that it is worth trying again
    timed_out: bool = False
    is_worth_a_wait: bool = True
    retry_after_seconds: float = 0.0


Scores = list[Score | Failure]  # one for each sample


@dataclass(frozen=True)
class Needs:
    """What a function's signature asks for."""

    columns: tuple[tuple[str, ...], ...]  # that it cannot do without; each entry lists alternatives
    in_every_row: bool
    whole_batch: bool  # or else it takes one completion at a time
    is_async: bool
    takes_environments: bool = False
