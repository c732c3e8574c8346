"""Loads a recipe's model: on its device, in its precision, with its adapter."""

import copy
import re
from itertools import filterfalse
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import FROM_PYTHON, Model, Recipe
from steadyrl.core.seeds import derive_seed
from steadyrl.core.text import counted
from steadyrl.model import quantization
from steadyrl.model.checkpointing import checkpoint_layers
from steadyrl.model.cpu.host import release_freed_memory, respect_core_limit
from steadyrl.model.info import ModelInfo, hub_arguments, loading
from steadyrl.model.layer_dispatch import dispatch_to_layouts
from steadyrl.model.network import Network
from steadyrl.model.parts import auto_class, language_model, tower_weights
from steadyrl.model.policy import Adapter, Policy
from steadyrl.model.precision import choose_device, choose_dtype, prepare_device
from steadyrl.model.tower import Tower


def load_plain_policy(recipe: Recipe, info: ModelInfo, notify: Notify, is_frozen: bool = False) -> Policy:
    respect_core_limit()
    spec = recipe.model
    device = choose_device(spec)
    prepare_device(device)
    compute_dtype = choose_dtype(recipe, device, info.config)
    # Whatever is trained stays in float32: bfloat16 would round small updates away. A frozen base need not.
    master_dtype = torch.promote_types(compute_dtype, torch.float32)
    has_frozen_base = spec.uses_adapter or info.is_quantized or is_frozen
    model, own_adapter = load_base(spec, info, compute_dtype if has_frozen_base else master_dtype, notify)
    adapter = _adapter(model, own_adapter, recipe, info, notify) if spec.uses_adapter else None
    _refuse_tokens_without_embeddings(model, spec, info)
    for weight in model.parameters() if is_frozen else () if spec.trains_tower else tower_weights(model):
        weight.requires_grad_(False)
    if not is_frozen and not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("No weight of the model has requires_grad. Unfreeze those to train, or set model.lora.")
    with loading(f"the weights of {spec.name} on {device}"):
        for weight in filterfalse(quantization.is_four_bit, model.parameters()):
            # The copy ends any reliance on the model's file, which transformers maps into memory. Of a model that was
            # passed in, only what is trained needs one.
            needs_copy = weight.requires_grad or info.loaded is None
            weight.data = weight.data.to(
                device, master_dtype if weight.requires_grad else weight.dtype, copy=needs_copy
            )
        model.to(device)
    release_freed_memory()  # transformers read the first copy in threads
    model.eval()  # for good: dropout would make the learner's log-probs differ from the sampler's
    dispatch_to_layouts(language_model(model))
    checkpoint_layers(model, recipe.memory)
    tower = Tower(model, info.images) if info.images else None
    network = Network(model, compute_dtype, tower, info.banned_ids, recipe.algorithm.routing_replay)
    return Policy(network, adapter, network.config._attn_implementation)


def load_base(spec: Model, info: ModelInfo, dtype: torch.dtype, notify: Notify) -> tuple[PreTrainedModel, Any]:
    """The model, and the PeftModel around it if the user passed one."""
    attention = "eager" if getattr(info.config.get_text_config(), "attn_logit_softcapping", None) else None
    if info.loaded is not None:
        return _twin(info.loaded, dtype, attention)
    arguments = hub_arguments(spec)
    if info.is_quantized:
        arguments |= quantization.loading_arguments(info.config, dtype, choose_device(spec))
    with loading(f"the weights of {spec.name}"):
        model, report = auto_class(info.config).from_pretrained(
            spec.name, dtype=dtype, output_loading_info=True, attn_implementation=attention, **arguments
        )
    if info.is_quantized:
        quantization.cast_unpacked_weights(model, dtype)
        quantization.prepare_layers(model, dtype)
    missing, unused = sorted(report["missing_keys"]), sorted(report["unexpected_keys"])
    if missing:
        raise InputError(f"{spec.name} lacks {len(missing)} weights, such as {missing[0]}. Use a whole checkpoint.")
    if any("lora_" in name for name in unused):
        raise InputError(f"{spec.name} holds an adapter's weights that would go unused. Merge it before saving.")
    if unused:
        message = (
            f"{spec.name} holds {counted(len(unused), 'weight')} that its class does not use, such as {unused[0]}."
        )
        notify(Finding("unused-weights", "warning", message, "They are left out of the trained model."))
    return model, None


