"""Random streams named by their purpose, so that no draw depends on what was drawn before it or beside it."""

import hashlib


def derive_seed(*name: int | str) -> int:
    """A 63-bit seed that depends on every part of `name` and on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=8).digest()) >> 1
