"""An episode is one coroutine: prompt, reply, and in an environment the next prompt. None waits for another."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace

from steadyrl.core.episodes import Episode, Prompt, TokenIds, Turn
from steadyrl.core.recipe import Sampling
from steadyrl.core.seeds import ReplySeed
from steadyrl.inference.engine import Engine, Request
from steadyrl.model.chat import Chat, UnusableImage
from steadyrl.model.packing import common_length
from steadyrl.model.replies import ParsedReply
from steadyrl.tasks.agents.episode_state import EpisodeState
from steadyrl.tasks.agents.pool import EnvPool
from steadyrl.tasks.agents.worker import ScoreRequest
from steadyrl.tasks.isolation import WorkerFailure


@dataclass(frozen=True)
class EpisodeRequest:
    start: Prompt | EpisodeState  # a task that is answered in one turn needs no more than its prompt
    seed: ReplySeed
    sampling: Sampling
    group_id: int | None  # these two as in the engine's Request
    episode_id: int | None


@dataclass(frozen=True)
class EpisodeRunner:
    engine: Engine
    chat: Chat
    shared_prefix: TokenIds  # that the prompts of all tasks are expected to start with
    pool: EnvPool | None
    free_slots: asyncio.Queue[int]  # of the pool's workers, which episodes take in the order of their tasks

    async def run(self, episode: EpisodeRequest) -> Episode:
        turns: list[Turn] = []
        async for prompt in self._prompts(episode, turns):
            seed = episode.seed if episode.seed.turn is None else replace(episode.seed, turn=len(turns))
            shared_tokens = common_length(self.shared_prefix, prompt.ids[:-1])
            request = Request(prompt, seed, episode.sampling, shared_tokens, episode.group_id, episode.episode_id)
            turns.append(await self.engine.generate(request))
        last = self.chat.replies.read(turns[-1], episode.sampling.stop_strings) if turns else ParsedReply("", None)
        if isinstance(episode.start, Prompt):
            return Episode(tuple(turns), last.text, message=last.message)
        answer = episode.start.answer()
        return Episode(tuple(turns), answer, play=episode.start.play(), message=last.message if answer else None)

    async def _prompts(self, episode: EpisodeRequest, turns: Sequence[Turn]) -> AsyncIterator[Prompt]:
        """`turns` has gained the reply to each prompt by the time that the next is asked for."""
        if isinstance(episode.start, Prompt):
            yield episode.start
            return
        assert self.pool is not None and episode.episode_id is not None
        state, slot = episode.start, await self.free_slots.get()
        state.begin(await self.pool.call(slot, state.reset))
        while prompt := self._next_prompt(state, turns, episode.sampling):
            yield prompt
            step = state.act(self.chat.replies.read(turns[-1], episode.sampling.stop_strings).text)
            if step:
                state.observe(await self.pool.call(slot, step))
        self.engine.release(episode.episode_id)
        if self.pool.traits.scores and state.ending != "env_failed":
            state.finish(await self.pool.call(slot, ScoreRequest()))
        self.free_slots.put_nowait(slot)

    def _next_prompt(self, state: EpisodeState, turns: Sequence[Turn], sampling: Sampling) -> Prompt | None:
        if state.ending:
            return None
        try:
            prompt = render_view(self.chat, state, turns)
        except UnusableImage as error:
            state.fail(WorkerFailure(f"gave an image that cannot be used: {error.reason}", timed_out=False))
            return None
        max_tokens = self.chat.max_prompt_tokens(sampling.max_new_tokens)
        if max_tokens is None or len(prompt.ids) <= max_tokens:
            return prompt
        if turns:
            state.ending = "context_full"
        else:
            what = f"began with a prompt of {len(prompt.ids)} tokens, over the limit of {max_tokens}"
            state.fail(WorkerFailure(what, timed_out=False))
        return None


def render_view(chat: Chat, state: EpisodeState, turns: Sequence[Turn]) -> Prompt:
    view = state.view()
    messages = [chat.defused(message) for message in view.messages]
    if view.continues:
        return chat.extend(turns[-1], messages, view.images, state.task.place)
    return chat.render_messages(messages, view.images, state.task.place)
