"""An episode is one coroutine: prompt, reply, and in an environment the next prompt. None waits for another."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

from steadyrl.core.episodes import Episode, Prompt, TokenIds, Turn
from steadyrl.core.recipe import Sampling
from steadyrl.core.seeds import ReplySeed
from steadyrl.inference.engine import Engine, Request
from steadyrl.model.chat import Chat, UnusableImage
from steadyrl.model.packing import common_length
from steadyrl.tasks.agents.episode_state import EpisodeState
from steadyrl.tasks.agents.pool import EnvPool
from steadyrl.tasks.agents.worker import ScoreRequest
from steadyrl.tasks.isolation import WorkerFailure


class Conversation(Protocol):
    """The other side of an episode."""

    def opened(self) -> AbstractAsyncContextManager[None]: ...

    def next_prompt(self, turns: Sequence[Turn]) -> Prompt | None:
        """None once the episode is over."""

    async def reply(self, text: str) -> None: ...

    def episode(self, turns: Sequence[Turn]) -> Episode: ...


@dataclass(frozen=True)
class EpisodeRequest:
    conversation: Conversation
    seed: ReplySeed
    sampling: Sampling
    group_id: int | None  # these two as in the engine's Request
    episode_id: int | None


@dataclass(frozen=True)
class EpisodeRunner:
    engine: Engine
    chat: Chat
    shared_prefix: TokenIds  # that the prompts of all tasks are expected to start with

    async def run(self, request: EpisodeRequest) -> Episode:
        conversation = request.conversation
        turns: list[Turn] = []
        async with conversation.opened():
            while prompt := conversation.next_prompt(turns):
                turns.append(await self.engine.generate(self._request(request, prompt, len(turns))))
                await conversation.reply(self.chat.decode(turns[-1].spoken_ids))
            if request.episode_id is not None:
                self.engine.release(request.episode_id)
        return conversation.episode(turns)

    def _request(self, episode: EpisodeRequest, prompt: Prompt, turn: int) -> Request:
        seed = episode.seed if episode.seed.turn is None else replace(episode.seed, turn=turn)
        shared_tokens = common_length(self.shared_prefix, prompt.ids[:-1])
        return Request(prompt, seed, episode.sampling, shared_tokens, episode.group_id, episode.episode_id)


@dataclass
class SingleTurn:
    prompt: Prompt
    text: str = ""

    def opened(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def next_prompt(self, turns: Sequence[Turn]) -> Prompt | None:
        return None if turns else self.prompt

    async def reply(self, text: str) -> None:
        self.text = text

    def episode(self, turns: Sequence[Turn]) -> Episode:
        return Episode(tuple(turns), self.text)


@dataclass
class EnvConversation:
    state: EpisodeState
    chat: Chat
    max_prompt_tokens: int | None
    pool: EnvPool
    free_slots: asyncio.Queue[int]  # of the pool's workers, which episodes take in the order of their tasks
    slot: int = 0

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        self.slot = await self.free_slots.get()
        self.state.begin(await self.pool.call(self.slot, self.state.reset))
        yield
        if self.pool.traits.scores and self.state.ending != "env_failed":
            self.state.finish(await self.pool.call(self.slot, ScoreRequest()))
        self.free_slots.put_nowait(self.slot)

    def next_prompt(self, turns: Sequence[Turn]) -> Prompt | None:
        if self.state.ending:
            return None
        try:
            prompt = render_view(self.chat, self.state, turns)
        except UnusableImage as error:
            self.state.fail(WorkerFailure(f"gave an image that cannot be used: {error.reason}", timed_out=False))
            return None
        if self.max_prompt_tokens is None or len(prompt.ids) <= self.max_prompt_tokens:
            return prompt
        if turns:
            self.state.ending = "context_full"
        else:
            what = f"began with a prompt of {len(prompt.ids)} tokens, over the limit of {self.max_prompt_tokens}"
            self.state.fail(WorkerFailure(what, timed_out=False))
        return None

    async def reply(self, text: str) -> None:
        step = self.state.act(text)
        if step:
            self.state.observe(await self.pool.call(self.slot, step))

    def episode(self, turns: Sequence[Turn]) -> Episode:
        return Episode(tuple(turns), self.state.answer(), play=self.state.play())


def render_view(chat: Chat, state: EpisodeState, turns: Sequence[Turn]) -> Prompt:
    view = state.view()
    messages = [chat.defused(message) for message in view.messages]
    if view.continues:
        return chat.extend(turns[-1], messages, view.images, state.task.place)
    return chat.render_messages(messages, view.images, state.task.place)
