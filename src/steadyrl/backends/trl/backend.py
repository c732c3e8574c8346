"""Updates inside TRL's training loop: the samples are ours, and the loss and the optimiser are TRL's."""

import math
import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PrinterCallback, ProgressCallback
from trl import GRPOConfig

from steadyrl.backends.backend import Backend, BackendConfig
from steadyrl.backends.trl.micro_batches import TrlPass, micro_batches
from steadyrl.backends.trl.trainer import TurnTrainer
from steadyrl.core.errors import InputError, RunError, first_line
from steadyrl.learning.learner import Counters, UpdateMetrics, skip_nonfinite
from steadyrl.learning.micro_batches import Logprobs
from steadyrl.learning.optimizer import gradient_norm, learning_rate, nonfinite_weight
from steadyrl.learning.samples import SampleBatch
from steadyrl.model.memory import is_out_of_memory
from steadyrl.model.policy import Policy

OPTIMIZER_FILE = "optimizer.pt"

TrlUpdate = list[list[TrlPass]]  # by micro-batch


@dataclass
class _Tally:
    """A step's totals, from what TRL reports for each pass."""

    lr: float
    norms: list[float] = field(default_factory=list)
    tokens: int = 0
    loss: float = 0.0
    kl: float = 0.0
    clipped_low: float = 0.0
    clipped_high: float = 0.0


class TrlBackend(Backend):
    def __init__(self, config: BackendConfig, policy: Policy, trl_config: GRPOConfig, own_schedule: bool) -> None:
        """Without its `own_schedule`, the GRPOConfig is made to follow the recipe's."""
        super().__init__(config, policy, config.make_engine(policy))
        self._own_schedule, self._counters = own_schedule, Counters()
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

    @property
    def counters(self) -> Counters:
        return self._counters

    def train(self, micro_batch_losses: Iterator[Tensor], steps_done: int) -> None:
        """TRL's loop draws from an iterator made of `learn`, and steps its optimiser after an update's last value."""
        plan = self.config.plan
        if steps_done >= plan.steps:
            return
        self.trl.micro_steps = chain(self._skip_steps(steps_done), micro_batch_losses)
        try:
            self.trl.train()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError("TRL ran out of memory. Lower memory.update_micro_batch, or set model.lora.") from None
        made = self.trl.state.global_step
        if made != plan.total_updates:
            raise RunError(f"TRL stopped after {made} of the plan's {plan.total_updates} updates. Check its config.")
        next(self.trl.micro_steps, None)  # the last step's end

    def save_optimizer(self, checkpoint: Path) -> None:
        """Its state alone. Rates and other settings come from the config, which may change on a resume."""
        optimizer = self.trl.optimizer.optimizer  # inside accelerate's wrapper
        torch.save(
            {"kind": type(optimizer).__name__, "state": optimizer.state_dict()["state"]}, checkpoint / OPTIMIZER_FILE
        )

    def restore_optimizer(self, checkpoint: Path, counters: Counters) -> None:
        optimizer = self.trl.optimizer
        try:
            saved = torch.load(checkpoint / OPTIMIZER_FILE, map_location="cpu", weights_only=True)
            if saved["kind"] != type(optimizer).__name__:
                raise ValueError(f"its optimiser is {saved['kind']}, and the config's is {type(optimizer).__name__}")
            optimizer.load_state_dict(optimizer.state_dict() | {"state": saved["state"]})
        except Exception as error:
            raise InputError(first_line(error)) from None
        self._counters = counters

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

        before, tally = self._counters.updates, _Tally(self._set_learning_rate())
        for update in updates:
            old = (yield from self._update(update, given, tally)) | old
        turns = {row.key: row.turn for update in updates for one in _flat(update) for row in one.rows}
        gaps = [float((old[key] - old[key].new_tensor(turn.logprobs)).abs().max()) for key, turn in turns.items()]
        made, tried, tokens = self._counters.updates - before, max(1, len(tally.norms)), max(1, tally.tokens)
        return UpdateMetrics(
            updates=made,
            nonfinite_updates=len(tally.norms) - made,
            lr=tally.lr,
            loss=tally.loss / tried,
            grad_norm=sum(tally.norms) / tried,
            kl=None if self._reference is None else tally.kl / tokens,
            clip_low_share=tally.clipped_low / tokens,
            clip_high_share=tally.clipped_high / tokens,
            ratio_clamped_share=0.0,
            importance_capped_share=0.0,
            logprob_gap=max(gaps, default=None),
        )

    def _update(
        self, update: TrlUpdate, given: dict[str, Logprobs], tally: _Tally
    ) -> Generator[Tensor, None, Logprobs]:
        found: Logprobs = {}
        tokens = sum(one.tokens for one in _flat(update))
        for number, passes in enumerate(update, start=1):
            total = torch.zeros((), device=self.trl.args.device)
            for one in passes:
                known = {name: [values[row.key] for row in one.rows] for name, values in given.items() if values}
                loss, logprobs = self.trl.learn_from(one, tokens, known)
                found |= zip((row.key for row in one.rows), logprobs, strict=True)
                total += loss
                tally.kl += one.tokens * self.trl.last_metric("kl")
                tally.clipped_low += one.tokens * self.trl.last_metric("clip_ratio/low_mean")
                tally.clipped_high += one.tokens * self.trl.last_metric("clip_ratio/high_mean", "cispo_clip_ratio")
            tally.loss += float(total)
            if number == len(update) and tokens:
                tally.tokens += tokens
                tally.norms.append(self._before_optimizer_step(tally.loss))
            yield total
        return found

    def _before_optimizer_step(self, loss: float) -> float:
        """An optimiser passes over weights that have no gradient, which is how an update is skipped."""
        weights = self.policy.trainable()
        norm = gradient_norm(weights)
        if math.isfinite(norm):
            self._set_learning_rate()
            self._counters = Counters(self._counters.updates + 1)
            for weight in weights.values():
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        else:
            self._counters = skip_nonfinite(
                self._counters, loss, nonfinite_weight(weights), self.config.recipe, self.config.notify
            )
            self.policy.network.model.zero_grad()
        return norm

    def _set_learning_rate(self) -> float:
        optimizer: Any = self.trl.optimizer
        for group in () if self._own_schedule else optimizer.param_groups:
            group["lr"] = learning_rate(self.config.recipe.optimizer, self.config.plan, self._counters.updates)
        return float(optimizer.param_groups[0]["lr"])

    def _logprobs(self, updates: Sequence[TrlUpdate]) -> Logprobs:
        found: Logprobs = {}
        for one in (one for update in updates for one in _flat(update)):
            if any(row.key not in found for row in one.rows):
                found |= zip((row.key for row in one.rows), self.trl.logprobs(one), strict=True)
        return found


def _flat(update: TrlUpdate) -> list[TrlPass]:
    return [one for passes in update for one in passes]
