"""Turns tasks into scored groups of episodes, for training, evaluation and both trainers alike."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from steadyrl.core.concurrency import Background, on_main_thread
from steadyrl.core.episodes import Episode, Group, Prompt, Task, text_of
from steadyrl.core.plan import Plan
from steadyrl.core.recipe import Sampling
from steadyrl.core.seeds import ReplySeed, Stream, start_seed
from steadyrl.inference.engine import Engine
from steadyrl.model.packing import shared_prefix
from steadyrl.rollout.episode import EpisodeRequest, EpisodeRunner
from steadyrl.rollout.scoring import EarlyScores, score_early
from steadyrl.rollout.slots import Slots
from steadyrl.rollout.tools import RolloutTools
from steadyrl.tasks.agents.episode_state import EpisodeState


@dataclass(frozen=True)
class RolloutRequest:
    """Each rollout is seeded by `stream`, its task and its number in the group, and by nothing else."""

    tasks: Sequence[Task]
    group_size: int
    sampling: Sampling
    stream: Stream
    steps_done: int
    with_greedy: bool = False


class RolloutRound:
    """Episodes that start at once. With vLLM they advance on their own; a local engine works only in `result`."""

    def __init__(self, tools: RolloutTools, plan: Plan, engine: Engine, request: RolloutRequest) -> None:
        self._tools, self._plan, self._engine, self._request = tools, plan, engine, request
        self._ids = itertools.count()
        self._episodes: list[tuple[asyncio.Task[Episode], EpisodeState]] = []  # those in an environment
        self._started = time.monotonic()
        if tools.pool:
            tools.pool.round_number += 1
        self.background = Background(self._run())

    def result(self) -> list[Group]:
        try:
            with self._engine.sampling():
                parts = self.background.result()
        finally:
            self.background.cancel()
        steps = self._request.steps_done, self._plan.steps
        scored = [group for groups, early in parts for group in self._tools.scorer.score(groups, *steps, early)]
        if self._tools.pool:
            self._tools.monitor.look_for_shared_state(self._tools.pool, self.states, self._seconds)
        return scored

    @property
    def states(self) -> list[EpisodeState]:
        return [state for _, state in self._episodes]

    async def _run(self) -> list[tuple[list[Group], EarlyScores]]:
        """The groups, in the parts that rewards are called with."""
        tools, request, plan = self._tools, self._request, self._plan
        shown = [as_first_shown(task, tools) for task in request.tasks]
        prompts = [tools.chat.render(task) if task else None for task in shown]
        prefix = shared_prefix([prompt for prompt in prompts if prompt], tools.chat.image_ids)
        slots = Slots(tools.pool, plan.env_workers) if tools.pool else None
        runner = EpisodeRunner(self._engine, tools, prefix, slots, self._ids)
        parts = []
        async with asyncio.TaskGroup() as running:
            groups = [self._start_group(running, runner, *pair) for pair in zip(request.tasks, prompts, strict=True)]
            if slots:
                running.create_task(self._monitor_environments(running, slots))
            # A reward's deadline was chosen with a step in mind.
            per_part = max(1, plan.rollouts_per_step // request.group_size)
            for part in (groups[first : first + per_part] for first in range(0, len(groups), per_part)):
                early = await score_early(tools.scorer, part, request.steps_done, plan.steps)
                parts.append(([await group for group in part], early))
        self._seconds = time.monotonic() - self._started
        return parts

    def _start_group(
        self, running: asyncio.TaskGroup, runner: EpisodeRunner, task: Task, prompt: Prompt | None
    ) -> asyncio.Task[Group]:
        request, pool = self._request, self._tools.pool
        members = [(sample, request.sampling) for sample in range(request.group_size)]
        if request.with_greedy:
            members.append((0, request.sampling.model_copy(update={"temperature": 0.0})))
        group_id = next(self._ids) if pool else None
        episodes = []
        for sample, sampling in members:
            start = pool.new_episode(task, start_seed(request.stream, task.index)) if pool else prompt
            assert start is not None
            seed = ReplySeed((*request.stream, task.index), sample)
            episode = EpisodeRequest(start, seed, sampling, group_id)
            episodes.append(running.create_task(runner.run(episode)))
            if isinstance(start, EpisodeState):
                self._episodes.append((episodes[-1], start))

        async def gather() -> Group:
            finished = [await episode for episode in episodes]
            if group_id is not None:
                self._engine.release(group_id)
            return Group(task, tuple(finished[: request.group_size]), finished[-1] if request.with_greedy else None)

        return running.create_task(gather())

    async def _monitor_environments(self, running: asyncio.TaskGroup, slots: Slots) -> None:
        notify = self._tools.monitor.notify
        watching = running.create_task(slots.watch(notify)) if self._tools.env.spec.instances else None
        for first in range(0, len(self._episodes), self._plan.env_workers):
            episodes, states = zip(*self._episodes[first : first + self._plan.env_workers], strict=True)
            await asyncio.wait(episodes)
            await on_main_thread(self._tools.monitor.report, states)
        if watching:
            watching.cancel()
            await slots.report(notify)


def as_first_shown(task: Task, tools: RolloutTools) -> Task | None:
    """In an environment, the task with its wording and as yet without an observation. None if that leaves nothing."""
    if tools.pool is None:
        return task
    if tools.pool.spec.agent:  # it makes its own prompts
        return None
    view = tools.pool.new_episode(task, seed=0).view()
    messages = tuple(map(tools.chat.defused, view.messages))
    shown = replace(task, prompt="", messages=messages, images=view.images, tools=view.tools)
    return shown if any(map(text_of, messages)) else None
