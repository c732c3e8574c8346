"""The sampler that has vLLM servers do the work."""

import threading
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from multiprocessing.pool import ThreadPool
from typing import Any

from steadyrl.core.episodes import Turn
from steadyrl.core.errors import RunError
from steadyrl.core.findings import Finding, Notify
from steadyrl.core.recipe import Recipe, Sampling
from steadyrl.model.card import ModelCard
from steadyrl.model.policy import Policy
from steadyrl.sampling.sampler import Request
from steadyrl.sampling.vllm.messages import Messages
from steadyrl.sampling.vllm.server import Refused, Server, Unavailable, wait_before
from steadyrl.sampling.vllm.weights import OURS, Publisher

REQUESTS_PER_SERVER = 128  # at once; each is a whole group


class VllmSampler:
    def __init__(self, recipe: Recipe, card: ModelCard, stop_ids: Collection[int], notify: Notify) -> None:
        assert recipe.vllm is not None
        self._notify, self._retries = notify, recipe.vllm.retries
        self._messages = Messages(stop_ids, card.images, card.config.get_text_config().vocab_size)
        with ExitStack() as opened:
            urls = dict.fromkeys(recipe.vllm.servers)
            self._servers = [opened.enter_context(closing(Server(url, recipe.vllm))) for url in urls]
            for server in self._servers:
                server.admit(recipe)
            self._weights = opened.enter_context(closing(Publisher(self._servers, recipe.vllm.weights_folder)))
            self.close = opened.pop_all().close
        self._in_hand: Counter[Server] = Counter()
        self._choosing, self._mending = threading.Lock(), threading.Lock()
        self._setbacks: list[str] = []

    def sync(self, policy: Policy) -> None:
        self._weights.publish(policy)

    def sample(self, requests: Sequence[Request], settings: Sampling) -> list[tuple[Turn, ...]]:
        assert self._weights.version, "sync comes first, since a server may hold any weights"
        self._setbacks = []
        # Unlike an executor's threads, a pool's do not keep a run that is stopping from ending.
        with ThreadPool(min(len(requests), REQUESTS_PER_SERVER * len(self._servers))) as pool:
            numbered = pool.imap_unordered(lambda one: (one[0], self._group(one[1], settings)), enumerate(requests))
            groups = [turns for _, turns in sorted(numbered)]
        if self._setbacks:
            message = f"{self._setbacks[0]} Requests made again: {len(self._setbacks)}."
            self._notify(Finding("vllm-retried", "warning", message))
        return groups

    def _group(self, request: Request, settings: Sampling) -> tuple[Turn, ...]:
        failed: Counter[Server] = Counter()
        while True:
            with self._choosing:
                server = min(self._servers, key=lambda server: (failed[server], self._in_hand[server]))
                self._in_hand[server] += 1
            try:
                wait_before(failed[server])
                return self._ask(server, request, settings)
            except Unavailable as error:
                if failed.total() >= self._retries:
                    raise RunError(f"{error} It was tried {self._retries + 1} times (vllm.retries).") from None
                failed[server] += 1
                self._setbacks.append(str(error))
            finally:
                with self._choosing:
                    self._in_hand[server] -= 1

    def _ask(self, server: Server, request: Request, settings: Sampling) -> tuple[Turn, ...]:
        weights = self._weights
        fits = server.max_logprobs < 0 or settings.top_k <= server.max_logprobs  # only an evaluation's may not
        body = self._messages.body(request, settings, lists_choices=fits and settings.temperature > 0)
        body["model"] = weights.version if weights.is_adapter else server.model_name
        try:
            reply = server.ask_once("/inference/v1/generate", body)
        except Refused as error:
            if error.status == 404 and weights.is_adapter:
                self._mend(server)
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
            self._mend(server)
        try:
            return self._messages.turns(request, body["sampling_params"], reply)
        except RunError as error:
            raise type(error)(f"vLLM at {server.url}: {error}") from None

    def _mend(self, server: Server) -> None:
        """After an answer from other weights, which is thrown away. A server that has restarted gets ours again."""
        with self._mending:
            held = server.ask("/weight_info")["weight_version"]
            if held != self._weights.version:
                if held.startswith(OURS):
                    raise RunError(f"vLLM at {server.url} now holds {held}. Give each run its own servers.")
                self._weights.install(server)
        raise Unavailable(f"vLLM at {server.url} had lost this run's weights, as after a restart.")
