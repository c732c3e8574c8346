"""Ranks as torchrun would start them, but forked for speed, and with a store that listens on loopback alone."""

import socket
import sys

import torch.distributed as dist

from tests.support.processes import Command


class Job:
    def __init__(self, size, *arguments, first=None):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        common = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        common |= {"TORCHELASTIC_USE_AGENT_STORE": True, "GLOO_SOCKET_IFNAME": "lo"}
        variables = [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(size)]
        self.ranks = [
            Command(*arguments, environment={key: str(value) for key, value in own.items()}, first=first)
            for own in variables
        ]

    def wait(self, seconds=120):
        return [rank.wait(seconds) for rank in self.ranks]

    @property
    def output(self):
        return "".join(rank.output for rank in self.ranks)


def on_ranks(size, work):
    """Call `work` on every rank."""
    job = Job(size, first=lambda: (work(), sys.exit(0)))
    assert job.wait() == [0] * size, job.output
