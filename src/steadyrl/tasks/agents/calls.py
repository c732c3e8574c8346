"""Finds calls such as `search("tea", limit=3)` in a model's reply, or their JSON form. Nothing is ever evaluated."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

MAX_CALL_CHARACTERS = 100_000
_TOKENS = re.compile(r"""\"\"\".*?\"\"\"|"(?:[^"\\]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[()]""", re.DOTALL)
_JSON_NAME_KEYS = ("name", "action", "action_type", "tool", "type")


@dataclass(frozen=True)
class ParsedCall:
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def find_calls(reply: str, names: Collection[str]) -> Iterator[ParsedCall | None]:
    """Each call of one of `names`, in any letter case, or None where it is malformed. Thinking is passed over."""
    text = reply.rpartition("</think>")[2]
    spelling = {name.lower(): name for name in names} | {name: name for name in names}
    opening = re.compile(rf"""\b({"|".join(map(re.escape, names))})\(|\{{\s*\"""", re.IGNORECASE)
    at = 0
    while match := opening.search(text, at):
        rest = text[match.start() : match.start() + MAX_CALL_CHARACTERS]
        call, length = _python_call(rest) if match[1] else _json_call(rest)
        at = max(match.end(), match.start() + length)
        if call and (name := spelling.get(call.name) or spelling.get(call.name.lower())):
            yield ParsedCall(name, call.args, call.kwargs)
        elif match[1]:
            yield None


def _python_call(text: str) -> tuple[ParsedCall | None, int]:
    depth, (name, _, _) = 0, text.partition("(")
    for token in _TOKENS.finditer(text):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            return _literal_call(name, text[len(name) : token.end()]), token.end()
    return None, len(text)


def _literal_call(name: str, arguments: str) -> ParsedCall | None:
    def value(node: ast.expr) -> Any:
        return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)  # a bare word is text

    try:
        with warnings.catch_warnings(action="ignore"):
            call = ast.parse("f" + arguments, mode="eval").body
        if not isinstance(call, ast.Call) or not all(keyword.arg for keyword in call.keywords):
            return None
        return ParsedCall(name, tuple(map(value, call.args)), {str(k.arg): value(k.value) for k in call.keywords})
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _json_call(text: str) -> tuple[ParsedCall | None, int]:
    try:
        fields, length = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None, 0
    if (key := next((key for key in _JSON_NAME_KEYS if isinstance(fields.get(key), str)), None)) is None:
        return None, length
    name = fields.pop(key)
    arguments = fields.get("arguments", fields.get("parameters", fields))
    if isinstance(arguments, str):  # OpenAI's form holds them as JSON text
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return ParsedCall(name, (), arguments) if isinstance(arguments, dict) else ParsedCall(
        name, (arguments,), {}
    ), length
