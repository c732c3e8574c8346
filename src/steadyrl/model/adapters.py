"""Attaches a new or a saved peft adapter, so that all of it is used, and merges one into its base.

Adapters are set into the model's own modules, so the engine and the learner run them without knowing.
"""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from steadyrl.core.errors import InputError, did_you_mean
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Model
from steadyrl.core.text import counted
from steadyrl.model.info import loading
from steadyrl.model.parts import LANGUAGE_MODEL_NAMES, is_multimodal, language_model, tower_weights
from steadyrl.model.quantization import expand_all, expanded, is_four_bit_layer

_ADAPTER = "default"
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "orthogonal", "eva")
_MAMBA_FAMILIES = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")  # peft refuses to adapt their out_proj


def attach_new(model: PreTrainedModel, spec: Model, seed: int, notify: Notify) -> peft.PeftModel:
    lora = spec.lora
    assert lora is not None
    targets = "all-linear" if lora.targets == ("all-linear",) else list(lora.targets)
    arguments: dict[str, Any] = {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": targets, **lora.options}
    frozen = set(map(id, () if spec.trains_tower else tower_weights(model)))
    excluded = [name for name, part in model.named_modules() if id(getattr(part, "weight", None)) in frozen]
    if targets == "all-linear":  # Llama 4's router is a linear layer that returns a pair, which peft cannot wrap
        excluded += [name for name, part in model.named_modules() if type(part).__name__ == "Llama4Router"]
    if targets == "all-linear" and model.config.model_type in _MAMBA_FAMILIES:
        excluded += [name for name, _ in model.named_modules() if name.endswith(".out_proj")]
    names = {name.rpartition(".")[2] for name, part in model.named_modules() if hasattr(part, "weight")}
    with loading("a new adapter (model.lora.targets)"), torch.random.fork_rng(devices=[]), _quietly():
        config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", **arguments})
        _prepare_for_init(model, config)
        if excluded:
            own = config.exclude_modules or ()
            patterns = [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(name)}" for name in own]
            config.exclude_modules = "|".join([*patterns, *map(re.escape, excluded)]) if own else excluded
        torch.default_generator.manual_seed(seed)
        adapter = peft.PeftModelForCausalLM(model, config)
    for finding in _doubts_about_targets(model, arguments["target_modules"], names):
        notify(finding)
    if _has_text_only_class(model) and not config.target_parameters:
        # With short names, peft would also attach it to that class, find none of its weights, and only warn.
        config.target_modules = set(adapted_names(model))  # type: ignore[assignment]
        if spec.export == "adapter":
            message = f"The adapter is for {type(model).__name__}. Load its base with AutoModelForImageTextToText."
            notify(Finding("adapter-class", "note", message))
    return adapter


def _has_text_only_class(model: PreTrainedModel) -> bool:
    mapping: Any = AutoModelForCausalLM._model_mapping
    return is_multimodal(model.config) and mapping.get(type(model.config), None) not in (None, type(model))


def _prepare_for_init(model: PreTrainedModel, config: Any) -> None:
    """PiSSA and its like take their first values out of the base, anew each time that the adapter is loaded."""
    init = getattr(config, "init_lora_weights", True)
    if str(init).startswith("pissa_niter"):
        raise InputError(
            f"init_lora_weights is {init}, which changes the base at random, so a saved adapter never loads as the "
            "same model. Use pissa, or an adapter that peft has converted to plain LoRA."
        )
    if init not in _INITS_THAT_KEEP_THE_BASE and any(map(is_four_bit_layer, model.modules())):
        raise InputError(f"init_lora_weights is {init}, which rewrites the base, and this one is quantised. Remove it.")
    for weight in () if init in _INITS_THAT_KEEP_THE_BASE else model.parameters():
        weight.data = weight.data.clone()  # it may be the user's own


def refuse_adapted_convolutions(model: PreTrainedModel) -> None:
    for name, part in language_model(model).named_modules():
        if isinstance(part, BaseTunerLayer) and isinstance(part.get_base_layer(), nn.Conv1d):
            raise InputError(
                f"The adapter targets {name.rpartition('.')[2]}, a convolution whose weight the model reads directly, "
                "so it would never be trained. Remove that target, or name it in modules_to_save."
            )


def refuse_unmergeable(model: PreTrainedModel, config: Any) -> None:
    """Now, and not after training."""
    names = [name for name in ("layer_replication", "alora_invocation_tokens") if getattr(config, name, None)]
    bases = [part.get_base_layer() for part in model.modules() if isinstance(part, BaseTunerLayer)]
    uses: Counter[Any] = Counter(weight for _, weight in language_model(model).named_parameters(remove_duplicate=False))
    if any(uses[base._parameters.get("weight")] > 1 for base in bases):  # as in Zamba2's shared block
        names.append("targets in layers that share their weights")
    if getattr(config, "lora_bias", False) and any(getattr(base, "bias", None) is None for base in bases):
        names.append("lora_bias")
    if names:
        raise InputError(f"An adapter with {names[0]} cannot be merged into this model. Set model.export: adapter.")


def _doubts_about_targets(model: PreTrainedModel, targets: Any, module_names: set[str]) -> Iterator[Finding]:
    adapted = adapted_names(model)
    fused = [name for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]
    plain = (name.replace("base_layer.", "") for name in fused)
    missed = sorted({".".join(name.split(".")[-2:]) for name in plain if name not in adapted})
    advice = f"To adapt them, set model.lora.options.target_parameters: [{', '.join(missed)}]."
    if targets == "all-linear" and missed:
        message = "all-linear does not reach this model's experts, whose weights are fused. They stay frozen."
        yield Finding("lora-misses-experts", "warning", message, advice)
    # peft has other names for experts that were separate modules before transformers 5.
    converted = ("gate_proj", "up_proj", "w1", "w2", "w3") if fused and not missed else ()
    for target in () if isinstance(targets, str) or targets is None else sorted(set(targets) - set(converted)):
        if any(name.endswith(f".{target}") for name in missed):
            message = f"The LoRA target {target} names fused experts, which are no modules. They stay frozen."
            yield Finding("lora-misses-experts", "warning", message, advice)
        elif not any(f".{name}".endswith(f".{target}") for name in adapted):
            message = f"The LoRA target {target} matches nothing that is trained in this model."
            yield Finding(
                "lora-target-unused", "warning", message, did_you_mean(target, sorted(module_names - {target}))
            )


def adapted_names(model: nn.Module) -> list[str]:
    """Of the modules and fused weights that have an adapter."""
    layers = [(name, part) for name, part in model.named_modules() if isinstance(part, BaseTunerLayer)]
    names = (".".join(filter(None, (name, getattr(part, "parameter_name", None)))) for name, part in layers)
    return [name.replace(".base_layer", "") for name in names]


def trained_kinds(model: nn.Module) -> list[str]:
    """Such as q_proj and experts.down_proj, each once."""
    trained = [name.replace(".base_layer", "") for name, weight in model.named_parameters() if weight.requires_grad]
    owners = {re.split(r"\.(lora_|modules_to_save|token_adapter)", name)[0] for name in trained}
    names = [name for name in adapted_names(model) if name in owners or name.rpartition(".")[0] in owners]
    names += [name.partition(".modules_to_save")[0] for name in trained if ".modules_to_save" in name]
    return list(dict.fromkeys(".".join(name.split(".")[-2 if ".experts." in name else -1 :]) for name in names))


def make_trainable(adapter: Any) -> Any:
    """For the PeftModel that the user passed, which may have been loaded for inference."""
    is_merged = any(part.merged for part in adapter.modules() if isinstance(part, BaseTunerLayer))
    if list(adapter.peft_config) != [_ADAPTER] or adapter.active_peft_config.is_prompt_learning or is_merged:
        raise InputError(f"The PeftModel should have one LoRA adapter, called {_ADAPTER} and not merged. Load it so.")
    if not any(weight.requires_grad for weight in adapter.parameters()):
        adapter.set_requires_grad(_ADAPTER)
    return adapter


def attach_saved(model: PreTrainedModel, source: str) -> tuple[peft.PeftModel, bool]:
    """Also returns whether the adapter brings embeddings for its base, which must then be saved with it again."""
    with loading(f"the adapter {source} (model.adapter)"), torch.random.fork_rng(devices=[]), _quietly():
        config = peft.PeftConfig.from_pretrained(source)
        if config.is_prompt_learning:
            raise InputError(f"model.adapter is {source}, which tunes a prompt. Give a LoRA adapter.")
        weights = peft.load_peft_weights(source, device="cpu")
        _fit_embeddings(model, weights, source)
        _prepare_for_init(model, config)
        config.inference_mode = False
        holder = holder_for(model, weights)
        adapter: Any = peft.get_peft_model(holder, config)
        model.set_output_embeddings(holder.get_output_embeddings())
        frozen = {name: weight._version for name, weight in model.named_parameters() if not weight.requires_grad}
        older_names = getattr(holder, "_checkpoint_conversion_mapping", None)
        report = adapter.load_adapter(source, _ADAPTER, is_trainable=True, torch_device="cpu", key_mapping=older_names)
    # Beside resized embeddings, peft writes a second copy of what it trains in them.
    used = [weight for name, weight in weights.items() if name not in report.unexpected_keys and "lora_" not in name]
    copies = {name for name in report.unexpected_keys if name in weights and any(map(weights[name].equal, used))}
    unused = [name for name in report.unexpected_keys if name not in copies]
    for names, problem in ((unused, "the model has no place for"), (report.missing_keys, "it lacks")):
        if names:
            raise InputError(
                f"The adapter {source} does not fit {model.name_or_path}: {problem} {counted(len(names), 'weight')}, "
                f"such as {names[0]}. Set model.name to the model that the adapter was trained on."
            )
    return adapter, any(model.get_parameter(name)._version != version for name, version in frozen.items())


def doubt_about_base(source: str, base: str) -> Finding | None:
    """Base and Instruct models have the same shapes, so only their names can show a mix-up."""

    def plain(name: str) -> str:
        return re.sub(r"(-unsloth)?(-bnb)?-4bit$", "", PurePath(name).name.lower())

    recorded = peft.PeftConfig.from_pretrained(source).base_model_name_or_path
    if not recorded or not base or plain(recorded) == plain(base) or "snapshots" in recorded + base:
        return None
    message = f"The adapter {source} was trained on {recorded}, and the model is {base}."
    return Finding("adapter-base-differs", "warning", message, "Make sure that they are the same weights.")


def holder_for(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> PreTrainedModel:
    """The model, or for an adapter that was trained on its text-only class, that class around the same layers."""
    if not is_multimodal(model.config) or any(part in name for name in weights for part in LANGUAGE_MODEL_NAMES):
        return model
    if not any(name.startswith("base_model.model.model.layers.") for name in weights):
        return model
    with torch.device("meta"):
        holder: Any = AutoModelForCausalLM.from_config(copy.deepcopy(model.config.get_text_config()))
    holder.model, holder.lm_head = language_model(model), model.get_output_embeddings()
    holder.name_or_path, holder.is_loaded_in_4bit = model.name_or_path, getattr(model, "is_loaded_in_4bit", False)
    return holder  # type: ignore[no-any-return]


def _fit_embeddings(model: PreTrainedModel, weights: Mapping[str, Tensor], source: str) -> None:
    """An adapter that has added tokens holds whole embeddings of another size."""
    names = {part: name.rpartition(".")[2] for name, part in model.named_modules()}
    parts: list[Any] = [model.get_input_embeddings(), model.get_output_embeddings()]
    sizes = [
        [
            len(weight)
            for name, weight in weights.items()
            if re.search(rf"\.{names[part]}(\.token_adapter)?(\.base_layer)?\.weight$", name)
        ]
        for part in parts
    ]
    if not any(sizes):
        return
    rows, is_tied = max(sizes[0] + sizes[1]), parts[0].weight is parts[1].weight
    if rows > len(parts[0].weight) and not (all(sizes) or is_tied):
        raise InputError(
            f"The adapter {source} has rows for added tokens in only one of {' and '.join(names[p] for p in parts)}. "
            "Train it with both in modules_to_save."
        )
    for part in parts:  # they are about to be overwritten, and may be the user's own
        part.weight.data = part.weight.data.clone()
    if rows != len(parts[0].weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


@torch.no_grad()
def merge(model: PreTrainedModel, adapter: peft.PeftModel, dtype: torch.dtype) -> None:
    """A layer at a time and in float32, which holds the adapter's small changes. Each then takes `dtype`."""
    embedding_weights = set(model.get_input_embeddings().parameters())
    twins = [
        part for part in model.get_output_embeddings().modules() if part._parameters.get("weight") in embedding_weights
    ]
    for part in twins:  # or what is merged into one of two tied layers would change the other too
        part.weight = nn.Parameter(part.weight.clone())
    with _quietly():
        for layer in (part for part in model.modules() if isinstance(part, BaseTunerLayer)):
            wide = torch.promote_types(dtype, torch.float32)
            merge_layer: Any = type(layer).merge
            if is_four_bit_layer(layer.get_base_layer()):  # peft would round the sum to 4 bits again
                layer.base_layer, merge_layer = expanded(layer.base_layer, wide), peft.tuners.lora.Linear.merge
            for weight in layer.parameters():  # a copy, since a frozen weight may be the user's own
                weight.data = weight.data.to(wide, copy=True)
            merge_layer(layer)
            layer.to(dtype)
        holder: Any = adapter.merge_and_unload()
    model.set_output_embeddings(holder.get_output_embeddings())
    expand_all(model, dtype)
    embedding: Any = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if twins:
        stays_tied = torch.equal(embedding.weight.to(dtype), head.weight.to(dtype))
        head.weight = embedding.weight if stays_tied else head.weight
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = stays_tied


@contextmanager
def _quietly() -> Iterator[None]:
    """peft warns of what is checked or mended here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        yield
