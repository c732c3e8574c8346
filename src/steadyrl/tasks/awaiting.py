"""Runs the coroutines of a user's async functions from plain code. HTTP clients bind to a loop, so loops are kept."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable
from typing import Any

_this_thread = threading.local()


def on_own_loop(result: Any) -> Any:
    """The result, or if it is a coroutine, what that returns on this thread's loop."""
    if not inspect.iscoroutine(result):
        return result
    if not hasattr(_this_thread, "runner"):
        _this_thread.runner = asyncio.Runner()
    return _this_thread.runner.run(result)


@functools.cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    """On a thread, since notebooks run a loop of their own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="steadyrl-async", daemon=True).start()
    return loop


def on_shared_loop(values: list[Any], return_exceptions: bool = False) -> list[Any]:
    """The values, with any awaitables among them run concurrently on one loop for the whole process, as in TRL."""
    if not any(inspect.isawaitable(value) for value in values):
        return values

    async def resolve(value: Awaitable[Any] | Any) -> Any:
        return await value if inspect.isawaitable(value) else value

    async def resolve_all() -> list[Any]:
        return await asyncio.gather(*map(resolve, values), return_exceptions=return_exceptions)

    future = asyncio.run_coroutine_threadsafe(resolve_all(), _shared_loop())
    try:
        return future.result()
    finally:
        if future.cancel():  # it was abandoned, and may be blocking its loop
            _shared_loop.cache_clear()
