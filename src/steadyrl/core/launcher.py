"""This process's place among those that torchrun, or a launcher like it, has started."""

import os
from dataclasses import dataclass

from steadyrl.core.errors import InputError


@dataclass(frozen=True)
class Launched:
    rank: int
    size: int
    local_rank: int
    local_size: int


def launched() -> Launched | None:
    """None for a process on its own."""
    given = os.environ
    if not {"RANK", "WORLD_SIZE"} <= given.keys():
        return None
    try:
        local_rank = int(given.get("LOCAL_RANK", 0))
        local_size = int(given.get("LOCAL_WORLD_SIZE", local_rank + 1))
        return Launched(int(given["RANK"]), int(given["WORLD_SIZE"]), local_rank, local_size)
    except ValueError:
        raise InputError("RANK and WORLD_SIZE should be whole numbers, as torchrun sets them. Unset them.") from None
