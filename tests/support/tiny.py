"""Tiny random models with a character tokenizer, saved as real checkpoints."""

import atexit
import functools
import json
import os
import random
import shutil
import tempfile
from pathlib import Path
from unittest import SkipTest

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import steadyrl
from steadyrl.backends.probe import load_policy
from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.recipe_file import load_recipe
from steadyrl.model.info import read_model_info

DEVICE = os.environ.get("STEADYRL_TEST_DEVICE", "cpu")
BOS, EOS, SECOND_EOS = 0, 1, 2
SYMBOLS = ["<s>", "</s>", "<end>", "<unk>", *"abcdefghijklmnopqrstuvwxyz0123456789 :?\n"]
VOCABULARY = len(SYMBOLS)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
ROWS = [{"prompt": f"say {word}", "answer": word} for word in ("a", "be", "sea", "deed", "eagle")]

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_MIXED_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SHARED_FAMILIES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED | _MIXED_WINDOWS | {"use_sliding_window": True},
    "qwen3": _GROUPED | {"tie_word_embeddings": True},
    "gemma": _GROUPED,
    "gemma2": _GROUPED | _MIXED_WINDOWS | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _GROUPED | _MIXED_WINDOWS,
    "mistral": _GROUPED | {"sliding_window": 5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": _GROUPED | {"logits_scaling": 3.0},
}
# Their expert layers have no float64 kernel.
EXPERT_FAMILIES = {"gpt_oss": _GROUPED | _MIXED_WINDOWS | {"num_local_experts": 2, "num_experts_per_tok": 2}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 16}
_ONE_OF_EACH = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET_LAYERS = _ONE_OF_EACH | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET_LAYERS |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6}
_DELTA_NET = _GROUPED | DELTA_NET_LAYERS
_ROPE_3D = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 1.0,
        "mrope_section": [2, 1, 1],
    }
}
_MAMBA2 = _GROUPED | {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
_CONV = _GROUPED | {"layer_types": ["conv", "full_attention"]}
# Their recurrent layers compute in float32 whatever the model's type.
HYBRID_FAMILIES = {
    "qwen3_5_text": _DELTA_NET | _ROPE_3D,
    "qwen3_5_moe_text": _DELTA_NET | _ROPE_3D | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT,
    "olmo_hybrid": _DELTA_NET | {"linear_num_key_heads": 4},
    "kimi_linear": _ONE_OF_EACH
    | _EXPERTS
    | {
        "intermediate_size": 48,
        "num_key_value_heads": 4,
        "mlp_layer_types": ["dense", "sparse"],
        "linear_head_dim": 8,
        "linear_num_heads": 4,
        "kv_lora_rank": 8,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
    },
    "nemotron_h": _GROUPED
    | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "num_hidden_layers": 4,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 2,
        "chunk_size": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
    "granitemoehybrid": _MAMBA2
    | _ONE_OF_EACH
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 16},
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 64},
    "zamba2": {
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "num_hidden_layers": 3,
        "intermediate_size": 48,
        "mamba_d_state": 4,
        "chunk_size": 4,
        "adapter_rank": 2,
        "time_step_min": 1e-7,
    },
    "lfm2": _CONV,
    "lfm2_moe": _CONV | _EXPERTS | {"num_dense_layers": 1},
    "lfm3": _CONV,
}
_INDEXED = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 32,
    "indexer_compress_ratio": 2,
}
PLAIN_FAMILIES = {
    "jamba": _GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "qwen4_text": _DELTA_NET | _ROPE_3D | _INDEXED,
    "qwen4_moe_text": _DELTA_NET | _ROPE_3D | _INDEXED | _SHARED_EXPERT,
    "mamba": {"state_size": 4},
    "bloom": {},
    "llama4_text": _GROUPED | {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 48},
}


def make_tokenizer(template=TEMPLATE):
    core = Tokenizer(models.WordLevel({symbol: index for index, symbol in enumerate(SYMBOLS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.FixedLength(1)
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", unk_token="<unk>"
    )
    tokenizer.chat_template = template
    return tokenizer


@functools.cache
def model_folder(family="llama", template=TEMPLATE, **changes):
    """As in many real checkpoints, padding is the EOS token, and the generation config has a second EOS and a bias."""
    if family not in CONFIG_MAPPING:
        raise SkipTest(f"this version of transformers has no {family}")
    folder = Path(tempfile.mkdtemp(prefix=f"tiny-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    settings = _COMMON | (SHARED_FAMILIES | EXPERT_FAMILIES | HYBRID_FAMILIES | PLAIN_FAMILIES)[family] | changes
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    with torch.no_grad():  # the default scale leaves attention almost uniform, which would hide a wrong mask
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    lengthen_memory(model)
    model.save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    generation = {"eos_token_id": [EOS, SECOND_EOS], "top_k": 1, "temperature": 0.1, "repetition_penalty": 5.0}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def lengthen_memory(model):
    """A new Gated DeltaNet forgets within a token, which would hide a wrong state."""
    for name, weight in model.named_parameters():
        if name.endswith("linear_attn.A_log"):
            weight.data -= 5


def make_recipe(family="llama", **sections):
    model = {"name": str(model_folder(family)), "dtype": "float64", "device": DEVICE}
    return load_recipe(settings=[{"model": model, "data": "unused.jsonl", "rewards": ["regex"]}, sections])


def make_policy(recipe, notify=lambda finding: None):
    return load_policy(recipe, read_model_info(recipe.model), notify)


def stock_model(folder, dtype=torch.float64):
    """Untouched transformers, on the CPU."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()


def random_prompt(draw, tokens):
    return Prompt("", tuple(draw.randrange(3, VOCABULARY) for _ in range(tokens)))


def random_groups(seed, sizes=(3, 4, 1)):
    """Lists of turns that share a prompt, with uneven lengths, a one-token reply and padding's own id among them."""
    draw = random.Random(seed)
    groups = []
    for size in sizes:
        prompt = random_prompt(draw, draw.randint(2, 11))
        lengths = [1, *(draw.randint(2, 9) for _ in range(size))][-size:] if groups else [1, 9, 3, 5][:size]
        replies = [(*random_prompt(draw, length - 1).ids, EOS) for length in lengths]
        groups.append([Turn(prompt, ids, tuple(-draw.uniform(2, 5) for _ in ids), "stop") for ids in replies])
    return groups


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 6 for ids in completion_ids]


def train(output="run", overrides=(), *, resume=False, allow_changes=False, callbacks=(), **sections):
    """A short run of the tiny Llama, with `sections` laid over the defaults."""
    defaults = {
        "model": {"name": model_folder(), "dtype": "float32", "device": DEVICE},
        "data": ROWS,
        "rewards": [varied],
        "batch": {"prompts_per_step": 2, "group_size": 4},
        "sampling": {"max_new_tokens": 8},
        "optimizer": {"lr": 1e-3},
        "run": {"steps": 3, "output": output},
    }
    options = {"resume": resume, "allow_changes": allow_changes, "callbacks": callbacks, "quiet": True}
    return steadyrl.train(defaults, overrides, **options, **sections)


class Recorder(steadyrl.Callback):
    def __init__(self):
        self.findings, self.groups, self.plan, self.model_plan = [], [], None, None

    def on_plan(self, recipe, plan):
        self.plan = plan

    def on_model_plan(self, model_plan):
        self.model_plan = model_plan

    def on_rollouts(self, step, groups):
        self.groups.append(groups)

    def on_finding(self, finding):
        self.findings.append(finding)

    def messages(self, rule):
        return [finding.message for finding in self.findings if finding.rule == rule]
