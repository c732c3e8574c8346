"""A model's sizes, and what follows from them for memory. `check` and the trainer's `auto` both work from these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

# Larger passes than these are no faster, and only take memory.
TOKENS_PER_PASS = {"cpu": 1024, "accelerator": 32768}
SAMPLING_ROWS = {"cpu": 128, "accelerator": 1024}
LOGITS_PER_CHUNK = {"cpu": 2**25, "accelerator": 2**27}
PREFILL_TOKENS_PER_PASS = {"cpu": 1024, "accelerator": 8192}
KV_PAGE_TOKENS = {"cpu": 64, "accelerator": 128}
KV_SHARE_OF_SPARE = 0.75  # the rest is for logits and prefill


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    mlp_width: int  # that one token passes through, over all of its experts
    query_width: int
    kv_width: int
    vocabulary: int

    @classmethod
    def read(cls, setting: Callable[[str], Any]) -> Self:
        """`setting` looks a name up in a text model's config. A width or vocabulary that it lacks is 0."""

        def size(*names: str) -> int:
            return first_size(setting, *names)

        width, heads = size("embed_dim", "hidden_size", "n_embd", "d_model"), size("num_attention_heads", "n_head") or 1
        head_width, mlp_width = size("head_dim") or width // heads, size("intermediate_size", "n_inner") or 4 * width
        if experts_per_token := size("num_experts_per_tok"):
            mlp_width = experts_per_token * (size("moe_intermediate_size") or mlp_width)
        return cls(
            layers=size("num_hidden_layers", "n_layer", "depth") or 1,
            width=width,
            mlp_width=mlp_width,
            query_width=heads * head_width,
            kv_width=(size("num_key_value_heads") or heads) * head_width,
            vocabulary=size("vocab_size"),
        )

    def layer_bytes_per_token(self, value_bytes: int) -> int:
        """What one layer keeps for the backward pass."""
        return 10 * self.width * 4 + 4 * self.mlp_width * value_bytes

    def cache_bytes_per_token(self, value_bytes: int) -> int:
        return 2 * self.layers * self.kv_width * value_bytes

    def tokens_per_pass(self, spare_bytes: int, value_bytes: int, keeps_activations: bool, kind: str) -> int:
        layers_held = self.layers if keeps_activations else 2 + self.layers // 8
        return min(spare_bytes // (layers_held * self.layer_bytes_per_token(value_bytes)), TOKENS_PER_PASS[kind])

    @property
    def logits_bytes_per_row(self) -> int:
        """Drawing a token makes four float32 tensors of the vocabulary's size."""
        return 4 * 4 * self.vocabulary

    def sampling_rows(self, spare_bytes: int, kind: str) -> int:
        room_bytes = int(spare_bytes * (1 - KV_SHARE_OF_SPARE))
        return max(1, min(room_bytes // max(1, self.logits_bytes_per_row), SAMPLING_ROWS[kind]))

    def kv_cache_tokens(self, spare_bytes: int, value_bytes: int) -> int:
        return int(spare_bytes * KV_SHARE_OF_SPARE) // max(1, self.cache_bytes_per_token(value_bytes))


def first_size(setting: Callable[[str], Any], *names: str) -> int:
    """0 if each is missing, or is a list that varies by layer."""
    return next((size for size in map(setting, names) if type(size) is int and 0 < size < 10**9), 0)


@dataclass(frozen=True)
class Weights:
    """Counts of weights, from the config alone. Norms and biases are too few to matter."""

    layers: int
    embeddings: int  # with the head, where it is not tied
    tower: int

    @classmethod
    def count(cls, config: Mapping[str, Any]) -> Self:
        text, vision = text_part(config), config.get("vision_config")
        shape = Shape.read(text.get)
        mlp = (2 if "n_embd" in text else 3) * shape.width * shape.mlp_width
        if experts := first_size(text.get, "num_local_experts", "num_experts", "n_routed_experts"):
            mlp = mlp * experts // (first_size(text.get, "num_experts_per_tok") or 1)
        attention = 2 * shape.width * (shape.query_width + shape.kv_width)
        is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
        tower = 0
        if isinstance(vision, Mapping):
            encoder = Shape.read(({"num_hidden_layers": vision.get("depth", 12), "hidden_size": 1152} | {**vision}).get)
            matrices = 3 if vision.get("hidden_act") == "silu" else 2
            tower = encoder.layers * encoder.width * (4 * encoder.width + matrices * encoder.mlp_width)
            tower += 16 * encoder.width * shape.width  # about the size of the projection
        return cls(shape.layers * (attention + mlp), shape.vocabulary * shape.width * (1 if is_tied else 2), tower)

    @property
    def total(self) -> int:
        return self.layers + self.embeddings + self.tower


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return text if isinstance(text := config.get("text_config"), Mapping) else config
