"""The engine that has vLLM servers do the work."""

import asyncio
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from steadyrl.core.concurrency import on_new_thread
from steadyrl.core.episodes import Turn
from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Recipe
from steadyrl.inference.engine import Request
from steadyrl.inference.vllm.messages import Messages, vllm_seed
from steadyrl.inference.vllm.server import Refused, Server, Unavailable, wait_before
from steadyrl.inference.vllm.weights import OURS, Publisher
from steadyrl.model.chat import Chat
from steadyrl.model.info import ModelInfo
from steadyrl.model.policy import Policy

CALLS_PER_SERVER = 128  # at once; a call may hold a whole group


@dataclass
class _Siblings:
    """Requests that differ only by consecutive seeds, and so can go to a server as one call."""

    first: Request
    count: int = 1
    turns: asyncio.Task[tuple[Turn, ...]] = field(init=False)

    def is_followed_by(self, request: Request) -> bool:
        first = self.first
        is_alike = (request.prompt, request.sampling) == (first.prompt, first.sampling)
        # vLLM refuses several replies to a greedy request.
        return is_alike and first.sampling.temperature > 0 and vllm_seed(request) == vllm_seed(first) + self.count


class VllmEngine:
    recomputed_tokens: int | None = None

    def __init__(self, recipe: Recipe, info: ModelInfo, chat: Chat, notify: Notify) -> None:
        assert recipe.vllm is not None
        self._notify, self._retries = notify, recipe.vllm.retries
        self._messages = Messages(info, chat)
        with ExitStack() as opened:
            urls = dict.fromkeys(recipe.vllm.servers)
            self._servers = [opened.enter_context(closing(Server(url, recipe.vllm))) for url in urls]
            for server in self._servers:
                server.admit(recipe)
            self._weights = opened.enter_context(closing(Publisher(self._servers, recipe.vllm.weights_folder)))
            self.close = opened.pop_all().close
        self._in_flight: Counter[Server] = Counter()
        self._choosing, self._restoring = threading.Lock(), threading.Lock()
        self._retried: list[str] = []
        self._unsent: _Siblings | None = None
        self._free_calls: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}  # only the latest loop's

    def publish(self, policy: Policy) -> None:
        """Sample from these weights from now on."""
        self._weights.publish(policy)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        yield
        retried, self._retried = self._retried, []
        if retried:
            self._notify(Finding("vllm-retried", "warning", f"{retried[0]} Requests made again: {len(retried)}."))

    async def generate(self, request: Request) -> Turn:
        assert self._weights.version, "publish comes first, since a server may hold any weights"
        loop = asyncio.get_running_loop()
        if loop not in self._free_calls:
            self._free_calls, self._unsent = {loop: asyncio.Semaphore(CALLS_PER_SERVER * len(self._servers))}, None
        siblings = self._unsent
        if siblings and siblings.is_followed_by(request):
            siblings.count += 1
        else:
            siblings = self._unsent = _Siblings(request)
            siblings.turns = asyncio.create_task(self._send(siblings, self._free_calls[loop]))
        index = siblings.count - 1
        return (await siblings.turns)[index]

    def release(self, holder_id: int) -> None:
        """A server's own prefix cache decides what it keeps."""

    async def _send(self, siblings: _Siblings, free_calls: asyncio.Semaphore) -> tuple[Turn, ...]:
        async with free_calls:
            if self._unsent is siblings:
                self._unsent = None
            return await on_new_thread(self._call_with_retries, siblings.first, siblings.count)

    def _call_with_retries(self, request: Request, replies: int) -> tuple[Turn, ...]:
        failed: Counter[Server] = Counter()
        while True:
            with self._choosing:
                server = min(self._servers, key=lambda server: (failed[server], self._in_flight[server]))
                self._in_flight[server] += 1
            try:
                wait_before(failed[server])
                return self._ask(server, request, replies)
            except Unavailable as error:
                if failed.total() >= self._retries:
                    raise RunError(f"{error} It was tried {self._retries + 1} times (vllm.retries).") from None
                failed[server] += 1
                self._retried.append(str(error))
            finally:
                with self._choosing:
                    self._in_flight[server] -= 1

    def _ask(self, server: Server, request: Request, replies: int) -> tuple[Turn, ...]:
        weights, settings = self._weights, request.sampling
        fits = server.max_logprobs < 0 or settings.top_k <= server.max_logprobs  # only an evaluation's may not
        body = self._messages.body(request, replies, lists_choices=fits and settings.temperature > 0)
        body["model"] = weights.version if weights.is_adapter else server.model_name
        try:
            reply = server.ask_once("/inference/v1/generate", body)
        except Refused as error:
            if error.status == 404 and weights.is_adapter:
                self._restore_weights(server)
            raise
        try:
            return self._read(server, request, body, reply)
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(f"vLLM at {server.url} did not answer as vLLM 0.35 does: {error!r}.") from None

    def _read(self, server: Server, request: Request, body: dict[str, Any], reply: Any) -> tuple[Turn, ...]:
        choices = reply["choices"]
        if any(choice["finish_reason"] not in ("stop", "length") for choice in choices):
            raise Unavailable(f"vLLM at {server.url} gave up on a request.")
        if {span["version"] for choice in choices for span in choice["weight_versions"]} != {self._weights.version}:
            self._restore_weights(server)
        try:
            return self._messages.turns(request, body["sampling_params"], reply)
        except RunError as error:
            raise type(error)(f"vLLM at {server.url}: {error}") from None

    def _restore_weights(self, server: Server) -> None:
        """After an answer from other weights, which is thrown away. A server that has restarted gets ours again."""
        with self._restoring:
            held = server.ask("/weight_info")["weight_version"]
            if held != self._weights.version:
                if held.startswith(OURS):
                    raise RunError(f"vLLM at {server.url} now holds {held}. Give each run its own servers.")
                self._weights.install(server)
        raise Unavailable(f"vLLM at {server.url} had lost this run's weights, as after a restart.")
