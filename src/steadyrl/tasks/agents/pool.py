"""Keeps a recipe's environments running side by side, and replaces any that crashes or hangs."""

from collections.abc import Mapping
from typing import Any

import cloudpickle

from steadyrl.core.agent import EnvSpec
from steadyrl.core.errors import InputError, first_line
from steadyrl.core.recipe import FROM_PYTHON
from steadyrl.core.text import without_secrets
from steadyrl.tasks.agents.lookup import Code, EnvSource
from steadyrl.tasks.agents.threaded import Threaded
from steadyrl.tasks.agents.worker import Finish, Reset, Seen, Step, Traits
from steadyrl.tasks.isolation import IMPORT_DEADLINE_SECONDS, Isolated, Lost

CLOSE_GRACE_SECONDS = 10.0  # a browser or a virtual machine takes a while to shut down


class EnvPool:
    """A named environment is isolated by default. One handed over from Python is not, since it may share state."""

    def __init__(self, spec: EnvSpec, objects: Mapping[str, Any]) -> None:
        self._spec = spec
        self._workers: dict[int, Isolated | Threaded] = {}
        source = EnvSource(
            spec.name and _code(spec.name, objects), tuple(_code(t, objects) for t in spec.tools), spec.args
        )
        from_python = any(map(callable, (source.factory, *source.tools)))
        self._source: EnvSource | bytes = source
        if spec.name and spec.name.partition(":")[0] == "miniwob" and spec.isolate is False:
            raise InputError("env.isolate is false, but each MiniWoB browser needs a process of its own. Remove it.")
        if not from_python if spec.isolate is None else spec.isolate:
            try:
                self._source = cloudpickle.dumps(source)
            except Exception as error:
                reason = first_line(error)
                raise InputError(f"env cannot be sent to another process ({reason}). Set env.isolate: false.") from None
        try:
            (traits,) = self._open([0]).values()
            if isinstance(traits, Lost):
                raise InputError(
                    without_secrets(
                        f"The environment ({spec.name or 'env.tools'}) {traits.what}" + "." * (traits.what[-1] != "?")
                    )
                )
        except BaseException:
            self.close()
            raise
        self.traits: Traits = traits

    def call(self, requests: Mapping[int, Reset | Step | Finish]) -> dict[int, Seen | Lost]:
        """Each request goes to the worker of that number, all at once. A Reset starts its worker if need be."""
        resetting = (slot for slot, request in requests.items() if isinstance(request, Reset))
        opened = self._open([slot for slot in resetting if slot not in self._workers or not self._workers[slot].ready])
        replies: dict[int, Seen | Lost] = {slot: reply for slot, reply in opened.items() if isinstance(reply, Lost)}
        asked = {slot: request for slot, request in requests.items() if slot not in replies}
        return replies | self._exchange(asked, self._spec.timeout_seconds)

    def _open(self, slots: list[int]) -> dict[int, Any]:
        self._close(slots)
        for slot in slots:
            isolated = isinstance(self._source, bytes)
            self._workers[slot] = Isolated("steadyrl.tasks.agents.worker") if isolated else Threaded()
        deadline_seconds = max(self._spec.timeout_seconds, IMPORT_DEADLINE_SECONDS)
        return self._exchange(dict.fromkeys(slots, self._source), deadline_seconds)

    def _exchange(self, messages: Mapping[int, Any], timeout_seconds: float) -> dict[int, Any]:
        for slot, message in messages.items():
            self._workers[slot].send(message, timeout_seconds)
        replies = {slot: self._workers[slot].receive() for slot in messages}
        self._close([slot for slot, reply in replies.items() if isinstance(reply, Lost)])
        return replies

    def _close(self, slots: list[int]) -> None:
        workers = [self._workers.pop(slot) for slot in slots if slot in self._workers]
        for worker in workers:
            worker.hang_up()
        for worker in workers:
            worker.close(CLOSE_GRACE_SECONDS)

    def close(self) -> None:
        self._close(list(self._workers))


def _code(reference: str, objects: Mapping[str, Any]) -> Code:
    if reference.startswith(FROM_PYTHON) and reference not in objects:
        raise InputError("This recipe's env came from Python. Pass it again, or name it as file.py:name.")
    code: Code = objects.get(reference, reference)
    return code
