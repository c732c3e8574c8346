"""`check`'s memory estimate. benchmarks/step_time.py sets it beside measured peaks."""

import functools
import json
import re
from collections import Counter
from pathlib import Path

import peft
import pytest
import torch
import transformers

import steadyrl
from steadyrl.core.recipe_file import load_recipe
from steadyrl.core.shape import Weights

EXAMPLES = Path(__file__).parents[2] / "examples"
SEVEN_B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
SEVEN_B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
QWEN3_5_4B = {"hidden_size": 2560, "intermediate_size": 9216}
QWEN3_5_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2560}
CONFIGS = {
    "text": transformers.Qwen2Config(**SEVEN_B),
    "vision": transformers.Qwen2_5_VLConfig(text_config=SEVEN_B, vision_config=TOWER),
    "older vision": transformers.Qwen2VLConfig(text_config=SEVEN_B),
    "experts": transformers.Qwen3MoeConfig(),
    "gpt2": transformers.GPT2Config(),
    "gemma": transformers.Gemma2Config(),
    "hybrid": transformers.Qwen3_5TextConfig(),
    "hybrid vision": transformers.Qwen3_5Config(
        text_config=QWEN3_5_4B, vision_config=QWEN3_5_TOWER, tie_word_embeddings=True
    ),
    "hybrid experts": transformers.Qwen3_5MoeTextConfig(),
    "mamba2": transformers.BambaConfig(attn_layer_indices=[9, 18, 27]),
    "parallel": transformers.FalconH1Config(),
    "separate": transformers.NemotronHConfig(hybrid_override_pattern="M-M*-M-"),
    "convolution": transformers.Lfm2Config(full_attn_idxs=[2, 5, 8]),
}


def checked(*overrides, example="dapo-7b", config="text", **options):
    CONFIGS[config].to_json_file("config.json", use_diff=False)
    return steadyrl.check(EXAMPLES / f"{example}.yaml", overrides, model_config="config.json", **options)


def parts(result):
    (figure,) = (figure for figure in result.explanations[0].figures if figure.name == "memory_gb")
    return {name: float(gb) for gb, name in (p.split(" ", 1) for p in figure.arithmetic.split(";")[0].split(" + "))}


def warnings(result):
    return [finding for finding in result.findings if finding.rule == "memory"]


