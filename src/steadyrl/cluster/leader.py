"""The whole team, as the loop sees it: one sampler and one updater."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby, islice

import psutil
import torch

from steadyrl.cluster.balance import Load, balance
from steadyrl.cluster.orders import Kind, Orders
from steadyrl.cluster.worker import Briefing, Worker
from steadyrl.core.episodes import Turn
from steadyrl.core.recipe import Sampling
from steadyrl.learning.batch import Row
from steadyrl.learning.gradients import RowLogprobs, Sums
from steadyrl.learning.updater import Backward
from steadyrl.model.chains import link
from steadyrl.model.policy import Policy
from steadyrl.sampling.sampler import Request


class Leader:
    def __init__(self, orders: Orders, briefing: Briefing) -> None:
        self._orders, self._ranks = orders, orders.team.size
        self._passes_are: Kind = "joint" if briefing.recipe.memory.shard else "separate"
        self._is_gathered = False
        self._load(briefing)

    def _load(self, briefing: Briefing) -> None:
        """The leader first, so that a download happens once. Then as many at a time as the host's memory takes."""
        waiting, at_once = list(range(self._ranks)), 1
        while waiting:
            wave, waiting = waiting[:at_once], waiting[at_once:]
            self._orders.each(Worker.load, [(briefing,) if r in wave else None for r in range(self._ranks)], "separate")
            model_bytes = sum(weight.nbytes for weight in self._orders.worker.policy.network.model.parameters())
            at_once = max(1, psutil.virtual_memory().available // (2 * model_bytes))

    def sync(self, policy: Policy) -> None:
        """Every rank samples from the weights that it trains."""

    def sample(self, requests: Sequence[Request], settings: Sampling) -> list[tuple[Turn, ...]]:
        if self._orders.worker.shards and not self._is_gathered:
            self._orders.all(Worker.gather_for_sampling, kind="joint")
            self._is_gathered = True
        rows = [(at, seed) for at, request in enumerate(requests) for seed in request.seeds]
        shares = [
            [
                replace(requests[at], seeds=tuple(seed for _, seed in same))
                for at, same in groupby(rows[span.start : span.stop], key=lambda row: row[0])
            ]
            for span in balance([Load(requests[at].prompt, settings.max_new_tokens) for at, _ in rows], self._ranks)
        ]
        answers = self._orders.each(Worker.sample, [(share, settings) for share in shares], "stoppable")
        turns = (turn for answer in answers for turn in answer)
        return [tuple(replace(turn, prompt=one.prompt) for turn in islice(turns, len(one.seeds))) for one in requests]

    def logprobs(self, rows: Sequence[Row], of_reference: bool = False) -> RowLogprobs:
        if not rows:
            return {}
        self._is_gathered = False
        shares = [(share, of_reference) for share in self._shares(rows)]
        return _merged(self._orders.each(Worker.logprobs, shares, self._passes_are))

    def backward(self, rows: Sequence[Row], old: RowLogprobs | None, reference: RowLogprobs | None) -> Backward:
        self._is_gathered = False
        shares = [(share, _of(share, old), _of(share, reference)) for share in self._shares(rows)]
        parts = self._orders.each(Worker.backward, shares, self._passes_are)
        return Backward(Sums.total(part.sums for part in parts), _merged([part.logprobs for part in parts]))

    def gradient_norm(self) -> float:
        return math.hypot(*self._orders.all(Worker.share_of_norm, kind="joint"))

    def apply(self, lr: float, gradient_norm: float) -> None:
        self._orders.all(Worker.apply, lr, gradient_norm)

    def discard(self) -> str | None:
        return next(filter(None, self._orders.all(Worker.discard)), None)

    @contextmanager
    def whole_policy(self, only_trained: bool, dtype: torch.dtype | None = None) -> Iterator[Policy]:
        if not (shards := self._orders.worker.shards):
            yield self._orders.worker.policy
            return
        self._is_gathered = False
        self._orders.all(Worker.gather_on_leader, only_trained, dtype, kind="joint")
        try:
            yield shards.whole
        finally:
            shards.release()

    def _shares(self, rows: Sequence[Row]) -> list[list[Row]]:
        """The turns of a transcript stay together."""
        chains = link([row.turn for row in rows])
        spans = balance([Load(chain.prompt, len(chain.tail) + 1) for chain in chains], self._ranks)
        return [[rows[at] for index in span for at in chains[index].turns] for span in spans]


def _of(rows: Sequence[Row], logprobs: RowLogprobs | None) -> RowLogprobs | None:
    return None if logprobs is None else {row.key: logprobs[row.key] for row in rows}


def _merged(parts: Sequence[RowLogprobs]) -> RowLogprobs:
    return {key: values for part in parts for key, values in part.items()}
