"""Everything that is read and checked before the weights load, the cheapest first."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.plan import Plan, make_plan
from steadyrl.core.recipe import Recipe
from steadyrl.core.text import counted
from steadyrl.tasks.dataset import TaskSet, load_tasks
from steadyrl.tasks.rewards.scorer import Scorer
from steadyrl.training.callbacks import Callbacks, ModelPlan

if TYPE_CHECKING:
    from steadyrl.model.card import ModelCard
    from steadyrl.model.chat import Chat


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    plan: Plan
    tasks: TaskSet
    eval_tasks: TaskSet | None
    scorer: Scorer
    card: "ModelCard"
    chat: "Chat"


@contextmanager
def prepare(recipe: Recipe, objects: Mapping[str, Any], callbacks: Callbacks, trains: bool = True) -> Iterator[Setup]:
    """The rewards' processes live for as long as this block. Unless it `trains`, the tasks are for evaluation."""
    data, notify = recipe.data, callbacks.notify
    tasks = load_tasks(data.train, data, objects)
    eval_tasks = load_tasks(data.eval, data, objects) if data.eval else None
    if trains and eval_tasks is None and recipe.eval.every:
        raise InputError(f"eval.every is {recipe.eval.every}, but there are no held-out tasks. Set data.eval.")
    plan = make_plan(recipe, len(tasks))

    with closing(Scorer(recipe, objects, notify)) as scorer:
        scorer.admit(tasks, data.train)
        if eval_tasks is not None:
            scorer.admit(eval_tasks, str(data.eval))
        if trains and data.overlong == "error":  # no row will be dropped, so the plan need not wait for torch
            _announce(recipe, plan, callbacks)

        from steadyrl.model.card import read_card
        from steadyrl.model.chat import Chat
        from steadyrl.model.loading import choose_device, choose_dtype

        device = choose_device(recipe.model)
        card = read_card(recipe.model)
        chat = Chat(card, data, recipe.sampling.stop_tokens)
        sampling = recipe.sampling if trains else recipe.eval_sampling
        tasks = _fitting(tasks, recipe, card, chat, sampling.max_new_tokens, notify)
        if eval_tasks is not None:
            eval_tasks = _fitting(eval_tasks, recipe, card, chat, recipe.eval_sampling.max_new_tokens, notify)
        if trains and data.overlong == "drop":
            _announce(recipe, plan := make_plan(recipe, len(tasks)), callbacks)

        plain_reason = card.plain_reason if recipe.memory.share_prefix else "memory.share_prefix is false"
        dtype = str(choose_dtype(recipe.model, device)).removeprefix("torch.")
        model_plan = ModelPlan(str(device), dtype, plain_reason, chat.render(tasks[0]))
        callbacks.tell(lambda callback: callback.on_model_plan(model_plan))
        yield Setup(recipe, plan, tasks, eval_tasks, scorer, card, chat)


def _announce(recipe: Recipe, plan: Plan, callbacks: Callbacks) -> None:
    callbacks.tell(lambda callback: callback.on_plan(recipe, plan))
    for finding in plan.findings:
        callbacks.notify(finding)


def _fitting(
    tasks: TaskSet, recipe: Recipe, card: "ModelCard", chat: "Chat", new_tokens: int, notify: Notify
) -> TaskSet:
    """Render every prompt once. A prompt is never cut short: a row that is too long is refused or dropped."""
    limits = []
    if recipe.data.max_prompt_tokens is not None:
        limits.append((recipe.data.max_prompt_tokens, "data.max_prompt_tokens"))
    if (context := card.context_tokens) is not None:
        if new_tokens >= context:
            raise InputError(f"max_new_tokens is {new_tokens}, which fills the model's context of {context}. Lower it.")
        limits.append((context - new_tokens, f"the model's context of {context}, less max_new_tokens"))
    limit, origin = min(limits, default=(None, ""))

    dropped: set[int] = set()
    first = ""
    for task in tasks:
        if tokens := chat.tokens_if_over(task, limit):
            first = (
                first or f"{task.place}: the prompt is too long, at {tokens} tokens. The limit is {limit} ({origin})."
            )
            if recipe.data.overlong == "error":
                raise InputError(f"{first} Shorten it, or set data.overlong: drop to leave such rows out.")
            dropped.add(task.index)
    if len(dropped) == len(tasks):
        raise InputError(f"Every row is too long, so none is left. {first} Raise the limit, or shorten the rows.")
    if not dropped:
        return tasks
    notify(
        Finding("rows-dropped", "warning", f"Dropped {counted(len(dropped), 'row')} of {len(tasks):,}. First: {first}")
    )
    return TaskSet(task for task in tasks if task.index not in dropped)
