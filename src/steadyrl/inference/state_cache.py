"""The recurrent layers' states. Unlike keys and values, a sequence has one of a fixed size, however long it is."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor, nn

from steadyrl.model.recurrent import RecurrentState

GROWTH = 1.25


@dataclass(frozen=True, eq=False)
class StateSlot:
    index: int
    is_shared: bool  # a prompt's, which many rows start from. A decoding row's own is overwritten by its next token


def as_range(slots: Sequence[StateSlot]) -> slice | None:
    """If they are rows' own, side by side and in order."""
    are_adjacent = all(slot.index == slots[0].index + at and not slot.is_shared for at, slot in enumerate(slots))
    return slice(slots[0].index, slots[-1].index + 1) if slots and are_adjacent else None


class StateCache:
    """A mixer has a pool, [slots, ...], for each tensor of its state. A slot is held while a sequence refers to it."""

    def __init__(self) -> None:
        self._pools: dict[nn.Module, list[Tensor]] = {}
        self._held: WeakSet[StateSlot] = WeakSet()
        self.slots = 0

    @property
    def held_states(self) -> int:
        return len(self._held)

    def new_slots(self, count: int, is_shared: bool) -> list[StateSlot]:
        taken = {slot.index for slot in self._held} if count else set()
        free = (index for index in itertools.count() if index not in taken)
        return self._hold(itertools.islice(free, count), is_shared)

    def adjacent_slots(self, before: list[StateSlot]) -> list[StateSlot]:
        """For decoding rows, side by side and in order. They may take each other's places."""
        if as_range(before):
            return before
        taken = {slot.index for slot in self._held} - {slot.index for slot in before if not slot.is_shared}
        start = 0
        for index in sorted(taken):
            start = index + 1 if index < start + len(before) else start
        return self._hold(range(start, start + len(before)), is_shared=False)

    def read(self, mixer: nn.Module, slots: Tensor | slice) -> RecurrentState:
        """A slice gives the pools' own memory, and a tensor of slots gives a copy."""
        pools = self._pools[mixer]
        return tuple(pool[slots] if isinstance(slots, slice) else pool.index_select(0, slots) for pool in pools)

    def write(self, mixer: nn.Module, slots: Tensor | slice, state: RecurrentState) -> None:
        if mixer not in self._pools:
            self._pools[mixer] = [self._grown(part.new_empty(0, *part.shape[1:])) for part in state]
        for pool, part in zip(self._pools[mixer], state, strict=True):
            if not isinstance(slots, slice):
                pool.index_copy_(0, slots, part.to(pool.dtype))
            elif not part.is_set_to(pool[slots]):
                pool[slots] = part

    def _hold(self, indices: Iterable[int], is_shared: bool) -> list[StateSlot]:
        slots = [StateSlot(index, is_shared) for index in indices]
        self._held.update(slots)
        if slots and slots[-1].index >= self.slots:
            self.slots = max(slots[-1].index + 1, int(self.slots * GROWTH))
            for mixer, pools in self._pools.items():  # a layer at a time, so that all is never held twice
                self._pools[mixer] = [self._grown(pool) for pool in pools]
        return slots

    @torch.inference_mode(False)
    def _grown(self, pool: Tensor) -> Tensor:
        return torch.cat([pool, pool.new_zeros(self.slots - len(pool), *pool.shape[1:])])
