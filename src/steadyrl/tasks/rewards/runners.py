"""Runs a reward function under a deadline: in a process that can be killed, or in the trainer's own."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, Protocol

import cloudpickle
import psutil

from steadyrl.core.errors import InputError, first_line
from steadyrl.core.recipe import RewardSpec
from steadyrl.tasks.rewards.lookup import find_function
from steadyrl.tasks.rewards.records import Call, Failure, Needs, Score
from steadyrl.tasks.rewards.styles import RewardFunction

IMPORT_DEADLINE_SECONDS = 300.0
EXIT_GRACE_SECONDS = 1.0


class Runner(Protocol):
    """Calls come in two halves, so that several rewards can work at once."""

    needs: Needs

    def submit(self, call: Call, timeout_seconds: float) -> None: ...
    def result(self) -> list[Score] | Failure: ...
    def close(self) -> None: ...


def start_runner(spec: RewardSpec, function: Callable[..., Any] | None, answer_column: str) -> Runner:
    """A named function is isolated by default. One handed over from Python is not, since it may share state."""
    if not (function is None if spec.isolate is None else spec.isolate):
        function = function or find_function(spec.function, spec.args)
        return LocalRunner(RewardFunction(function, spec.args, answer_column))
    try:
        source = spec.function if function is None else cloudpickle.dumps(function)
    except Exception as error:
        raise InputError(f"it cannot be sent to another process ({first_line(error)}). Set isolate: false.") from None
    return IsolatedRunner((source, spec.args, answer_column))


def _timed_out(seconds: float) -> Failure:
    return Failure(f"timed out after {seconds:g} s", "Mend it, or raise timeout_seconds for this reward")


class IsolatedRunner:
    def __init__(self, greeting: tuple[Any, ...]) -> None:
        self._greeting = greeting
        self._running = False
        self._busy = False
        self._timeout_seconds = self._due = 0.0
        self.needs = self._start()

    def _start(self) -> Needs:
        self._connection, theirs = Pipe()
        with theirs:
            self._worker = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "steadyrl.tasks.rewards.worker", str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output may be carrying JSON
                process_group=0,  # out of Ctrl-C's reach, and killable with all that it starts
            )
        # The guard's input closes however the trainer ends, kill -9 included, and it then kills the worker's group.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP TERM; read _; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            process_group=self._worker.pid,
        )
        self._running = True
        try:
            self._send(self._greeting, IMPORT_DEADLINE_SECONDS)
            reply = self._receive()
            if isinstance(reply, Needs):
                return reply
            raise InputError(f"importing it {reply.what}.") if isinstance(reply, Failure) else reply
        except BaseException:
            self.close()
            raise

    def submit(self, call: Call, timeout_seconds: float) -> None:
        if self._busy:  # an abandoned call's answer must not be taken for this one's
            self.close()
        if not self._running:
            self._start()
        self._send(call, timeout_seconds)

    def result(self) -> list[Score] | Failure:
        reply: list[Score] | Failure = self._receive()
        return reply

    def _send(self, message: Any, timeout_seconds: float) -> None:
        self._busy, self._timeout_seconds, self._due = True, timeout_seconds, time.monotonic() + timeout_seconds
        with suppress(ConnectionError):  # a dead worker is reported by _receive
            self._connection.send(message)

    def _receive(self) -> Any:
        with suppress(EOFError, OSError):
            # The worker's own children can hold the connection open after its death, so both are watched.
            while not self._connection.poll(0.05) and self._worker.poll() is None:
                if time.monotonic() > self._due:
                    self.close()
                    return _timed_out(self._timeout_seconds)
            if self._connection.poll():
                reply, self._busy = self._connection.recv(), False
                return reply
        self._busy = False
        self.close()
        code = self._worker.returncode
        how = f"exit code {code}" if code >= 0 else signal.strsignal(-code)
        return Failure(f"crashed its process ({how})", "Mend it, or set on_error: skip for this reward")

    def close(self) -> None:
        if not self._running:
            return
        self._running = False
        descendants: list[psutil.Process] = []
        with suppress(psutil.Error):
            descendants = psutil.Process(self._worker.pid).children(recursive=True)
        self._connection.close()
        if not self._busy:
            with suppress(subprocess.TimeoutExpired):  # lets the user's files flush
                self._worker.wait(EXIT_GRACE_SECONDS)
        self._busy = False
        for process in descendants:  # some may have left the group
            with suppress(psutil.Error):
                process.kill()
        self._guard.communicate()
        self._worker.kill()
        self._worker.wait()


class _Deadline(BaseException):
    """Raised inside a reward function, past its own `except Exception`."""


class LocalRunner:
    """Keeps the function on the calling thread, as TRL does: math-verify, for one, works only on the main thread."""

    def __init__(self, function: RewardFunction) -> None:
        self._function = function
        self.needs = function.needs

    def submit(self, call: Call, timeout_seconds: float) -> None:
        self._call, self._timeout_seconds = call, timeout_seconds

    def result(self) -> list[Score] | Failure:
        if threading.current_thread() is not threading.main_thread():
            return self._function(self._call)  # Python delivers signals to the main thread alone
        armed = True

        def expire(*_: Any) -> None:
            if armed:
                raise _Deadline

        # Not SIGALRM, which reward functions use for time-outs of their own.
        previous = signal.signal(signal.SIGVTALRM, expire)
        timer = threading.Timer(self._timeout_seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
        try:
            timer.start()
            return self._function(self._call)
        except _Deadline:
            return _timed_out(self._timeout_seconds)
        finally:
            armed = False
            timer.cancel()
            timer.join()
            signal.signal(signal.SIGVTALRM, previous)

    def close(self) -> None:
        """There is no process to end."""
