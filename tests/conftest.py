import os

# Set before torch loads: tiny models are faster on one thread, and child processes must round as this one does.
os.environ.update(
    OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_TELEMETRY="1"
)

import json

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def project(tmp_path):
    """A folder as a user would have it, around a tiny model. Returns the recipe's path."""
    from tests.support.tiny import DEVICE, ROWS, model_folder

    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (folder / "rewards.py").write_text(
        "def score(prompts, completions, **columns):\n    return [sum(map(ord, c)) % 7 / 6 for c in completions]\n"
    )
    (folder / "recipe.yaml").write_text(
        f"model: {{name: {model_folder()}, dtype: float32, device: {DEVICE}}}\n"
        "data: {train: tasks.jsonl}\n"
        "rewards: [rewards.py:score]\n"
        "batch: {prompts_per_step: 2, group_size: 4}\n"
        "sampling: {max_new_tokens: 8}\n"
        "optimizer: {lr: 1e-3}\n"
        "run: {steps: 3, output: run}\n"
    )
    return folder / "recipe.yaml"
