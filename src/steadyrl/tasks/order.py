"""The order in which tasks are met: each once an epoch, none twice in a step, and none dropped."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from steadyrl.core.seeds import derive_seed


@dataclass(frozen=True)
class Cursor:
    """A place in the endless run of epochs. It is all that a checkpoint needs to keep of the order."""

    drawn: int = 0
    # Tasks whose turn came while they were already in the step, as happens across an epoch's end. They go next.
    waiting: tuple[int, ...] = ()


class TaskOrder:
    def __init__(self, tasks: int, shuffle: bool, seed: int) -> None:
        self._tasks, self._shuffle, self._seed = tasks, shuffle, seed
        self._epoch = -1
        self._permutation = np.arange(0)

    def take(self, cursor: Cursor, count: int, held: Collection[int] = ()) -> tuple[list[int], Cursor]:
        """The positions of the next `count` distinct tasks, none of them among those that the step has `held`."""
        if count + len(held) > self._tasks:
            raise ValueError(f"cannot take {count} more distinct tasks from {self._tasks}")
        ready = [position for position in cursor.waiting if position not in held and position < self._tasks]
        taken = dict.fromkeys(ready[:count])
        waiting = dict.fromkeys(position for position in cursor.waiting if position not in taken)
        drawn = cursor.drawn
        while len(taken) < count:
            position = self._at(drawn)
            (waiting if position in taken or position in held else taken)[position] = None
            drawn += 1
        return list(taken), Cursor(drawn, tuple(waiting))

    def _at(self, drawn: int) -> int:
        epoch, offset = divmod(drawn, self._tasks)
        if not self._shuffle:
            return offset
        if epoch != self._epoch:
            self._permutation = np.random.default_rng(derive_seed(self._seed, "order", epoch)).permutation(self._tasks)
            self._epoch = epoch
        return int(self._permutation[offset])
