"""The one place where a row becomes messages, for training, evaluation and verification alike."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from steadyrl.core.episodes import Message, Task
from steadyrl.core.errors import InputError, did_you_mean
from steadyrl.core.recipe import Data
from steadyrl.core.recipe_file import names_a_template_file
from steadyrl.core.text import excerpt, read_text
from steadyrl.tasks.rows import Row, folded

_ROLES = ("system", "developer", "user", "assistant", "tool")


def template_source(setting: str) -> str:
    return read_text(Path(setting)) if names_a_template_file(setting) else setting


class TaskMaker:
    def __init__(self, data: Data) -> None:
        self._data = data
        self._template: jinja2.Template | None = None
        self._needs_prompt = True
        self.wanted_columns = {data.prompt_column}
        if data.template is not None:
            self._template, variables = _compile(template_source(data.template))
            self._needs_prompt = False
            self.wanted_columns |= variables - {"content"}

    def __call__(self, index: int, row: Row) -> Task:
        try:
            return self._task(index, row)
        except ValueError as error:
            raise InputError(f"{row.place}: {error}") from None

    def _task(self, index: int, row: Row) -> Task:
        columns = {folded(name): value for name, value in row.values.items()} | dict(row.values)
        if columns.get("image") or columns.get("images"):
            raise ValueError("the row has images, which this version cannot show to a model. Remove that column.")
        prompt = self._prompt(columns)
        messages: list[dict[str, Any]]
        messages = _checked(prompt) if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        if self._template is not None:
            last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=None)
            if last is None:
                raise ValueError("data.template rewrites the last user message, and this prompt has none. Add one.")
            content = _fill(self._template, messages[last]["content"], columns)
            messages[last] = {**messages[last], "content": content}
            prompt = content if prompt is None else prompt
        if prompt is None or not any(message["content"].strip() for message in messages):
            raise ValueError("the prompt is empty. Fill it in, or remove the row.")
        if self._data.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._data.system_prompt})
        columns.pop("prompt", None)
        return Task(index, row.place, prompt, tuple(messages), columns)

    def _prompt(self, columns: Mapping[str, Any]) -> str | list[Message] | None:
        name = self._data.prompt_column
        if (key := name if name in columns else folded(name)) not in columns and self._needs_prompt:
            raise ValueError(
                f"the row has no {name!r} column. Add it, or set data.prompt_column. {did_you_mean(name, columns)}"
            )
        prompt = columns.get(key)
        if isinstance(prompt, str) and prompt.startswith("[") and '"role"' in prompt:
            with suppress(ValueError, RecursionError):  # a table can hold messages only as JSON text
                prompt = json.loads(prompt)
        if isinstance(prompt, list | tuple):
            return list(prompt)
        if prompt is None or isinstance(prompt, str):
            return prompt
        raise ValueError(f"{name} is {excerpt(prompt)}, but should be text or a list of messages.")


def _compile(source: str) -> tuple[jinja2.Template, set[str]]:
    environment = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"data.template is not valid Jinja, on its line {error.lineno}: {error.message}") from None
    if not (variables := jinja2.meta.find_undeclared_variables(environment.parse(source))):
        raise InputError(
            f"data.template is {excerpt(source)}, which uses no column, so every task would be the same. "
            "Write {{ content }} where the prompt belongs, or give the name of a .jinja file."
        )
    return template, variables


def _fill(template: jinja2.Template, content: str | None, columns: Mapping[str, Any]) -> str:
    given = {} if content is None else {"content": content, "prompt": content}
    try:
        # An empty cell is left undefined, or it would be rendered as the word None.
        return template.render({name: value for name, value in columns.items() if value is not None} | given)
    except Exception as error:  # a template is the user's code
        raise ValueError(f"data.template fails here: {error}. The row's columns are {', '.join(columns)}.") from None


def _checked(prompt: list[Any]) -> list[dict[str, Any]]:
    if not prompt:
        raise ValueError("the prompt is an empty list. Add a message, or remove the row.")
    messages = []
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
            if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
                raise ValueError(f"message {number} has a part that is not text. Keep only its text parts.")
            content = "".join(part["text"] for part in content)
        messages.append(message | {"role": role, "content": content})
    return messages
