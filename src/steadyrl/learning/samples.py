"""What the learner is given: sequences with an advantage for each token in their loss mask.

The learner does not know where those advantages came from.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from steadyrl.core.algorithm import Algorithm
from steadyrl.core.episodes import Turn
from steadyrl.model.merged_sequence import MergedSequence, merge_turns

SampleKey = tuple[int, int]  # the rollout's number in the step, and the sequence's number in the rollout


@dataclass(frozen=True)
class Sample:
    key: SampleKey
    sequence: MergedSequence  # has the ids and the loss mask
    advantages: tuple[float, ...]  # one for each token in the loss mask
    token_weight: float = 1.0  # of each of those tokens in an update's loss

    def __post_init__(self) -> None:
        if len(self.advantages) != self.sequence.sampled_tokens:
            raise ValueError("a sample holds one advantage for each sampled token")

    @property
    def sampler_logprobs(self) -> list[float]:
        return [logprob for turn in self.sequence.turns for logprob in turn.logprobs]


RolloutSamples = tuple[Sample, ...]  # empty for a rollout that is left out of the loss


@dataclass(frozen=True)
class SampleBatch:
    rollouts: Sequence[RolloutSamples]
    witness: Turn | None = None  # is scored to measure the gap to the sampler, if no sample has anything to teach


@dataclass(frozen=True)
class Update:
    """Samples that cannot move the gradient are left out of `samples`, but count in the weights and in `tokens`."""

    samples: tuple[Sample, ...]
    tokens: int


def make_samples(rollout_number: int, turns: Sequence[Turn], advantages: Sequence[float]) -> RolloutSamples:
    """`advantages` has a value for each token that the turns sampled."""
    samples, start = [], 0
    for number, sequence in enumerate(merge_turns(turns)):
        end = start + sequence.sampled_tokens
        samples.append(Sample((rollout_number, number), sequence, tuple(advantages[start:end])))
        start = end
    return tuple(samples)


def make_update(rollouts: Sequence[RolloutSamples], algorithm: Algorithm, max_new_tokens: int) -> Update:
    """Fixes each token's weight in the loss, so that the loss is a plain sum however it is split into passes."""
    counted = [samples for samples in rollouts if samples]
    lengths = [sum(len(sample.advantages) for sample in samples) for samples in counted]
    tokens, weighted = sum(lengths), []
    for samples, length in zip(counted, lengths, strict=True):
        denominator = {
            "token": tokens,
            "sequence": len(counted) * length,
            "constant": len(counted) * max_new_tokens,
            "sum": len(counted),
        }[algorithm.averaging]
        for sample in samples:
            if any(sample.advantages) or algorithm.has_kl_loss or algorithm.entropy_coef:
                weighted.append(replace(sample, token_weight=1 / denominator))
    return Update(tuple(weighted), tokens)
