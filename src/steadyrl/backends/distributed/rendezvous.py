"""Forms the group: from the processes that torchrun started, or by starting them on this machine."""

import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from steadyrl.backends.distributed.heartbeat import SILENCE_SECONDS, Heartbeat
from steadyrl.backends.distributed.process_group import ProcessGroup
from steadyrl.core.errors import InputError, RunError, first_line
from steadyrl.core.launcher import Launched, launched
from steadyrl.core.recipe import Model
from steadyrl.model.cpu.host import respect_core_limit
from steadyrl.model.precision import choose_device

FOLLOWER_COMMAND = [sys.executable, "-P", "-m", "steadyrl.backends.distributed.follower"]
EXIT_SECONDS = 10.0
_LOOPBACK = "127.0.0.1"
_TIMEOUT = timedelta(seconds=SILENCE_SECONDS)
_groups_formed = itertools.count()  # torchrun's store outlives each, so each needs keys of its own


def device_kind(spec: Model, local_ranks: int) -> str:
    device = choose_device(spec)
    if device.index is not None or device.type == "mps":
        raise InputError(f"model.device is {device}, which is one device. For several, set it to cuda or cpu.")
    found = torch.cuda.device_count()
    if device.type == "cuda" and local_ranks > found:
        raise InputError(f"{local_ranks} devices are asked for, and torch finds {found}. Lower --devices.")
    if dist.is_initialized():
        raise InputError("torch.distributed is already set up. Remove that call: steadyrl makes its own group.")
    return device.type


def join_ranks(size: int, spec: Model) -> AbstractContextManager[ProcessGroup]:
    place = launched()
    return _join_launched(place, spec) if place else _start_ranks(size, spec)


@contextmanager
def _join_launched(place: Launched, spec: Model) -> Iterator[ProcessGroup]:
    kind = device_kind(spec, place.local_size)
    try:
        store, _, _ = next(dist.rendezvous("env://"))
    except (RuntimeError, ValueError) as error:
        raise RunError(f"The ranks cannot meet: {first_line(error)}. Check MASTER_ADDR and MASTER_PORT.") from None
    prefix = f"steadyrl/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_groups_formed)}"
    with _joined(dist.PrefixStore(prefix, store), place, kind, {}) as group:
        yield group


@contextmanager
def _start_ranks(size: int, spec: Model) -> Iterator[ProcessGroup]:
    """This process leads, so its rewards and rows need not be sent anywhere. Everything listens on loopback alone."""
    respect_core_limit()
    kind, threads = device_kind(spec, size), torch.get_num_threads()
    with ExitStack() as started:
        listener = socket.create_server((_LOOPBACK, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        interface = "lo" if sys.platform == "linux" else "lo0"
        for name in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys():
            os.environ[name] = interface
            started.callback(os.environ.pop, name)
        own_threads = max(1, threads // size)
        torch.set_num_threads(own_threads)
        started.callback(torch.set_num_threads, threads)
        children: dict[int, subprocess.Popen[bytes]] = {}
        started.callback(_kill, children)
        for rank in range(1, size):
            children[rank] = _start_follower([str(port), str(rank), str(size), kind], own_threads)
        yield started.enter_context(_joined(store, Launched(0, size, 0, size), kind, children))


@contextmanager
def join_starter(port: int, rank: int, size: int, kind: str) -> Iterator[ProcessGroup]:
    store = dist.TCPStore(_LOOPBACK, port, timeout=_TIMEOUT)
    with _joined(store, Launched(rank, size, rank, size), kind, {}) as group:
        yield group


def _start_follower(arguments: list[str], threads: int) -> subprocess.Popen[bytes]:
    paths = os.pathsep.join(str(entry) for entry in sys.path if entry)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # inherited, until it is ready for Ctrl-C
    try:
        environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": str(threads)}
        return subprocess.Popen([*FOLLOWER_COMMAND, *arguments], env=environment, stdin=subprocess.DEVNULL, stdout=2)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _kill(children: Mapping[int, subprocess.Popen[bytes]]) -> None:
    """They hold nothing that is not saved, so they need no time to leave."""
    for child in children.values():
        child.kill()
    for child in children.values():
        with suppress(subprocess.TimeoutExpired):
            child.wait(EXIT_SECONDS)


@contextmanager
def _joined(
    store: dist.Store, place: Launched, kind: str, children: Mapping[int, subprocess.Popen[bytes]]
) -> Iterator[ProcessGroup]:
    device = torch.device(kind, place.local_rank) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    own_connection = store.clone()  # type: ignore[attr-defined]
    own_connection.set_timeout(_TIMEOUT)
    with ExitStack() as joined:
        heartbeat = Heartbeat(own_connection, place.rank, place.size, children)
        joined.callback(heartbeat.stop)
        group = ProcessGroup(store, place.rank, place.size, device, heartbeat)
        joined.callback(group.leave)
        yield group
