"""Runs an environment on a thread of its own, for one that must share state with its caller."""

import queue
import threading
import time
from contextlib import suppress
from typing import Any

from steadyrl.tasks.agents.worker import serve
from steadyrl.tasks.isolation import timed_out

_HANG_UP = object()


class _Line:
    def __init__(self) -> None:
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def send(self, obj: Any) -> None:
        self.replies.put(obj)

    def recv(self) -> Any:
        if (request := self.requests.get()) is _HANG_UP:
            raise EOFError
        return request


class Threaded:
    """Used like an Isolated. A thread cannot be killed, so one that hangs is left behind."""

    def __init__(self) -> None:
        self._line, self.ready = _Line(), True
        self._timeout_seconds = self._due = 0.0
        self._thread = threading.Thread(target=self._serve, name="steadyrl-env", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with suppress(EOFError):
            serve(self._line)

    def send(self, message: Any, timeout_seconds: float) -> None:
        self.ready, self._timeout_seconds, self._due = False, timeout_seconds, time.monotonic() + timeout_seconds
        self._line.requests.put(message)

    def receive(self) -> Any:
        try:
            reply = self._line.replies.get(timeout=max(0.0, self._due - time.monotonic()))
        except queue.Empty:
            return timed_out(self._timeout_seconds)
        self.ready = True
        return reply

    def hang_up(self) -> None:
        self._line.requests.put(_HANG_UP)

    def close(self, grace_seconds: float) -> None:
        self.hang_up()
        if self.ready:
            self._thread.join(grace_seconds)
        self.ready = False
