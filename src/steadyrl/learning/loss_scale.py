"""Loss scaling for float16, in which small gradients would vanish and large ones overflow.

torch's GradScaler skips an update that overflows. Here that would waste its rollouts, so the backward pass is repeated.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from steadyrl.learning.micro_batches import Backward

# All are powers of two, so that scaling and unscaling round nothing.
FIRST_SCALE, MIN_SCALE, MAX_SCALE = 2.0**16, 2.0**-10, 2.0**24
BACKOFF = 4
GROWTH_UPDATES = 50  # without an overflow, after which the scale doubles


@dataclass(frozen=True)
class ScaledBackward:
    backward: Backward
    gradient_norm: float
    scale: float | None
    overflows: int


def backward_within_range(
    backward: Callable[[float], Backward], gradient_norm: Callable[[], float], scale: float | None
) -> ScaledBackward:
    """Lowers the scale until the gradient is finite. Without a scale, it makes one plain backward pass."""
    overflows = 0
    while True:
        result, norm = backward(scale or 1.0), gradient_norm()
        may_be_cured = not math.isfinite(norm) and math.isfinite(result.sums.loss)
        if scale is None or scale <= MIN_SCALE or not may_be_cured:
            return ScaledBackward(result, norm, scale, overflows)
        scale, overflows = scale / BACKOFF, overflows + 1


def next_scale(done: ScaledBackward, clean_updates: int) -> tuple[float | None, int]:
    """The scale for the next update, and the number of updates since it last changed."""
    clean_updates = 0 if done.overflows or done.scale is None else clean_updates + 1
    if done.scale is None or clean_updates < GROWTH_UPDATES:
        return done.scale, clean_updates
    return min(2 * done.scale, MAX_SCALE), 0
