"""Everything that is read and checked before the weights load, the cheapest first."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

from steadyrl.backends.config import BackendConfig
from steadyrl.core.concurrency import Background
from steadyrl.core.episodes import Prompt, Task, text_of
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Notify
from steadyrl.core.plan import Plan, make_plan
from steadyrl.core.recipe import Constraint, Recipe, RewardSpec
from steadyrl.core.seeds import start_seed, training_stream
from steadyrl.tasks.agents.episode_state import EpisodeState
from steadyrl.tasks.agents.pool import EnvPool
from steadyrl.tasks.dataset import TaskSet, load_tasks, with_task_ids
from steadyrl.tasks.demonstrations import load_demonstrations
from steadyrl.tasks.rewards.runners import Runner
from steadyrl.tasks.rewards.scorer import Scorer
from steadyrl.training.callbacks import Callbacks, ModelPlan

if TYPE_CHECKING:
    from steadyrl.rollout.tools import RolloutTools

TRIAL_RESETS = 3


@dataclass(frozen=True)
class Setup(BackendConfig):
    tasks: TaskSet
    eval_tasks: TaskSet | None
    demonstrations: TaskSet | None
    tools: "RolloutTools"
    first_episode: EpisodeState | None  # it has been reset, and not played
    announce_group: Callable[[int, Task], None]  # takes the step


@contextmanager
def prepare(recipe: Recipe, objects: Mapping[str, Any], callbacks: Callbacks, trains: bool = True) -> Iterator[Setup]:
    """Rewards and environments live for as long as this block. Unless it `trains`, the tasks are for evaluation."""
    data, env, notify = recipe.data, recipe.env, callbacks.notify
    tasks = with_task_ids(load_tasks(data.train, data, objects, agent=env is not None), data)
    eval_tasks = load_tasks(data.eval, data, objects, agent=env is not None) if data.eval else None
    if trains and eval_tasks is None and recipe.eval.every:
        raise InputError(f"eval.every is {recipe.eval.every}, but there are no held-out tasks. Set data.eval.")
    warm_start = recipe.warm_start
    demonstrations = load_demonstrations(warm_start.data, data, objects, env is not None) if warm_start else None
    plan = make_plan(recipe, len(tasks), trains, len(demonstrations or ()))

    with ExitStack() as running:
        scorer = running.enter_context(closing(Scorer(recipe, objects, notify, _load_reward_model)))
        scorer.admit(tasks, data.train)
        if eval_tasks is not None:
            scorer.admit(eval_tasks, str(data.eval))
        pool = running.enter_context(closing(EnvPool(env, objects, scorer.takes_environments))) if env else None
        episode = _first_episode(recipe, pool, tasks) if pool and not pool.spec.agent else None
        if trains and data.overlong == "error":  # no row will be dropped, so the plan need not wait for torch
            _announce(recipe, plan, callbacks)

        from steadyrl.inference.grammar import Grammar
        from steadyrl.inference.vllm.engine import VllmEngine
        from steadyrl.inference.vllm.needs import ServerNeeds
        from steadyrl.inference.vllm.scoring import ScoringServer
        from steadyrl.model.chat import Chat
        from steadyrl.model.chat_checks import doubts_about_template
        from steadyrl.model.info import read_model_info
        from steadyrl.model.precision import choose_device, choose_dtype, doubts_about_device, dtype_name
        from steadyrl.model.teacher_info import read_teacher_info
        from steadyrl.rollout.endpoint.server import EndpointServer
        from steadyrl.rollout.env_monitor import EnvMonitor
        from steadyrl.rollout.episode import render_view
        from steadyrl.rollout.tools import RolloutTools
        from steadyrl.training.fitting import (
            doubts_about_images,
            doubts_about_model,
            doubts_about_rows,
            doubts_about_teacher,
            first_overlong,
            fitting_demonstrations,
            fitting_tasks,
        )

        device = choose_device(recipe.model)
        has_images = any(rows and rows.has_images for rows in (tasks, eval_tasks, demonstrations))
        shows_images = has_images or bool(episode and episode.view().images)
        info = read_model_info(recipe.model, shows_images, objects)
        may_show_images = shows_images or bool(env and info.images)
        teacher_info = read_teacher_info(recipe, info, may_show_images) if recipe.teacher_model else None
        dtype = dtype_name(choose_dtype(recipe, device, info.config))
        model_doubts = doubts_about_model(recipe, info, dtype, trains)
        chat = Chat(info, data, recipe.sampling.stop_tokens)
        doubts = [
            *doubts_about_device(recipe.model),
            *model_doubts,
            *tasks.doubts,
            *(eval_tasks.doubts if eval_tasks else ()),
        ]
        server = running.enter_context(closing(EndpointServer())) if env and env.agent else None
        tools = RolloutTools(chat, scorer, pool, EnvMonitor(notify), server)
        if env and env.is_native:
            tools.tool_calls.require_tools()
        sampling = recipe.sampling if trains else recipe.eval_sampling
        tasks = fitting_tasks(tasks, recipe, tools, sampling.max_new_tokens, notify)
        if eval_tasks is not None:
            eval_tasks = fitting_tasks(eval_tasks, recipe, tools, recipe.eval_sampling.max_new_tokens, notify)
        if demonstrations is not None:
            demonstrations = fitting_demonstrations(demonstrations, recipe, tools, episode, notify)
        if trains and data.overlong == "drop":
            plan = make_plan(recipe, len(tasks), trains, len(demonstrations or ()))
            _announce(recipe, plan, callbacks)

        has_user_turns = bool(pool and pool.style.transcript and not (pool.spec.agent or pool.spec.is_native))
        doubts += doubts_about_template(chat, recipe, keeps_transcripts=has_user_turns)
        doubts += doubts_about_rows(tasks, recipe)
        doubts += doubts_about_images(tasks, recipe, shows_images) if info.images else ()
        teacher_server = None
        if recipe.teacher and recipe.teacher.server:
            teacher_server = running.enter_context(closing(ScoringServer(recipe.teacher, info, chat)))
            teacher_server.admit(notify)
        doubts += doubts_about_teacher(teacher_info or teacher_server, tasks, recipe, tools)
        for finding in doubts:
            notify(finding)
        constraint = _constraint(recipe, pool)
        grammar = Grammar(constraint, info, chat.stop_ids) if constraint else None

        if episode:
            first_prompt = render_view(chat, episode, ())
        else:  # for an agent this is a guess, and its row may have no prompt
            first_prompt = chat.render(tasks[0]) if any(map(text_of, tasks[0].messages)) else Prompt("", ())
        plain_reason = info.plain_reason if recipe.memory.share_prefix else "memory.share_prefix is false"
        precision = f"{dtype}, with a 4-bit base" if info.is_quantized else dtype
        model_plan = ModelPlan(str(device), precision, plain_reason, first_prompt, info.images is not None)
        callbacks.tell(lambda callback: callback.on_model_plan(model_plan))
        needs = ServerNeeds(recipe, info, dtype, partial(first_overlong, tasks, eval_tasks, recipe, tools))
        vllm = running.enter_context(closing(VllmEngine(needs, device, chat, notify))) if recipe.vllm else None
        yield Setup(
            *(recipe, plan, info, chat, grammar, vllm, notify, teacher_info, teacher_server),
            *(tasks, eval_tasks, demonstrations, tools, episode, callbacks.announce_group),
        )


def _load_reward_model(spec: RewardSpec, recipe: Recipe, objects: Mapping[str, Any], notify: Notify) -> Runner:
    from steadyrl.model.reward_model import RewardModel

    return RewardModel(spec, recipe, objects, notify)


def _announce(recipe: Recipe, plan: Plan, callbacks: Callbacks) -> None:
    callbacks.tell(lambda callback: callback.on_plan(recipe, plan))
    for finding in plan.findings:
        callbacks.notify(finding)


def _first_episode(recipe: Recipe, pool: EnvPool, tasks: TaskSet) -> EpisodeState:
    """A real reset, which finds a broken environment early and gives the first prompt."""
    slots = range(len(pool.spec.instances) or 1)
    attempts = [(slot, position) for position in islice(cycle(range(len(tasks))), TRIAL_RESETS) for slot in slots]
    for slot, position in attempts:
        task = tasks[position]
        episode = pool.new_episode(task, start_seed(training_stream(recipe.run.seed, 1), task.index))
        episode.begin(Background(pool.call(slot, episode.reset)).result())
        if episode.ending is None:
            return episode
    raise InputError(
        f"The environment {episode.play().error}, on {task.place}. It failed to reset {len(attempts)} times."
    )


def _constraint(recipe: Recipe, pool: EnvPool | None) -> Constraint | None:
    if recipe.sampling.constraint != "actions":
        return recipe.sampling.constraint
    if pool is None or pool.style.pattern is None:
        raise InputError("sampling.constraint is actions, but the environment has no `pattern`. Give a regex.")
    return Constraint(regex=pool.style.pattern)
