"""Reads the rows of a warm start. Each becomes a task whose messages go on past its prompt, with the replies."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steadyrl.core.episodes import Images, Message, Task, ToolCall
from steadyrl.core.errors import InputError
from steadyrl.core.recipe import Data
from steadyrl.core.text import excerpt
from steadyrl.tasks.cells import as_prompt, structured
from steadyrl.tasks.dataset import TaskSet, shallow
from steadyrl.tasks.fillers import is_absent, without_padded_keys
from steadyrl.tasks.messages import TaskMaker, checked_messages
from steadyrl.tasks.row_template import RowTemplate
from steadyrl.tasks.rows import Row, folded
from steadyrl.tasks.sources import read_rows, source_folder

AS_SHOWN = "as_shown"  # a column that is true where the prompt has all of its wording already
BLANK = "7q0blank0q7"  # stands for a row's own text, to see what is written around it
_FORMS = "a demonstration needs `messages`, or `prompt` and `completion`"


@dataclass(frozen=True)
class Demonstration:
    task: Task  # the prompt alone
    completion: tuple[Message, ...]  # from the first reply to the last
    images: Images  # that the completion shows

    @classmethod
    def of(cls, row: Task) -> "Demonstration":
        """Takes one of `load_demonstrations`."""
        start = len(row.messages) - row.columns["completion"]
        prompt, completion = row.messages[:start], row.messages[start:]
        shown = count_images(prompt)
        return cls(replace(row, messages=prompt, images=row.images[:shown]), completion, row.images[shown:])


def count_images(messages: Sequence[Message]) -> int:
    parts = (part for one in messages if isinstance(one["content"], list) for part in one["content"])
    return sum(part["type"] == "image" for part in parts)


def read_demonstration_rows(source: str, data: Data, objects: Mapping[str, Any]) -> Iterator[Row]:
    wanted = {"messages", "prompt", data.prompt_column, "completion"}
    return read_rows(source, data.model_copy(update={"subset": None}), wanted, objects)


def load_demonstrations(source: str, data: Data, objects: Mapping[str, Any], in_env: bool) -> TaskSet:
    maker = _Maker(data, source_folder(source), in_env)

    def checked() -> Iterator[Task]:
        for index, row in enumerate(read_demonstration_rows(source, data, objects)):
            try:
                yield maker.make(index, shallow(row))
            except ValueError as error:
                raise InputError(f"{row.place}: {error}") from None

    demonstrations = TaskSet(checked())
    if not demonstrations:
        raise InputError(f"{source} (warm_start.data) holds no rows. Add at least one demonstration.")
    return demonstrations


def _filled_columns(row: Row) -> dict[str, Any]:
    values = without_padded_keys(dict(row.values)) if row.is_padded else row.values
    return {folded(name): value for name, value in values.items() if not (is_absent(value) or _is_empty(value))}


def _is_empty(value: Any) -> bool:
    return isinstance(value, str) and not value


def split_row(row: Row, data: Data) -> tuple[Any, list[dict[str, Any]]]:
    """The prompt, as a task would have it, and the messages from the first reply on."""
    try:
        columns = _filled_columns(shallow(row))
        if "messages" in columns and "completion" in columns:
            raise ValueError(f"{_FORMS}, and this row has both.")
        if "messages" in columns:
            return _split_messages(_messages(columns["messages"], "messages"))
        prompt = columns.get(folded(data.prompt_column), columns.get("prompt"))
        if "completion" not in columns or (prompt is None and data.template is None):
            raise ValueError(f"{_FORMS}. The columns that this row fills are: {', '.join(columns) or 'none'}.")
        return prompt, _completion(columns["completion"], may_spell_messages=data.chat is not False)
    except ValueError as error:
        raise InputError(f"{row.place}: {error}") from None


def _split_messages(messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    roles = [message["role"] for message in messages]
    asked = roles.index("user") if "user" in roles else len(roles)
    if "assistant" not in roles[asked:]:
        raise ValueError("no assistant message follows a user's, so there is nothing to learn. Add the reply.")
    start = roles.index("assistant", asked)
    return messages[:start], _replies(messages[start:])


def _completion(cell: Any, may_spell_messages: bool) -> list[dict[str, Any]]:
    if isinstance(cell, str) and may_spell_messages:
        spelled = structured(cell)  # an answer may be JSON too, but hardly that of an assistant's message
        first = spelled[0] if isinstance(spelled, list) and spelled else None
        cell = spelled if isinstance(first, dict) and first.get("role") == "assistant" else cell
    if isinstance(cell, str | int | float):
        cell = {"role": "assistant", "content": str(cell)}
    messages = _messages([cell] if isinstance(cell, Mapping) else cell, "completion")
    if messages[0]["role"] != "assistant":
        raise ValueError(f"the completion starts with a {messages[0]['role']} message. Move that to the prompt.")
    return _replies(messages)


class _Maker:
    def __init__(self, data: Data, folder: Path, in_env: bool) -> None:
        self._data, self._in_env = data, in_env
        self._template = None if data.template is None else RowTemplate(data.template)
        data = data.model_copy(update={"prompt_column": "prompt"})
        self._as_a_task = TaskMaker(data, folder, agent=False)
        self._without_template = TaskMaker(data.model_copy(update={"template": None}), folder, agent=False)
        self._as_shown = TaskMaker(data.model_copy(update={"template": None, "system_prompt": None}), folder, False)

    def make(self, index: int, row: Row) -> Task:
        columns = _filled_columns(row)
        prompt, completion = split_row(row, self._data)
        columns[AS_SHOWN] = str(columns.get(AS_SHOWN)).lower() in ("true", "1")
        maker = self._without_template if self._is_templated(prompt, columns) else self._as_a_task
        own = {name: value for name, value in row.values.items() if folded(name) not in ("messages", "completion")}
        own |= {AS_SHOWN: columns[AS_SHOWN], "prompt": prompt, "completion": len(completion)}
        return (self._as_shown if columns[AS_SHOWN] else maker)(index, replace(row, values=own), completion)

    def _is_templated(self, prompt: Any, columns: Mapping[str, Any]) -> bool:
        """`messages` may have been written with data.template's words, or may wait for them."""
        if self._template is None or "messages" not in columns:
            return False
        if self._template.variables.isdisjoint({"content", "prompt"}):
            return True
        text = next(one for one in reversed(checked_messages(prompt)[0]) if one["role"] == "user")["content"].strip()
        pieces = [piece.strip() for piece in self._template.fill(BLANK, columns).split(BLANK)]
        is_framed = text.startswith(pieces[0]) and text.endswith(pieces[-1])
        # An environment puts words of its own around the template's.
        return any(pieces) and all(piece in text for piece in pieces) and (is_framed or self._in_env)


