"""A model's sizes, and what follows from them for memory. `check` and the trainer's `auto` both work from these."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

# Larger passes than these are no faster, and only take memory.
TOKENS_PER_PASS = {"cpu": 1024, "accelerator": 32768}
SAMPLING_ROWS = {"cpu": 128, "accelerator": 1024}
LOGITS_PER_CHUNK = {"cpu": 2**25, "accelerator": 2**27}
PREFILL_TOKENS_PER_PASS = {"cpu": 1024, "accelerator": 8192}
KV_PAGE_TOKENS = {"cpu": 64, "accelerator": 128}
NF4_BITS = 4.5  # with a float32 scale for every 64 weights
KV_SHARE_OF_SPARE = 0.75  # the rest is for logits and prefill


# Their activations pass 65,504, the largest float16, as Unsloth and vLLM have found.
_FLOAT16_OVERFLOWS = ("gemma2", "gemma3", "glm4", "gpt_oss", "plamo2")
_GATED_ATTENTION = ("qwen3_5", "qwen3_next", "qwen4")


def overflows_float16(model_type: str) -> bool:
    return model_type in _FLOAT16_OVERFLOWS or model_type.startswith("gemma3")


@dataclass(frozen=True)
class MixerShape:
    """Of a hybrid model's recurrent layers."""

    layers: int = 0
    width: int = 0  # of what it hands to its output projection
    conv_width: int = 0
    conv_tokens: int = 0
    state_values: int = 0  # in the recurrent matrices of one layer
    heads: int = 0
    chunk_tokens: int = 64  # that its scan takes at a time

    @classmethod
    def read(cls, size: Callable[..., int], layers: int, model_width: int) -> Self:
        conv_tokens = size("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel", "conv_L_cache")
        key_width = size("linear_key_head_dim", "linear_head_dim")
        state_width = size("mamba_d_state", "ssm_state_size", "state_size")
        if key_width:  # a Gated DeltaNet
            heads = size("linear_num_value_heads", "linear_num_heads")
            width = heads * size("linear_value_head_dim", "linear_head_dim")
            conv_width = width + 2 * key_width * size("linear_num_key_heads", "linear_num_heads")
            return cls(layers, width, conv_width, conv_tokens, width * key_width, heads)
        if state_width:  # Mamba
            heads = size("mamba_n_heads", "mamba_num_heads", "n_mamba_heads")
            width = (
                size("mamba_d_ssm") or heads * size("mamba_head_dim") or size("mamba_expand", "expand") * model_width
            )
            conv_width = width + 2 * state_width * size("mamba_n_groups", "n_groups", "mamba_ngroups")
            chunk_tokens = size("mamba_chunk_size", "chunk_size") or cls.chunk_tokens
            return cls(layers, width, conv_width, conv_tokens, width * state_width, heads, chunk_tokens)
        return cls(layers, model_width, model_width, conv_tokens)

    def bytes_per_token(self, value_bytes: int) -> int:
        """What one layer keeps for the backward pass with torch's own scan, which works in float32."""
        scan_values = 16 * self.width + 4 * self.heads * self.chunk_tokens + self.state_values // self.chunk_tokens
        return 3 * self.conv_width * value_bytes + (4 * scan_values if self.state_values else 0)

    def state_bytes(self, value_bytes: int) -> int:
        """Of one sequence, in all layers."""
        return self.layers * (self.conv_width * self.conv_tokens * value_bytes + self.state_values * 4)


