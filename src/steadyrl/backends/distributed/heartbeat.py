"""Notices a rank that has failed or fallen silent, and ends this process if it stays stuck waiting for that rank."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from torch.distributed import Store

from steadyrl.core.text import printable

BEAT_SECONDS = 0.25
SILENCE_SECONDS = 60.0
SUSPICION_SECONDS = 3.0  # the silence that is enough, once a connection has broken
GRACE_SECONDS = 20.0  # for the main thread to notice by itself; torchrun kills after 30
SAVING_SECONDS = 900.0  # more, once it is known not to be stuck
_FAILURE = "failure"


class Heartbeat:
    """It talks through the rendezvous store, which still answers when a collective call hangs."""

    def __init__(self, store: Store, rank: int, size: int, children: Mapping[int, subprocess.Popen[bytes]]) -> None:
        self._store, self._rank, self._size, self._children = store, rank, size, children
        self.name = f"Rank {rank} on {socket.gethostname()}"
        self.failure: str | None = None
        self.is_noticed = False  # by the main thread
        self.unblock: Callable[[], None] = lambda: None  # ends the collective calls that are under way
        self._silence_seconds = SILENCE_SECONDS
        self._failed, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def report(self, cause: str) -> str:
        """Tell every rank. The first cause stands, since later ones are only its consequences."""
        with suppress(RuntimeError):
            cause = self.failure or self._store.compare_set(_FAILURE, "", cause).decode()
        self.failure = self.failure or cause
        self._failed.set()
        return self.failure

    def find_the_missing(self) -> str | None:
        """After a broken connection, which does not say whose it was."""
        self._silence_seconds = min(self._silence_seconds, SUSPICION_SECONDS)
        self._failed.wait(2 * SUSPICION_SECONDS)
        return self.failure

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(2 * BEAT_SECONDS)

    def _watch(self) -> None:
        heard: dict[int, bytes] = {}
        quiet_beats = dict.fromkeys(range(self._size), 0)  # not seconds, so that a suspended job may go on
        while not self._failed.is_set():
            try:
                cause = self._beat(heard, quiet_beats)
            except RuntimeError:
                cause = self.failure = self.failure or f"{self.name} has lost contact with rank 0 or its node."
            if self._stopped.is_set():
                return
            if cause:
                self.report(cause)
            elif self._stopped.wait(BEAT_SECONDS):
                return
        for child in self._children.values():  # a frozen one's connections then break
            child.kill()
        self.unblock()
        if not (self._stopped.wait(GRACE_SECONDS) or (self.is_noticed and self._stopped.wait(SAVING_SECONDS))):
            message = f"error: {self.failure}\nSaved checkpoints are whole. Add --resume to go on."
            with suppress(OSError):
                print(printable(message), file=sys.stderr, flush=True)
            os._exit(1)

    def _beat(self, heard: dict[int, bytes], quiet_beats: dict[int, int]) -> str | None:
        store = self._store
        store.set(f"beat/{self._rank}", f"{time.monotonic()} {self.name}")
        if store.check([_FAILURE]):
            return store.get(_FAILURE).decode()
        for rank, child in self._children.items():
            code = child.poll()
            if code:
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with exit code {code}"
                return f"Rank {rank} {how}." + " The system may have run out of memory." * (code == -signal.SIGKILL)
        watches_all = self._rank == 0 or self._silence_seconds < SILENCE_SECONDS
        for rank in range(self._size if watches_all else 1):
            if rank in heard or store.check([f"beat/{rank}"]):
                beat = store.get(f"beat/{rank}")
                quiet_beats[rank], heard[rank] = (quiet_beats[rank] + 1) * (beat == heard.get(rank)), beat
                if quiet_beats[rank] * BEAT_SECONDS >= self._silence_seconds:
                    name = beat.decode().partition(" ")[2]
                    return f"{name} has stopped answering: it was killed, is frozen, or is cut off."
        return None
