"""Turns Ctrl-C, SIGTERM and a closed terminal into a stop at the nearest moment when the run can be saved."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from steadyrl.core.errors import Interrupted

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ECHO_SECONDS = 1.0  # launchers pass on a signal that the terminal has already delivered


class StopRequest:
    def __init__(self) -> None:
        self._signal_number: int | None = None
        self._received = 0.0
        self._may_stop = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if on_main_thread else []
        if on_main_thread and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # under nohup it stays ignored
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """Work that changes nothing, and so may be dropped at once. Elsewhere a signal waits for such a block."""
        self._may_stop = True
        try:
            if self._signal_number is not None:
                raise Interrupted(self._signal_number)
            yield
        finally:
            self._may_stop = False

    def _handle(self, number: int, _: Any) -> None:
        if self._signal_number is None:
            self._signal_number, self._received = number, time.monotonic()
            if self._may_stop:
                raise Interrupted(number)
        elif number == signal.SIGINT and time.monotonic() - self._received > _ECHO_SECONDS:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the checkpoint


@contextmanager
def signals_held() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Signals reach their handlers only after this block, or within the inner one that it offers."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in _STOPPING if on_main_thread}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    held: list[int] = []

    def hold() -> None:
        for number in handlers:
            signal.signal(number, lambda received, _: held.append(received))

    def release() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        while held:
            signal.raise_signal(held.pop(0))

    @contextmanager
    def let_through() -> Iterator[None]:
        try:
            release()
            yield
        finally:
            hold()

    hold()
    try:
        yield let_through
    finally:
        release()
