"""An episode is one coroutine: prompt, reply, and in an environment the next prompt. None waits for another."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from steadyrl.core.episodes import Episode, Prompt, TokenIds, Turn
from steadyrl.core.recipe import Sampling
from steadyrl.core.seeds import ReplySeed
from steadyrl.inference.engine import Engine, Request
from steadyrl.model.chat import Chat, UnusableImage
from steadyrl.model.packing import common_length
from steadyrl.rollout.endpoint.session import AgentSession
from steadyrl.rollout.slots import Slots
from steadyrl.rollout.tools import RolloutTools
from steadyrl.tasks.agents.agent_state import AgentEpisodeState
from steadyrl.tasks.agents.episode_state import EpisodeState, TracedCall
from steadyrl.tasks.agents.requests import CheckedObservation, EnvRequest, ScoreRequest
from steadyrl.tasks.agents.tool_state import ToolEpisodeState
from steadyrl.tasks.isolation import WorkerFailure


@dataclass(frozen=True)
class EpisodeRequest:
    start: Prompt | EpisodeState  # a task that is answered in one turn needs no more than its prompt
    seed: ReplySeed
    sampling: Sampling
    group_id: int | None  # as in the engine's Request


@dataclass(frozen=True)
class EpisodeRunner:
    engine: Engine
    tools: RolloutTools
    shared_prefix: TokenIds  # that the prompts of all tasks are expected to start with
    slots: Slots | None  # None where a task is answered in one turn
    holder_ids: Iterator[int]  # for the engine's groups and transcripts

    async def run(self, episode: EpisodeRequest) -> Episode:
        state, replies = episode.start, self.tools.chat.replies
        if isinstance(state, Prompt):
            turn = await self._generate(episode, state, None, episode.sampling, None)
            reply = replies.read(turn, episode.sampling.stop_strings)
            return Episode((turn,), reply.text, message=reply.message)
        assert self.slots is not None
        while True:
            slot = await self.slots.take(state)
            turns = await self._play(episode, state, slot)
            if not await self.slots.give_back(slot, state):
                break
            state.restart()
        result = replace(state.result(), turns=tuple(turns))
        if result.text and type(state) is EpisodeState:
            return replace(result, message=replies.read(turns[-1], episode.sampling.stop_strings).message)
        return result

    async def _play(self, episode: EpisodeRequest, state: EpisodeState, slot: int) -> list[Turn]:
        if isinstance(state, AgentEpisodeState):
            generate = partial(self._generate, episode)
            session = AgentSession(self.tools, state, episode.sampling, generate, self.holder_ids, self.engine.release)
            return await session.run(slot)
        turns: list[Turn] = []
        transcript_id = next(self.holder_ids)
        state.begin(await self._ask(slot, state, state.reset))
        while prompt := self._next_prompt(state, turns, episode.sampling):
            sampling = self._within_budget(episode.sampling, prompt, turns)
            turns.append(await self._generate(episode, prompt, len(turns), sampling, transcript_id))
            step = self._act(state, turns[-1], sampling)
            if step:
                state.observe(await self._ask(slot, state, step))
        self.engine.release(transcript_id)
        if self.tools.env.traits.scores and not state.failure:
            state.finish(await self._ask(slot, state, ScoreRequest()))
        return turns

    async def _generate(
        self, episode: EpisodeRequest, prompt: Prompt, turn: int | None, sampling: Sampling, transcript_id: int | None
    ) -> Turn:
        seed, shared_tokens = replace(episode.seed, turn=turn), common_length(self.shared_prefix, prompt.ids[:-1])
        return await self.engine.generate(
            Request(prompt, seed, sampling, shared_tokens, episode.group_id, transcript_id)
        )

    async def _ask(self, slot: int, state: EpisodeState, request: EnvRequest) -> CheckedObservation | WorkerFailure:
        failure = await self.tools.env.prepare(slot) if request is state.reset else None
        started = time.monotonic()
        reply = failure or await self.tools.env.call(slot, request)
        state.trace.append(TracedCall(request, reply, time.monotonic() - started))
        return reply

    def _act(self, state: EpisodeState, turn: Turn, sampling: Sampling) -> EnvRequest | None:
        if isinstance(state, ToolEpisodeState):
            return state.call(self.tools.tool_calls.read(turn, state.task.tools, sampling.stop_strings))
        # Under a constraint the model cannot close the tag, and its reply is meant as an action all the same.
        is_thinking = turn.prompt.text[-40:].rstrip().endswith("<think>") and sampling.constraint is None
        return state.act(self.tools.chat.replies.read(turn, sampling.stop_strings).text, is_thinking)

    def _next_prompt(self, state: EpisodeState, turns: Sequence[Turn], sampling: Sampling) -> Prompt | None:
        if state.ending:
            return None
        try:
            prompt = render_view(self.tools.chat, state, turns)
        except UnusableImage as error:
            state.fail(WorkerFailure(f"gave an image that cannot be used: {error.reason}", timed_out=False))
            return None
        max_tokens = self.tools.chat.max_prompt_tokens(sampling.max_new_tokens)
        has_budget = self._within_budget(sampling, prompt, turns).max_new_tokens > 0
        if has_budget and (max_tokens is None or len(prompt.ids) <= max_tokens):
            return prompt
        if turns:
            state.ending = "context_full"
        else:
            what = f"began with a prompt of {len(prompt.ids)} tokens, over the limit of {max_tokens}"
            state.fail(WorkerFailure(what, timed_out=False))
        return None

    def _within_budget(self, sampling: Sampling, prompt: Prompt, turns: Sequence[Turn]) -> Sampling:
        """`env.max_episode_tokens` counts the replies, and in a transcript the observations too."""
        budget = self.tools.env.spec.max_episode_tokens
        if budget is None:
            return sampling
        grown = len(prompt.ids) - len(turns[0].prompt.ids) if turns else 0
        used = grown if self.tools.env.style.transcript else sum(len(turn.sampled_ids) for turn in turns)
        return sampling.model_copy(update={"max_new_tokens": min(sampling.max_new_tokens, budget - used)})


def render_view(chat: Chat, state: EpisodeState, turns: Sequence[Turn]) -> Prompt:
    view = state.view()
    messages = [chat.defused(message) for message in view.messages]
    if view.continues:
        return chat.extend(turns[-1], messages, view.images, state.task.place, view.calls)
    return chat.render_messages(messages, view.images, state.task.place, view.tools)
