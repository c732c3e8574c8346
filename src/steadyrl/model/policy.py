"""The model that is being trained, and the path that runs it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from torch import Tensor, nn
from transformers import PreTrainedModel

from steadyrl.model.attention_backend import ForwardPass, plain_passes, shared_prefix_passes
from steadyrl.model.merged_sequence import MergedSequence
from steadyrl.model.network import Network

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class Adapter:
    peft_model: "PeftModel"
    has_embeddings: bool  # its base's, which differ from those on disk and so are saved with it
    saves_only_trained: bool


@dataclass(frozen=True)
class Policy:
    network: Network
    adapter: Adapter | None
    stock_attention: str  # the implementation that transformers would use
    shares_prefix: bool = False
    samples_with_cache: bool = True  # False only on the plain path, where the model's own cache is wrong

    def passes(self, sequences: Sequence[MergedSequence], per_pass: int) -> Iterator[ForwardPass]:
        """With gradients on, run the backward pass of each before asking for the next, and exhaust the iterator."""
        return (shared_prefix_passes if self.shares_prefix else plain_passes)(self.network, sequences, per_pass)

    def on(self, model: PreTrainedModel, adapter: Adapter | None) -> "Policy":
        """For another copy of the model, or for this one after it has moved."""
        return replace(self, network=self.network.on(model, self.network.compute_dtype), adapter=adapter)

    @property
    def saves_only_trained(self) -> bool:
        return self.adapter is not None and self.adapter.saves_only_trained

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
        config = self.network.config
        ours, config._attn_implementation = config._attn_implementation, self.stock_attention
        try:
            yield self.network.model
        finally:
            config._attn_implementation = ours
