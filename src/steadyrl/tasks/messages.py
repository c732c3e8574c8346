"""The one place where a row becomes messages, for training, evaluation and verification alike."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from steadyrl.core.episodes import Message, Task
from steadyrl.core.errors import InputError, did_you_mean
from steadyrl.core.recipe import Data
from steadyrl.core.text import excerpt
from steadyrl.tasks.agents.rules import read_rules
from steadyrl.tasks.cells import as_prompt
from steadyrl.tasks.fillers import is_absent, without_padded_keys
from steadyrl.tasks.placeholders import (
    IMAGE_TYPES,
    MARKER,
    inline_image,
    listed,
    load_images,
    looks_like_an_image,
    place_images,
)
from steadyrl.tasks.row_template import RowTemplate, template_source
from steadyrl.tasks.rows import Row, folded
from steadyrl.tasks.task_folders import GOAL_COLUMNS

_ROLES = ("system", "developer", "user", "assistant", "tool")
_AGENT_COLUMNS = ("id", "seed", "page", "max_turns")  # enough to tell the header of a table without prompts


class TaskMaker:
    """For an `agent`, a row may have no prompt, since the environment can state the goal."""

    def __init__(self, data: Data, folder: Path, agent: bool) -> None:
        self._data, self._folder, self._agent = data, folder, agent
        self._template = None if data.template is None else RowTemplate(data.template)
        self._needs_prompt = not (agent or self._template)
        self._prompt_columns = [data.prompt_column, *((*GOAL_COLUMNS, "name") if agent else ())]
        self.wanted_columns = {*self._prompt_columns, *(_AGENT_COLUMNS if agent else ())}
        self.typed_columns = self._template.typed_variables - self.wanted_columns if self._template else set()
        if self._template:
            self.wanted_columns |= self._template.variables - {"content"}
        if data.chat_template is not None and "messages" not in template_source(data.chat_template):
            raise InputError(
                f"data.chat_template is {excerpt(data.chat_template)}, which never reads `messages`, so every prompt "
                "would be the same. Give the template's Jinja text, or the name of a .jinja file."
            )

    def __call__(self, index: int, row: Row, replies: Sequence[Message] = ()) -> Task:
        """A demonstration's `replies` follow the prompt, and may show some of the row's images."""
        try:
            return self._task(index, row, replies)
        except ValueError as error:
            raise InputError(f"{row.place}: {error}") from None

    def _task(self, index: int, row: Row, replies: Sequence[Message]) -> Task:
        values = {name: None if is_absent(value) else value for name, value in row.values.items()}
        columns = {folded(name): value for name, value in values.items()} | values
        given = self._take_images(columns)
        # Rewards get their columns as they are stored, since they may look a padded key up.
        shown = {name: without_padded_keys(value) for name, value in columns.items()} if row.is_padded else columns
        prompt = self._prompt(shown)
        messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}]
        slots: list[Any] = []
        if isinstance(prompt, list):
            messages, slots = checked_messages(prompt)
            prompt = [_without_pixels(message) for message in prompt]
        if self._template is not None:
            last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
            if last is None:
                raise ValueError("data.template rewrites the last user message, and this prompt has none. Add one.")
            content = self._template.fill(messages[last]["content"], shown)
            messages[last] = {**messages[last], "content": content}
            prompt = content if prompt is None else prompt
        if prompt is None and (self._agent or given):
            prompt = messages[0]["content"] = ""
        if prompt is None or not (self._agent or given or any(message["content"].strip() for message in messages)):
            raise ValueError("the prompt is empty. Fill it in, or remove the row.")
        if self._data.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._data.system_prompt})
        if self._agent:
            read_rules(columns)  # for its errors
            columns |= {"tools": shown["tools"]} if "tools" in columns else {}
        if replies:
            further_messages, further_slots = checked_messages(list(replies))
            messages, slots = messages + further_messages, slots + further_slots
        images = place_images(messages, _slots(messages, slots), given) if given or slots else []
        folder = Path(self._data.image_folder or row.folder or self._folder)
        columns.pop("prompt", None)
        if self._data.as_messages and isinstance(prompt, str) and not replies:
            prompt = list(messages)
        return Task(index, row.place, prompt, tuple(messages), columns, load_images(images, folder))

    def _take_images(self, columns: dict[str, Any]) -> list[Any]:
        """Only their paths stay in the columns, which are copied for every rollout that a reward scores."""
        names = (folded(self._data.image_column),) if self._data.image_column else ("images", "image")
        cells = {name: listed(columns[name]) for name in names if name in columns}
        if self._agent and not self._data.image_column:  # to an environment, `image` may be a container's
            cells = {name: cell for name, cell in cells.items() if all(map(looks_like_an_image, cell))}
        for name in [name for name in columns if cells.get(folded(name))]:
            columns[name] = _paths_only(columns[name])
        return [image for images in cells.values() for image in images]

    def _prompt(self, columns: Mapping[str, Any]) -> str | list[Message] | None:
        name = self._data.prompt_column
        keys = [key for name in self._prompt_columns for key in (name, folded(name)) if key in columns]
        if not keys and self._needs_prompt:
            raise ValueError(
                f"the row has no {name!r} column. Add it, or set data.prompt_column. {did_you_mean(name, columns)}"
            )
        prompt = next((columns[key] for key in keys if columns[key] is not None), None)
        if isinstance(prompt, str) and self._data.chat is not False:
            prompt = as_prompt(prompt)
        if isinstance(prompt, list | tuple):
            return list(prompt)
        if prompt is None or isinstance(prompt, str):
            return prompt
        raise ValueError(f"{name} is {excerpt(prompt)}, but should be text or a list of messages.")


def _paths_only(cell: Any) -> Any:
    if isinstance(cell, list | tuple):
        return [_paths_only(item) for item in cell]
    return str(cell) if isinstance(cell, str | PurePath) and not str(cell).startswith("data:") else None


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def _without_pixels(message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    return {**message, "content": [{"type": "image"} if _is_image(part) else part for part in parts]}


def _slots(messages: list[dict[str, Any]], from_parts: list[Any]) -> list[Any]:
    markers = sum(message["content"].count(MARKER) for message in messages)
    if all(slot is None for slot in from_parts):
        return [None] * markers
    if markers != len(from_parts):
        raise ValueError(f"the prompt has image parts, and also writes or loses {MARKER} as text. Use one way only.")
    return from_parts


def checked_messages(prompt: list[Any]) -> tuple[list[dict[str, Any]], list[Any]]:
    """The messages as text, with a marker for each image part, and what those parts held."""
    if not prompt:
        raise ValueError("the prompt is an empty list. Add a message, or remove the row.")
    messages, slots = [], []
    for number, given in enumerate(prompt, start=1):
        message = {k.lower(): v for k, v in given.items() if v is not None} if isinstance(given, Mapping) else {}
        role = str(message.get("role")).lower()
        content = message.get("content", "" if "tool_calls" in message else None)
        if role not in _ROLES or not isinstance(content, str | list):
            raise ValueError(
                f'message {number} is {excerpt(given)}, but should look like {{"role": "user", "content": "..."}}, '
                f"with a role from {', '.join(_ROLES)}."
            )
        if isinstance(content, list):
            others = [part for part in content if not _is_image(part)]
            if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in others):
                raise ValueError(f"message {number} has a part that is not text or an image. Remove that part.")
            slots += [inline_image(part) for part in content if _is_image(part)]
            content = "".join(MARKER if _is_image(part) else part["text"] for part in content)
        messages.append(message | {"role": role, "content": content})
    return messages, slots