@dataclass(frozen=True)
class Shape:
    layers: int
    attention_layers: int
    mlp_layers: int
    width: int
    mlp_width: int  # that one token passes through, over all of its experts
    query_width: int
    kv_width: int
    vocabulary: int
    experts: int
    mixer: MixerShape

    @classmethod
    def read(cls, setting: Callable[[str], Any]) -> Self:
        """`setting` looks a name up in a text model's config. A width or vocabulary that it lacks is 0."""

        def size(*names: str) -> int:
            return first_size(setting, *names)

        width, heads = size("embed_dim", "hidden_size", "n_embd", "d_model"), size("num_attention_heads", "n_head") or 1
        head_width, mlp_width = size("head_dim") or width // heads, size("intermediate_size", "n_inner") or 4 * width
        kinds = _layer_kinds(setting, size("num_hidden_layers", "n_layer", "depth") or 1)
        layers, alone = kinds.total(), kinds["mlp"] + kinds["moe"]  # Nemotron-H's MLPs are layers of their own
        has_experts = kinds["moe"] or not alone
        if setting("block_auto_adjust_ff_dim"):  # LFM2
            mlp_width = mlp_width * 2 // 3
        if has_experts and size("num_experts_per_tok"):
            mlp_width = size("num_experts_per_tok") * (size("moe_intermediate_size") or mlp_width)
        recurrent = kinds["linear_attention"] + kinds["mamba"] + kinds["conv"]
        return cls(
            layers=layers,
            attention_layers=layers - recurrent - alone,
            mlp_layers=alone or layers,
            width=width,
            mlp_width=mlp_width,
            query_width=heads * head_width,
            kv_width=(size("num_key_value_heads") or heads) * head_width,
            vocabulary=size("vocab_size"),
            experts=size("num_local_experts", "num_experts", "n_routed_experts") if has_experts else 0,
            mixer=MixerShape.read(size, recurrent + kinds["hybrid"], width),
        )

    def layer_bytes_per_token(self, value_bytes: int) -> int:
        """What the average layer keeps for the backward pass."""
        mixers = self.mixer.layers * self.mixer.bytes_per_token(value_bytes)
        return 10 * self.width * 4 + (4 * self.mlp_layers * self.mlp_width * value_bytes + mixers) // self.layers

    def cache_bytes_per_token(self, value_bytes: int) -> int:
        return 2 * self.attention_layers * self.kv_width * value_bytes

    def state_tokens(self, value_bytes: int) -> int:
        """How many tokens' keys and values take as much memory as one sequence's recurrent state."""
        return -(-self.mixer.state_bytes(value_bytes) // max(1, self.cache_bytes_per_token(value_bytes)))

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


def _layer_kinds(setting: Callable[[str], Any], layers: int) -> Counter[str]:
    """How many layers there are of each kind. Older files say that in a way of their family's own."""
    listed, pattern = setting("layer_types") or setting("layers_block_type"), setting("hybrid_override_pattern")
    indices = setting("full_attn_idxs") or setting("attn_layer_indices")
    interval = first_size(setting, "full_attention_interval", "attn_layer_period")
    if isinstance(listed, list | tuple):
        return Counter(map(str, listed))
    if isinstance(pattern, str) and pattern:
        return Counter({"M": "mamba", "-": "mlp", "E": "moe"}.get(letter, "full_attention") for letter in pattern)
    if isinstance(indices, list) or interval:
        attending = min(layers, len(indices)) if isinstance(indices, list) else layers // interval
        return Counter(full_attention=attending, linear_attention=layers - attending)
    return Counter({"hybrid" if setting("model_type") == "falcon_h1" else "full_attention": layers})


def first_size(setting: Callable[[str], Any], *names: str) -> int:
    """0 if each is missing, or is a list that varies by layer."""
    return next((size for size in map(setting, names) if type(size) is int and 0 < size < 10**9), 0)


@dataclass(frozen=True)
class Weights:
    """Counts of weights, from the config alone. Norms and biases are too few to matter."""

    layers: int
    embeddings: int  # with the head, where it is not tied
    tower: int
    experts: int  # among the layers'

    @classmethod
    def count(cls, config: Mapping[str, Any]) -> Self:
        text, vision = text_part(config), config.get("vision_config")
        shape = Shape.read(text.get)
        mlps = (
            shape.mlp_layers
            * (2 if "n_embd" in text or "mlp_hidden_act" in text else 3)
            * shape.width
            * shape.mlp_width
        )
        mlps = mlps * (shape.experts or 1) // (first_size(text.get, "num_experts_per_tok") or 1 if shape.experts else 1)
        gate_width = shape.query_width if str(text.get("model_type")).startswith(_GATED_ATTENTION) else 0
        attention = shape.attention_layers * shape.width * (2 * (shape.query_width + shape.kv_width) + gate_width)
        mixers = shape.mixer.layers * shape.width * (shape.mixer.conv_width + 2 * shape.mixer.width)
        mixers += 0 if shape.mixer.state_values else shape.mixer.layers * shape.width**2  # a short convolution's gate
        is_tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
        tower = 0
        if isinstance(vision, Mapping):
            encoder = Shape.read(({"num_hidden_layers": vision.get("depth", 12), "hidden_size": 1152} | {**vision}).get)
            matrices = 3 if vision.get("hidden_act") == "silu" else 2
            tower = encoder.layers * encoder.width * (4 * encoder.width + matrices * encoder.mlp_width)
            tower += 16 * encoder.width * shape.width  # about the size of the projection
        embeddings = shape.vocabulary * shape.width * (1 if is_tied else 2)
        return cls(attention + mixers + mlps, embeddings, tower, mlps if shape.experts > 1 else 0)

    @property
    def total(self) -> int:
        return self.layers + self.embeddings + self.tower

    def frozen_bytes(self, value_bytes: int, is_quantized: bool) -> int:
        """bitsandbytes leaves embeddings and fused experts as they are."""
        packed = self.layers + self.tower - self.experts if is_quantized else 0
        return (self.total - packed) * value_bytes + int(packed * NF4_BITS / 8)


def text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return text if isinstance(text := config.get("text_config"), Mapping) else config
