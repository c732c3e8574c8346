"""Pushes the trained model to the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

from steadyrl.core.errors import InputError, RunError, first_line
from steadyrl.core.text import without_secrets

# An earlier upload's weights, if they stayed, could be loaded in place of these.
_REPLACED = ["*.safetensors", "*.safetensors.index.json", "adapter_config.json"]


def create_repository(name: str, private: bool) -> str:
    """Called before training, so that a missing token costs no run. Returns the name with its owner."""
    try:
        return str(_api().create_repo(name, private=private, exist_ok=True).repo_id)
    except Exception as error:
        advice = "Run `hf auth login` with a token that may write, or set HF_TOKEN."
        raise InputError(without_secrets(f"Cannot create {name} on the hub: {first_line(error)}\n{advice}")) from None


def upload(folder: Path, repository: str) -> str:
    """Returns the commit's address. The repository's model card is left alone."""
    try:
        commit = _api().upload_folder(
            repo_id=repository,
            folder_path=folder,
            commit_message="Upload the model trained by steadyrl",
            ignore_patterns=["README.md"],
            delete_patterns=_REPLACED,
        )
    except Exception as error:
        advice = f"The model is whole in {folder}. To try again, run the same command with --resume."
        raise RunError(without_secrets(f"Cannot push to {repository}: {first_line(error)}\n{advice}")) from None
    return str(commit.commit_url)


def _api() -> Any:
    from huggingface_hub import HfApi

    return HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
