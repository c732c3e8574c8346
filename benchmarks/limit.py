"""The least time that a step could take: its necessary arithmetic, at the rate of one large matrix product."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from steadyrl.core.shape import Shape, Weights, text_part
from steadyrl.model.cpu import onednn_linear


@dataclass(frozen=True)
class Work:
    sampling_flop: float
    learning_flop: float


def necessary_work(config: Mapping[str, Any], groups: Sequence[tuple[int, Sequence[int]]], images: int = 0) -> Work:
    """`groups` holds each prompt's tokens and those of its completions. A backward pass is two forward passes."""
    shape, weights = Shape.read(text_part(config).get), Weights.count(config)
    multiply_adds = 0.0
    for prompt, completions in groups:
        tails = [tokens - 1 for tokens in completions]  # nothing is predicted from the last token
        pairs = prompt**2 / 2 + sum(tail * (prompt + tail / 2) for tail in tails)
        multiply_adds += (prompt + sum(tails)) * weights.layers + sum(completions) * shape.width * shape.vocabulary
        multiply_adds += 2 * pairs * shape.query_width * shape.attention_layers
        multiply_adds += 3 * (prompt + sum(tails)) * shape.mixer.layers * shape.mixer.state_values
    tower = 0.0
    if images:
        vision = config["vision_config"]
        patches = (vision["image_size"] // vision["patch_size"]) ** 2
        tower = images * patches * (weights.tower + 2 * patches * vision["hidden_size"] * vision["num_hidden_layers"])
    return Work(2 * (multiply_adds + tower), 6 * multiply_adds)


def flop_per_second(device: str, dtype: str) -> float:
    """By the faster of torch's product and oneDNN's."""
    side = 2048 if device == "cpu" else 8192
    matrix = torch.randn(side, side, device=device, dtype=getattr(torch, dtype))
    kinds: list[Callable[..., torch.Tensor]] = [torch.mm]
    if (device, dtype) == ("cpu", "float32") and onednn_linear.available():
        kinds.append(onednn_linear.product)

    def seconds(multiply: Callable[..., torch.Tensor]) -> float:
        started = time.perf_counter()
        float(multiply(matrix, matrix)[0, 0])  # waits for the device
        return time.perf_counter() - started

    return 2 * side**3 / min(statistics.median(seconds(kind) for _ in range(9)) for kind in kinds)
