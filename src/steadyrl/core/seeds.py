"""Random streams named by their purpose, so that no draw depends on what was drawn before it or beside it."""

import hashlib

Stream = tuple[int | str, ...]


def derive_seed(*name: int | str) -> int:
    """A 63-bit seed that depends on every part of `name` and on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=8).digest()) >> 1


def training_stream(seed: int, step: int) -> Stream:
    return seed, "train", step


def start_seed(stream: Stream, task_index: int) -> int:
    """What a group's environments are reset with; in 31 bits, which every one of them takes."""
    return derive_seed(*stream, task_index, "start") % 2**31
