"""Runs coroutines on a thread of their own, while the thread that waits for them does their blocking work.

The waiting thread is normally the main one. It keeps torch's state, receives signals and runs the user's callbacks,
and in a notebook it already has an event loop.
"""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_Calls = queue.SimpleQueue[Callable[[], None] | None]
_main_thread_calls: ContextVar[_Calls] = ContextVar("main_thread_calls")


class Background(Generic[T]):
    """A coroutine that starts at once. Its calls of `on_main_thread` are made while someone waits for it."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._calls: _Calls = queue.SimpleQueue()
        context = Context()
        context.run(_main_thread_calls.set, self._calls)
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(coroutine, context=context)
        self._thread = threading.Thread(target=self._run, name="steadyrl-episodes", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # cancels whatever is left at the end
                runner.run(asyncio.wait([self._task]))
        finally:
            self._calls.put(None)

    def wait(self) -> None:
        """An exception in a call, or a signal's, cancels the coroutine and is raised here."""
        try:
            for call in iter(self._calls.get, None):
                call()
            self._calls.put(None)  # so that waiting again returns at once
        except BaseException:
            self.cancel()
            raise

    def result(self) -> T:
        self.wait()
        error = self._task.exception()
        while isinstance(error, BaseExceptionGroup):  # a task group's; its first failure cancelled the others
            error = error.exceptions[0]
        if error is not None:
            raise error
        return self._task.result()

    def cancel(self) -> None:
        with suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()
        if not self._task.cancelled():
            self._task.exception()  # or asyncio would print a failure that no longer matters


async def on_main_thread(function: Callable[..., T], *arguments: Any) -> T:
    future: Future[T] = Future()

    def call() -> None:
        if future.set_running_or_notify_cancel():
            future.set_result(function(*arguments))

    _main_thread_calls.get().put(call)
    return await asyncio.wrap_future(future)


async def on_new_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Unlike asyncio.to_thread, any number run at once, and one that hangs does not keep the process from ending."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(future)
