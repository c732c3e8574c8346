"""Robust statistics of a noisy curve. None of them depends on its scale."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from steadyrl.audit.logs.run import Numbers, Series

MAX_POINTS = 1500  # a longer curve is averaged in blocks
MIN_WINDOW, MAX_WINDOW = 3, 60


@dataclass(frozen=True)
class Curve:
    """A series without its non-finite values. Places on it are indices, which `step` turns into the run's numbers."""

    series: Series
    block: int = 1
    _smoothed: dict[int, Numbers] = field(default_factory=dict)

    @classmethod
    def of(cls, series: Series | None) -> "Curve | None":
        finite = series and series.finite()
        return cls(finite, -(-len(finite) // MAX_POINTS)) if finite and len(finite) >= MIN_WINDOW else None

    @cached_property
    def values(self) -> Numbers:
        starts = np.arange(0, len(self.series), self.block)
        sums: Numbers = np.add.reduceat(self.series.values, starts)
        return sums / np.diff(starts, append=len(self.series))

    @property
    def key(self) -> str:
        return self.series.key

    def __len__(self) -> int:
        return len(self.values)

    def step(self, at: int) -> int:
        return int(self.series.steps[min(at * self.block, len(self.series) - 1)])

    def index(self, step: int) -> int:
        return min(int(np.searchsorted(self.series.steps, step)) // self.block, len(self) - 1)

    @property
    def window(self) -> int:
        return min(MAX_WINDOW, max(MIN_WINDOW, len(self) // 10))

    @property
    def levels(self) -> Numbers:
        return self.smoothed(self.window)

    def smoothed(self, width: int) -> Numbers:
        """The level of each `width` points, by the index of the first."""
        if width not in self._smoothed:
            self._smoothed[width] = levels(self.values, width)
        return self._smoothed[width]

    @cached_property
    def noise(self) -> float:
        return noise(self.values)

    def level(self, start: int, end: int | None = None) -> float:
        part = np.sort(self.values[max(0, start) : end])
        return float(part[_cut(len(part)) : len(part) - _cut(len(part))].mean())

    def has_gained(self, start: int = 0) -> bool:
        """Whether it ends clearly above where it was at `start`."""
        width = max(MIN_WINDOW, min((len(self) - start) // 4, 2 * self.window))
        start = max(0, min(start, len(self) - width))
        last = self.level(len(self) - width)
        parts = (width,) if start else (width, MIN_WINDOW)  # the first gains may come within a few steps
        return any(last - self.level(start, start + part) > 3.5 * error(self.noise, width, part) for part in parts)

    def departure(self, beyond: int, usual: float, slack: float) -> int:
        """From a point far from the `usual` level, back to the first of its stretch that is over `slack` away."""
        side = np.sign(self.values[beyond] - usual)
        near = np.flatnonzero(side * (self.values[:beyond] - usual) <= slack)
        return int(near[-1]) + 1 if len(near) else 0


def levels(values: Numbers, window: int) -> Numbers:
    """Means without the top and bottom fifths: a spike counts for nothing, and a 0-or-1 reward still has a level."""
    cut = _cut(window)
    means: Numbers = np.sort(sliding_window_view(values, window), axis=1)[:, cut : window - cut].mean(axis=1)
    return means


def _cut(window: int) -> int:
    return max(window // 5, int(window >= 3))


def noise(values: Numbers) -> float:
    """The scatter of single points, from the differences of neighbours, which a trend or a jump hardly touches."""
    squares = np.sort(np.diff(values) ** 2)
    if not len(squares):
        return 0.0
    return float(np.sqrt(np.minimum(squares, squares[int(0.85 * (len(squares) - 1))]).mean() / 1.5))


def error(scatter: float, *widths: int) -> float:
    """Of the difference between levels of so many points each."""
    return scatter * math.sqrt(sum(1 / width for width in widths))


def final_stretch(flags: NDArray[np.bool_]) -> int:
    """How many at the end are true."""
    return len(flags) if flags.all() else int(np.argmin(flags[::-1]))


def brief(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value + 0.0:.3g}"
