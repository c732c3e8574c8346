"""What the rest of steadyrl asks of a sampler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.recipe import Sampling
from steadyrl.model.policy import Policy


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    seeds: tuple[int, ...]  # one for each reply; the replies depend on these, and on no other request
    # Hints, with which a sampler may reuse its work on a transcript.
    in_transcript: bool = False
    extends: Prompt | None = None  # a prompt of the call just before, with which this one begins


class Sampler(Protocol):
    def sample(self, requests: Sequence[Request], settings: Sampling) -> list[tuple[Turn, ...]]:
        """For each request, one turn per seed."""

    def sync(self, policy: Policy) -> None:
        """Sample from these weights from now on."""
