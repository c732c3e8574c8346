"""Gets each version of the weights to the servers, through a folder that they can read, and confirms it."""

import shutil
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
from safetensors import SafetensorError

from steadyrl.core.errors import InputError, RunError, first_line
from steadyrl.inference.vllm.server import Server, wait_before
from steadyrl.model.policy import Policy
from steadyrl.model.weights import save_weights

OURS = "steadyrl-"
_REPLACED = f"{OURS}model-"  # the label of a server that no longer holds the weights that it started with


class Publisher:
    def __init__(self, servers: Sequence[Server], parent_folder: str | None) -> None:
        self._servers, self._run, self._count = servers, uuid.uuid4().hex[:8], 0
        try:
            if parent_folder:
                Path(parent_folder).mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix="steadyrl-weights-", dir=parent_folder))
            self._folder.chmod(0o755 if parent_folder else 0o700)  # a server elsewhere may run as another user
        except OSError as error:
            raise InputError(f"Cannot write to {parent_folder}: {error.strerror}. Set vllm.weights_folder.") from None
        self.version = ""  # the label of the servers' weights, and the name of their folder and of an adapter
        self.is_adapter = False
        self._fingerprint = 0
        # Of the servers that have yet to show that a reload changes their weights.
        self._checksums: dict[Server, object] = dict.fromkeys(server for server in servers if not server.is_quantised)

    def publish(self, policy: Policy) -> None:
        """Each version has a folder and a name of its own, since vLLM's caches know an adapter by those."""
        previous, self.is_adapter, self._count = self.version, policy.adapter is not None, self._count + 1
        self.version = f"{OURS + 'adapter-' if self.is_adapter else _REPLACED}{self._run}-{self._count}"
        fingerprint = self._write(policy)
        with ThreadPool(len(self._servers)) as pool:
            pool.map(self.install, self._servers)
            if not self.is_adapter:
                pool.map(lambda server: self._prove(server, fingerprint != self._fingerprint), list(self._checksums))
        self._fingerprint = fingerprint
        self._withdraw(previous)

    def install(self, server: Server) -> None:
        if self.is_adapter and server.ask("/weight_info")["weight_version"].startswith(_REPLACED):
            raise RunError(f"vLLM at {server.url} holds another run's weights, not the adapter's base. Restart it.")
        server.ask("/pause?mode=abort", {})  # or a request under way would go on with parts of both versions
        try:
            self._load(server)
            _reset_prefix_cache(server)
            server.ask("/update_weight_version", {"new_version": self.version})
        except BaseException:
            with suppress(RunError):
                server.ask_once("/resume", {})
            raise
        server.ask("/resume", {})
        held = server.ask("/weight_info")["weight_version"]
        if held != self.version:
            raise RunError(f"vLLM at {server.url} holds {held!r}, not {self.version}. Give each run its own servers.")

    def _load(self, server: Server) -> None:
        path, advice = str(self._folder / self.version), "If it cannot see that folder, set vllm.weights_folder."
        try:
            if self.is_adapter:
                server.ask(
                    "/v1/load_lora_adapter", {"lora_name": self.version, "lora_path": path, "load_inplace": True}
                )
            else:
                # Labelled first too, so that a reload which fails halfway leaves no label that could be trusted.
                server.ask("/update_weight_version", {"new_version": f"{_REPLACED}loading"})
                server.ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
        except RunError as error:
            raise RunError(f"{error}\nIt was to load {path}. {advice}") from None

    def close(self) -> None:
        self._withdraw(self.version)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _write(self, policy: Policy) -> int:
        """Returns a number that changes with the weights as bfloat16 has them."""
        folder = self._folder / self.version
        dtype = None if self.is_adapter else policy.network.compute_dtype
        weights = {name: weight.detach().to(dtype=dtype).cpu() for name, weight in policy.trainable().items()}
        try:
            with policy.with_weights(weights):
                save_weights(policy, folder)
            for path in (folder, *folder.rglob("*")):  # safetensors writes for its owner alone; the parent guards these
                path.chmod(0o755 if path.is_dir() else 0o644)
        except (OSError, SafetensorError) as error:
            raise RunError(f"Cannot write to {self._folder}: {first_line(error)}. Set vllm.weights_folder.") from None
        rounded = (weight.bfloat16().view(torch.int16) for weight in weights.values() if self._checksums)
        return hash(tuple(int(bits.sum()) for bits in rounded))

    def _prove(self, server: Server, should_differ: bool) -> None:
        """A label says only what was asked for. Checksums take long, so they stop once they have changed with it."""
        before, now = self._checksums[server], server.ask("/weight_checker", {"action": "checksum"})["checksums"]
        if before == now and should_differ:
            raise RunError(f"vLLM at {server.url} said that it had loaded new weights, but they have not changed.")
        self._checksums[server] = now
        if before not in (None, now):
            del self._checksums[server]

    def _withdraw(self, version: str) -> None:
        if not version:
            return
        for server in self._servers if self.is_adapter else ():
            with suppress(RunError):  # one that is left behind only takes room
                server.ask_once("/v1/unload_lora_adapter", {"lora_name": version})
        shutil.rmtree(self._folder / version, ignore_errors=True)


def _reset_prefix_cache(server: Server) -> None:
    """It fails while any request still holds a block."""
    for attempt in range(server.retries + 1):
        wait_before(attempt)
        if server.ask("/reset_prefix_cache", {})["success"]:
            return
    raise RunError(f"vLLM at {server.url} cannot reset its prefix cache, since it is busy. Stop its other clients.")
