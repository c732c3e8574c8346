"""Updates inside TRL's training loop: the samples are ours, and the loss and the optimiser are TRL's."""

import math
import warnings
from collections.abc import Generator, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback
from trl import GRPOConfig

from steadyrl.backends.backend import Backend, make_engine
from steadyrl.backends.config import BackendConfig
from steadyrl.backends.trl.micro_batches import TrlPass, micro_batches
from steadyrl.backends.trl.trainer import EndedEarly, TurnTrainer
from steadyrl.core.errors import InputError, RunError, first_line
from steadyrl.learning.learner import UpdateMetrics
from steadyrl.learning.micro_batches import Logprobs, LossSums
from steadyrl.learning.optimizer import gradient_norm, nonfinite_weight
from steadyrl.learning.samples import SampleBatch
from steadyrl.model.memory import out_of_memory_as
from steadyrl.model.policy import Policy

OPTIMIZER_FILE = "optimizer.pt"

TrlUpdate = list[list[TrlPass]]  # by micro-batch


class TrlBackend(Backend):
    def __init__(self, config: BackendConfig, policy: Policy, trl_config: GRPOConfig, own_schedule: bool) -> None:
        """Without its `own_schedule`, the GRPOConfig is made to follow the recipe's."""
        super().__init__(config, policy, make_engine(config, policy))
        self._own_schedule = own_schedule
        self._reference = policy.snapshot() if trl_config.beta else None
        device, theirs = policy.network.device, trl_config.device
        if (device.type, device.index or 0) != (theirs.type, theirs.index or 0):
            raise InputError(f"model.device is {device}, and TRL runs on {theirs}. Choose with CUDA_VISIBLE_DEVICES.")
        processor = config.info.images.processor if config.info.images else config.info.tokenizer
        try:
            self.trl = TurnTrainer(policy, processor, trl_config, config.plan.tasks, config.plan.steps_per_epoch)
            self.trl.create_optimizer_and_scheduler(trl_config.max_steps)  # now, so that a bad choice fails early
        except (ValueError, TypeError, ImportError, RuntimeError) as error:
            raise InputError(f"TRL refuses this run: {first_line(error)}") from None
        for printer in (PrinterCallback, ProgressCallback):  # the run has its own display
            self.trl.remove_callback(printer)

    def train(self, micro_batch_losses: Iterator[Tensor], steps_done: int) -> None:
        """TRL's loop draws from an iterator made of `learn`, and steps its optimiser after an update's last value."""
        plan = self.config.plan
        if steps_done >= plan.steps:
            return
        self.trl.micro_steps = chain(self._skip_steps(steps_done), micro_batch_losses)
        try:
            with out_of_memory_as("in TRL. Lower memory.update_micro_batch, or set model.lora"):
                self.trl.train()
        except EndedEarly:
            return
        made = self.trl.state.global_step
        if made != plan.total_updates:
            raise RunError(f"TRL stopped after {made} of the plan's {plan.total_updates} updates. Check its config.")
        next(self.trl.micro_steps, None)  # the last step's end

    def save_optimizer(self, checkpoint: Path) -> None:
        """Its state alone. Rates and other settings come from the config, which may change on a resume."""
        optimizer = self.trl.optimizer.optimizer  # inside accelerate's wrapper
        saved = {"kind": type(optimizer).__name__, "state": optimizer.state_dict()["state"]}
        torch.save(saved, checkpoint / OPTIMIZER_FILE)

    def restore_optimizer(self, checkpoint: Path) -> None:
        optimizer = self.trl.optimizer
        try:
            saved = torch.load(checkpoint / OPTIMIZER_FILE, map_location="cpu", weights_only=True)
            if saved["kind"] != type(optimizer).__name__:
                raise ValueError(f"its optimiser is {saved['kind']}, and the config's is {type(optimizer).__name__}")
            trained = sum(len(group["params"]) for group in optimizer.param_groups)
            if len(saved["state"]) not in (0, trained):  # it knows weights only by their order
                raise ValueError(f"its optimiser has {len(saved['state'])} weights, and {trained} are trained")
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
        except Exception as error:
            raise InputError(first_line(error)) from None

    def _skip_steps(self, steps_done: int) -> Iterator[Tensor]:
        """It yields nothing, and runs at TRL's first draw, since TRL resets its state before that."""
        self.trl.state.global_step = steps_done * self.config.plan.updates_per_step
        with warnings.catch_warnings(action="ignore"):  # about stepping a scheduler before its optimiser
            for _ in range(self.trl.state.global_step):
                self.trl.lr_scheduler.step()
        yield from ()

    def learn(self, batch: SampleBatch) -> Generator[Tensor, None, UpdateMetrics]:
        plan = self.config.plan
        parts = plan.update_slices(len(batch.rollouts))
        parts += [range(0)] * (plan.updates_per_step - len(parts))
        updates = [micro_batches(batch.rollouts[part.start : part.stop], self.trl.args) for part in parts]
        reference: Logprobs = {}
        if self._reference is not None:
            with self.policy.with_weights(self._reference):
                reference = self._logprobs(updates)
        old = self._logprobs(updates) if len(updates) > 1 else {}
        given = {"old_per_token_logps": dict(old), "ref_per_token_logps": reference}

        sums: list[LossSums] = []
        lr, norms, step_tokens = self._set_learning_rate(), [], 0
        for update in updates:
            tokens, first_pass = sum(one.tokens for one in _flat(update)), len(sums)
            step_tokens += tokens
            for passes in update:
                loss = torch.zeros((), device=self.trl.args.device)
                for one in passes:
                    backward = self.trl.learn_from(one, tokens, given)
                    old = backward.logprobs | old
                    sums.append(backward.sums)
                    loss += backward.sums.loss
                if passes is update[-1] and tokens:
                    norms.append(self._before_optimizer_step(LossSums.total(sums[first_pass:]).loss))
                yield loss
        turns = {row.key: row.turn for update in updates for one in _flat(update) for row in one.rows}
        gaps = [(old[key] - old[key].new_tensor(turn.logprobs)).abs() for key, turn in turns.items()]
        has_kl = self._reference is not None
        return UpdateMetrics.of(sums, norms, step_tokens, lr, has_kl, torch.cat(gaps or [torch.empty(0)]))

    def _before_optimizer_step(self, loss: float) -> float:
        """An optimiser passes over weights that have no gradient, which is how an update is skipped."""
        weights = self.policy.trainable()
        norm = gradient_norm(weights)
        if math.isfinite(norm):
            self._set_learning_rate()
            self.updates.count()
            for weight in weights.values():
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        else:
            self.updates.skip(loss, nonfinite_weight(weights))
            self.policy.network.model.zero_grad()
        return norm

    def _set_learning_rate(self) -> float:
        optimizer: Any = self.trl.optimizer
        for group in () if self._own_schedule else optimizer.param_groups:
            group["lr"] = self.updates.next_lr
        return float(optimizer.param_groups[0]["lr"])

    def _logprobs(self, updates: Sequence[TrlUpdate]) -> Logprobs:
        found: Logprobs = {}
        for one in (one for update in updates for one in _flat(update)):
            if any(row.key not in found for row in one.rows):
                found |= self.trl.logprobs(one)
        return found


def _flat(update: TrlUpdate) -> list[TrlPass]:
    return [one for passes in update for one in passes]
