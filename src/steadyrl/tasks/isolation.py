"""A process that runs a user's code under a deadline, and that takes all of its children with it when it ends."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any

IMPORT_DEADLINE_SECONDS = 300.0
EXIT_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class WorkerFailure:
    """In place of a reply. `what` completes a sentence whose subject is the user's code."""

    what: str
    timed_out: bool


def timed_out(seconds: float) -> WorkerFailure:
    return WorkerFailure(f"timed out after {seconds:g} s", True)


class Isolated:
    """Messages go to `serve(connection)` in `module`. A call comes in two halves, so that many can work at once."""

    def __init__(self, module: str) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            arguments = ["steadyrl.tasks.supervisor", module, str(theirs.fileno()), str(os.getpid())]
            self._supervisor = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", *arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(str(entry) for entry in sys.path if entry)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=2,  # standard output may be carrying JSON
                start_new_session=True,  # out of Ctrl-C's reach, so that a step can finish
            )
        self._running, self._busy = True, False
        self._timeout_seconds = self._due = 0.0
        self._closing = threading.Lock()  # an abandoned call may end, on its own thread, while the run does

    @property
    def ready(self) -> bool:
        """False too after an abandoned call, whose answer must not be taken for the next one's."""
        return self._running and not self._busy

    @property
    def exit_code(self) -> int | None:
        """None while the process lives."""
        return self._supervisor.poll()

    def send(self, message: Any, timeout_seconds: float) -> None:
        self._busy, self._timeout_seconds, self._due = True, timeout_seconds, time.monotonic() + timeout_seconds
        with suppress(ConnectionError):  # a dead worker is reported by receive
            self._connection.send(message)

    def receive(self) -> Any:
        """The reply, or WorkerFailure, after which the process is gone."""
        with suppress(EOFError, OSError):
            if not self._connection.poll(max(0.0, self._due - time.monotonic())):
                self.close()
                return timed_out(self._timeout_seconds)
            reply, self._busy = self._connection.recv(), False
            return reply
        self._busy = False
        self.close()
        code = self._supervisor.returncode
        how = signal.strsignal(code - 128) if code - 128 in signal.valid_signals() else f"exit code {code}"
        return WorkerFailure(f"crashed its process ({how})", False)

    def hang_up(self) -> None:
        """Let the worker start to leave, so that many can be closed in the time of one."""
        self._connection.close()

    def close(self, grace_seconds: float = EXIT_GRACE_SECONDS) -> None:
        with self._closing:
            if not self._running:
                return
            self.hang_up()
            if not self._busy:
                with suppress(subprocess.TimeoutExpired):  # lets the user's files flush
                    self._supervisor.wait(grace_seconds)
            self._running = self._busy = False
            self._supervisor.communicate(b"stop")
