"""What can be known of a model before its weights load: its tokenizer, its limits and the path that can serve it."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from steadyrl.core.errors import InputError, SteadyError
from steadyrl.core.recipe import FROM_PYTHON, TOKENIZER_OBJECT, Model, Vision
from steadyrl.core.text import without_secrets
from steadyrl.model.image_reader import ImageReader, load_processor
from steadyrl.model.parts import auto_class, is_multimodal
from steadyrl.model.quantization import is_quantized

_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid"}
_SERVED_LAYERS = {"full_attention", "sliding_attention", "mlp", "moe", "dummy", *_RECURRENT_LAYERS}
_FIRST_MAMBA_FAMILIES = ("mamba", "falcon_mamba", "jamba", "zamba")  # their scan ignores the state that it is given
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class ModelInfo:
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    stop_ids: frozenset[int]
    context_tokens: int | None
    plain_reason: str | None  # why shared-prefix attention cannot serve this model, if it cannot
    is_quantized: bool  # as it was saved, or once it is loaded
    images: ImageReader | None  # None for a model that is trained on text alone
    banned_ids: frozenset[int]  # never sampled: image placeholders, and ids that the tokenizer does not have
    processor_files: tuple[Path, ...]  # to be saved with the model, also if no image is shown
    loaded: Any  # the user's own model or PeftModel, if one was passed
    new_tokens: Mapping[str, int]  # that an adapter's tokenizer has, and its base model has no embeddings for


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
        first, second, *_ = *filter(None, map(str.strip, str(error).splitlines())), type(error).__name__, ""
        cause = f"{first} {second}" if first.endswith(":") else first
        raise InputError(without_secrets(f"Cannot load {what}: {cause}")) from error


def hub_arguments(spec: Model) -> dict[str, Any]:
    return {"revision": spec.revision or "main", "trust_remote_code": spec.trust_remote_code}


def find_file(source: str | None, name: str, revision: str | None = None) -> Path | None:
    """In a folder or a hub repository."""
    with suppress(OSError, ValueError):
        found = cached_file(source, name, revision=revision) if source and not source.startswith(FROM_PYTHON) else None
        return Path(found) if found else None
    return None


def read_model_info(spec: Model, shows_images: bool = False, objects: Mapping[str, Any] | None = None) -> ModelInfo:
    """`objects` may hold a loaded model, under its name in the recipe, and a tokenizer or processor."""
    loaded, given = (objects or {}).get(spec.name), (objects or {}).get(TOKENIZER_OBJECT)
    _refuse_wrong_places(spec, loaded)
    source = spec.name if loaded is None else loaded.name_or_path
    with loading(f"the model {spec.name} (model.name)"):
        config = AutoConfig.from_pretrained(source, **hub_arguments(spec)) if loaded is None else loaded.config
    model_class = auto_class(config)._model_mapping.get(type(config), None)
    if config.is_encoder_decoder or not (model_class or getattr(config, "auto_map", None)):
        raise InputError(f"model.name is a {config.model_type} model. Choose a causal language or vision model.")
    quantized = is_quantized(spec, config, is_loaded=loaded is not None)

    tokenizer, added = _tokenizer(spec, source, config, given)
    images = _image_reader(spec, source, config, tokenizer, given, shows_images)
    text = config.get_text_config()
    vocabulary = set(tokenizer.get_vocab().values())
    rows = max([text.vocab_size, *(id_ + 1 for id_ in added.values())])
    banned = set(range(rows)) - vocabulary | (images.placeholder_ids if images else set())
    files = (find_file(source, name, spec.revision) for name in _PROCESSOR_FILES if is_multimodal(config))
    return ModelInfo(
        config=config,
        tokenizer=tokenizer,
        stop_ids=_stop_ids(spec, config, tokenizer, loaded),
        context_tokens=_context_tokens(text),
        plain_reason=_plain_reason(config, model_class),
        is_quantized=quantized,
        images=images,
        banned_ids=frozenset(banned),
        processor_files=tuple(filter(None, files)),
        loaded=loaded,
        new_tokens={token: id_ for token, id_ in added.items() if id_ >= text.vocab_size},
    )


def _refuse_wrong_places(spec: Model, loaded: Any) -> None:
    folder, adapter = Path(spec.name), Path(spec.adapter or "")
    if spec.name.startswith(FROM_PYTHON) and loaded is None:
        raise InputError("This recipe's model came from Python. Pass it again, or set model.name to its folder.")
    if folder.is_absolute() and (folder / "adapter_config.json").is_file():
        raise InputError(f"model.name is {folder}, an adapter. Give it as model.adapter, and its base as model.name.")
    if folder.is_absolute() and not (folder / "config.json").is_file():
        raise InputError(f"model.name is {folder}, which holds no config.json. Give a model's folder or hub name.")
    if adapter.is_absolute() and not (adapter / "adapter_config.json").is_file():
        raise InputError(
            f"model.adapter is {adapter}, which holds no adapter_config.json. Give an adapter's folder, "
            "such as one of a LoRA run's checkpoints."
        )


def _tokenizer(spec: Model, source: str, config: PreTrainedConfig, given: Any) -> tuple[Any, dict[str, int]]:
    """The one that was passed, else the adapter's, else the model's; and the tokens that the adapter's has added."""
    added: dict[str, int] = {}
    if given is not None:
        tokenizer = copy.deepcopy(getattr(given, "tokenizer", given))
        tokenizer.chat_template = given.chat_template or tokenizer.chat_template
    elif not source:
        raise InputError(
            "The model was not loaded from a folder or the hub, so its tokenizer is unknown. Pass tokenizer=."
        )
    else:
        with loading(f"the tokenizer of {source}"):
            tokenizer = AutoTokenizer.from_pretrained(source, **hub_arguments(spec))
        of_processor = _template_file(source, spec.revision) if is_multimodal(config) else None
        template = of_processor or tokenizer.chat_template
        if find_file(spec.adapter, "tokenizer_config.json"):
            of_base = tokenizer.get_vocab()
            with loading(f"the tokenizer of {spec.adapter} (model.adapter)"):
                tokenizer = AutoTokenizer.from_pretrained(spec.adapter, trust_remote_code=spec.trust_remote_code)
            added = {token: id_ for token, id_ in tokenizer.get_vocab().items() if token not in of_base}
            template = tokenizer.chat_template or template
        tokenizer.chat_template = _template_file(spec.adapter) or template
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"{spec.name} has no usable tokenizer. Save the tokenizer beside the weights.")
    return tokenizer, added


