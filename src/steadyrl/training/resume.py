"""Decides whether a run may go on from its folder, and what run.json is then to hold."""

from typing import Any

from steadyrl.backends.trl.options import OWN_CONFIG_KEY
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.run_folder import DamagedFile, RunFolder
from steadyrl.training.provenance import changes


def describe_resume(
    folder: RunFolder, start: dict[str, Any], planned: dict[str, Any], allow_changes: bool, notify: Notify
) -> dict[str, Any]:
    """A resume that would lose work, or alter learning unasked, is refused here."""
    step, logged_steps = max(folder.saved_steps(), default=0), sum(1 for _ in folder.read("metrics"))
    _refuse_a_loss(folder, step, planned["plan"]["steps"])
    try:
        before = folder.read_description(required_keys=("learning_settings", "restarts"))
    except DamagedFile as error:
        if not allow_changes:
            raise InputError(
                f"{error} The checkpoints do not depend on it, but it is what shows whether the settings have "
                "changed. Restore it, or add --allow-changes to write it anew."
            ) from None
        notify(Finding("description-rewritten", "warning", f"{error} It is written anew from this recipe."))
        before = start | planned | {"restarts": []}
    if OWN_CONFIG_KEY in before["learning_settings"].keys() - planned["learning_settings"].keys():
        raise InputError(
            f"{folder.path} began with your own GRPOConfig. Pass it again, with --trl-config or trl_config."
        )

    changed = changes(before["learning_settings"], planned["learning_settings"])
    files = before.get("model_files", planned["model_files"])  # formats 1 and 2 have none
    names = sorted(files.keys() | planned["model_files"].keys())
    changed += [
        f"{name}: its content has changed" for name in names if files.get(name) != planned["model_files"].get(name)
    ]
    listed = "".join(f"\n  {change}" for change in changed)
    of_warm_start = next((change for change in changed if change.startswith("warm_start")), None)
    if step and of_warm_start:
        raise InputError(
            f"{folder.path} is past the point where a warm start runs, so this would have no effect: {of_warm_start}. "
            "Undo it, or start a new run."
        )
    if changed and (step or logged_steps or folder.saved_steps("warm-start")) and not allow_changes:
        raise InputError(f"These changes would alter what the run learns:{listed}\nUndo them, or add --allow-changes.")
    if changed:
        notify(Finding("changed-on-resume", "warning", f"Resuming with changes that alter learning:{listed}"))
    if logged_steps < step:
        message = f"{folder.path / 'metrics.jsonl'} has {logged_steps} of the {step} steps that were run."
        notify(Finding("metrics-missing", "warning", message, "The run goes on, and its log will lack them."))
    return before | planned | {"restarts": [*before["restarts"], start | {"after_step": step, "changes": changed}]}


def _refuse_a_loss(folder: RunFolder, saved_step: int, steps: int) -> None:
    if saved_step > steps:
        raise InputError(f"{folder.path} is at step {saved_step}, past run.steps ({steps}). Raise run.steps.")
    if not (saved_step or folder.saved_steps("warm-start")) and folder.final.exists():
        raise InputError(
            f"{folder.path} is finished, and its checkpoints are gone. Start a new run with model.name={folder.final}."
        )
