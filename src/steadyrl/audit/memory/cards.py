"""GPUs by name, with the memory that their makers state."""

import re
from dataclasses import dataclass

from steadyrl.core.errors import InputError
from steadyrl.core.text import excerpt


@dataclass(frozen=True)
class Card:
    name: str
    memory_gb: float
    has_bfloat16: bool = True


CARDS = (
    Card("P100", 16, has_bfloat16=False),
    Card("V100", 16, has_bfloat16=False),
    Card("V100-16GB", 16, has_bfloat16=False),
    Card("V100-32GB", 32, has_bfloat16=False),
    Card("T4", 16, has_bfloat16=False),
    Card("RTX-2080-Ti", 11, has_bfloat16=False),
    Card("RTX-3060", 12),
    Card("RTX-3090", 24),
    Card("RTX-4090", 24),
    Card("RTX-5090", 32),
    Card("A10", 24),
    Card("A10G", 24),
    Card("L4", 24),
    Card("L40S", 48),
    Card("A100-40GB", 40),
    Card("A100-80GB", 80),
    Card("H100", 80),
    Card("H200", 141),
)


def find_card(name: str) -> Card:
    for card in CARDS:
        if _plain(card.name) == _plain(name):
            return card
    known = ", ".join(card.name for card in CARDS)
    raise InputError(f"--card is {excerpt(name)}. Choose from {known}, or give --device-memory in GB.")


def _plain(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|rtx|sxm\d?|pcie|gb|[\W_]", "", name.lower())
