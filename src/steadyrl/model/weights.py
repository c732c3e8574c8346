"""Writes a policy's weights in the formats that transformers and peft load, and reads them back into it."""

import copy
from pathlib import Path

import torch
from transformers import GenerationConfig

from steadyrl.core.errors import InputError
from steadyrl.model.info import auto_class, loading, without_progress_bars
from steadyrl.model.policy import Policy


def save_weights(policy: Policy, folder: Path, merge_adapter: bool = False) -> None:
    """Merging changes the policy for good, so it is for the end of a run."""
    model = policy.network.model
    with without_progress_bars():
        if policy.adapter is not None and not merge_adapter:
            policy.adapter.save_pretrained(str(folder), save_embedding_layers=False)
        else:
            if policy.adapter is not None:
                # In float32, or the merge would round the adapter's small changes away.
                policy.adapter.to("cpu", torch.promote_types(model.dtype, torch.float32)).merge_and_unload()
            model.generation_config = _saveable(model.generation_config)
            model.save_pretrained(folder)


def _saveable(config: GenerationConfig) -> GenerationConfig:
    """Many checkpoints set a temperature without do_sample, which transformers loads but refuses to save."""
    sampled = copy.deepcopy(config)
    sampled.do_sample = True
    for candidate in (config, sampled):
        try:
            candidate.validate(strict=True)
        except ValueError:
            continue
        return candidate
    return GenerationConfig(bos_token_id=config.bos_token_id, eos_token_id=config.eos_token_id)


def restore_weights(policy: Policy, folder: Path, trust_remote_code: bool) -> None:
    """Through the libraries' own loaders, since a file's tensor names need not be the model's."""
    if (folder / "adapter_config.json").exists() != (policy.adapter is not None):
        raise InputError(f"{folder} and the recipe disagree on whether an adapter is trained. Start a new run.")
    with loading(f"the checkpoint {folder}"), torch.no_grad():
        if policy.adapter is not None:
            import peft

            peft.set_peft_model_state_dict(policy.adapter, peft.load_peft_weights(str(folder), device="cpu"))
            return
        model = policy.network.model
        saved = auto_class(policy.network.tower is not None).from_pretrained(
            folder, dtype=model.dtype, trust_remote_code=trust_remote_code
        )
        model.load_state_dict(saved.state_dict())
