"""Ends a reply at the token that completes one of `sampling.stop_strings`."""

from collections.abc import Callable, Sequence

from steadyrl.core.episodes import Turn

Spell = Callable[[Sequence[int]], str]
_SPARE_TOKENS = 4  # a decoder needs the start of a character, and may drop a space at the start of its input


def ends_in_stop_string(ids: Sequence[int], stop_strings: Sequence[str], spell: Spell) -> bool:
    """Asked after every token, so only the last few need spelling. Each of them holds at least one byte."""
    if not stop_strings:
        return False
    text = spell(ids[-max(len(stop.encode()) for stop in stop_strings) - _SPARE_TOKENS :])
    return any(stop in text for stop in stop_strings)


def cut_at_stop_string(turn: Turn, stop_strings: Sequence[str], spell: Spell) -> Turn:
    """For a reply that was sampled to its end."""
    ids = turn.spoken_ids
    for end in range(1, len(ids) + 1 if stop_strings else 0):
        if ends_in_stop_string(ids[:end], stop_strings, spell):
            return Turn(turn.prompt, ids[:end], turn.logprobs[:end], "stop_string", turn.choices and turn.choices[:end])
    return turn
