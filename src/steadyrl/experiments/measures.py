"""How `verify` measures a difference, and how much of one it allows."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from steadyrl.core.results import Check
from steadyrl.learning.micro_batches import Logprobs
from steadyrl.model.policy import Policy

# Log-probs in nats, and gradients by relative distance. Models keep their norms in float32, which bounds float64 too.
# bfloat16's own rounding reaches 0.25 nats and 9% in a real model, so in 16 bits the checks are repeated in float32.
TOLERANCES = {
    torch.float64: (1e-5, 1e-5),
    torch.float32: (2e-3, 1e-3),
    torch.float16: (0.1, 0.03),
    torch.bfloat16: (0.5, 0.15),
}


def make_check(name: str, difference: float, tolerance: float, detail: str) -> Check:
    return Check(name, difference <= tolerance, difference, tolerance, detail)


def worst(values: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values)


def largest_difference(ours: Logprobs, theirs: Logprobs) -> float:
    return worst([float((ours[key].cpu() - theirs[key].cpu()).abs().max()) for key in ours])


def gradient_of(policy: Policy) -> dict[str, Tensor]:
    return {name: weight.grad for name, weight in policy.trainable().items() if weight.grad is not None}


def gradient_distance(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> float:
    """Relative to the size of `ours`. Two zeros prove nothing."""
    apart = size = 0.0
    for name in ours.keys() | theirs.keys():
        own, other = (side[name].cpu() if name in side else torch.zeros(()) for side in (ours, theirs))
        apart += float((own - other).square().sum())
        size += float(own.square().sum())
    return math.sqrt(apart / size) if size else math.nan
