"""All ranks as the loop sees them: one engine and one learner."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from steadyrl.backends.backend import Backend
from steadyrl.backends.config import BackendConfig
from steadyrl.backends.distributed.balance import balance
from steadyrl.backends.distributed.engine import DistributedCore
from steadyrl.backends.distributed.rpc import CallKind, Rpc
from steadyrl.backends.distributed.worker import Worker, WorkerConfig
from steadyrl.backends.local import OPTIMIZER_FOLDER, LocalBackend
from steadyrl.core.container import memory_bytes
from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Recipe
from steadyrl.inference.engine import AsyncEngine
from steadyrl.learning.micro_batches import Backward, Logprobs, LossSums
from steadyrl.learning.samples import Sample
from steadyrl.model.policy import Policy
from steadyrl.model.weights import restore_weights


class DistributedBackend(LocalBackend):
    """Rank 0's own part is a local backend's."""

    def __init__(self, config: BackendConfig, rpc: Rpc) -> None:
        self._rpc = rpc
        constraint = config.grammar.constraint if config.grammar else None
        info, teacher = config.info, config.teacher_info
        _load(
            rpc,
            WorkerConfig(
                config.recipe,
                info.images is not None,
                config.chat.stop_ids,
                constraint,
                info.tokenizer,
                teacher is not None and teacher.images is not None,
            ),
        )
        engine = config.vllm or AsyncEngine(DistributedCore(rpc, config.plan.env_workers))
        Backend.__init__(self, config, rpc.worker.policy, engine, DistributedTeacher(rpc) if teacher else None)
        self._shards, self._own_updater = rpc.worker.shards, rpc.worker.updater
        self.updater = DistributedUpdater(rpc)
        if self._shards and not config.vllm:  # with vLLM the whole model need not fit, and each sync is proved anyway
            rpc.all(Worker.gather_for_sampling, kind="joint")
            rpc.all(Worker.check_gathered)
            rpc.all(Worker.release)

    @property
    def can_save(self) -> bool:
        return not (self._shards and self._rpc.group.heartbeat.failure)

    def check_folder(self, path: Path) -> None:
        seen = self._rpc.all(Worker.sees, path) if self._shards else []
        if not all(seen):
            raise InputError(
                f"Rank {seen.index(False)} cannot see {path}, and each rank saves its own shards there. "
                "Set run.output to a folder that all nodes share."
            )

    @contextmanager
    def whole_policy(self, only_trained: bool, dtype: torch.dtype | None = None) -> Iterator[Policy]:
        if not self._shards:
            yield self.policy
            return
        self._rpc.all(Worker.gather_on_leader, only_trained, dtype, kind="joint")
        try:
            yield self._shards.whole
        finally:
            self._shards.release()

    def restore_weights(self, checkpoint: Path) -> None:
        with self.whole_policy(self.policy.saves_only_trained) as policy:
            restore_weights(policy, checkpoint, self.config.recipe.model.trust_remote_code)
            self._rpc.all(Worker.take_leaders_weights, kind="joint")

    def save_optimizer(self, checkpoint: Path) -> None:
        if self._shards:
            self._rpc.all(Worker.save_optimizer_state, checkpoint / OPTIMIZER_FOLDER, kind="joint")
        else:
            super().save_optimizer(checkpoint)

    def restore_optimizer(self, checkpoint: Path) -> None:
        if self._shards:
            self._rpc.all(Worker.load_optimizer_state, checkpoint / OPTIMIZER_FOLDER, kind="joint")
        else:
            super().restore_optimizer(checkpoint)
            self._rpc.all(Worker.take_leaders_optimizer_state, kind="joint")


def _load(rpc: Rpc, config: WorkerConfig) -> None:
    """The leader first, so that a download happens once. Then as many at a time as the host's memory takes."""
    ranks = range(rpc.group.size)
    waiting, at_once = list(ranks), 1
    while waiting:
        loading, waiting = waiting[:at_once], waiting[at_once:]
        rpc.each(Worker.load, [(config,) if rank in loading else None for rank in ranks], "separate")
        model_bytes = sum(weight.nbytes for weight in rpc.worker.policy.network.model.parameters())
        at_once = max(1, min(psutil.virtual_memory().available, memory_bytes() // 2) // (2 * model_bytes))


class DistributedTeacher:
    """Each rank holds all of it, so none waits for another."""

    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc

    def logprobs(self, samples: Sequence[Sample]) -> Logprobs:
        shares = [(share,) for share in _shares(samples, self._rpc)]
        return _merged(self._rpc.each(Worker.teacher_logprobs, shares, "separate"))


class DistributedUpdater:
    def __init__(self, rpc: Rpc) -> None:
        self._rpc = rpc
        self._pass_kind: CallKind = "joint" if rpc.worker.shards else "separate"

    def start_phase(self, recipe: Recipe) -> None:
        self._rpc.all(Worker.start_phase, recipe)

    def logprobs(self, samples: Sequence[Sample], of_reference: bool = False) -> Logprobs:
        shares = [(share, of_reference) for share in _shares(samples, self._rpc)]
        return _merged(self._rpc.each(Worker.logprobs, shares, self._pass_kind)) if samples else {}

    def reference_logprobs(self, samples: Sequence[Sample]) -> Logprobs:
        return self.logprobs(samples, of_reference=True)

    def backward(
        self, samples: Sequence[Sample], old: Logprobs | None, reference: Logprobs | None, scale: float
    ) -> Backward:
        shares = [(share, _of(share, old), _of(share, reference), scale) for share in _shares(samples, self._rpc)]
        parts = self._rpc.each(Worker.backward, shares, self._pass_kind)
        return Backward(LossSums.total(part.sums for part in parts), _merged([part.logprobs for part in parts]))

    def gradient_norm(self) -> float:
        return math.hypot(*self._rpc.all(Worker.share_of_norm, kind="joint"))

    def apply(self, lr: float, gradient_norm: float) -> None:
        self._rpc.all(Worker.apply, lr, gradient_norm)

    def discard(self) -> str | None:
        return next(filter(None, self._rpc.all(Worker.discard)), None)


def _shares(samples: Sequence[Sample], rpc: Rpc) -> list[Sequence[Sample]]:
    spans = balance([sample.sequence for sample in samples], rpc.group.size)
    return [samples[span.start : span.stop] for span in spans]


def _of(samples: Sequence[Sample], logprobs: Logprobs | None) -> Logprobs | None:
    return None if logprobs is None else {sample.key: logprobs[sample.key] for sample in samples}


def _merged(parts: Sequence[Logprobs]) -> Logprobs:
    return {key: values for part in parts for key, values in part.items()}
