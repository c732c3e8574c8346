"""Draws one token per row, each from its own random stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from steadyrl.core.recipe import Sampling

_TOKENS_PER_REFILL = 16


@dataclass(frozen=True)
class Drawn:
    tokens: Tensor
    logprobs: Tensor
    choices: Tensor | None  # how many tokens were left to draw from, where any filter is on


class Drawer:
    """Draws by an exponential race, first among blocks of the vocabulary and then within the winning block.

    In a race, rounding changes the winner only in a near tie, so batching leaves the tokens alone; inverting the
    cumulative distribution would shift every unlikely token. Two rounds need 2 * sqrt(vocabulary) random numbers in
    place of one per entry, few enough to come from the CPU, which makes the streams the same on every device.
    """

    def __init__(self, seeds: Sequence[int], settings: Sampling) -> None:
        self._settings = settings
        self._streams = [np.random.default_rng(seed) for seed in seeds]
        self._noise = torch.empty(len(seeds), 0)

    def keep(self, rows: Sequence[int]) -> None:
        self._streams = [self._streams[row] for row in rows]
        self._noise = self._noise[list(rows)]

    def draw(self, logits: Tensor) -> Drawn:
        temperature, choices = self._settings.temperature, None
        if temperature == 0:
            logprobs, tokens = logits.log_softmax(dim=-1).max(dim=-1)
            return Drawn(tokens, logprobs, None)
        if temperature != 1:
            logits = logits / temperature
        if self._settings.top_k or self._settings.top_p < 1 or self._settings.min_p:
            logits, choices = _filtered(logits, self._settings)
        probabilities = logits.softmax(dim=-1)
        tokens = self._race(probabilities)
        return Drawn(tokens, probabilities.gather(1, tokens[:, None])[:, 0].log(), choices)

    def _race(self, probabilities: Tensor) -> Tensor:
        rows, vocabulary = probabilities.shape
        side = math.isqrt(vocabulary - 1) + 1
        blocks = pad(probabilities, (0, side * side - vocabulary)).view(rows, side, side)
        noise = self._next_noise(side, probabilities.device)
        block = (blocks.sum(dim=-1) / noise[:, 0]).argmax(dim=-1)
        within = (blocks[torch.arange(rows, device=block.device), block] / noise[:, 1]).argmax(dim=-1)
        return block * side + within

    def _next_noise(self, side: int, device: torch.device) -> Tensor:
        if self._noise.shape[1] == 0:
            shape = (_TOKENS_PER_REFILL, 2, side)
            fresh = np.stack([stream.standard_exponential(shape, dtype=np.float32) for stream in self._streams])
            self._noise = torch.from_numpy(fresh).clamp_(min=1e-30).to(device)
        noise, self._noise = self._noise[:, 0], self._noise[:, 1:]
        return noise


def _filtered(logits: Tensor, settings: Sampling) -> tuple[Tensor, Tensor]:
    """Top-k, then top-p, then min-p, in the order that transformers applies them."""
    top, tokens = logits.topk(min(settings.top_k or logits.shape[-1], logits.shape[-1]), dim=-1)
    probabilities = top.softmax(dim=-1)
    kept = probabilities >= settings.min_p * probabilities[:, :1]
    if settings.top_p < 1:
        kept &= probabilities.cumsum(dim=-1) - probabilities < settings.top_p
    filtered = torch.full_like(logits, -torch.inf).scatter_(1, tokens, top.masked_fill(~kept, -torch.inf))
    return filtered, kept.sum(dim=-1)
