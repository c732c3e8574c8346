"""Turns tasks into groups of unscored episodes, for training, evaluation and both trainers alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from steadyrl.core.episodes import Episode, Group, Task
from steadyrl.core.recipe import Sampling
from steadyrl.core.seeds import Stream, derive_seed, start_seed
from steadyrl.model.chat import Chat
from steadyrl.sampling.agent import Agent, Seat
from steadyrl.sampling.sampler import Request, Sampler


@dataclass(frozen=True)
class PromptLimit:
    max_prompt_tokens: int | None
    context_tokens: int | None

    def tokens(self, new_tokens: int) -> int | None:
        room = None if self.context_tokens is None else self.context_tokens - new_tokens
        return min((limit for limit in (self.max_prompt_tokens, room) if limit is not None), default=None)


@dataclass(frozen=True)
class Rollouts:
    chat: Chat
    agent: Agent | None  # None where a task is answered in one turn
    limit: PromptLimit

    def roll_out(
        self,
        sampler: Sampler,
        tasks: Sequence[Task],
        group_size: int,
        settings: Sampling,
        stream: Stream,
        with_greedy: bool = False,
    ) -> list[Group]:
        """Each rollout is seeded by `stream`, its task and its number in the group, and by nothing else."""
        sampled = self._groups(sampler, tasks, group_size, settings, stream)
        greedy: Sequence[Episode | None] = [None] * len(tasks)
        if with_greedy:
            coldest = settings.model_copy(update={"temperature": 0.0})
            greedy = [episode for (episode,) in self._groups(sampler, tasks, 1, coldest, stream)]
        return [Group(*parts) for parts in zip(tasks, sampled, greedy, strict=True)]

    def _groups(
        self, sampler: Sampler, tasks: Sequence[Task], size: int, settings: Sampling, stream: Stream
    ) -> list[tuple[Episode, ...]]:
        seeds = [tuple(derive_seed(*stream, task.index, sample) for sample in range(size)) for task in tasks]
        if self.agent is None:
            replies = sampler.sample(list(map(Request, map(self.chat.render, tasks), seeds)), settings)
            return [tuple(Episode((turn,), self.chat.decode(turn.spoken_ids)) for turn in turns) for turns in replies]
        seats = [
            Seat(task, seed, start_seed(stream, task.index))
            for task, own in zip(tasks, seeds, strict=True)
            for seed in own
        ]
        episodes = self.agent.play(sampler, seats, settings, self.limit.tokens(settings.max_new_tokens))
        return [tuple(episodes[first : first + size]) for first in range(0, len(episodes), size)]
