"""Chooses TRL's GRPOConfig for a run, and makes the trainer that uses it."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyrl.bridges.derived_config import derive_arguments, refuse_inexpressible
from steadyrl.bridges.versions import require_trl
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Recipe
from steadyrl.training.launch import Engine
from steadyrl.training.setup import Setup

if TYPE_CHECKING:
    from trl import GRPOConfig

    from steadyrl.bridges.trainer import TrlTrainer
    from steadyrl.model.policy import Policy

_SIZES = ("per_device_train_batch_size", "generation_batch_size", "gradient_accumulation_steps", "num_generations")


class TrlEngine(Engine):
    """`recipe` is the one to run: the given one, with whatever a user's own config decides."""

    def __init__(self, recipe: Recipe, folder: Path, own_config: Any = None) -> None:
        require_trl()
        self.recipe, self._folder = recipe, folder
        self._own: GRPOConfig | None = None
        self._findings: list[Finding] = []
        if own_config is None:
            refuse_inexpressible(recipe)
        else:
            from steadyrl.bridges.own_config import adopt, read_config

            self._own = read_config(own_config, recipe, self._surroundings())
            self.recipe, self._findings = adopt(recipe, self._own)

    def check(self, setup: Setup, notify: Notify) -> dict[str, Any]:
        if self._own is None:
            arguments = derive_arguments(setup.recipe, setup.plan)
            sizes = ", ".join(f"{name}={arguments[name]}" for name in (*_SIZES, "num_iterations", "loss_type"))
            notify(Finding("trl-config", "note", f"The GRPOConfig derived from the plan has {sizes}."))
            return {}
        from steadyrl.bridges.own_config import learning_settings, small_dataset

        for finding in filter(None, (small_dataset(self._own, setup.plan.tasks), *self._findings)):
            notify(finding)
        return learning_settings(self._own)

    def make_trainer(self, setup: Setup, policy: "Policy", notify: Notify) -> "TrlTrainer":
        from trl import GRPOConfig

        from steadyrl.bridges.own_config import CHECKPOINTING
        from steadyrl.bridges.trainer import TrlTrainer

        config = copy.copy(self._own) or GRPOConfig(
            **derive_arguments(setup.recipe, setup.plan), **self._surroundings()
        )
        config.max_steps = setup.plan.total_updates
        config._n_gpu = min(1, config.n_gpu)  # or it would wrap the model in DataParallel
        for name in CHECKPOINTING:  # the policy does its own, which needs no training mode
            vars(config)[name] = False
        return TrlTrainer(setup, policy, notify, config, derived=self._own is None)

    def _surroundings(self) -> dict[str, Any]:
        """The device and precision are the recipe's, and the run folder has the logs and checkpoints."""
        from steadyrl.model.loading import choose_device, choose_dtype

        device = choose_device(self.recipe.model)
        return {
            "use_cpu": device.type == "cpu",
            "bf16": str(choose_dtype(self.recipe.model, device)) == "torch.bfloat16",
            "output_dir": str(self._folder / "trl"),
            "save_strategy": "no",
            "report_to": "none",
        }
