"""What episodes ask of an engine, and the asynchronous front of the engines that run in steadyrl's own processes."""

import asyncio
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Protocol

from steadyrl.core.concurrency import on_main_thread
from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.recipe import Sampling
from steadyrl.core.seeds import ReplySeed


@dataclass(frozen=True)
class Request:
    """The reply depends on the first three fields alone. The others say what is worth keeping in the KV cache."""

    prompt: Prompt
    seed: ReplySeed
    sampling: Sampling
    shared_tokens: int = 0  # other groups' prompts start with this many of the same tokens
    group_id: int | None = None  # keep the prompt, for episodes of the group that start later
    episode_id: int | None = None  # keep the prompt and the reply, for the episode's next turn


class Engine(Protocol):
    recomputed_tokens: int | None  # in the latest `sampling` block; None if the engine cannot know

    def sampling(self) -> AbstractContextManager[None]:
        """Surrounds the wait for replies. The weights must not change within it, and no KV memory outlives it."""

    async def generate(self, request: Request) -> Turn: ...

    def release(self, holder_id: int) -> None:
        """No further request will have this as its group_id or episode_id."""


@dataclass(frozen=True)
class StepResult:
    finished: Mapping[int, Turn]  # by request id
    recomputed_tokens: int


class EngineCore(Protocol):
    """The blocking part of an engine, on one device or many."""

    def sampling(self) -> AbstractContextManager[None]: ...

    def step(self, added: Mapping[int, Request], released: Sequence[int]) -> StepResult:
        """Take the new requests in, and advance all that run."""


class AsyncEngine:
    """Collects requests while the core makes a step, and hands them over for the next."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._ids = itertools.count()
        self._added: dict[int, Request] = {}
        self._released: list[int] = []
        self._replies: dict[int, asyncio.Future[Turn]] = {}
        self._stepping: asyncio.Task[None] | None = None
        self.recomputed_tokens: int | None = 0

    @contextmanager
    def sampling(self) -> Iterator[None]:
        self.recomputed_tokens = 0
        try:
            with self._core.sampling():
                yield
        finally:
            self._added, self._released, self._replies, self._stepping = {}, [], {}, None

    async def generate(self, request: Request) -> Turn:
        request_id = next(self._ids)
        self._added[request_id] = request
        self._replies[request_id] = asyncio.get_running_loop().create_future()
        if self._stepping is None:
            self._stepping = asyncio.create_task(self._step_until_idle())
        return await self._replies[request_id]

    def release(self, holder_id: int) -> None:
        self._released.append(holder_id)

    async def _step_until_idle(self) -> None:
        while self._replies:
            added, self._added = self._added, {}
            released, self._released = self._released, []
            finished = await on_main_thread(self._step_until_news, added, released)
            for request_id, turn in finished.items():
                reply = self._replies.pop(request_id)
                if not reply.cancelled():
                    reply.set_result(turn)
        self._stepping = None

    def _step_until_news(self, added: Mapping[int, Request], released: Sequence[int]) -> Mapping[int, Turn]:
        """Until a request has finished or come, since waking the episodes' thread after every step would cost time."""
        while True:
            result = self._core.step(added, released)
            self.recomputed_tokens = (self.recomputed_tokens or 0) + result.recomputed_tokens
            if result.finished or self._added or self._released:
                return result.finished
            added, released = {}, ()
