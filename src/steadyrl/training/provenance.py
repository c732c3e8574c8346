"""What run.json records of a run, and which differences on resuming would alter what it learns."""

import hashlib
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from steadyrl.core.recipe import Recipe, flatten
from steadyrl.core.text import excerpt
from steadyrl.tasks.messages import template_source
from steadyrl.tasks.rewards.lookup import split_reference
from steadyrl.training.setup import Setup

_LIBRARIES = ("steadyrl", "torch", "transformers", "tokenizers", "peft", "datasets", "numpy")
# Every setting counts as one that alters learning unless it is listed here, so a new one is safe by default.
_HARMLESS = (
    *("memory.", "eval.", "data.eval", "model.device", "model.export", "model.trust_remote_code"),
    *("run.output", "run.save_every", "run.keep_last", "run.logged_groups_per_step", "run.trackers", "run.project"),
    *("run.steps", "run.epochs", "optimizer.max_nonfinite_updates"),
)
_HARMLESS_IN_A_REWARD = ("name", "timeout_seconds", "on_error", "isolate")


def learning_settings(setup: Setup) -> dict[str, Any]:
    """Files count by their content, so a project may move between two parts of a run, but not change."""
    recipe = setup.recipe
    dumped = recipe.model_dump(mode="json")
    for number, reward in enumerate(dumped.pop("rewards")):
        holder, name = split_reference(reward["function"])
        if holder.endswith(".py"):
            reward["function"] = f"{Path(holder).name}:{name} with content {_digest(Path(holder).read_bytes())}"
        dumped[f"rewards.{number}"] = {key: value for key, value in reward.items() if key not in _HARMLESS_IN_A_REWARD}
    settings = {key: value for key, value in flatten(dumped).items() if not key.startswith(_HARMLESS)}
    settings["data.train"] = f"{len(setup.tasks)} rows with content {setup.tasks.fingerprint}"
    for key in ("data.template", "data.chat_template"):
        settings[key] = settings[key] and template_source(settings[key])
    for key in ("model.name", "model.adapter"):
        if settings[key] and Path(settings[key]).is_dir():
            settings[key] = f"a folder with content {_weights_digest(Path(settings[key]))}"
    settings["model.revision"] = getattr(setup.card.config, "_commit_hash", None) or recipe.model.revision
    if recipe.optimizer.schedule != "constant":  # only then does the length of the run shape its steps
        settings["run.steps"] = setup.plan.steps
    return settings


def evaluation_basis(setup: Setup) -> str:
    """Equal for two evaluations whose scores can be compared."""
    recipe = setup.recipe
    rewards = {key: value for key, value in learning_settings(setup).items() if key.startswith("rewards.")}
    tasks = setup.eval_tasks and setup.eval_tasks.fingerprint
    parts = [tasks, rewards, recipe.eval.max_tasks, recipe.eval.samples_per_task, recipe.eval_sampling.model_dump()]
    return _digest(json.dumps(parts).encode())


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    # A key that did not exist when the run began was, in effect, at its default.
    defaults = flatten(Recipe.model_validate({"model": "-", "data": "-", "rewards": "-"}).model_dump(mode="json"))
    before = {key: value for key, value in defaults.items() if key in after} | dict(before)
    return [
        f"{key}: {excerpt(before.get(key))} -> {excerpt(after.get(key))}"
        for key in dict.fromkeys([*after, *before])
        if before.get(key) != after.get(key)
    ]


def describe_start(project_folder: Path) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    commit = _git(project_folder, "rev-parse", "HEAD")
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "git_commit": commit,
        "git_dirty": bool(_git(project_folder, "status", "--porcelain", "--untracked-files=no")) if commit else None,
    }


def describe_plan(setup: Setup) -> dict[str, Any]:
    return {"plan": asdict(setup.plan), "learning_settings": learning_settings(setup)}


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    try:
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=20, check=True
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _weights_digest(folder: Path) -> str:
    """From 64 places in each file of weights, since reading all of a large model would take minutes."""
    pieces = []
    for path in sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin")):
        with path.open("rb") as file:
            for part in range(64):
                file.seek(path.stat().st_size * part // 64)
                pieces.append(file.read(4096))
    return _digest(b"".join(pieces))
