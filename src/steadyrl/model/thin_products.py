"""Faster decoding on a CPU, where the general matrix product repacks the whole weight for every few rows."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

MIN_WEIGHT_VALUES = 2**16  # below this the call costs more than the product
MAX_ROWS = 128  # above this the general product is as fast


class _PackedLinear:
    def __init__(self, layer: nn.Linear) -> None:
        self._layer = layer
        self._packed: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        layer, rows = self._layer, inputs.numel() // self._layer.in_features
        if not 0 < rows <= MAX_ROWS:
            return nn.functional.linear(inputs, layer.weight, layer.bias)
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, rows)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._packed, layer.bias, "none", [], "")
        return outputs


def available() -> bool:
    """Measured only on x86; elsewhere oneDNN may fall back on a reference kernel."""
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


@contextmanager
def packed_linear_layers(parts: Iterable[nn.Module], compute_dtype: torch.dtype) -> Iterator[None]:
    """Run thin float32 products through oneDNN, on weights packed once. Neither gradients nor updates may occur."""
    usable = compute_dtype == torch.float32 and available()
    layers = [
        layer
        for part in (parts if usable else ())
        for layer in part.modules()
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.numel() >= MIN_WEIGHT_VALUES
    ]
    try:
        for layer in layers:
            vars(layer)["forward"] = _PackedLinear(layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
