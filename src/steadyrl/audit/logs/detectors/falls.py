"""Falls of the reward: one that lasts to the end, and one from which the run recovers."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from steadyrl.audit.logs.detectors.curves import MIN_WINDOW, Curve, error, levels, noise
from steadyrl.audit.logs.run import LoggedRun

# Shares of the way from the reward's best level down to the lowest that it could be.
COLLAPSE, CLEAR_COLLAPSE, DECLINE, DIP = 0.7, 0.5, 0.3, 0.5
# In standard errors. They are high because the best of many levels is compared, and neighbours are not independent.
COLLAPSE_ERRORS, DECLINE_ERRORS, DIP_ERRORS = 4.5, 7.5, 6.0


@dataclass(frozen=True)
class Fall:
    kind: Literal["collapse", "decline", "dip"]
    onset: int  # an index on the curve, like `end`
    before: float
    after: float
    end: int | None = None  # where a dip is over


def floor_of(run: LoggedRun, reward: Curve) -> float:
    """About the lowest that the reward could be: 0 if it is never negative, unless its spread shows a higher one."""
    lowest = float(reward.values.min())
    spread, least = (Curve.of(run.series.get(metric)) for metric in ("reward_std", "reward_min"))
    if least:
        guess = float(np.quantile(least.values, 0.1))
    elif spread:
        width = float(np.quantile(spread.values, 0.9))
        below = (reward.values - spread.values).min() if len(spread) == len(reward) else lowest - width
        guess = 0 if 0 <= lowest <= 4 * width else max(float(below), lowest - width)
    else:
        guess = 0 if lowest >= 0 else lowest - 3 * reward.noise
    return min(lowest, max(guess, 0) if lowest >= 0 else guess)


def final_fall(reward: Curve, floor: float) -> Fall | None:
    """Short windows see a collapse in the first or the last few steps, and long ones see it in a noisy reward."""
    wide = max(reward.window, len(reward) // 5)
    widths = sorted({reward.window, max(MIN_WINDOW, reward.window // 4), MIN_WINDOW}, reverse=True)
    pairs = [(head, tail) for head in widths for tail in widths]
    found = [fall for pair in [*pairs, (wide, wide)] if (fall := _fall_between(reward, floor, *pair))]
    return min(found, key=lambda fall: fall.kind != "collapse", default=None)


def _fall_between(reward: Curve, floor: float, head: int, tail: int) -> Fall | None:
    """From the best level of `head` points to that of the last `tail`."""
    values = reward.values
    if head + tail > len(values):
        return None
    earlier = reward.smoothed(head)[: len(values) - head - tail + 1]
    best = int(earlier.argmax())
    before, after = float(earlier[best]), float(reward.smoothed(tail)[-1])
    if before <= after or before - after < DECLINE * (before - floor):
        return None
    onset = onset_of_fall(reward, best, before, after)
    if head < reward.window:  # the best of so many short levels is luck, so take the one just before the fall
        before = min(before, reward.level(onset - 2 * head, onset))
    if (drop := before - after) <= 0 or len(values) - onset < MIN_WINDOW:
        return None
    # A scatter from few points may be far too small, and a reward that is mostly the same has hardly any of it.
    recent = np.diff(values[max(0, onset - 8 * head) : onset])
    plain = float(np.sqrt((recent**2).mean() / 2)) if len(recent) else 0.0
    robust = max(noise(values[:onset]), noise(values[onset:]))
    scatter = max(robust, min(plain, 2 * robust or plain), 1e-9 * drop) * (1 + 6 / len(values))
    errors, lost = drop / error(scatter, head, min(tail, len(values) - onset)), drop / (before - floor)
    is_deep = lost >= COLLAPSE or (lost >= CLEAR_COLLAPSE and drop >= 5 * scatter)
    if is_deep and errors >= COLLAPSE_ERRORS + (tail < reward.window) and not _is_familiar(reward, onset, after):
        return Fall("collapse", onset, before, after)
    is_sure = errors >= DECLINE_ERRORS or (errors >= COLLAPSE_ERRORS and drop >= 2.5 * scatter)
    is_decline = lost >= DECLINE and is_sure and min(head, tail) >= reward.window
    return Fall("decline", onset, before, after) if is_decline else None


def _is_familiar(reward: Curve, onset: int, after: float) -> bool:
    """A few steps at a value that was common just before are luck, as with a rare reward or a very small batch."""
    share = float((reward.values[max(0, onset - 50) : onset] <= after).mean())
    return bool(share ** (len(reward) - onset) > 1e-5)


def onset_of_fall(reward: Curve, best: int, before: float, after: float) -> int:
    """The split that fits two levels best, then back over the points that were already on the way down."""
    values, drop = reward.values, before - after
    pull = np.cumsum((np.clip((before + after) / 2 - values[best + 1 :], -drop / 2, drop / 2))[::-1])[::-1]
    split = best + 1 + int(pull.argmax())
    recent = max(reward.level(max(best, split - 3 * reward.window), split), (before + after) / 2)
    slack = max(1.5 * noise(values[:split]), 0.1 * drop)
    return max(best + 1, reward.departure(split, recent, slack)) if values[split] < recent else split


def first_step_fall(reward: Curve, floor: float) -> Fall | None:
    """A ruinous learning rate leaves only one or two good steps, which are too few for a level."""
    values = reward.values
    for count in (2, 1):
        before, rest = float(values[:count].min()), values[count:]
        after = reward.level(count)
        if len(rest) >= 5 and before - after > max(6 * noise(rest), COLLAPSE * (before - floor)):
            return (
                Fall("collapse", count, before, after)
                if levels(rest, MIN_WINDOW).max() < (before + after) / 2
                else None
            )
    return None


def deepest_dip(reward: Curve, floor: float, until: int) -> Fall | None:
    width = max(MIN_WINDOW, reward.window // 2)
    if until < 3 * width:
        return None
    smooth = reward.smoothed(width)[: until - width + 1]
    # How far each level is below the best both before and after it.
    rims = np.minimum(np.maximum.accumulate(smooth), np.maximum.accumulate(smooth[::-1])[::-1])
    lowest = int((rims - smooth).argmax())
    rim, bottom = float(rims[lowest]), float(smooth[lowest])
    scatter = noise(reward.values[:until])
    if rim - bottom <= max(DIP * (rim - floor), DIP_ERRORS * error(scatter, width, width), 4 * scatter):
        return None
    worst = lowest + int(reward.values[lowest : lowest + width].argmin())
    onset = reward.departure(worst, rim, (rim - bottom) / 3)
    end = worst + int(np.argmax(reward.values[worst:until] >= rim - (rim - bottom) / 3))
    return Fall("dip", onset, rim, bottom, end)


def sound_until(reward: Curve) -> int | None:
    """The step from which the reward has been below its best level, even if that may still be noise."""
    if len(reward) <= reward.window:
        return None
    best, after = int(reward.levels[:-1].argmax()), min(reward.level(len(reward) - MIN_WINDOW), reward.values[-1])
    before = float(reward.levels[best])
    return reward.step(onset_of_fall(reward, best, before, after)) if after < before - reward.noise else None
