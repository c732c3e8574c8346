"""TRL's GRPOTrainer, with its loop, loss and optimiser as they are, fed with turns that were sampled elsewhere.

A subclass, since the hooks cannot do this: rollout_func's images never reach the loss, and the rows of a generation are
cut into equal parts with the remainder dropped.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from trl import GRPOConfig, GRPOTrainer

from steadyrl.backends.trl.micro_batches import TrlPass, trl_inputs
from steadyrl.learning.micro_batches import Backward, Logprobs, LossSums
from steadyrl.model.policy import Policy

_SCORING_KEYS = (
    *("pixel_values", "image_grid_thw", "num_images", "pixel_attention_mask", "image_sizes"),
    *("token_type_ids", "mm_token_type_ids", "sampling_mask"),
)


def scored_elsewhere(**_: Any) -> list[float]:
    raise AssertionError("TRL insists on a reward function, and never calls it here")


class EndedEarly(Exception):
    """Leaves TRL's loop between two steps."""


class TurnTrainer(GRPOTrainer):  # type: ignore[misc]
    micro_steps: Iterator[Tensor]  # each makes one micro-batch's gradient, and gives its loss

    def __init__(self, policy: Policy, processor: Any, config: GRPOConfig, tasks: int, steps_per_epoch: int) -> None:
        self._policy, self._steps_per_epoch = policy, steps_per_epoch
        self._processor = processor
        self._loss_scale, self._logprobs = 1.0, torch.empty(0)
        beta, config.beta = config.beta, 0.0  # or TRL would load a second model; the reference is a copy of the weights
        config.output_dir = tempfile.gettempdir()  # it would be created, and nothing is written to it
        with policy.as_stock() as model:
            dataset = Dataset.from_dict({"task": list(range(tasks))})
            adapted: Any = policy.adapter and policy.adapter.peft_model
            trained = adapted if adapted and adapted.get_base_model() is model else model
            super().__init__(trained, scored_elsewhere, config, train_dataset=dataset, processing_class=processor)
        self.beta = config.beta = beta

    def train(self) -> None:
        """Given a tokenizer at this point, transformers would rewrite the model's special tokens to match it."""
        self.processing_class = None
        super().train()

    def get_train_dataloader(self) -> DataLoader[Any]:
        """It only keeps time. Our order picks the tasks, since TRL's drops those that do not fill a batch."""
        self.processing_class = self._processor  # that point has passed
        ticks: Any = range(self._steps_per_epoch * self.args.steps_per_generation * self.num_iterations)
        return DataLoader(ticks, collate_fn=list)

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """By shape, as on our path. transformers goes by name, and so decays a norm that is called ln_q."""
        return [name for name, weight in model.named_parameters() if weight.ndim > 1]

    def training_step(self, *_: Any, **__: Any) -> Tensor:
        loss = next(self.micro_steps, None)
        if loss is None:
            raise EndedEarly
        return loss

    def learn_from(self, one: TrlPass, update_tokens: int, given: dict[str, Logprobs]) -> Backward:
        """TRL's own forward and backward pass. `given` holds old and reference log-probs under TRL's names."""
        inputs = self._inputs(one)
        for name in filter(given.get, given):
            inputs[name] = nn.utils.rnn.pad_sequence([given[name][row.key] for row in one.rows], batch_first=True)
        # TRL expects the tokens of a whole generation, and takes an update's share of them.
        tokens = update_tokens * self.args.steps_per_generation / self.args.gradient_accumulation_steps
        inputs["num_items_in_batch"] = torch.tensor(tokens, device=self.args.device)
        self._loss_scale = one.loss_scale
        with self._policy.as_stock():
            loss: Tensor = super().training_step(self.model_wrapped, inputs, None)
        names = (["kl"], ["clip_ratio/low_mean"], ["clip_ratio/high_mean", "cispo_clip_ratio"])
        totals = [one.tokens * self._last_metric(alternatives) for alternatives in names]
        return Backward(LossSums(float(loss), *totals), self._by_row(one))

    @torch.no_grad()
    def logprobs(self, one: TrlPass) -> Logprobs:
        inputs = self._inputs(one)
        ids, mask = (torch.cat([inputs[f"prompt_{n}"], inputs[f"completion_{n}"]], dim=1) for n in ("ids", "mask"))
        extras = {key: inputs[key] for key in _SCORING_KEYS if key in inputs}
        with self._policy.as_stock():
            self._get_per_token_logps_and_entropies(self.model, ids, mask, inputs["completion_ids"].shape[1], **extras)
        return self._by_row(one)

    def _last_metric(self, names: list[str]) -> float:
        """What TRL recorded for the latest pass, under whichever of these names its loss uses."""
        recorded = self._metrics["train"]
        return next((float(recorded[name][-1]) for name in names if recorded.get(name)), 0.0)

    def _inputs(self, one: TrlPass) -> dict[str, Any]:
        return trl_inputs(one, self._policy.network, self._tokenizer.pad_token_id or 0)

    def _by_row(self, one: TrlPass) -> Logprobs:
        rows = zip(one.rows, self._logprobs, strict=True)
        return {row.key: values[: len(row.turn.sampled_ids)] for row, values in rows}

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        model.eval()  # dropout would make these log-probs differ from the sampler's
        self.model.training = True  # by this flag TRL tells training from evaluation
        return super()._compute_loss(model, inputs) * self._loss_scale

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        with self._banning():
            result = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        self._logprobs = result[0].detach()
        return result

    @contextmanager
    def _banning(self) -> Iterator[None]:
        """TRL's fused head never calls the model's, and reads only its weight and bias."""
        network = self._policy.network
        head = network.model.get_output_embeddings()
        own = head._parameters.get("bias")
        if network.ban is not None:
            head._parameters["bias"] = network.ban if own is None else own + network.ban
        try:
            yield
        finally:
            head._parameters["bias"] = own
