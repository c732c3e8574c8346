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

from steadyrl.core.fields import flatten
from steadyrl.core.recipe import HARMLESS_KEYS, Recipe
from steadyrl.core.text import excerpt
from steadyrl.tasks.messages import template_source
from steadyrl.tasks.user_code import split_reference
from steadyrl.training.setup import Setup

_LIBRARIES = ("steadyrl", "torch", "transformers", "tokenizers", "peft", "datasets", "numpy", "pillow", "trl")
_HARMLESS = (*HARMLESS_KEYS["resources"], *HARMLESS_KEYS["none"])
_HARMLESS_IN_A_REWARD = ("name", "timeout_seconds", "on_error", "isolate", "overlap")


def learning_settings(setup: Setup) -> dict[str, Any]:
    """Files count by their content, so a project may move between two parts of a run, but not change."""
    recipe = setup.recipe
    dumped = recipe.model_dump(mode="json")
    for number, reward in enumerate(dumped.pop("rewards")):
        reward["function"] = _by_content(reward["function"])
        dumped[f"rewards.{number}"] = {key: value for key, value in reward.items() if key not in _HARMLESS_IN_A_REWARD}
    env = dumped["env"]
    if env:
        env["name"], env["tools"] = env["name"] and _by_content(env["name"]), list(map(_by_content, env["tools"]))
    settings = {key: value for key, value in flatten(dumped).items() if not key.startswith(_HARMLESS)}
    settings["data.train"] = f"{len(setup.tasks)} rows with content {setup.tasks.fingerprint}"
    for key in ("data.template", "data.chat_template"):
        settings[key] = settings[key] and template_source(settings[key])
    for key in ("model.name", "model.adapter"):
        if settings[key] and Path(settings[key]).is_dir():
            settings[key] = f"a folder with content {_weights_digest(Path(settings[key]))}"
    settings["model.revision"] = getattr(setup.info.config, "_commit_hash", None) or recipe.model.revision
    if recipe.optimizer.schedule != "constant":  # only then does the length of the run shape its steps
        settings["run.steps"] = setup.plan.steps
    return settings


def _by_content(reference: str) -> str:
    holder, name = split_reference(reference)
    if not holder.endswith(".py"):
        return reference
    return f"{Path(holder).name}:{name} with content {_digest(Path(holder).read_bytes())}"


def evaluation_basis(setup: Setup) -> str:
    """Equal for two evaluations whose scores can be compared."""
    recipe = setup.recipe
    rewards = {key: value for key, value in learning_settings(setup).items() if key.startswith(("rewards.", "env."))}
    tasks = setup.eval_tasks and setup.eval_tasks.fingerprint
    sampling = recipe.eval_sampling.model_dump(exclude_none=True)
    parts = [tasks, rewards, recipe.eval.max_tasks, recipe.eval.samples_per_task, sampling]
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


def describe_start(recipe_file: Path | None) -> dict[str, Any]:
    project_folder = recipe_file.absolute().parent if recipe_file else Path.cwd()
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    commit = _git(project_folder, "rev-parse", "HEAD")
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "recipe_file": str(recipe_file.absolute()) if recipe_file else None,
        "git_commit": commit,
        "git_dirty": bool(_git(project_folder, "status", "--porcelain", "--untracked-files=no")) if commit else None,
    }


def describe_plan(setup: Setup, further_settings: dict[str, Any]) -> dict[str, Any]:
    return {"plan": asdict(setup.plan), "learning_settings": learning_settings(setup) | further_settings}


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
