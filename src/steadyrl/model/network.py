"""A transformers model with its device and precision, cut into its layers and its output head."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from steadyrl.model.attention import at_least_float32
from steadyrl.model.thin_products import packed_linear_layers


class Network:
    def __init__(self, model: PreTrainedModel, compute_dtype: torch.dtype) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.compute_dtype = compute_dtype
        self.config = config = model.config.get_text_config()
        self._layers: nn.Module = model.base_model
        if self._layers is model:  # some text models keep the prefix of their multimodal parent
            self._layers = getattr(model, "model", model)
        # What models do to their logits after the last projection. The comparison at start-up catches anything else.
        self._logit_scale: float = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", 1.0)
        self._logit_scale /= getattr(config, "logits_scaling", None) or 1.0
        self._logit_cap: float | None = getattr(config, "final_logit_softcapping", None)
        self._logit_cap = self._logit_cap or getattr(config, "logits_soft_cap", None)

    def autocast(self) -> AbstractContextManager[Any]:
        """Casts of the weights are kept until the outermost of these blocks ends."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """For a stretch of sampling, in which the weights stay as they are and so need preparing only once."""
        with torch.no_grad(), self.autocast(), packed_linear_layers(self.model, self.compute_dtype):
            yield

    def run_layers(self, **inputs: Any) -> Any:
        with self.autocast():
            return self._layers(**inputs)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, width] to [tokens, vocabulary], in float32 or better."""
        with self.autocast():
            logits = at_least_float32(self.model.get_output_embeddings()(hidden))
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        return logits if self._logit_cap is None else torch.tanh(logits / self._logit_cap) * self._logit_cap
