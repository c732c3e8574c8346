"""Writes a policy's weights in the formats that transformers and peft load, and reads them back into it."""

import copy
import json
from collections.abc import Collection
from pathlib import Path

import torch
from transformers import AutoConfig, GenerationConfig

from steadyrl.core.errors import InputError
from steadyrl.model.info import loading, without_progress_bars
from steadyrl.model.parts import auto_class, text_name, tower_weights
from steadyrl.model.policy import Policy


def save_weights(policy: Policy, folder: Path, stop_ids: Collection[int] = ()) -> None:
    """The adapter if there is one, and else the model."""
    model = policy.network.model
    model.generation_config = _generation_config(model.generation_config, stop_ids)
    with without_progress_bars():
        if policy.adapter is None:
            model.save_pretrained(folder)
        else:
            policy.adapter.peft_model.save_pretrained(str(folder), save_embedding_layers=policy.adapter.has_embeddings)
            model.generation_config.save_pretrained(folder)
            _sort_module_names(folder / "adapter_config.json")


def _sort_module_names(path: Path) -> None:
    """peft writes them in a set's order, which differs between processes, and so would the checkpoint's checksums."""
    config = json.loads(path.read_bytes())
    config |= {
        key: sorted(config[key]) for key in ("target_modules", "exclude_modules") if isinstance(config.get(key), list)
    }
    path.write_text(json.dumps(config, indent=2, sort_keys=True))


def _generation_config(given: GenerationConfig, stop_ids: Collection[int]) -> GenerationConfig:
    """With every token that ended a reply in training, so that `generate` stops there too."""
    config, declared = copy.deepcopy(given), given.eos_token_id
    declared = declared if isinstance(declared, list) else [] if declared is None else [declared]
    if not set(declared) >= set(stop_ids):
        config.eos_token_id = [*declared, *sorted(set(stop_ids) - set(declared))]
    config._from_model_config = False  # or transformers would make it again from the model's config
    # Many checkpoints set a temperature without do_sample, which transformers loads but refuses to save.
    sampled = copy.deepcopy(config)
    sampled.do_sample = True
    for candidate in (config, sampled):
        try:
            candidate.validate(strict=True)
        except ValueError:
            continue
        return candidate
    return GenerationConfig(bos_token_id=config.bos_token_id, eos_token_id=config.eos_token_id)


@torch.no_grad()
def restore_weights(policy: Policy, folder: Path, trust_remote_code: bool) -> None:
    """Through the libraries' own loaders, since a file's tensor names need not be the model's.

    Formats 1 and 2 held only the text half of some multimodal models, under that half's own names.
    """
    if (folder / "adapter_config.json").exists() != (policy.adapter is not None):
        raise InputError(f"{folder} and the recipe disagree on whether an adapter is trained. Start a new run.")
    model = policy.network.model
    with loading(f"the checkpoint {folder}"):
        if policy.adapter is not None:
            import peft

            saved = peft.load_peft_weights(str(folder), device="cpu")
            wanted = peft.get_peft_model_state_dict(policy.adapter.peft_model, save_embedding_layers=False)
        else:
            kind = auto_class(AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code))
            other, report = kind.from_pretrained(
                folder, dtype=model.dtype, trust_remote_code=trust_remote_code, output_loading_info=True
            )
            saved = {name: value for name, value in other.state_dict().items() if name not in report["missing_keys"]}
            frozen = {id(weight) for weight in tower_weights(model) if not weight.requires_grad}
            wanted = {name: one for name, one in model.state_dict(keep_vars=True).items() if id(one) not in frozen}
        found = {name: saved.get(name, saved.get(text_name(name))) for name in wanted}
        missing = [name for name, value in found.items() if value is None]
        if missing:
            raise ValueError(f"it lacks {missing[0]}")
        if policy.adapter is not None:
            peft.set_peft_model_state_dict(policy.adapter.peft_model, found)
        else:
            model.load_state_dict(found, strict=False)
