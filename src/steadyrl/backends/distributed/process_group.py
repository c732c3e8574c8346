"""The ranks of a job, and the collective calls among them. FSDP2 and sharded checkpoints make their own."""

import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from steadyrl.backends.distributed.heartbeat import BEAT_SECONDS, Heartbeat
from steadyrl.core.errors import RunError, SteadyError, first_line
from steadyrl.core.text import without_secrets

BUCKET_VALUES = 2**25
# A rank may wait for as long as the leader's rewards take. It is the heartbeat that finds a dead one.
_RPC_TIMEOUT = timedelta(days=7)
_COLLECTIVE_TIMEOUT = timedelta(hours=2)  # ranks that are alive and disagree on a collective call would wait for ever


class ProcessGroup:
    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, heartbeat: Heartbeat) -> None:
        self.rank, self.size, self.device, self.heartbeat = rank, size, device, heartbeat
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        self._last_call: Future[Any] | None = None
        with self.together():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_COLLECTIVE_TIMEOUT)
            self._rpc = dist.new_group(backend="gloo", timeout=_RPC_TIMEOUT)
            self.mesh = init_device_mesh(device.type, (size,))  # now, since it may be a collective call itself
            self.all_reduce([torch.zeros(1, device=device)])  # or NCCL would take its memory when there is least of it
        if device.type == "cuda":
            heartbeat.unblock = dist.distributed_c10d._abort_process_group

    def leave(self) -> None:
        if self.heartbeat.failure and self.device.type == "cuda":  # the heartbeat has aborted the group
            return
        if self._last_call is None or wait([self._last_call], 4 * BEAT_SECONDS).done:  # or this would wait for it too
            dist.destroy_process_group()

    def _unless_failed(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """gloo waits for a frozen rank without end, so it does that on a thread, which can be left behind."""
        call = self._last_call = Future()

        def run() -> None:
            try:
                call.set_result(collective(*args, **kwargs))
            except Exception as error:
                call.set_exception(error)

        threading.Thread(target=run, name="steadyrl-collective", daemon=True).start()
        while not wait([call], BEAT_SECONDS).done:
            if self.heartbeat.failure:
                raise RunError(self.heartbeat.failure)
        call.result()

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work with collective calls. A rank that fails in it leaves the others waiting, so the group is lost."""
        try:
            if self.heartbeat.failure:
                raise RunError(self.heartbeat.failure)
            yield
        except Exception as error:
            self.heartbeat.is_noticed = True
            is_link_failure = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
            cause = (is_link_failure and self.heartbeat.find_the_missing()) or self.blame(error)
            raise RunError(self.heartbeat.report(cause)) from error

    def blame(self, error: BaseException) -> str:
        what = str(error)
        if not isinstance(error, SteadyError):  # its traceback stays on this rank, so say where it was raised
            place = "".join(f" ({at.filename}:{at.lineno})" for at in traceback.extract_tb(error.__traceback__)[-1:])
            what = f"{type(error).__name__}: {first_line(error)}{place}"
        return without_secrets(f"{self.heartbeat.name} failed: {what}")

    def scatter(self, one_for_each: list[Any] | None = None) -> Any:
        """From the leader."""
        mine = [None]
        self._unless_failed(dist.scatter_object_list, mine, one_for_each, src=0, group=self._rpc)
        return mine[0]

    def gather(self, value: Any) -> list[Any]:
        """To the leader."""
        values = [None] * self.size if self.rank == 0 else None
        self._unless_failed(dist.gather_object, value, values, dst=0, group=self._rpc)
        return values or []

    def largest(self, count: int) -> int:
        value = torch.tensor(count)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return int(value)

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        """In place. Small ones travel together."""
        for bucket in _buckets(tensors):
            flat = torch.cat([tensor.flatten() for tensor in bucket]) if len(bucket) > 1 else bucket[0]
            if flat.is_cpu:
                self._unless_failed(dist.all_reduce, flat)
            else:
                dist.all_reduce(flat)
            for tensor, total in zip(bucket, flat.flatten().split([one.numel() for one in bucket]), strict=True):
                tensor.copy_(total.view_as(tensor))

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            dist.broadcast(tensor.detach(), src=0)

    def whole(self, shard: Tensor) -> Tensor:
        assert isinstance(shard, DTensor)
        return shard.full_tensor()

    def spread(self, whole: Tensor | None, shard: Tensor) -> None:
        """Fill each rank's shard from the leader's whole tensor."""
        assert isinstance(shard, DTensor)
        source = torch.empty(shard.shape, dtype=shard.dtype, device=self.device) if whole is None else whole
        shard.copy_(distribute_tensor(source.to(self.device, shard.dtype), self.mesh, shard.placements))


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    values = 0
    for tensor in tensors:
        if bucket and values + tensor.numel() > BUCKET_VALUES:
            yield bucket
            bucket, values = [], 0
        bucket.append(tensor)
        values += tensor.numel()
    yield from filter(None, [bucket])
