"""The work that both trainers are given."""

import zlib
from typing import Any

PROMPTS_PER_STEP = 2
GROUP_SIZE = 8
MAX_NEW_TOKENS = 64
LEARNING_RATE = 1e-6

_SUBJECTS = [
    "a lighthouse keeper",
    "a lost robot",
    "a mountain baker",
    "a river pilot",
    "an old mapmaker",
    "a beekeeper",
]
_PLACES = [
    "harbour",
    "orchard",
    "library",
    "market",
    "bridge",
    "mill",
    "tower",
    "garden",
    "school",
    "station",
    "forest",
]


def rows(length: str) -> list[dict[str, Any]]:
    """Prompts of about 55 or 275 tokens once rendered, whose answers mostly run to the limit."""
    made = []
    for number, subject in enumerate(_SUBJECTS):
        notes = "".join(
            f"On day {day + number}, {subject} walks to the {place} and counts {11 + 7 * day} lanterns. "
            for day, place in enumerate(_PLACES if length == "long" else [])
        )
        request = f"Write a long and detailed story about {subject}, with a clear beginning, a middle and a happy end."
        made.append({"prompt": [{"role": "user", "content": notes + request}]})
    return made


def reward(completion_ids: list[list[int]]) -> list[float]:
    """Differs between any two completions, so that no trainer can skip a row."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
