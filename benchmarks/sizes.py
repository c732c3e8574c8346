"""Models with random weights in the shapes of Qwen2.5, to time a size without downloading it."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SIZES = {
    "0.5B": (24, 896, 4864, 14, 2),
    "1.5B": (28, 1536, 8960, 12, 2),
    "3B": (36, 2048, 11008, 16, 2),
    "7B": (28, 3584, 18944, 28, 4),
}


def write_model(size: str, tokenizer_name: str, folder: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    config = Qwen2Config(
        **dict(zip(_KEYS, SIZES[size], strict=True)),
        vocab_size=151936,
        tie_word_embeddings=size != "7B",
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
