"""Starts or resumes a run: checks first, then loads, and touches the run folder last."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyrl.core.errors import InputError
from steadyrl.core.files import remove_folder
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Recipe
from steadyrl.core.results import RunResult
from steadyrl.core.run_folder import RunFolder
from steadyrl.core.yaml_text import dump_yaml
from steadyrl.training.callbacks import Callbacks
from steadyrl.training.provenance import changes, describe_plan, describe_start
from steadyrl.training.setup import Setup, prepare
from steadyrl.training.trackers import make_trackers

if TYPE_CHECKING:
    from steadyrl.model.policy import Policy
    from steadyrl.training.trainer import BaseTrainer


OWN_CONFIG_KEY = "trl_config"  # among a run's learning settings, if it has a GRPOConfig of the user's


class Engine:
    """What makes a run's updates: our own learner, unless a bridge puts another in its place."""

    resume_options = ""  # that the command which continues a run needs

    def check(self, setup: Setup, notify: Notify) -> dict[str, Any]:
        """Runs before the weights load. Returns any settings beyond the recipe's that alter what is learned."""
        return {}

    def load_trainer(self, setup: Setup, notify: Notify) -> "BaseTrainer":
        from steadyrl.model.loading import load_policy

        return self.make_trainer(setup, load_policy(setup.recipe, setup.card, notify), notify)

    def make_trainer(self, setup: Setup, policy: "Policy", notify: Notify) -> "BaseTrainer":
        from steadyrl.training.trainer import Trainer

        return Trainer(setup, policy, notify)


def launch(
    recipe: Recipe,
    engine: Engine,
    objects: Mapping[str, Any],
    callbacks: Callbacks,
    folder: RunFolder,
    recipe_file: Path | None,
    resume: bool,
    allow_changes: bool,
) -> RunResult:
    try:
        folder.check(resume)
        for tracker in make_trackers(recipe, callbacks.notify):
            callbacks.add(tracker)
        with prepare(recipe, objects, callbacks) as setup:
            return _run(setup, engine, callbacks, folder, describe_start(recipe_file), resume, allow_changes)
    finally:
        folder.release()


def _run(
    setup: Setup,
    engine: Engine,
    callbacks: Callbacks,
    folder: RunFolder,
    start: dict[str, Any],
    resume: bool,
    allow_changes: bool,
) -> RunResult:
    from steadyrl.training.checkpoints import checkpoint_path, restore_checkpoint, saved_steps
    from steadyrl.training.loop import Loop

    planned = describe_plan(setup, engine.check(setup, callbacks.notify))
    description: dict[str, Any] = start | planned | {"restarts": []}
    step = max(saved_steps(folder), default=0)
    if continues := resume and folder.holds_a_run:
        _refuse_a_loss(folder, step, setup.plan.steps)
        before = folder.read_description()
        if OWN_CONFIG_KEY in before["learning_settings"].keys() - planned["learning_settings"].keys():
            raise InputError(
                f"{folder.path} began with your own GRPOConfig. Pass it again, with --trl-config or trl_config."
            )
        changed = changes(before["learning_settings"], description["learning_settings"])
        _confirm(changed, allow_changes or not any(folder.read("metrics")), callbacks)
        restart = start | {"after_step": step, "changes": changed}
        description = before | planned | {"restarts": [*before["restarts"], restart]}
    elif resume:
        callbacks.notify(Finding("nothing-to-resume", "note", f"{folder.path} holds no run yet, so a new one starts."))

    trainer = engine.load_trainer(setup, callbacks.notify)
    folder.claim(continues)
    trainer.check_folder(folder.path)
    if step:
        restore_checkpoint(trainer, checkpoint_path(folder, step))
    network = trainer.policy.network
    description["device"], description["shares_prefix"] = str(network.device), trainer.policy.path.shares_prefix
    saved_recipe = setup.recipe.model_dump(mode="json")
    saved_recipe["run"]["output"] = str(folder.path)
    with folder.writing():
        folder.rewind(step or None)
        if step < setup.plan.steps and folder.final.exists():  # the run is being extended, so this is final no more
            remove_folder(aside := folder.path / f"final-step-{step:06d}")
            folder.final.rename(aside)
    folder.describe(description, dump_yaml(saved_recipe))
    return Loop(trainer, folder, callbacks, engine.resume_options).run()


def _refuse_a_loss(folder: RunFolder, saved_step: int, steps: int) -> None:
    if saved_step > steps:
        raise InputError(f"{folder.path} is at step {saved_step}, past run.steps ({steps}). Raise run.steps.")
    if not saved_step and folder.final.exists():
        raise InputError(
            f"{folder.path} is finished, and its checkpoints are gone. Start a new run with model.name={folder.final}."
        )


def _confirm(changed: list[str], allowed: bool, callbacks: Callbacks) -> None:
    listed = "".join(f"\n  {change}" for change in changed)
    if changed and not allowed:
        raise InputError(f"These changes would alter what the run learns:{listed}\nUndo them, or add --allow-changes.")
    if changed:
        callbacks.notify(Finding("changed-on-resume", "warning", f"Resuming with changes that alter learning:{listed}"))