@functools.cache
def counted_bytes(config, lora_rank, tokens):
    """By torch, on the meta device: weights with their gradients and optimiser state, and one row's activations."""
    kind = transformers.AutoModelForImageTextToText if config == "vision" else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(CONFIGS[config], dtype=torch.bfloat16)
        layers = getattr(model.model, "language_model", model.model)
        getattr(model.model, "visual", torch.nn.Identity()).requires_grad_(False)
        if lora_rank:
            peft.inject_adapter_in_model(peft.LoraConfig(r=lora_rank, target_modules="all-linear"), model)
        saved = {}

        def keep(tensor):
            is_a_weight = (tensor if tensor._base is None else tensor._base) in weights
            if not is_a_weight and tensor.shape[-2:] != (tokens, tokens):  # a fused kernel keeps no attention matrix
                saved[id(tensor)] = tensor

        weights, layer = set(model.parameters()), layers.layers[0]
        inputs = torch.empty(1, tokens, SEVEN_B["hidden_size"], dtype=torch.bfloat16, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
            layer.mlp(layer.post_attention_layernorm(inputs))
    held = Counter()
    for name, weight in model.named_parameters():
        held["trained" if weight.requires_grad else "linear" if "base_layer" in name else "frozen"] += weight.numel()
    return held, sum(tensor.nbytes for tensor in saved.values()), inputs.nbytes


def least_gb(*overrides, example="dapo-7b", config="text"):
    """What learning cannot do without, whatever `check` believes. Of a layer's activations it counts the MLP's."""
    recipe = load_recipe(EXAMPLES / f"{example}.yaml", overrides)
    memory, layers = recipe.memory, SEVEN_B["num_hidden_layers"]
    rank = recipe.model.lora and recipe.model.lora.rank
    held, of_a_layer, of_an_input = counted_bytes(config, rank, recipe.sampling.max_new_tokens)
    trained_bytes, linear_bytes = (
        16 if recipe.optimizer.name == "adamw" else 10,
        0.5 if recipe.model.quantization else 2,
    )
    held = trained_bytes * held["trained"] + linear_bytes * held["linear"] + 2 * held["frozen"]
    row = of_a_layer + layers * of_an_input if memory.gradient_checkpointing else layers * of_a_layer
    row = of_a_layer if memory.offload_activations else row
    rows = 1 if memory.update_micro_batch == "auto" else memory.update_micro_batch
    return (held / (recipe.run.devices if memory.shard else 1) + rows * row) / 1e9


@pytest.mark.parametrize("name", CONFIGS)
def test_weights_are_counted_as_transformers_makes_them(name):
    kind = transformers.AutoModelForImageTextToText if "vision" in name else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        expected = kind.from_config(CONFIGS[name]).num_parameters()
    assert Weights.count(CONFIGS[name].to_dict()).total == pytest.approx(expected, rel=0.02)


def test_a_trained_weight_takes_sixteen_bytes_which_sharding_divides():
    for overrides, shards in [(["memory.shard=false"], 1), ([], 8)]:
        found = parts(checked(*overrides, "vllm=http://127.0.0.1:1"))
        held = found["weights"] + found["gradients"] + found["optimiser state"]
        assert held == pytest.approx(16 * 7.616 / shards, abs=0.2)


@pytest.mark.parametrize(("example", "config"), [("dapo-7b", "text"), ("vision-7b", "vision")])
def test_the_7b_examples_are_valid_and_fit(example, config):
    result = checked(example=example, config=config)
    assert [finding.message for finding in result.findings if finding.severity != "note"] == []
    assert least_gb(example=example, config=config) < result.plan["memory_gb"] < 80


@pytest.mark.parametrize("gb", [24, 40, 80, 141])
@pytest.mark.parametrize("overrides", [["run.devices=1"], ["memory.update_micro_batch=64", "memory.shard=false"]])
def test_a_warning_is_true_and_each_piece_of_its_advice_leaves_room(gb, overrides):
    overrides = [*overrides, "memory.gradient_checkpointing=false"]
    (warning,) = warnings(checked(*overrides, device_memory=gb))
    assert least_gb(*overrides) > 0.9 * gb
    for way in warning.fix.split(" Or "):
        advised = re.findall(r"\w+\.\w+=[\w-]+", way)
        assert advised and least_gb(*overrides, *advised) < 0.9 * gb
        assert not warnings(checked(*overrides, *advised, device_memory=gb)), "or following it would never end"


def test_the_qlora_example_fits_a_t4_and_a_larger_run_is_told_what_would():
    options = {"example": "qlora-qwen3.5", "config": "hybrid vision", "card": "Tesla T4"}
    fitting = checked(**options)
    assert not warnings(fitting) and "a T4 with 16 GB" in fitting.explanations[0].figures[-1].arithmetic
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(CONFIGS["hybrid vision"])
    linear = sum(part.weight.numel() for part in model.model.modules() if type(part) is torch.nn.Linear)
    assert parts(fitting)["weights"] == pytest.approx(
        (linear * 4.5 / 8 + (model.num_parameters() - linear) * 2) / 1e9, abs=0.2
    )

    larger = ["model.quantization=null", "model.lora=null", "model.export=merged"]
    (warning,) = warnings(checked(*larger, **options | {"config": "hybrid"}))
    assert "model.lora=true model.quantization=nf4" in warning.fix and "run.devices" not in warning.fix


def test_a_saved_adapter_counts_at_its_own_size():
    Path("sft").mkdir()
    Path("sft/adapter_config.json").write_text(json.dumps({"r": 256, "modules_to_save": ["lm_head"]}))
    saved = parts(checked(f"model.adapter={Path('sft').resolve()}", "memory.shard=false"))
    new = parts(checked("model.lora.rank=256", "memory.shard=false"))
    assert saved["optimiser state"] - new["optimiser state"] == pytest.approx(8 * 152064 * 3584 / 1e9, abs=0.1)


@pytest.mark.parametrize(
    ("saved", "cause"), [({"quant_method": "fp8"}, "fp8"), ({"load_in_4bit": True}, "cannot be trained")]
)
def test_a_checkpoint_that_train_would_refuse_is_an_error(saved, cause):
    Path("config.json").write_text(json.dumps(SEVEN_B | {"quantization_config": saved}))
    result = steadyrl.check(EXAMPLES / "dapo-7b.yaml", model_config="config.json")
    assert not result.ok and cause in result.findings[0].message


def test_a_card_is_known_by_its_usual_names_and_its_types():
    assert checked(card="a100 80GB").plan["memory_gb"] == checked(device_memory=80).plan["memory_gb"]
    (refusal,) = (finding for finding in checked(card="t4").findings if finding.severity == "error")
    assert "which a T4 does not have" in refusal.message
    with pytest.raises(steadyrl.InputError, match="A100-40GB, A100-80GB"):
        checked(card="A100")


def test_the_config_is_found_beside_the_model_or_in_the_hubs_cache_and_is_otherwise_unknown(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    recipe, expected = EXAMPLES / "dapo-7b.yaml", checked().plan["memory_gb"]
    unknown = steadyrl.check(recipe)
    assert unknown.ok and unknown.plan["memory_gb"] is None
    assert "--model-config" in unknown.explanations[0].figures[-1].arithmetic
    assert steadyrl.check(recipe, [f"model.name={tmp_path}"]).plan["memory_gb"] == expected

    CONFIGS["text"].save_pretrained((cached := tmp_path / "hub/models--Qwen--Qwen2.5-7B-Instruct") / "snapshots/abc")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("abc")
    assert steadyrl.check(recipe).plan["memory_gb"] == expected


@pytest.mark.parametrize("content", [[], {"hidden_size": "wide"}, {"hidden_size": 10**30, "vocab_size": 5}])
def test_a_file_that_is_no_models_config_is_refused(content):
    Path("other.json").write_text(json.dumps(content))
    with pytest.raises(steadyrl.InputError, match="lacks hidden_size"):
        steadyrl.check(EXAMPLES / "dapo-7b.yaml", model_config="other.json")


@pytest.mark.parametrize("key", ["model.lora.rank", "data.max_prompt_tokens", "sampling.max_new_tokens"])
def test_an_absurd_size_has_no_estimate(key):
    assert checked(f"{key}={10**17}").plan["memory_gb"] is None
    assert [finding.rule for finding in checked(f"{key}={10**400}").findings] == ["invalid-value"]


def test_a_teacher_a_reward_model_and_long_demonstrations_count():
    CONFIGS["text"].save_pretrained("other")
    other, small = Path("other").absolute(), ["model.lora=true", "run.devices=1", "memory.update_micro_batch=1"]
    found = parts(checked(*small, f"teacher={other}", f"rewards=[{other}]"))
    assert found["teacher"] == found["reward models"] == pytest.approx(7.62 * 2, abs=0.1)
    assert parts(checked(*small, f"teacher={other}", "teacher.quantization=nf4"))["teacher"] < 6
    assert checked("teacher=no/such-model").plan["memory_gb"] is None
    Path("demos.jsonl").write_text(json.dumps({"prompt": "a", "completion": "word " * 50_000}))
    warmed = checked(*small, "warm_start=demos.jsonl")
    assert warmed.plan["memory_gb"] > checked(*small).plan["memory_gb"] + 20
    assert "1 step, each with 1 of 1 demonstration" in str(warmed.explanations[0].figures)
    Path("demos.jsonl").write_text(json.dumps({"conversations": []}))
    assert "demos.jsonl:1: a demonstration needs" in checked("warm_start=demos.jsonl").findings[0].message
