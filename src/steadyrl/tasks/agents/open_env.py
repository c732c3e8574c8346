"""An OpenEnv server as an environment. One connection is one episode's state."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx

from steadyrl.tasks.agents.calls import after_thinking
from steadyrl.tasks.agents.protocol import Observation

_COMMON_FIELDS = ("metadata", "done", "reward")
_IMAGE_STARTS = ("iVBORw0KGgo", "/9j/", "data:image/")  # of a PNG or a JPEG in base64


class OpenEnv:
    def __init__(self, url: str, timeout_seconds: float, **reset_arguments: Any) -> None:
        from openenv.core.generic_client import GenericEnvClient

        self._reset_arguments = reset_arguments
        schema = httpx.get(f"{url.rstrip('/')}/schema", timeout=timeout_seconds).raise_for_status().json()["action"]
        self._fields = {name: kind for name, kind in schema["properties"].items() if name not in _COMMON_FIELDS}
        needed = list(self._fields) if len(self._fields) == 1 else schema.get("required", ())
        self._only_field = needed[0] if len(needed) == 1 else None
        if len(self._fields) == 1:
            (kind,) = self._fields.values()
            self.guidance = f"Reply with your {self._only_field} alone. {kind.get('description', '')}".strip()
        else:
            self.guidance = f"Reply with one JSON object, with these fields: {json.dumps(self._fields)}"
        self._client = GenericEnvClient(base_url=url, message_timeout_s=timeout_seconds).sync()

    def reset(self, task: Mapping[str, Any], seed: int) -> Observation:
        arguments = {"seed": seed, **self._reset_arguments, **(task.get("options") or {})}
        return _observation(self._client.reset(**arguments))

    def step(self, reply: str) -> Observation:
        action = self._action(after_thinking(reply).strip())
        if action is None:
            return Observation(unparseable=True)
        try:
            return _observation(self._client.step(action))
        except RuntimeError as error:
            if "VALIDATION_ERROR" not in str(error):
                raise
            return Observation(unparseable=True)

    def close(self) -> None:
        self._client.close()

    def _action(self, text: str) -> dict[str, Any] | None:
        with suppress(ValueError, RecursionError):
            fields, _ = json.JSONDecoder().raw_decode(text[text.index("{") :])
            if fields.keys() <= self._fields.keys():
                return dict(fields)
        return {self._only_field: text} if self._only_field else None  # the server casts it to the field's type


def _observation(result: Any) -> Observation:
    fields = {name: value for name, value in result.observation.items() if name not in _COMMON_FIELDS}
    images = {name: value for name, value in fields.items() if str(value).startswith(_IMAGE_STARTS)}
    shown = {name: value for name, value in fields.items() if name not in images and value not in (None, "")}
    texts = {name: one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for name, one in shown.items()}
    lines = texts.values() if len(fields) - len(images) == 1 else (f"{name}: {text}" for name, text in texts.items())
    return Observation("\n".join(lines), list(images.values()), reward=result.reward, done=result.done)