def _messages(cell: Any, column: str) -> list[dict[str, Any]]:
    given = as_prompt(cell) if isinstance(cell, str) else cell
    if not isinstance(given, list | tuple) or not given:
        raise ValueError(f"`{column}` is {excerpt(cell)}, but should be a list of messages.")
    checked, _ = checked_messages(list(given))  # the contents stay as they are, with any images in them
    contents = (next((value for key, value in one.items() if key.lower() == "content"), None) for one in given)
    return [one | {"content": content or ""} for one, content in zip(checked, contents, strict=True)]


def _replies(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Calls and results get the form that they have in an episode. What follows the last reply is left out."""
    last = max(at for at, message in enumerate(messages) if message["role"] == "assistant")
    replies: list[dict[str, Any]] = []
    waiting: list[ToolCall] = []
    for at, message in enumerate(messages[: last + 1]):
        if message["role"] == "assistant":
            if replies and replies[-1]["role"] == "assistant":
                raise ValueError("two assistant messages follow each other. Join them, or put a result between them.")
            waiting = _calls(message.get("tool_calls") or [], at)
            replies.append(_reply(message, waiting))
        elif message["role"] == "tool" and waiting:
            call = next((one for one in waiting if one.id == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            replies.append({"name": call.name, "tool_call_id": call.id} | message)
        else:
            replies.append(message)
    if not any(one["role"] == "assistant" and one.get("weight", 1) for one in replies):
        raise ValueError("every assistant message has a weight of 0, so there is nothing to learn. Remove the row.")
    return replies


def _reply(message: dict[str, Any], calls: Sequence[ToolCall]) -> dict[str, Any]:
    (checked,), images = checked_messages([message])
    if images:
        raise ValueError("an assistant message holds an image, which a model cannot write. Remove it.")
    if not (checked["content"].strip() or calls):
        raise ValueError("an assistant message is empty. Fill it in, or remove the row.")
    if checked.get("weight", 1) not in (0, 1):
        raise ValueError(f"an assistant message has a weight of {excerpt(checked['weight'])}. Use 0 or 1.")
    reply = {key: value for key, value in checked.items() if key != "tool_calls"}
    reasoning = reply.get("reasoning_content") or reply.get("thinking") or reply.get("reasoning")
    if reasoning:
        reply |= {"reasoning_content": str(reasoning), "thinking": str(reasoning)}  # templates read one or the other
    return reply | ({"tool_calls": [call.in_a_message() for call in calls]} if calls else {})


def _calls(given: Any, message_number: int) -> list[ToolCall]:
    """As OpenAI writes them, with arguments as JSON text, or as transformers does."""
    calls = []
    for number, call in enumerate(given if isinstance(given, list) else [given]):
        try:
            function = call.get("function", call)
            arguments = function.get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            id_ = call.get("id") or f"{message_number:05d}{number:04d}"  # Mistral's templates want nine characters
            calls.append(ToolCall(str(id_), str(function["name"]), {**arguments}))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            raise ValueError(
                f"the tool call {excerpt(call)} should look like "
                '{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}.'
            ) from None
    return calls
