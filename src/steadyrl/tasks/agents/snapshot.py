"""An environment as an episode left it, for the rewards that take `environments`."""

import copy
import sys
from contextlib import suppress
from typing import Any, Literal, Self

import cloudpickle

from steadyrl.tasks.user_code import FILE_MODULE_PREFIX

# What rewards get: the very object, which then plays no other episode of its round; a copy; or nothing.
Keeping = Literal["object", "copy", "nothing"]


class EnvSnapshot:
    """Within one process it hands over the object. To any other it travels as a copy."""

    def __init__(self, env: Any, pickled: bytes | None) -> None:
        self._env, self._pickled = env, pickled

    @classmethod
    def of(cls, env: Any, keeping: Keeping) -> Self | None:
        if keeping == "nothing":
            return None
        return cls(env, None) if keeping == "object" else cls(None, _pickled(env))

    def open(self) -> Any:
        return self._env if self._pickled is None else cloudpickle.loads(self._pickled)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvSnapshot, (None, self._pickled or _pickled(self._env))


def _pickled(env: Any) -> bytes:
    """Without the attributes that cannot be copied, such as a connection."""
    for name in [name for name in sys.modules if name.startswith(FILE_MODULE_PREFIX)]:
        cloudpickle.register_pickle_by_value(sys.modules[name])  # another process could not import it
    with suppress(Exception):
        return bytes(cloudpickle.dumps(env))
    twin = copy.copy(env)
    for name, value in vars(env).items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            del vars(twin)[name]
    return bytes(cloudpickle.dumps(twin))
