"""AdamW with gradient clipping and a schedule. A gradient that is not finite never reaches the weights."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.filesystem import FileSystemReader

from steadyrl.core import recipe
from steadyrl.core.plan import Plan
from steadyrl.model.network import local_part
from steadyrl.model.parts import text_name
from steadyrl.model.policy import Policy


def learning_rate(settings: recipe.Optimizer, plan: Plan, updates_done: int) -> float:
    """No update is wasted on a rate of 0: the warm-up starts above it, and a decay ends just short of it."""
    if updates_done < plan.warmup_updates:
        return settings.lr * (updates_done + 1) / plan.warmup_updates
    progress = min(1.0, (updates_done - plan.warmup_updates) / max(1, plan.total_updates - plan.warmup_updates))
    share = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.lr * (settings.final_lr_share + (1 - settings.final_lr_share) * share[settings.schedule])


def gradient_norm(weights: Mapping[str, nn.Parameter]) -> float:
    """Row by row, since a CPU's float32 sum over a whole embedding matrix loses digits. Of this device's shards."""
    gradients = [local_part(weight.grad) for weight in weights.values() if weight.grad is not None]
    norms = [torch.linalg.vector_norm(torch.atleast_2d(gradient), dim=-1).flatten() for gradient in gradients]
    return float(torch.cat(norms).cpu().double().norm()) if norms else 0.0


def nonfinite_weight(weights: Mapping[str, nn.Parameter]) -> str | None:
    """The first whose gradient is not finite."""
    gradients = ((name, weight.grad) for name, weight in weights.items() if weight.grad is not None)
    return next((name for name, gradient in gradients if not local_part(gradient).isfinite().all()), None)


def make_optimizer(policy: Policy, settings: recipe.Optimizer) -> "ClippedAdamW":
    weights = policy.trainable()
    groups = [  # norms and biases are not decayed, as in transformers' Trainer
        {"params": [w for w in weights.values() if w.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [w for w in weights.values() if w.ndim <= 1], "weight_decay": 0.0},
    ]
    # The state is made now, so that memory runs out, if it must, in a pass that can be redone and not in a step.
    if settings.name == "adamw-8bit":
        embeddings = set(policy.network.model.get_input_embeddings().parameters())
        return ClippedAdamW(weights, _eight_bit_adam(groups, embeddings, settings), settings.max_grad_norm)
    adam = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)
    for weight in weights.values():
        adam.state[weight] = {
            "step": torch.zeros((), dtype=torch.float32, device=weight.device),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    return ClippedAdamW(weights, adam, settings.max_grad_norm)


def _eight_bit_adam(groups: list[dict[str, Any]], embeddings: set[nn.Parameter], settings: recipe.Optimizer) -> Any:
    """As in transformers' Trainer, an embedding keeps 32 bits: a rare token's row would be rounded to nothing."""
    from bitsandbytes.optim import AdamW8bit

    adam: Any = AdamW8bit(groups, betas=settings.betas, eps=settings.eps)
    for group_index, group in enumerate(adam.param_groups):
        for index, weight in enumerate(group["params"]):
            adam.args.optim_bits = 32 if weight in embeddings else 8  # a step goes by the type of the state
            adam.init_state(group, weight, group_index, index)
            adam.state[weight]["step"] = torch.zeros((), dtype=torch.long)  # so that it is saved and restored in place
    return adam


class ClippedAdamW:
    def __init__(
        self, weights: Mapping[str, nn.Parameter], adam: torch.optim.Optimizer, max_norm: float | None
    ) -> None:
        self._weights, self.adam, self._max_grad_norm = weights, adam, max_norm

    def state(self) -> dict[str, Tensor]:
        """The live tensors."""
        return {
            f"{name}:{kind}": tensor
            for name, weight in self._weights.items()
            for kind, tensor in self.adam.state[weight].items()
        }

    def save(self, folder: Path, is_sharded: bool = False) -> None:
        """If it is sharded, all ranks call this. A failure on any is then raised on all, and the group stays whole."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is only one process
            state_dict_saver.save(self.state(), checkpoint_id=folder, no_dist=not is_sharded)

    def load(self, folder: Path, is_sharded: bool = False) -> None:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            saved = FileSystemReader(folder).read_metadata().state_dict_metadata
            # Formats 1 and 2 knew some multimodal models by the names of their text half.
            state = {name if name in saved else text_name(name): value for name, value in self.state().items()}
            state_dict_loader.load(state, checkpoint_id=folder, no_dist=not is_sharded)

    def step(self, lr: float, gradient_norm: float) -> None:
        for weight in self._weights.values():
            if weight.grad is None:  # its samples were skipped, which must equal running them for a gradient of 0
                weight.grad = torch.zeros_like(weight)
            elif self._max_grad_norm is not None and gradient_norm > self._max_grad_norm:
                weight.grad.mul_(self._max_grad_norm / gradient_norm)
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.adam.step()
