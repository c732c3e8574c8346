"""Starts or resumes a run: checks first, then loads, and touches the run folder last."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from steadyrl.backends.trl.options import TrlOptions
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import FROM_PYTHON, Recipe
from steadyrl.core.recipe_file import load_recipe
from steadyrl.core.results import RunResult
from steadyrl.core.run_folder import RunFolder
from steadyrl.training.arguments import Job
from steadyrl.training.callbacks import Callbacks
from steadyrl.training.hub import create_repository, upload
from steadyrl.training.provenance import describe_plan, describe_start
from steadyrl.training.resume import describe_resume
from steadyrl.training.setup import Setup, prepare
from steadyrl.training.trackers import make_trackers

if TYPE_CHECKING:
    from steadyrl.backends.distributed.rpc import Rpc

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    job: Job
    callbacks: Callbacks
    resume: bool
    allow_changes: bool
    trl_config: Any  # the user's own GRPOConfig, if any


def launch(request: Launch) -> RunResult:
    recipe = request.job.recipe
    if recipe.run.devices > 1 and recipe.run.trainer == "trl":
        raise InputError("Training through TRL takes one device. Use --devices 1, or steadyrl's own trainer.")
    return on_ranks(recipe, request.callbacks.notify, partial(_lead, request))


def on_ranks(recipe: Recipe, notify: Notify, lead: Callable[["Rpc | None"], T]) -> T:
    """On several devices only rank 0 calls `lead`. However that ends, every rank ends likewise."""
    if recipe.run.devices == 1:
        return lead(None)
    if recipe.model.name.startswith(FROM_PYTHON):
        raise InputError("On several devices each loads the model itself. Save it, and pass its folder as the model.")
    from steadyrl.backends.distributed.rendezvous import join_ranks
    from steadyrl.backends.distributed.rpc import Rpc, follow

    with join_ranks(recipe.run.devices, recipe.model) as group:
        if group.rank:
            return cast(T, follow(group))
        rpc = Rpc(group, notify)
        with rpc.dismissing_on_failure():
            result = lead(rpc)
        rpc.dismiss(result)
        return result


def _lead(request: Launch, rpc: "Rpc | None") -> RunResult:
    job, callbacks = request.job, request.callbacks
    trl = TrlOptions(job.recipe, request.trl_config) if job.recipe.run.trainer == "trl" else None
    if trl:
        job = replace(job, recipe=trl.recipe)
    folder = RunFolder(_output(job, request.resume))
    try:
        folder.check(request.resume)
        for tracker in make_trackers(job.recipe, callbacks.notify):
            callbacks.add(tracker)
        with prepare(job.recipe, job.objects, callbacks) as setup:
            description = _describe(request, setup, folder, trl.check(setup.plan, callbacks.notify) if trl else {})
            settings = job.recipe.run
            repository = settings.push_to_hub and create_repository(settings.push_to_hub, settings.hub_private)
            result = _train(setup, folder, callbacks, description, trl, rpc)
        if repository:
            callbacks.notify(Finding("pushed", "note", f"The model is pushed to {upload(result.final, repository)}"))
        return result
    finally:
        folder.release()


def _train(
    setup: Setup,
    folder: RunFolder,
    callbacks: Callbacks,
    description: dict[str, Any],
    trl: TrlOptions | None,
    rpc: "Rpc | None",
) -> RunResult:
    from steadyrl.backends.local import LocalBackend
    from steadyrl.backends.probe import load_policy
    from steadyrl.training.loop import train, train_on_trl
    from steadyrl.training.run import TrainingRun

    if trl:
        on_trl = trl.make_backend(setup, load_policy(setup.recipe, setup.info, setup.notify))
        run = TrainingRun(setup, on_trl, folder, callbacks, description)
        run.resume_flags = trl.resume_flags
        return train_on_trl(run, on_trl)
    if rpc:
        from steadyrl.backends.distributed.backend import DistributedBackend

        backend: LocalBackend = DistributedBackend(setup, rpc)
    else:
        backend = LocalBackend(setup, load_policy(setup.recipe, setup.info, setup.notify))
    return train(TrainingRun(setup, backend, folder, callbacks, description), backend)


def _describe(request: Launch, setup: Setup, folder: RunFolder, trl_settings: dict[str, Any]) -> dict[str, Any]:
    """What run.json is to hold."""
    start, planned = describe_start(request.job.file), describe_plan(setup, trl_settings)
    if request.resume and folder.holds_a_run:
        return describe_resume(folder, start, planned, request.allow_changes, setup.notify)
    if request.resume:
        setup.notify(Finding("nothing-to-resume", "note", f"{folder.path} holds no run yet, so a new one starts."))
    return start | planned | {"restarts": []}


def _output(job: Job, resume: bool) -> Path:
    output = job.recipe.run.output
    if resume and job.file and job.file.name == "recipe.yaml":
        # A run's own recipe means the folder that it lies in, wherever that has been moved or copied to.
        own = RunFolder(job.file.absolute().parent)
        if own.holds_a_run and output == load_recipe(job.file).run.output:
            return own.path
    if output is not None:
        return Path(output)
    if resume:
        raise InputError("run.output is not set, so there is no telling which run to resume. Give its recipe.yaml.")
    stem = f"{job.file.stem if job.file else 'run'}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path.cwd() / "runs" / (stem + (f"-{copy}" if copy > 1 else "")) for copy in count(1))
    return next(path for path in paths if not path.exists())
