"""Chooses TRL's GRPOConfig for a run, and makes the backend that uses it."""

import copy
import importlib.metadata
import os
import shlex
from typing import TYPE_CHECKING, Any

from steadyrl.backends.config import BackendConfig
from steadyrl.backends.trl.derived_config import derive_arguments, refuse_inexpressible
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Recipe

if TYPE_CHECKING:
    from steadyrl.backends.trl.backend import TrlBackend
    from steadyrl.backends.trl.own_config import OwnConfig
    from steadyrl.model.policy import Policy

SUPPORTED_TRL = "1.20"  # the backend overrides private methods, which any other release may change
OWN_CONFIG_KEY = "trl_config"  # among a run's learning settings, if it has a GRPOConfig of the user's
_SIZES = ("per_device_train_batch_size", "generation_batch_size", "gradient_accumulation_steps", "num_generations")


def require_trl() -> None:
    install = f"Run `pip install 'trl=={SUPPORTED_TRL}.*'`, or train without TRL."
    try:
        version = importlib.metadata.version("trl")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(f"TRL is not installed. {install}") from None
    if version.split(".")[:2] != SUPPORTED_TRL.split("."):
        raise InputError(f"TRL {version} is not supported; only {SUPPORTED_TRL} is. {install}")


def surroundings(recipe: Recipe) -> dict[str, Any]:
    """The device and precision are the recipe's, and the run folder has the logs."""
    from steadyrl.model.precision import choose_device, choose_dtype

    device = choose_device(recipe.model)
    is_bfloat16 = str(choose_dtype(recipe, device)) == "torch.bfloat16"
    return {"use_cpu": device.type == "cpu", "bf16": is_bfloat16, "report_to": "none"}


class TrlOptions:
    """`recipe` is the one to run: the given one, with whatever a user's own config decides."""

    def __init__(self, recipe: Recipe, own_config: Any = None) -> None:
        require_trl()
        self.recipe = recipe
        self.resume_flags = ""  # that the command which continues the run needs
        self._own: OwnConfig | None = None
        self._findings: list[Finding] = []
        if own_config is None:
            refuse_inexpressible(recipe)
            return
        from steadyrl.backends.trl.adoption import adopt
        from steadyrl.backends.trl.own_config import read_config

        self._own = read_config(own_config, recipe, surroundings(recipe))
        self.recipe, self._findings = adopt(recipe, self._own)
        if isinstance(own_config, str | os.PathLike):
            self.resume_flags = f" --trl-config {shlex.quote(os.fspath(own_config))}"

    def check(self, plan: Plan, notify: Notify) -> dict[str, Any]:
        """Runs before the weights load. Returns the settings beyond the recipe's that alter what is learned."""
        if self._own is None:
            arguments = derive_arguments(self.recipe, plan)
            sizes = ", ".join(f"{name}={arguments[name]}" for name in (*_SIZES, "num_iterations", "loss_type"))
            notify(Finding("trl-config", "note", f"The GRPOConfig derived from the plan has {sizes}."))
            return {}
        from steadyrl.backends.trl.adoption import small_dataset
        from steadyrl.backends.trl.own_config import BATCH_SIZES

        too_large = small_dataset(self._own.config, plan.tasks) if self._own.decides(*BATCH_SIZES) else None
        for finding in filter(None, (too_large, *self._findings)):
            notify(finding)
        return self._own.learning_settings

    def make_backend(self, backend_config: BackendConfig, policy: "Policy") -> "TrlBackend":
        from transformers.trainer_utils import SaveStrategy
        from trl import GRPOConfig

        from steadyrl.backends.trl.backend import TrlBackend
        from steadyrl.backends.trl.own_config import CHECKPOINTING

        if self._own:
            config = copy.copy(self._own.config)
        else:
            config = GRPOConfig(
                **derive_arguments(backend_config.recipe, backend_config.plan), **surroundings(self.recipe)
            )
        config.max_steps = backend_config.plan.total_updates
        config.save_strategy = SaveStrategy.NO  # the run folder has the checkpoints
        config._n_gpu = min(1, config.n_gpu)  # or it would wrap the model in DataParallel
        for name in CHECKPOINTING:  # the policy does its own, which needs no training mode
            vars(config)[name] = False
        return TrlBackend(backend_config, policy, config, own_schedule=bool(self._own and self._own.decides_schedule))
