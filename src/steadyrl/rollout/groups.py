"""Turns tasks into scored groups of episodes, for training, evaluation and both trainers alike."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from steadyrl.core.agent import EnvSpec
from steadyrl.core.concurrency import Background, on_main_thread
from steadyrl.core.episodes import Episode, Group, Prompt, Task, text_of
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Sampling
from steadyrl.core.seeds import ReplySeed, Stream, start_seed
from steadyrl.inference.engine import Engine
from steadyrl.model.chat import Chat
from steadyrl.model.packing import shared_prefix
from steadyrl.rollout.env_monitor import EnvMonitor
from steadyrl.rollout.episode import Conversation, EnvConversation, EpisodeRequest, EpisodeRunner, SingleTurn
from steadyrl.rollout.scoring import EarlyScores, score_early
from steadyrl.tasks.agents.episode_state import EpisodeState, PromptStyle
from steadyrl.tasks.agents.pool import EnvPool
from steadyrl.tasks.rewards.scorer import Scorer


@dataclass(frozen=True)
class PromptLimit:
    max_prompt_tokens: int | None
    context_tokens: int | None

    def tokens(self, new_tokens: int) -> int | None:
        room = None if self.context_tokens is None else self.context_tokens - new_tokens
        return min((limit for limit in (self.max_prompt_tokens, room) if limit is not None), default=None)


@dataclass(frozen=True)
class Environments:
    spec: EnvSpec
    style: PromptStyle
    pool: EnvPool
    monitor: EnvMonitor


@dataclass(frozen=True)
class RolloutRequest:
    """Each rollout is seeded by `stream`, its task and its number in the group, and by nothing else."""

    tasks: Sequence[Task]
    group_size: int
    sampling: Sampling
    stream: Stream
    steps_done: int
    with_greedy: bool = False


@dataclass(frozen=True)
class Rollouts:
    plan: Plan
    chat: Chat
    limit: PromptLimit
    scorer: Scorer
    envs: Environments | None  # None where a task is answered in one turn


class RolloutRound:
    """Episodes that start at once. With vLLM they advance on their own; a local engine works only in `result`."""

    def __init__(self, rollouts: Rollouts, engine: Engine, request: RolloutRequest) -> None:
        self._rollouts, self._engine, self._request = rollouts, engine, request
        self._ids = itertools.count()
        self._free_slots: asyncio.Queue[int] = asyncio.Queue()
        self._episodes: list[tuple[asyncio.Task[Episode], EpisodeState]] = []  # those in an environment
        self.background = Background(self._run())

    def result(self) -> list[Group]:
        try:
            with self._engine.sampling():
                parts = self.background.result()
        finally:
            self.background.cancel()
        scorer, steps = self._rollouts.scorer, (self._request.steps_done, self._rollouts.plan.steps)
        return [group for groups, early in parts for group in scorer.score(groups, *steps, early)]

    async def _run(self) -> list[tuple[list[Group], EarlyScores]]:
        """The groups, in the parts that rewards are called with."""
        rollouts, request, plan = self._rollouts, self._request, self._rollouts.plan
        prompts = [self._preview(task) for task in request.tasks]
        prefix = shared_prefix([prompt for prompt in prompts if prompt], rollouts.chat.image_ids)
        runner = EpisodeRunner(self._engine, rollouts.chat, prefix)
        for slot in range(plan.env_workers):
            self._free_slots.put_nowait(slot)
        parts = []
        async with asyncio.TaskGroup() as running:
            groups = [self._start_group(running, runner, *pair) for pair in zip(request.tasks, prompts, strict=True)]
            running.create_task(self._monitor_environments())
            # A reward's deadline was chosen with a step in mind.
            per_part = max(1, plan.rollouts_per_step // request.group_size)
            for part in (groups[first : first + per_part] for first in range(0, len(groups), per_part)):
                early = await score_early(rollouts.scorer, part, request.steps_done, plan.steps)
                parts.append(([await group for group in part], early))
        return parts

    def _preview(self, task: Task) -> Prompt | None:
        chat, envs = self._rollouts.chat, self._rollouts.envs
        shown = as_first_shown(task, envs, chat)
        return chat.render(shown) if shown else None

    def _start_group(
        self, running: asyncio.TaskGroup, runner: EpisodeRunner, task: Task, prompt: Prompt | None
    ) -> asyncio.Task[Group]:
        request, envs = self._request, self._rollouts.envs
        members = [(sample, request.sampling) for sample in range(request.group_size)]
        if request.with_greedy:
            members.append((0, request.sampling.model_copy(update={"temperature": 0.0})))
        group_id = next(self._ids) if envs else None
        episodes = []
        for sample, sampling in members:
            conversation = self._conversation(task, prompt)
            seed = ReplySeed((*request.stream, task.index), sample, turn=0 if envs else None)
            episode_id = next(self._ids) if envs else None
            episodes.append(
                running.create_task(runner.run(EpisodeRequest(conversation, seed, sampling, group_id, episode_id)))
            )
            if isinstance(conversation, EnvConversation):
                self._episodes.append((episodes[-1], conversation.state))

        async def gather() -> Group:
            finished = [await episode for episode in episodes]
            if group_id is not None:
                self._engine.release(group_id)
            return Group(task, tuple(finished[: request.group_size]), finished[-1] if request.with_greedy else None)

        return running.create_task(gather())

    def _conversation(self, task: Task, prompt: Prompt | None) -> Conversation:
        rollouts, request, envs = self._rollouts, self._request, self._rollouts.envs
        if envs is None:
            assert prompt is not None
            return SingleTurn(prompt)
        state = EpisodeState(task, envs.spec, envs.style, start_seed(request.stream, task.index))
        max_prompt_tokens = rollouts.limit.tokens(request.sampling.max_new_tokens)
        return EnvConversation(state, rollouts.chat, max_prompt_tokens, envs.pool, self._free_slots)

    async def _monitor_environments(self) -> None:
        envs, workers = self._rollouts.envs, self._rollouts.plan.env_workers
        if envs is None:
            return
        for first in range(0, len(self._episodes), workers):
            episodes, states = zip(*self._episodes[first : first + workers], strict=True)
            await asyncio.wait(episodes)
            await on_main_thread(envs.monitor.report, states)


def as_first_shown(task: Task, envs: Environments | None, chat: Chat) -> Task | None:
    """In an environment, the task with its wording and as yet without an observation. None if that leaves nothing."""
    if envs is None:
        return task
    view = EpisodeState(task, envs.spec, envs.style, seed=0).view()
    messages = tuple(map(chat.defused, view.messages))
    return replace(task, messages=messages, images=view.images) if any(map(text_of, messages)) else None
