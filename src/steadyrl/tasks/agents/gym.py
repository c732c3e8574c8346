"""A gymnasium environment as an Env: its observations become text and images, and replies become its actions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from steadyrl.core.errors import InputError
from steadyrl.tasks.agents.protocol import Observation

MAX_LISTED_ACTIONS = 1000
_GOAL_KEYS = ("mission", "utterance", "goal", "instruction")
_NUMBER = r"-?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


class GymEnv:
    """`action_names` lets the model say `left` for a Discrete action, in place of its number."""

    def __init__(self, env: gymnasium.Env[Any, Any], action_names: Sequence[str] | None = None) -> None:
        self._env, self._space = env, env.action_space
        self._choices: dict[str, int] = {}
        if isinstance(space := self._space, spaces.Discrete) and space.n <= MAX_LISTED_ACTIONS:
            values = range(int(space.start), int(space.start + space.n))
            names = [str(name) for name in action_names or values]
            if len({name.lower() for name in names}) != len(values):
                raise InputError(f"action_names should hold {len(values)} different names, one for each action.")
            self._choices = {name.lower(): value for name, value in zip(names, values, strict=True)}
            self.guidance = f"Reply with one action: {', '.join(names)}."
            self.pattern = f" ?({'|'.join(map(re.escape, names))})"
        elif isinstance(space, spaces.Box):
            self.guidance = f"Reply with {space.low.size} numbers, from {_text(space.low)} to {_text(space.high)}."
            self.pattern = " ?" + ", ".join([_NUMBER] * space.low.size)
        elif not isinstance(space, spaces.Text):
            raise InputError(f"its action space is {space}. Wrap it in a Discrete, Box or Text one, or write an Env.")

    def reset(self, task: Mapping[str, Any], seed: int) -> Observation:
        state, _ = self._env.reset(seed=seed, options=task.get("options"))
        return self._observed(state, None, False)

    def step(self, action: str) -> Observation:
        if (understood := self._understood(action.rpartition("</think>")[2])) is None:
            return Observation(unparseable=True)
        state, reward, terminated, truncated, _ = self._env.step(understood)
        return self._observed(state, float(reward), bool(terminated or truncated))

    def close(self) -> None:
        self._env.close()

    def _understood(self, reply: str) -> Any:
        """The last action that the reply names."""
        if self._choices:
            names = "|".join(map(re.escape, sorted(self._choices, key=len, reverse=True)))
            named = re.findall(rf"(?<![\w-])(?<![0-9]\.)({names})(?!\w|\.[0-9])", reply.lower())
            return self._choices[named[-1]] if named else None
        if isinstance(space := self._space, spaces.Box):
            numbers = [float(number) for number in re.findall(_NUMBER, reply)[-space.low.size :]]
            if len(numbers) < space.low.size:
                return None
            return np.reshape(numbers, space.shape).clip(space.low, space.high).astype(space.dtype)
        return reply.strip()

    def _observed(self, state: Any, reward: float | None, done: bool) -> Observation:
        parts = dict(state) if isinstance(state, Mapping) else {"": state}
        goal = next((parts.pop(key) for key in _GOAL_KEYS if isinstance(parts.get(key), str)), None)
        images = [_as_bytes(parts.pop(key)) for key, value in list(parts.items()) if _is_image(value)]
        text = "\n".join(f"{key}: {_text(value)}" if key else _text(value) for key, value in parts.items())
        rendered: Any = self._env.render() if self._env.render_mode in ("rgb_array", "ansi") else None
        if isinstance(rendered, str):
            text = re.sub(r"\x1b\[[0-9;]*m(.+?)\x1b\[0m", r"[\1]", rendered).strip()  # colour marks the player
        elif rendered is not None:
            images = [rendered]
        return Observation(text, images, goal, reward, done)


def _is_image(value: Any) -> bool:
    if not (isinstance(value, np.ndarray) and value.ndim == 3 and value.shape[2] in (3, 4)):
        return False
    return bool(value.dtype == np.uint8 or (value.dtype.kind == "f" and 0 <= value.min() <= value.max() <= 1))


def _as_bytes(image: Any) -> Any:
    return image if image.dtype == np.uint8 else (image * 255).round().astype(np.uint8)


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = (value.astype(float).round(3) if value.dtype.kind == "f" else value).tolist()
    return str(value)
