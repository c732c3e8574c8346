"""Everything that is read and checked before the weights load, the cheapest first."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from steadyrl.core.episodes import Prompt
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.plan import Plan, make_plan
from steadyrl.core.recipe import Constraint, Recipe
from steadyrl.core.seeds import start_seed, training_stream
from steadyrl.tasks.agents.game import Game, Style, choose_style
from steadyrl.tasks.agents.pool import EnvPool
from steadyrl.tasks.dataset import TaskSet, load_tasks
from steadyrl.tasks.rewards.scorer import Scorer
from steadyrl.training.callbacks import Callbacks, ModelPlan

if TYPE_CHECKING:
    from steadyrl.model.card import ModelCard
    from steadyrl.model.chat import Chat
    from steadyrl.model.policy import Policy
    from steadyrl.sampling.grammar import Grammar
    from steadyrl.sampling.rollouts import Rollouts
    from steadyrl.sampling.sampler import Sampler
    from steadyrl.sampling.vllm.sampler import VllmSampler

TRIAL_RESETS = 3


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    plan: Plan
    tasks: TaskSet
    eval_tasks: TaskSet | None
    scorer: Scorer
    card: "ModelCard"
    chat: "Chat"
    rollouts: "Rollouts"
    grammar: "Grammar | None"
    first_game: Game | None  # an episode that has been reset, and not played
    servers: "VllmSampler | None" = None

    def make_sampler(self, policy: "Policy", notify: Notify) -> "Sampler":
        from steadyrl.sampling.local import LocalSampler

        return self.servers or LocalSampler(
            policy, self.chat.stop_ids, self.recipe.memory.sampling_batch, notify, self.grammar
        )


@contextmanager
def prepare(recipe: Recipe, objects: Mapping[str, Any], callbacks: Callbacks, trains: bool = True) -> Iterator[Setup]:
    """Rewards and environments live for as long as this block. Unless it `trains`, the tasks are for evaluation."""
    data, env, notify = recipe.data, recipe.env, callbacks.notify
    tasks = load_tasks(data.train, data, objects, agent=env is not None)
    eval_tasks = load_tasks(data.eval, data, objects, agent=env is not None) if data.eval else None
    if trains and eval_tasks is None and recipe.eval.every:
        raise InputError(f"eval.every is {recipe.eval.every}, but there are no held-out tasks. Set data.eval.")
    plan = make_plan(recipe, len(tasks))

    with ExitStack() as running:
        scorer = running.enter_context(closing(Scorer(recipe, objects, notify)))
        scorer.admit(tasks, data.train)
        if eval_tasks is not None:
            scorer.admit(eval_tasks, str(data.eval))
        pool = running.enter_context(closing(EnvPool(env, objects))) if env else None
        style = choose_style(env, pool.traits) if env and pool else None
        game = _first_game(recipe, pool, style, tasks) if pool and style else None
        if trains and data.overlong == "error":  # no row will be dropped, so the plan need not wait for torch
            _announce(recipe, plan, callbacks)

        from steadyrl.model.card import read_card
        from steadyrl.model.chat import Chat
        from steadyrl.model.loading import choose_device, choose_dtype
        from steadyrl.sampling.agent import Agent, next_prompt
        from steadyrl.sampling.rollouts import PromptLimit, Rollouts
        from steadyrl.training.fitting import doubts_about_images, fitting

        device = choose_device(recipe.model)
        shows_images = tasks.has_images or (eval_tasks and eval_tasks.has_images) or (game and game.view().images)
        card = read_card(recipe.model, bool(shows_images))
        chat = Chat(card, data, recipe.sampling.stop_tokens)
        limit = PromptLimit(data.max_prompt_tokens, card.context_tokens)
        sampling = recipe.sampling if trains else recipe.eval_sampling
        tasks = fitting(tasks, recipe, style, limit, chat, sampling.max_new_tokens, notify)
        if eval_tasks is not None:
            eval_tasks = fitting(eval_tasks, recipe, style, limit, chat, recipe.eval_sampling.max_new_tokens, notify)
        if trains and data.overlong == "drop":
            _announce(recipe, plan := make_plan(recipe, len(tasks)), callbacks)

        for finding in doubts_about_images(tasks, recipe, bool(shows_images)) if card.images else ():
            notify(finding)
        agent = Agent(pool, env, style, chat, plan.env_workers, notify) if pool and env and style else None
        if style and style.transcript and not chat.only_appends():
            message = (
                "The chat template shows earlier turns otherwise than they were sampled. Training keeps them whole."
            )
            notify(
                Finding("template-rewrites-history", "warning", message, "Deploy likewise, or use env.context: fresh.")
            )
        grammar = _grammar(recipe, style, card, chat)

        first_prompt: Prompt = next_prompt(chat, game, ()) if game else chat.render(tasks[0])
        plain_reason = card.plain_reason if recipe.memory.share_prefix else "memory.share_prefix is false"
        dtype = str(choose_dtype(recipe.model, device)).removeprefix("torch.")
        model_plan = ModelPlan(str(device), dtype, plain_reason, first_prompt, card.images is not None)
        callbacks.tell(lambda callback: callback.on_model_plan(model_plan))
        servers = None
        if recipe.vllm:
            from steadyrl.sampling.vllm.sampler import VllmSampler

            servers = running.enter_context(closing(VllmSampler(recipe, card, chat.stop_ids, notify)))
        rollouts = Rollouts(chat, agent, limit)
        yield Setup(recipe, plan, tasks, eval_tasks, scorer, card, chat, rollouts, grammar, game, servers)


def _announce(recipe: Recipe, plan: Plan, callbacks: Callbacks) -> None:
    callbacks.tell(lambda callback: callback.on_plan(recipe, plan))
    for finding in plan.findings:
        callbacks.notify(finding)


def _first_game(recipe: Recipe, pool: EnvPool, style: Style, tasks: TaskSet) -> Game:
    """A real reset, which finds a broken environment early and gives the first prompt."""
    assert recipe.env is not None
    for position in islice(cycle(range(len(tasks))), TRIAL_RESETS):
        task = tasks[position]
        game = Game(task, recipe.env, style, start_seed(training_stream(recipe.run.seed, 1), task.index))
        game.begin(pool.call({0: game.reset})[0])
        if game.ending is None:
            return game
    raise InputError(f"The environment {game.play().error}, on {task.place}. It failed to reset {TRIAL_RESETS} times.")


def _grammar(recipe: Recipe, style: Style | None, card: "ModelCard", chat: "Chat") -> "Grammar | None":
    from steadyrl.sampling.grammar import Grammar

    if (constraint := recipe.sampling.constraint) == "actions":
        if style is None or style.pattern is None:
            raise InputError("sampling.constraint is actions, but the environment has no `pattern`. Give a regex.")
        constraint = Constraint(regex=style.pattern)
    return Grammar(constraint, card, chat.stop_ids) if isinstance(constraint, Constraint) else None
