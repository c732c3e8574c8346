"""Models with random weights in the shapes of Qwen2.5 and Qwen3.5, to time a size without downloading anything."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
    Qwen3_5TextConfig,
)

from benchmarks import workloads

_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SIZES = {
    "toy": (2, 64, 128, 4, 2),
    "0.5B": (24, 896, 4864, 14, 2),
    "1.5B": (28, 1536, 8960, 12, 2),
    "3B": (36, 2048, 11008, 16, 2),
    "7B": (28, 3584, 18944, 28, 4),
}
# Three Gated DeltaNet layers to one of attention. The last two numbers are that net's heads and their width.
HYBRID_SIZES = {
    "toy": (4, 64, 128, 2, 1, 2, 16),
    "135M": (24, 512, 1408, 4, 1, 8, 128),  # Qwen3.5-0.8B at half the width
    "0.8B": (24, 1024, 3584, 8, 2, 16, 128),
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_model(size: str, folder: Path) -> str:
    tokenizer = _word_tokenizer(vocabulary=4096 if size == "toy" else 151936)
    config = LlamaConfig(
        **dict(zip(_KEYS, SIZES[size], strict=True)),
        vocab_size=len(tokenizer),
        max_position_embeddings=32768,
        tie_word_embeddings=size != "7B",
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return _save(config, tokenizer, folder)


def write_hybrid(size: str, folder: Path, tokenizer_name: str | None = None) -> str:
    if tokenizer_name:
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    else:
        tokenizer = _word_tokenizer(vocabulary=4096 if size == "toy" else 248320)
    *common, heads, head_width = HYBRID_SIZES[size]
    config = Qwen3_5TextConfig(
        **dict(zip(_KEYS, common, strict=True)),
        linear_num_key_heads=heads,
        linear_num_value_heads=heads,
        linear_key_head_dim=head_width,
        linear_value_head_dim=head_width,
        vocab_size=len(tokenizer),
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    return _save(config, tokenizer, folder)


def _save(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerFast, folder: Path) -> str:
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _word_tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    """A token for each word of the workloads, and made-up words for the rest of the vocabulary."""
    core = Tokenizer(models.WordLevel(unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    prompts = [row["prompt"][0]["content"] for row in workloads.rows("long", steps=0)]
    trainer = trainers.WordLevelTrainer(vocab_size=vocabulary, special_tokens=["<unk>", "<end>"], show_progress=False)
    core.train_from_iterator([*prompts, *prompts, *(f"word{number}" for number in range(vocabulary))], trainer)
    special = {"unk_token": "<unk>", "eos_token": "<end>", "pad_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **special)
