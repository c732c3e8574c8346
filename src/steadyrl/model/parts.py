"""Finds the parts of a transformers model. A multimodal one holds a language model beside its other parts."""

from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from steadyrl.core.errors import InputError

LANGUAGE_MODEL_NAMES = ("language_model", "text_model")


def auto_class(config: PreTrainedConfig) -> Any:
    """The one that loads all of a checkpoint. AutoModelForCausalLM would keep only the text half of Qwen3.5."""
    multimodal = transformers.AutoModelForImageTextToText
    return multimodal if is_multimodal(config) else transformers.AutoModelForCausalLM


def is_multimodal(config: PreTrainedConfig) -> bool:
    has_text_part = config.get_text_config() is not config
    return has_text_part and type(config) in transformers.AutoModelForImageTextToText._model_mapping


def language_model(model: PreTrainedModel) -> nn.Module:
    """The embeddings and layers that read text, without the output head."""
    found = model
    if is_multimodal(model.config):
        parts = [getattr(model.base_model, name) for name in LANGUAGE_MODEL_NAMES if hasattr(model.base_model, name)]
        if not parts:
            raise InputError(f"steadyrl cannot find the language model inside a {model.config.model_type} model.")
        found = parts[0]
    # Some text models keep the prefix of their multimodal parent, and so take themselves for their own base.
    return getattr(found, "model", found) if found.base_model is found else found.base_model


def tower_weights(model: PreTrainedModel) -> list[nn.Parameter]:
    """The vision encoder and its projection, and whatever else is not for text."""
    parts = (language_model(model), model.get_output_embeddings()) if is_multimodal(model.config) else (model,)
    text = {id(weight) for part in parts for weight in part.parameters()}
    return [weight for weight in model.parameters() if id(weight) not in text]


def text_name(weight_name: str) -> str:
    """A weight's name in the text-only class of the same family."""
    return weight_name.replace("language_model.", "")
