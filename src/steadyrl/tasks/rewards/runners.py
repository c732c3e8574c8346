"""Runs a reward function under a deadline: in a process that can be killed, or in the trainer's own."""

import ctypes
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import cloudpickle

from steadyrl.core.errors import InputError, first_line
from steadyrl.core.recipe import RewardSpec
from steadyrl.tasks.isolation import IMPORT_DEADLINE_SECONDS, Isolated, WorkerFailure, timed_out
from steadyrl.tasks.rewards.lookup import find_function
from steadyrl.tasks.rewards.records import Call, Failure, Needs, Scores
from steadyrl.tasks.rewards.styles import RewardFunction

_REPEAT_SECONDS = 0.2


class Runner(Protocol):
    """Calls come in two halves, so that several rewards can work at once."""

    needs: Needs
    needs_main_thread: bool

    def submit(self, call: Call, timeout_seconds: float) -> None: ...
    def result(self) -> Scores | Failure: ...
    def close(self) -> None: ...


def start_runner(spec: RewardSpec, function: Callable[..., Any] | None, answer_column: str) -> Runner:
    """A named function is isolated by default. One handed over from Python is not, since it may share state."""
    is_isolated = function is None if spec.isolate is None else spec.isolate
    if not is_isolated:
        function = function or find_function(spec.function, spec.args)
        return LocalRunner(RewardFunction(function, spec.args, answer_column))
    try:
        source = spec.function if function is None else cloudpickle.dumps(function)
    except Exception as error:
        raise InputError(f"it cannot be sent to another process ({first_line(error)}). Set isolate: false.") from None
    return IsolatedRunner((source, spec.args, answer_column))


def as_failure(lost: WorkerFailure) -> Failure:
    fix = f"Mend it, or {'raise timeout_seconds' if lost.timed_out else 'set on_error: skip'} for this reward"
    return Failure(lost.what, fix, may_pass=True, timed_out=lost.timed_out)


class IsolatedRunner:
    needs_main_thread = False

    def __init__(self, greeting: tuple[Any, ...]) -> None:
        self._greeting = greeting
        self.needs = self._start()

    def _start(self) -> Needs:
        self._process = Isolated("steadyrl.tasks.rewards.worker")
        try:
            self._process.send(self._greeting, IMPORT_DEADLINE_SECONDS)
            reply = self._process.receive()
            if isinstance(reply, Needs):
                return reply
            raise InputError(f"importing it {reply.what}.") if isinstance(reply, WorkerFailure) else reply
        except BaseException:
            self.close()
            raise

    def submit(self, call: Call, timeout_seconds: float) -> None:
        if not self._process.ready:
            self.close()
            self._start()
        self._process.send(call, timeout_seconds)

    def result(self) -> Scores | Failure:
        reply: Scores | Failure | WorkerFailure = self._process.receive()
        return as_failure(reply) if isinstance(reply, WorkerFailure) else reply

    def close(self) -> None:
        self._process.close()


class _Deadline(BaseException):
    """Raised inside a reward function, past its own `except Exception`."""


class LocalRunner:
    """Keeps the function on the calling thread, as TRL does: math-verify, for one, works only on the main thread."""

    def __init__(self, function: RewardFunction) -> None:
        self._function = function
        self.needs, self.needs_main_thread = function.needs, not function.is_async

    def submit(self, call: Call, timeout_seconds: float) -> None:
        self._call, self._timeout_seconds = call, timeout_seconds

    def result(self) -> Scores | Failure:
        if threading.current_thread() is not threading.main_thread():
            return self._result_from_a_thread()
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
        result: Scores | Failure = []
        watcher.start()
        try:
            with suppress(_Deadline):
                result = self._function(self._call)
                done.set()
        finally:
            done.set()
            watcher.join()
            signal.signal(signal.SIGVTALRM, previous)
        return as_failure(timed_out(self._timeout_seconds)) if expired.is_set() else result

    def _result_from_a_thread(self) -> Scores | Failure:
        """Python delivers signals to the main thread alone, so anywhere else the call gets a thread to be left on."""
        call, results = self._call, []

        def score() -> None:
            with suppress(_Deadline):
                results.append(self._function(call))

        thread = threading.Thread(target=score, name="steadyrl-reward", daemon=True)
        thread.start()
        thread.join(self._timeout_seconds)
        if not thread.is_alive():
            return results[0]
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Deadline))
        return as_failure(timed_out(self._timeout_seconds))

    def close(self) -> None:
        """There is no process to end."""
