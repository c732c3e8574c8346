"""The model that is being trained, with the path that runs it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn
from transformers import PreTrainedModel

from steadyrl.model.network import Network
from steadyrl.model.path import Path

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class Policy:
    network: Network
    path: Path
    adapter: "PeftModel | None"
    stock_attention: str  # the implementation that transformers would use

    def on(self, model: PreTrainedModel, adapter: "PeftModel | None") -> "Policy":
        """For another copy of the model, or for this one after it has moved."""
        network = Network(model, self.network.compute_dtype, self.network.tower and self.network.tower.on(model))
        return Policy(network, self.path.on(network), adapter, self.stock_attention)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.network.model.named_parameters() if weight.requires_grad}

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of what training changes: all weights, or only the adapter's."""
        return {name: weight.detach().clone() for name, weight in self.trainable().items()}

    @contextmanager
    def with_weights(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """Be the policy of `snapshot` for a while. This is how the KL reference runs, with no second model."""
        weights = self.trainable()
        own = {name: weight.data for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                weight.data = snapshot[name]
            yield
        finally:
            for name, weight in weights.items():
                weight.data = own[name]

    @contextmanager
    def as_stock(self) -> Iterator[nn.Module]:
        """The model exactly as transformers runs it."""
        config = self.network.attention_config
        ours, config._attn_implementation = config._attn_implementation, self.stock_attention
        try:
            yield self.network.model
        finally:
            config._attn_implementation = ours
