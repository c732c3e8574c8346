"""What can be known of a model before its weights load: its tokenizer, its limits and the path that can serve it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from steadyrl.core.errors import InputError, SteadyError, first_line
from steadyrl.core.recipe import Model, Vision
from steadyrl.core.text import without_secrets
from steadyrl.model.image_reader import ImageReader, load_processor

_SERVED_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class ModelInfo:
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    context_tokens: int | None
    plain_reason: str | None  # why shared-prefix attention cannot serve this model, if it cannot
    images: ImageReader | None = None  # None for a model that is trained on text alone


@contextmanager
def without_progress_bars() -> Iterator[None]:
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if bars:
            transformers.logging.enable_progress_bar()


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Report a failure inside transformers or peft as the input error that it is."""
    try:
        with without_progress_bars():
            yield
    except SteadyError:
        raise
    except Exception as error:
        raise InputError(without_secrets(f"Cannot load {what}: {first_line(error)}")) from error


def hub_arguments(spec: Model) -> dict[str, Any]:
    return {"revision": spec.revision or "main", "trust_remote_code": spec.trust_remote_code}


def read_model_info(spec: Model, shows_images: bool = False) -> ModelInfo:
    """A model that loads either way, such as Gemma 3, gets its vision tower only if the run has a use for it."""
    folder = Path(spec.name)
    if folder.is_absolute() and not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise InputError(
                f"model.name is {folder}, an adapter. Give it as model.adapter, and its base as model.name."
            )
        raise InputError(f"model.name is {folder}, which holds no config.json. Give a model's folder or hub name.")
    adapter = Path(spec.adapter or "")
    if adapter.is_absolute() and not (adapter / "adapter_config.json").is_file():
        raise InputError(
            f"model.adapter is {adapter}, which holds no adapter_config.json. Give an adapter's folder, "
            "such as one of a LoRA run's checkpoints."
        )
    with loading(f"the model {spec.name} (model.name)"):
        config = AutoConfig.from_pretrained(spec.name, **hub_arguments(spec))
        tokenizer = AutoTokenizer.from_pretrained(spec.name, **hub_arguments(spec))
    images = _image_reader(spec, config) if shows_images or spec.vision or not _model_class(config, False) else None
    if images:
        tokenizer = images.processor.tokenizer
        tokenizer.chat_template = images.processor.chat_template or tokenizer.chat_template
    elif spec.vision:
        raise InputError(f"model.vision is set, but {spec.name} reads only text. Remove it, or choose a vision model.")
    if config.is_encoder_decoder or not (_model_class(config, bool(images)) or getattr(config, "auto_map", None)):
        raise InputError(f"model.name is a {config.model_type} model. Choose a causal language or vision model.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{spec.name} holds quantised weights, which cannot be trained here. Use the original model.")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{spec.name} has no usable tokenizer. Save the tokenizer beside the weights.")

    text = config.get_text_config()
    declared = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None), getattr(text, "eos_token_id", None)]
    with suppress(OSError, ValueError):  # the file is optional, and only its stop ids are read
        declared.append(GenerationConfig.from_pretrained(spec.name, revision=spec.revision or "main").eos_token_id)
    stop_ids = {id_ for ids in declared for id_ in (ids if isinstance(ids, list) else [ids]) if id_ is not None}
    plain_reason = _plain_reason(config, _model_class(config, bool(images)))
    return ModelInfo(config, tokenizer, frozenset(stop_ids), _context_tokens(text), plain_reason, images)


def auto_class(with_vision: bool) -> Any:
    return transformers.AutoModelForImageTextToText if with_vision else transformers.AutoModelForCausalLM


def _model_class(config: PreTrainedConfig, with_vision: bool) -> Any:
    return auto_class(with_vision)._model_mapping.get(type(config), None)


def _image_reader(spec: Model, config: PreTrainedConfig) -> ImageReader | None:
    if not (_model_class(config, True) and getattr(config, "image_token_id", None) is not None):
        return None
    with loading(f"the image processor of {spec.name}"):
        return ImageReader(load_processor(spec.name, config, hub_arguments(spec)), config, spec.vision or Vision())


def _context_tokens(config: PreTrainedConfig) -> int | None:
    """Past its original length, `longrope` picks its frequencies by the longest row, so batching would matter."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and (original := rope.get("original_max_position_embeddings")):
        return int(original)
    tokens = getattr(config, "max_position_embeddings", None)
    return tokens if isinstance(tokens, int) and tokens > 0 else None


def _plain_reason(config: PreTrainedConfig, model_class: Any) -> str | None:
    text = config.get_text_config()
    others = set(getattr(text, "layer_types", None) or ()) - _SERVED_LAYERS
    if others:
        return f"the model has {', '.join(sorted(others)).replace('_', ' ')} layers"
    if model_class is None or getattr(config, "auto_map", None):
        return None  # it brings its own code, so only the comparison at start-up can tell
    if getattr(model_class, "_is_stateful", False):
        return "the model has recurrent layers"
    return None if model_class._can_set_attn_implementation() else "the model's attention cannot be replaced"