def _template_file(source: str | None, revision: str | None = None) -> str | None:
    """A processor's template wins over its tokenizer's, and older ones are in a file that a tokenizer does not read."""
    with loading(f"the chat template of {source}"):
        jinja = find_file(source, "chat_template.jinja", revision)
        if jinja:
            return jinja.read_text(encoding="utf-8-sig")
        older = find_file(source, "chat_template.json", revision)
        return str(json.loads(older.read_bytes())["chat_template"]) if older else None


def _image_reader(
    spec: Model, source: str, config: PreTrainedConfig, tokenizer: Any, given: Any, shows_images: bool
) -> ImageReader | None:
    """A model that is also meant for text alone, such as Gemma 3, gets one only if the run has a use for it."""
    if not is_multimodal(config) or getattr(config, "image_token_id", None) is None:
        if spec.vision:
            raise InputError(
                f"model.vision is set, but {spec.name} reads only text. Remove it, or choose a vision model."
            )
        return None
    is_needed = shows_images or spec.vision
    if not is_needed and type(config) in transformers.AutoModelForCausalLM._model_mapping:
        return None
    of_adapter = any(find_file(spec.adapter, name) for name in _PROCESSOR_FILES)
    try:
        with loading(f"the image processor of {spec.name}"):
            if hasattr(given, "image_processor"):
                processor = copy.deepcopy(given)
            elif of_adapter:
                processor = load_processor(str(spec.adapter), config, {"trust_remote_code": spec.trust_remote_code})
            else:
                processor = load_processor(source, config, hub_arguments(spec))
            processor.tokenizer = tokenizer
            return ImageReader(processor, config, spec.vision or Vision())
    except InputError:
        if is_needed:
            raise
        return None  # such as a processor that needs torchvision


def _stop_ids(spec: Model, config: PreTrainedConfig, tokenizer: Any, loaded: Any) -> frozenset[int]:
    """Every end-of-sequence token that anything declares. Of a generation config, nothing else is read."""
    holders = [tokenizer, config, config.get_text_config(), getattr(loaded, "generation_config", None)]
    for source, revision in ((spec.name, spec.revision), (spec.adapter, None)):
        file = find_file(source, "generation_config.json", revision)
        with suppress(OSError, ValueError):
            holders.append(file and GenerationConfig.from_pretrained(file.parent))
    declared = [getattr(holder, "eos_token_id", None) for holder in holders]
    return frozenset(id_ for ids in declared for id_ in (ids if isinstance(ids, list) else [ids]) if id_ is not None)


def _context_tokens(config: PreTrainedConfig) -> int | None:
    """Past its original length, `longrope` picks its frequencies by the longest row, so batching would matter."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings"):
        return int(rope["original_max_position_embeddings"])
    tokens = getattr(config, "max_position_embeddings", None)
    return tokens if isinstance(tokens, int) and tokens > 0 else None


def _plain_reason(config: PreTrainedConfig, model_class: Any) -> str | None:
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    if kinds - _SERVED_LAYERS:
        return f"the model has {', '.join(sorted(kinds - _SERVED_LAYERS)).replace('_', ' ')} layers"
    if config.get_text_config().model_type in _FIRST_MAMBA_FAMILIES:
        return "the model's Mamba layers cannot go on from a prompt's state"
    if model_class is None or getattr(config, "auto_map", None):
        return None  # it brings its own code, so only the comparison at start-up can tell
    if getattr(model_class, "_is_stateful", False) and not kinds & _RECURRENT_LAYERS:
        return "the model has recurrent layers"
    return None if model_class._can_set_attn_implementation() else "the model's attention cannot be replaced"
