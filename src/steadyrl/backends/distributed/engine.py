"""The engines of all ranks as one. Rank 0 sends each request to a rank, which keeps its KV cache."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from steadyrl.backends.distributed.rpc import Rpc
from steadyrl.backends.distributed.worker import Worker
from steadyrl.core.episodes import Prompt
from steadyrl.core.errors import RunError
from steadyrl.inference.engine import Request, StepResult


class DistributedCore:
    def __init__(self, rpc: Rpc, env_workers: int) -> None:
        self._rpc, self._env_workers = rpc, env_workers
        self._running: dict[int, tuple[Prompt, int]] = {}  # each request's prompt and rank
        self._episode_ranks: dict[int, int] = {}
        self._prompt_ranks: dict[Prompt, int] = {}

    @contextmanager
    def sampling(self) -> Iterator[None]:
        shards = self._rpc.worker.shards
        if shards and not shards.is_gathered:
            self._rpc.all(Worker.gather_for_sampling, kind="joint")
        try:
            self._rpc.all(Worker.start_sampling)
            yield
        finally:
            self._running, self._episode_ranks, self._prompt_ranks = {}, {}, {}
            self._rpc.worker.stop_sampling()
            with suppress(RunError):  # a lost rank has been reported, or will be by the next call
                self._rpc.all(Worker.stop_sampling)

    def step(self, added: Mapping[int, Request], released: Sequence[int]) -> StepResult:
        for holder_id in released:
            self._episode_ranks.pop(holder_id, None)
        shares = self._route(added)
        results = self._rpc.each(Worker.sample, [(share, released) for share in shares], "stoppable")
        finished = {
            request_id: replace(turn, prompt=self._running.pop(request_id)[0])
            for result in results
            for request_id, turn in result.finished.items()
        }
        return StepResult(finished, sum(result.recomputed_tokens for result in results))

    def _route(self, added: Mapping[int, Request]) -> list[dict[int, Request]]:
        """An episode stays on its rank. A new one joins its prompt, unless that rank has its share of the episodes."""
        ranks = range(self._rpc.group.size)
        if not added:
            return [{} for _ in ranks]
        busy = list(self._episode_ranks.values()) or [rank for _, rank in self._running.values()]
        loads = [busy.count(rank) for rank in ranks]
        new = sum(request.episode_id not in self._episode_ranks for request in added.values())
        fair_share = math.ceil(max(len(busy) + new, self._env_workers) / len(ranks))
        shares: list[dict[int, Request]] = [{} for _ in ranks]
        for request_id, request in added.items():
            if request.episode_id in self._episode_ranks:
                rank = self._episode_ranks[request.episode_id]
            else:
                rank = self._prompt_ranks.get(request.prompt, -1)
                if rank < 0 or loads[rank] >= fair_share:
                    rank = self._prompt_ranks[request.prompt] = loads.index(min(loads))
                loads[rank] += 1
                if request.episode_id is not None:
                    self._episode_ranks[request.episode_id] = rank
            shares[rank][request_id] = request
            self._running[request_id] = request.prompt, rank
        return shares