def _twin(loaded: Any, dtype: torch.dtype, attention: str | None) -> tuple[PreTrainedModel, Any]:
    """New modules around the same tensors, so that the user's object stays as it is and takes no memory twice."""
    from accelerate.hooks import remove_hook_from_module

    if any(weight.is_meta for weight in loaded.parameters()):
        raise InputError("Some of the model's weights are offloaded or not loaded. Load it without a device_map.")
    is_adapted = hasattr(loaded, "get_base_model")
    if not is_adapted and any("lora_" in name for name, _ in loaded.named_parameters()):
        raise InputError("The model has LoRA layers, but is no PeftModel. Pass what peft.get_peft_model returned.")
    memo: dict[int, Any] = {}
    for name, weight in loaded.named_parameters():
        if quantization.is_four_bit(weight):
            memo[id(weight)] = quantization.twin_of(weight, memo)
            continue
        values = weight.data if "lora_" in name or "modules_to_save" in name else weight.data.to(dtype)
        memo[id(weight)] = nn.Parameter(values, weight.requires_grad)
    twin = copy.deepcopy(loaded, memo)
    remove_hook_from_module(twin, recurse=True)
    quantization.prepare_layers(twin, dtype)
    model = twin.get_base_model() if is_adapted else twin
    for part in (twin, model):  # a Trainer that has trained it leaves a method that computes in bfloat16
        vars(part).pop("forward", None)
    if attention or "flash" in str(model.config._attn_implementation):
        model.set_attn_implementation(attention or "sdpa")
    return model, twin if is_adapted else None


def _adapter(model: PreTrainedModel, own: Any, recipe: Recipe, info: ModelInfo, notify: Notify) -> Adapter:
    from steadyrl.model import adapters  # peft is slow to import

    spec = recipe.model
    has_embeddings = info.loaded is not None and spec.export == "adapter" and _compare_with_disk(info, spec, notify)
    if spec.lora is not None:
        peft_model = adapters.attach_new(model, spec, derive_seed(recipe.run.seed, "adapter"), notify)
    elif str(spec.adapter).startswith(FROM_PYTHON):
        peft_model = adapters.make_trainable(own)
    else:
        if own is not None:
            own.unload()
        peft_model, brings_embeddings = adapters.attach_saved(model, str(spec.adapter))
        has_embeddings |= brings_embeddings
        doubt = adapters.doubt_about_base(str(spec.adapter), model.name_or_path or "")
        if doubt:
            notify(doubt)
    adapters.refuse_adapted_convolutions(model)
    if spec.export == "merged":
        adapters.refuse_unmergeable(model, peft_model.active_peft_config)
    dropout = getattr(peft_model.active_peft_config, "lora_dropout", 0)
    if dropout:
        message = f"lora_dropout is {dropout:g}, and is not applied: the loss must score the policy that sampled."
        notify(Finding("dropout-off", "note", message))
    is_partly_frozen = not spec.trains_tower and any(weight.requires_grad for weight in tower_weights(model))
    return Adapter(peft_model, has_embeddings, saves_only_trained=not (has_embeddings or is_partly_frozen))


def _compare_with_disk(info: ModelInfo, spec: Model, notify: Notify) -> bool:
    """An exported adapter names its base by where that came from. Returns whether its embeddings have changed since."""
    model = info.loaded.get_base_model() if hasattr(info.loaded, "get_base_model") else info.loaded
    own = {re.sub(r"\.(base_layer|original_module|token_adapter)", "", name): w for name, w in model.named_parameters()}
    try:
        with loading("it"):
            on_disk = type(model).from_pretrained(model.name_or_path, **hub_arguments(spec))
    except InputError:
        problem, changed = "was not loaded from a folder or the hub", []
    else:
        saved = on_disk.named_parameters()
        comparable = [(name, w) for name, w in saved if name in own and not quantization.is_four_bit(own[name])]
        changed = [(name, w) for name, w in comparable if not w.to(own[name].dtype).equal(own[name].cpu())]
        embeddings = {*on_disk.get_input_embeddings().parameters(), *on_disk.get_output_embeddings().parameters()}
        others = [name for name, weight in changed if weight not in embeddings]
        problem = f"has changed since it was loaded from {model.name_or_path}, as in {others[0]}" if others else ""
    if problem:
        message = f"The model {problem}. The exported adapter is right only on top of the model as you passed it."
        notify(Finding("base-not-saved", "warning", message, "Save that model too, or set model.export: merged."))
    return bool(changed)


def _refuse_tokens_without_embeddings(model: PreTrainedModel, spec: Model, info: ModelInfo) -> None:
    rows = model.config.get_text_config().vocab_size
    tokens = [token for token, id_ in info.new_tokens.items() if id_ >= rows and token != info.tokenizer.pad_token]
    if tokens:
        raise InputError(
            f"The tokenizer of {spec.adapter} (model.adapter) adds {counted(len(tokens), 'token')}, such as "
            f"{tokens[0]}, and the adapter holds no embeddings for them. Save it with save_embedding_layers=True."
        )
