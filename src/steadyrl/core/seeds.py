"""Random streams named by their purpose, so that no draw depends on what was drawn before it or beside it."""

import hashlib
from dataclasses import dataclass

Stream = tuple[int | str, ...]


def derive_seed(*name: int | str) -> int:
    """A 63-bit seed that depends on every part of `name` and on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class ReplySeed:
    """Names the random stream of one reply."""

    group: Stream
    sample: int  # the rollout's number in its group
    turn: int | None = None  # None outside an environment

    @property
    def value(self) -> int:
        rollout_seed = derive_seed(*self.group, self.sample)
        return rollout_seed if self.turn is None else derive_seed(rollout_seed, self.turn)


def training_stream(seed: int, step: int) -> Stream:
    return seed, "train", step


def start_seed(stream: Stream, task_index: int) -> int:
    """What a group's environments are reset with; in 31 bits, which every one of them takes."""
    return derive_seed(*stream, task_index, "start") % 2**31
