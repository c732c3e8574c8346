"""What training, evaluation and verification hand back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from steadyrl.core.episodes import Episode, Task, text_of
from steadyrl.core.text import without_secrets


@dataclass(frozen=True)
class Example:
    prompt: str
    completion: str
    reward: float | None

    @classmethod
    def of(cls, task: Task, episode: Episode) -> Self:
        play = episode.play
        if play is None:
            return cls(text_of(task.messages[-1]), episode.text, episode.reward)
        said = (text for exchange in play.exchanges for text in (exchange.reply.strip(), exchange.observation) if text)
        return cls(without_secrets(play.goal), without_secrets(" -> ".join(said)), episode.reward)


@dataclass(frozen=True)
class Evaluation:
    """Means are over tasks, so the standard error reflects the choice of tasks as well as the sampling."""

    step: int | None  # None outside a training run
    tasks: int
    samples_per_task: int
    reward: float | None
    standard_error: float | None
    pass_at: Mapping[int, float]
    rewards: Mapping[str, float]
    truncated_share: float
    unscored: int
    examples: tuple[Example, ...]
    outcomes: Mapping[str, int] = field(default_factory=dict)
    lowest_reward: float | None = None

    def rank(self, lowest_reward: float) -> tuple[bool, float]:
        """Higher is better. An episode without a score counts as the worst, or failing would look like skill."""
        unscored_share = self.unscored / (self.tasks * self.samples_per_task)
        return unscored_share < 0.5, (self.reward or 0.0) * (1 - unscored_share) + lowest_reward * unscored_share

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        pass_at = {int(k): share for k, share in record["pass_at"].items()}
        return cls(**{**record, "pass_at": pass_at, "examples": tuple(Example(**one) for one in record["examples"])})


@dataclass(frozen=True)
class RunResult:
    folder: Path
    final: Path
    steps: int
    metrics: Mapping[str, float | None]  # of the last step
    evaluations: tuple[Evaluation, ...]


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    difference: float
    tolerance: float
    detail: str


@dataclass(frozen=True)
class Verification:
    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)
