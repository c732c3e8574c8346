"""Everything that is read and checked before the weights load, the cheapest first."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from steadyrl.core.concurrency import Background
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.plan import Plan, make_plan
from steadyrl.core.recipe import Constraint, Recipe
from steadyrl.core.seeds import start_seed, training_stream
from steadyrl.tasks.agents.episode_state import EpisodeState, PromptStyle, choose_style
from steadyrl.tasks.agents.pool import EnvPool
from steadyrl.tasks.dataset import TaskSet, load_tasks
from steadyrl.tasks.rewards.scorer import Scorer
from steadyrl.training.callbacks import Callbacks, ModelPlan

if TYPE_CHECKING:
    from steadyrl.backends.backend import BackendConfig
    from steadyrl.inference.grammar import Grammar
    from steadyrl.inference.vllm.engine import VllmEngine
    from steadyrl.model.chat import Chat
    from steadyrl.model.info import ModelInfo
    from steadyrl.rollout.groups import Rollouts

TRIAL_RESETS = 3


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    plan: Plan
    tasks: TaskSet
    eval_tasks: TaskSet | None
    info: "ModelInfo"
    chat: "Chat"
    rollouts: "Rollouts"
    grammar: "Grammar | None"
    first_episode: EpisodeState | None  # it has been reset, and not played
    vllm: "VllmEngine | None"

    def backend_config(self, notify: Notify) -> "BackendConfig":
        from steadyrl.backends.backend import BackendConfig

        return BackendConfig(self.recipe, self.plan, self.info, self.chat.stop_ids, self.grammar, self.vllm, notify)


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
        episode = _first_episode(recipe, pool, style, tasks) if pool and style else None
        if trains and data.overlong == "error":  # no row will be dropped, so the plan need not wait for torch
            _announce(recipe, plan, callbacks)

        from steadyrl.model.chat import Chat
        from steadyrl.model.info import read_model_info
        from steadyrl.model.loading import choose_device, choose_dtype
        from steadyrl.rollout.env_monitor import EnvMonitor
        from steadyrl.rollout.episode import render_view
        from steadyrl.rollout.groups import Environments, PromptLimit, Rollouts
        from steadyrl.training.fitting import doubts_about_images, fitting_tasks

        device = choose_device(recipe.model)
        shows_images = tasks.has_images or (eval_tasks and eval_tasks.has_images) or (episode and episode.view().images)
        info = read_model_info(recipe.model, bool(shows_images))
        chat = Chat(info, data, recipe.sampling.stop_tokens)
        limit = PromptLimit(data.max_prompt_tokens, info.context_tokens)
        envs = Environments(env, style, pool, EnvMonitor(notify)) if env and style and pool else None
        sampling = recipe.sampling if trains else recipe.eval_sampling
        tasks = fitting_tasks(tasks, recipe, envs, limit, chat, sampling.max_new_tokens, notify)
        if eval_tasks is not None:
            new_tokens = recipe.eval_sampling.max_new_tokens
            eval_tasks = fitting_tasks(eval_tasks, recipe, envs, limit, chat, new_tokens, notify)
        if trains and data.overlong == "drop":
            plan = make_plan(recipe, len(tasks))
            _announce(recipe, plan, callbacks)

        for finding in doubts_about_images(tasks, recipe, bool(shows_images)) if info.images else ():
            notify(finding)
        if style and style.transcript and not chat.only_appends():
            message = (
                "The chat template shows earlier turns otherwise than they were sampled. Training keeps them whole."
            )
            notify(
                Finding("template-rewrites-history", "warning", message, "Deploy likewise, or use env.context: fresh.")
            )
        grammar = _grammar(recipe, style, info, chat)

        first_prompt = render_view(chat, episode, ()) if episode else chat.render(tasks[0])
        plain_reason = info.plain_reason if recipe.memory.share_prefix else "memory.share_prefix is false"
        dtype = str(choose_dtype(recipe.model, device)).removeprefix("torch.")
        model_plan = ModelPlan(str(device), dtype, plain_reason, first_prompt, info.images is not None)
        callbacks.tell(lambda callback: callback.on_model_plan(model_plan))
        vllm = None
        if recipe.vllm:
            from steadyrl.inference.vllm.engine import VllmEngine

            vllm = running.enter_context(closing(VllmEngine(recipe, info, chat.stop_ids, notify)))
        rollouts = Rollouts(plan, chat, limit, scorer, envs)
        yield Setup(recipe, plan, tasks, eval_tasks, info, chat, rollouts, grammar, episode, vllm)


def _announce(recipe: Recipe, plan: Plan, callbacks: Callbacks) -> None:
    callbacks.tell(lambda callback: callback.on_plan(recipe, plan))
    for finding in plan.findings:
        callbacks.notify(finding)


def _first_episode(recipe: Recipe, pool: EnvPool, style: PromptStyle, tasks: TaskSet) -> EpisodeState:
    """A real reset, which finds a broken environment early and gives the first prompt."""
    assert recipe.env is not None
    for position in islice(cycle(range(len(tasks))), TRIAL_RESETS):
        task = tasks[position]
        episode = EpisodeState(task, recipe.env, style, start_seed(training_stream(recipe.run.seed, 1), task.index))
        episode.begin(Background(pool.call(0, episode.reset)).result())
        if episode.ending is None:
            return episode
    raise InputError(
        f"The environment {episode.play().error}, on {task.place}. It failed to reset {TRIAL_RESETS} times."
    )


def _grammar(recipe: Recipe, style: PromptStyle | None, info: "ModelInfo", chat: "Chat") -> "Grammar | None":
    from steadyrl.inference.grammar import Grammar

    constraint = recipe.sampling.constraint
    if constraint == "actions":
        if style is None or style.pattern is None:
            raise InputError("sampling.constraint is actions, but the environment has no `pattern`. Give a regex.")
        constraint = Constraint(regex=style.pattern)
    return Grammar(constraint, info, chat.stop_ids) if isinstance(constraint, Constraint) else None
