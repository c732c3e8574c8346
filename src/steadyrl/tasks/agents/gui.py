"""The actions of an agent that works a screen: how they are asked for, constrained and read."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal, cast

from steadyrl.tasks.agents.calls import ParsedCall, after_thinking, find_calls

Kind = Literal["click", "type", "key", "scroll", "wait", "done"]

SYSTEM = "You operate a computer by looking at its screen and taking one action at a time."
# Real numbers, since models copy an example's placeholders.
GUIDANCE = """Reply with one action. x and y are fractions of the screen, from its top left corner.
CLICK(x=0.50, y=0.25)
TYPE(text="hello")
KEY(key="Enter")
SCROLL(direction="down")
WAIT()
DONE()"""

_FRACTION = r"(0\.[0-9][0-9]|1\.00)"
PATTERN = (
    rf" ?(Thought: [^\n]*\nAction: )?(CLICK\(x={_FRACTION}, y={_FRACTION}\)"
    r'|TYPE\(text="([^"\\\x00-\x1f]|\\[^\x00-\x1f])*"\)'
    r'|KEY\(key="[A-Za-z0-9+]+"\)|SCROLL\(direction="(up|down)"\)|WAIT\(\)|DONE\(\))'
)

_PARAMETERS = {
    "click": ("x", "y"),
    "type": ("text",),
    "key": ("key",),
    "scroll": ("direction", "x", "y"),
    "wait": (),
    "done": (),
}
_REMARKS = ("coordinate", "thought", "reason", "reasoning", "description")
_OTHER_CLICKS = re.compile(r"\b(right|middle|double|triple|long)[ -]click\(", re.IGNORECASE)
_ACTION_LINE = re.compile(r"^[ \t*]*action\**:", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Action:
    kind: Kind
    x: float | None = None  # a fraction of the screenshot's width, from the left
    y: float | None = None
    pixel: tuple[int, int] | None = None  # the same point in the screenshot as the environment gave it
    text: str | None = None
    key: str | None = None
    direction: Literal["up", "down"] | None = None

    def __str__(self) -> str:
        values = ((name, getattr(self, name)) for name in _PARAMETERS[self.kind])
        return f"{self.kind.upper()}({', '.join(f'{name}={_spelled(v)}' for name, v in values if v is not None)})"


def _spelled(value: float | str) -> str:
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return f"{value:.2f}" if round(value, 2) == value else f"{value:g}"


def parse_action(reply: str, screen_pixels: tuple[int, int] | None = None) -> Action | None:
    """The first action after the last `Action:`, or else the reply's last. None if there is no valid one."""
    *before, last_part = _ACTION_LINE.split(after_thinking(reply))
    calls = list(find_calls(last_part, _PARAMETERS))
    if _OTHER_CLICKS.search(last_part):
        calls = [None if call and call.name == "click" else call for call in calls]
    call = calls[0 if before else -1] if calls else None
    return None if call is None else _action(call, screen_pixels)


def _action(call: ParsedCall, screen_pixels: tuple[int, int] | None) -> Action | None:
    names = _PARAMETERS[call.name]
    given: dict[str, Any] = dict(zip(names, call.args, strict=False)) | {k.lower(): v for k, v in call.kwargs.items()}
    if isinstance(point := given.get("coordinate"), list) and len(point) == 2:
        given["x"], given["y"] = point
    # A right click or a scroll by some amount is another action than ours, and must not be taken for it.
    further = {name for name, value in given.items() if (name, value) != ("button", "left")} - {*names, *_REMARKS}
    if further or len(call.args) > len(names):
        return None
    values: dict[str, Any] = {name: given.get(name) for name in names}
    if call.name == "scroll":
        values["direction"] = str(values["direction"]).lower()
        values |= {name: 0.5 for name in ("x", "y") if values[name] is None}
    if not all(_is_valid(name, value) for name, value in values.items()):
        return None
    if "x" in values and screen_pixels:
        shares = zip((values["x"], values["y"]), screen_pixels, strict=True)
        values["pixel"] = tuple(min(size - 1, int(round(share * size, 6))) for share, size in shares)
    return Action(cast(Kind, call.name), **values)


def _is_valid(name: str, value: Any) -> bool:
    if name in ("x", "y"):  # never clamped: a model that gives pixels must not be paid for a click in the corner
        return type(value) in (int, float) and 0 <= value <= 1
    if name == "direction":
        return value in ("up", "down")
    return isinstance(value, str) and (name == "text" or bool(value))
