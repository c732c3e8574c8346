"""Runs one step on our trainer and one on TRL's, and compares what reached the model and the optimiser."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from steadyrl.backends.local import LocalBackend
from steadyrl.backends.trl.backend import TrlBackend
from steadyrl.backends.trl.options import TrlOptions
from steadyrl.core.episodes import Message, Turn, text_of
from steadyrl.core.images import ImageRef
from steadyrl.core.results import Check
from steadyrl.core.text import counted
from steadyrl.experiments.measures import TOLERANCES, gradient_distance, make_check
from steadyrl.experiments.verify import with_made_up_advantages, with_recipe
from steadyrl.model.policy import Policy
from steadyrl.tasks.order import Cursor
from steadyrl.training.setup import Setup
from steadyrl.training.sources import RolloutSource


@dataclass
class _Spy:
    """Sees what reaches the model and the optimiser."""

    policy: Policy
    updates: int = 0
    gradient: dict[str, Tensor] = field(default_factory=dict)
    passes: list[dict[str, Any]] = field(default_factory=list)  # the inputs of the stock model's passes with gradients

    @contextmanager
    def watching(self) -> Iterator[None]:
        model = self.policy.network.model
        with ExitStack() as hooks:
            hooks.enter_context(register_optimizer_step_pre_hook(self._on_update))
            hooks.enter_context(model.base_model.register_forward_pre_hook(self._on_pass, with_kwargs=True))
            yield

    def _on_update(self, *_: Any) -> None:
        """Each update has its own weight in the sum, so that a rollout in the wrong one shows."""
        self.updates += 1
        for name, weight in self.policy.trainable().items():
            if weight.grad is not None:
                self.gradient[name] = self.gradient.get(name, 0) + self.updates * weight.grad.cpu()

    def _on_pass(self, _: Any, __: Any, inputs: dict[str, Any]) -> None:
        if torch.is_grad_enabled() and "layout" not in inputs:
            self.passes.append({name: value.cpu() for name, value in inputs.items() if isinstance(value, Tensor)})


def compare_with_trl(setup: Setup, policy: Policy) -> list[Check]:
    """Each backend samples for itself. Both then learn from the same rollouts, so that an environment that never
    repeats itself can be checked too, and with a rate of 0, so that both start from the same weights.
    """
    setup = with_recipe(setup, setup.recipe.changed(optimizer={"lr": 0.0, "max_grad_norm": None}, run={"steps": 1}))
    ours, theirs = _Spy(policy), _Spy(policy)
    local = LocalBackend(setup, policy)
    batch = RolloutSource(setup, local).next(0, Cursor())
    samples = with_made_up_advantages(setup, batch)
    with ours.watching():
        local.learn(samples)
    del local  # its optimiser's memory is needed

    trl = TrlOptions(setup.recipe).make_backend(setup, policy)
    trl_batch = RolloutSource(setup, trl).next(0, Cursor())
    gaps = []

    def micro_batch_losses() -> Iterator[Tensor]:
        update = yield from trl.learn(samples)
        gaps.append(update.logprob_gap or 0.0)

    with theirs.watching():
        trl.train(micro_batch_losses(), steps_done=0)

    turns = [turn for rollout in samples.rollouts for sample in rollout for turn in sample.sequence.turns]
    turns *= setup.plan.epochs_per_step
    logprob_tolerance, gradient_tolerance = TOLERANCES[policy.network.compute_dtype]
    here, there = (sum(len(group.episodes) for group in one.sampled) for one in (batch, trl_batch))
    updates = f"{ours.updates} here, {theirs.updates} in TRL, {setup.plan.updates_per_step} planned"
    miscounted = abs(ours.updates - theirs.updates) + abs(theirs.updates - setup.plan.updates_per_step)
    return [
        _prompt_ids(setup, trl, turns, theirs.passes),
        _pixels(setup, turns, theirs.passes),
        make_check("trl-rollout-count", abs(here - there), 0, f"{here} sampled here, {there} through TRL"),
        make_check("trl-update-count", miscounted, 0, updates),
        make_check("trl-logprobs", gaps[0], logprob_tolerance, "TRL's loss against the sampler"),
        make_check(
            "trl-gradient", gradient_distance(ours.gradient, theirs.gradient), gradient_tolerance, "TRL's against ours"
        ),
    ]


def _prompt_ids(setup: Setup, trl: TrlBackend, turns: Sequence[Turn], passes: Sequence[dict[str, Any]]) -> Check:
    seen = [
        tuple(ids[mask.bool()].tolist())
        for inputs in passes
        for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    ]
    wrong = sum(ours != theirs for ours, theirs in zip_longest((t.prompt.ids + t.sampled_ids for t in turns), seen))
    detail = f"{counted(len(seen), 'row')} entered TRL's loss, for {counted(len(turns), 'turn')}"

    task, chat = setup.tasks[0], setup.chat
    view = setup.first_episode.view() if setup.first_episode else None
    messages = [chat.defused(message) for message in view.messages] if view else list(task.messages)
    images = view.images if view else task.images
    tools = view.tools if view else ()
    if (
        chat.templated and any(map(text_of, messages)) and messages[-1]["role"] != "assistant"
    ):  # TRL carries no reply on
        trl.trl.tools = list(tools)
        (own,), *_ = trl.trl._tokenize_prompts([_with_images(chat.templated_messages(messages), images)])
        wrong += tuple(own) != chat.render_messages(messages, images, task.place, tools).ids
        detail += "; TRL also rendered the first prompt"
    return make_check("trl-prompt-ids", wrong, 0, detail)


def _with_images(messages: Sequence[Message], images: Sequence[ImageRef]) -> list[Message]:
    remaining = iter(images)

    def filled(parts: Any) -> Any:
        if isinstance(parts, str):
            return parts
        return [part | {"image": next(remaining).open()} if part["type"] == "image" else part for part in parts]

    return [{**message, "content": filled(message["content"])} for message in messages]


def _pixels(setup: Setup, turns: Sequence[Turn], passes: Sequence[dict[str, Any]]) -> Check:
    """Against each image alone, which is how our tower is given it."""
    remaining, reader = iter(turns), setup.info.images
    worst, images = 0.0, 0
    for inputs in passes:
        shown = [image for _, turn in zip(inputs["input_ids"], remaining, strict=False) for image in turn.prompt.images]
        own = [reader.pixels([[image]])["pixel_values"].flatten() for image in shown] if reader else []
        ours, theirs = torch.cat([torch.empty(0), *own]), inputs.get("pixel_values", torch.empty(0))
        if theirs.ndim == 5:  # rows are filled up with blank tiles
            theirs = theirs[theirs.flatten(2).any(dim=-1)]
        if ours.numel() != theirs.numel():
            worst = torch.inf
        elif shown:
            worst = max(worst, float((ours - theirs.flatten()).abs().max()))
        images += len(shown)
    return make_check("trl-pixels", worst, 0, f"{counted(images, 'image')} in TRL's loss")
