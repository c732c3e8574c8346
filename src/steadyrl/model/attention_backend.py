"""How the learner runs whole sequences through a model's layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.network import Network


@dataclass(frozen=True)
class ForwardPass:
    indices: list[int]  # of the sequences that it ran
    hidden: Tensor  # [their sampled tokens, width]: the state from which each of those tokens is predicted


class AttentionBackend(Protocol):
    shares_prefix: bool

    def passes(self, network: Network, sequences: Sequence[MergedSequence], per_pass: int) -> Iterator[ForwardPass]:
        """With gradients on, run the backward pass of each before asking for the next, and exhaust the iterator."""
