"""Gives each environment that runs on a thread a `random` and a `numpy.random` of its own, as a process would have."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any


class Generators:
    def __init__(self) -> None:
        numpy = sys.modules.get("numpy")
        self.of_python, self.of_numpy = random.Random(), numpy and numpy.random.RandomState()

    def seed(self, seed: int) -> None:
        self.of_python.seed(seed)
        if self.of_numpy:
            self.of_numpy.seed(seed % 2**32)


_generators: ContextVar[Generators | None] = ContextVar("generators", default=None)


def own_generators() -> Generators:
    """For the calling thread and the coroutines that it starts."""
    generators = Generators()
    _generators.set(generators)
    return generators


@contextmanager
def random_by_thread() -> Iterator[None]:
    """Within this block, the two modules' functions draw from the caller's own generators, if it has any."""
    import numpy as np

    hidden = random.seed.__self__  # type: ignore[attr-defined]
    # `from random import choice` keeps the hidden generator's method, which in turn calls one of these two.
    places = [(hidden, name, "of_python") for name in ("random", "getrandbits")]
    places += [(random, name, "of_python") for name in random.__all__ if hasattr(random.Random, name)]
    places += [(np.random, name, "of_numpy") for name in np.random.__all__ if hasattr(np.random.RandomState, name)]
    with ExitStack() as undo:
        for holder, name, kind in places:
            shared = getattr(holder, name)
            undo.callback(setattr, holder, name, shared)
            setattr(holder, name, _dispatcher(shared, name, kind))
        yield


def _dispatcher(shared: Callable[..., Any], name: str, kind: str) -> Callable[..., Any]:
    def draw(*args: Any, **kwargs: Any) -> Any:
        own = getattr(_generators.get(), kind, None)
        return (getattr(own, name) if own else shared)(*args, **kwargs)

    return draw
