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

from steadyrl.core.errors import InputError, first_line
from steadyrl.core.recipe import RewardSpec
from steadyrl.tasks.rewards.lookup import find_function
from steadyrl.tasks.rewards.records import Call, Failure, Needs, Score
from steadyrl.tasks.rewards.styles import RewardFunction

IMPORT_DEADLINE_SECONDS = 300.0
EXIT_GRACE_SECONDS = 1.0
_REPEAT_SECONDS = 0.2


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
            module = "steadyrl.tasks.rewards.worker"
            self._supervisor = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", module, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(str(entry) for entry in sys.path if entry)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=2,  # standard output may be carrying JSON
                start_new_session=True,  # out of Ctrl-C's reach, so that a step can finish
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
            if not self._connection.poll(max(0.0, self._due - time.monotonic())):
                self.close()
                return _timed_out(self._timeout_seconds)
            reply, self._busy = self._connection.recv(), False
            return reply
        self._busy = False
        self.close()
        code = self._supervisor.returncode
        how = signal.strsignal(code - 128) if code - 128 in signal.valid_signals() else f"exit code {code}"
        return Failure(f"crashed its process ({how})", "Mend it, or set on_error: skip for this reward")

    def close(self) -> None:
        if not self._running:
            return
        self._connection.close()
        if not self._busy:
            with suppress(subprocess.TimeoutExpired):  # lets the user's files flush
                self._supervisor.wait(EXIT_GRACE_SECONDS)
        self._running = self._busy = False
        self._supervisor.communicate(b"stop")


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
        thread_id, done, expired = threading.get_ident(), threading.Event(), threading.Event()

        def watch() -> None:
            # Again and again, since a bare `except:` swallows the first. Not SIGALRM, which rewards use themselves.
            while not done.wait(_REPEAT_SECONDS if expired.is_set() else self._timeout_seconds):
                expired.set()
                signal.pthread_kill(thread_id, signal.SIGVTALRM)

        def interrupt(*_: Any) -> None:
            if not done.is_set():
                raise _Deadline

        previous, watcher = signal.signal(signal.SIGVTALRM, interrupt), threading.Thread(target=watch)
        result: list[Score] | Failure = []
        watcher.start()
        try:
            with suppress(_Deadline):
                result = self._function(self._call)
                done.set()
        finally:
            done.set()
            watcher.join()
            signal.signal(signal.SIGVTALRM, previous)
        return _timed_out(self._timeout_seconds) if expired.is_set() else result

    def close(self) -> None:
        """There is no process to end."""
