"""Tiny models on byte-level tokenizers: random ones of any family, and ones that always give the same reply."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support.tiny import Recorder, train

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES |= {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.15}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def byte_tokenizer(template=CHATML, special=("<|im_start|>",), eos="<|im_end|>", **options):
    core = Tokenizer(models.BPE({byte: at for at, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([eos, *special])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, chat_template=template, **options)


def text_model(tokenizer, family="llama", **changes):
    torch.manual_seed(0)
    settings = _SIZES | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id} | changes
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).eval()


def multimodal_model(tokenizer, family, **changes):
    text = _SIZES | {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "num_hidden_layers": 2}
    tower = _TOWER | {"patch_size": 8, "image_size": 32}
    if family == "qwen3_5":
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
        text |= _LINEAR | {"layer_types": ["linear_attention", "full_attention"], "rope_parameters": rope}
        tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
        tower |= {"num_position_embeddings": 4, "patch_size": 4}
    elif family == "gemma3":
        text |= {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    else:
        text["model_type"], tower["model_type"] = "mistral", "pixtral"
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **changes)
    model = AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():  # some families start their projection at 0
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.1)
    return model


@torch.no_grad()
def talker(tokenizer, reply, **changes):
    """Each token of the reply predicts the next, and any other predicts the first. So none may come twice."""
    ids, model = tokenizer.encode(reply, add_special_tokens=False), text_model(tokenizer, **changes)
    assert len(set(ids)) == len(ids) <= 32
    for silenced in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj, model.lm_head):
        silenced.weight.zero_()
    positions = torch.zeros(len(model.lm_head.weight), dtype=torch.long)
    positions[ids[:-1]] = torch.arange(1, len(ids))
    model.model.embed_tokens.weight.copy_(torch.nn.functional.one_hot(positions, 32))
    model.lm_head.weight[ids, range(len(ids))] = 8
    return model


def saved(model, tokenizer, folder="model"):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder).absolute())


def as_a_stranger(folder):
    """In the class that its config names."""
    return getattr(transformers, AutoConfig.from_pretrained(folder).architectures[0]).from_pretrained(folder)


@torch.no_grad()
def logprobs(model):
    return model.eval()(input_ids=torch.arange(30, 50)[None]).logits.float().log_softmax(-1)


def gap(model, other):
    return float((logprobs(model) - logprobs(other)).abs().max())


def one_step(model, overrides=(), **sections):
    """A Recorder, with the run's `result` and its first group's `episodes`."""
    seen = Recorder()
    sections = {"data": [{"prompt": "?", "answer": "5"}], "sampling": {"max_new_tokens": 32}} | sections
    overrides = ["run.steps=1", "batch.prompts_per_step=1", *overrides]
    seen.result = train(overrides=overrides, model=model, callbacks=[seen], **sections)
    seen.episodes = seen.groups[0][0].episodes
    seen.rules = {finding.rule for finding in seen.findings} - {"no-signal"}
    return seen
