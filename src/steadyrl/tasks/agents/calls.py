"""Finds calls such as `search("tea", limit=3)` in a model's reply, or their JSON form. Nothing is ever evaluated."""

import ast
import difflib
import json
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

MAX_CALL_CHARACTERS = 100_000
MAX_CALLS = 256  # in one reply
_MAX_BROKEN_OBJECTS = 16  # each takes a search to the end of the reply
_TOKENS = re.compile(r"""\"\"\".*?\"\"\"|"(?:[^"\\]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[()]""", re.DOTALL)
_JSON_NAME_KEYS = ("name", "action", "action_type", "tool", "type")
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\\n]|\\.)*'""", re.DOTALL)
_ODD_ESCAPE = re.compile(r"""\\\\|\\(?![ntrbf/"'\n]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00[0-9a-fA-F]{6})""")
_FOLDERS = r"(?:\\[\w$~.-]{2,}(?: [\w().-]+){0,2}(?=\\\w\w))*\\[\w$~.-]{2,}"
# After a drive, a variable or a server's name; or a whole string that ends in a file's name.
_WINDOWS_PATH = re.compile(
    rf"""(?:\b[A-Za-z]:|%\w+%|(?<=["'])\\\\\w+){_FOLDERS}|(?<=^.)[\w.-]+(?:\\[\w-]{{2,}})+\.[A-Za-z]{{2,4}}(?=.$)"""
)
# What a call looks like in the formats of chat templates, and in JSON that does not parse.
_OTHER_FORMAT = re.compile(
    r"<\|?(tool|function)_?calls?\w*\|?>|<(function|invoke)[= ]|\[TOOL_CALLS\]|<\|python_tag\|>|to=functions\."
    r"""|\{\s*["']name["']\s*:\s*["'][\w.-]+["']\s*,\s*["'](arguments|parameters)["']"""
)
_ARGUMENTS = re.compile(r"""\w\([^()\n]*\)|":\s*"[^"\n]*\"""")
_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
_WRAPPING = re.compile(r"</?\w+>|```\w*|[\s`;,*\[\]]|\band\b")  # that may stand around a call which is meant


@dataclass(frozen=True)
class ParsedCall:
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


def after_thinking(reply: str) -> str:
    """Thinking that never ends takes the rest of the reply. A tag within a call's arguments is only text."""
    tags = _ARGUMENTS.sub(lambda match: " " * len(match[0]), reply) if "think>" in reply else reply
    start = len(tags) - len(tags.rpartition("</think>")[2])
    return reply[start : start + len(tags[start:].partition("<think>")[0])]


def find_calls(reply: str, names: Collection[str]) -> Iterator[ParsedCall | None]:
    """Each call of one of `names`, in any letter case, or None where it is malformed. Thinking is passed over."""
    return (call for _, _, call in _spans(after_thinking(reply), names))


def find_tool_calls(reply: str, names: Collection[str]) -> list[ParsedCall] | None:
    """Those that a reply makes, and does not merely quote. None if it tries to make one that cannot be read."""
    text = after_thinking(reply)
    spans = list(islice(_spans(text, names), MAX_CALLS + 1))
    if len(spans) > MAX_CALLS:
        return None
    rest = list(text)
    for start, end, _ in spans:
        rest[start:end] = " " * (end - start)
    prose = "".join(rest)
    made = [call for start, end, call in spans if not _is_quoted(prose, start, end)]
    unread = _OTHER_FORMAT.sub("", prose) if made else prose  # a call that was read may stand in any tags
    has_unread_call = made and len(re.findall("<tool_call>", prose)) > len(made)
    if None in made or has_unread_call or looks_like_a_call(unread, names):
        return None
    return [call for call in made if call]


def looks_like_a_call(text: str, names: Collection[str]) -> bool:
    """In any common format, or as a plain call of nearly one of the `names`."""
    name = lone_call_name(text)
    return bool(_OTHER_FORMAT.search(_without_code(text)) or difflib.get_close_matches(name or "", names, cutoff=0.7))


def lone_call_name(text: str) -> str | None:
    """If the text is one call and nothing else. That may well be an answer, as `sqrt(2)` is."""
    whole = re.fullmatch(r"([\w.-]+)\(.*\)", text.strip(" \n`"), re.DOTALL)
    return whole[1] if whole else None


def _without_code(text: str) -> str:
    """With spaces in place of what backticks quote within other text."""
    blanked = _CODE.sub(lambda match: " " * len(match[0]), text)
    return blanked if blanked.strip() else text


def _is_quoted(prose: str, start: int, end: int) -> bool:
    """A call that is meant ends its line. `prose` is the reply with spaces in place of its calls."""
    before, after = prose[:start].rpartition("\n")[2], prose[end:].partition("\n")[0]
    if prose.count("```", 0, start) % 2:  # in a block of code, which is only an example if the text goes on
        return bool(_WRAPPING.sub("", prose[end:].partition("```")[2]))
    has_words_before = bool(_WRAPPING.sub("", before)) and not before.rstrip(" `").endswith(":")
    if has_words_before:
        return bool(re.sub(r"</\w+>|[\s;,]|\band\b", "", after))
    return bool(_WRAPPING.sub("", after).strip("."))


def _spans(text: str, names: Collection[str]) -> Iterator[tuple[int, int, ParsedCall | None]]:
    spelling = {name.lower(): name for name in names} | {name: name for name in names}
    opening = re.compile(rf"""\b({"|".join(map(re.escape, names))})\(|\{{\s*\"""", re.IGNORECASE)
    at = broken = 0
    while broken < _MAX_BROKEN_OBJECTS and (match := opening.search(text, at)):
        rest = text[match.start() : match.start() + MAX_CALL_CHARACTERS]
        call, length = _python_call(rest) if match[1] else _json_call(rest)
        at = max(match.end(), match.start() + length)
        broken += not length
        name = call and (spelling.get(call.name) or spelling.get(call.name.lower()))
        if call and name:
            yield match.start(), at, ParsedCall(name, call.args, call.kwargs)
        elif match[1]:
            yield match.start(), at, None


def _with_literal_backslashes(source: str) -> str:
    """In a Windows path, and before a letter that makes no escape, a backslash stands for itself."""

    def doubled(path: re.Match[str]) -> str:
        # `Option A:\nthe first` has a line break, unlike `C:\new` alone or `C:\new.txt`.
        is_label = re.fullmatch(r"[A-Z]:\\n\w*|[a-z]:\\n.*", path[0])
        is_whole = len(path[0]) == len(path.string) - 2 and path[0][4:5].islower()
        return path[0] if is_label and not is_whole else path[0].replace("\\", "\\\\")

    def mended(string: re.Match[str]) -> str:
        return _ODD_ESCAPE.sub(r"\\\\", _WINDOWS_PATH.sub(doubled, string[0]))

    return _STRING.sub(mended, source) if "\\" in source else source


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
            call = ast.parse("f" + _with_literal_backslashes(arguments), mode="eval").body
        if not isinstance(call, ast.Call) or not all(keyword.arg for keyword in call.keywords):
            return None
        return ParsedCall(name, tuple(map(value, call.args)), {str(k.arg): value(k.value) for k in call.keywords})
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _json_call(text: str) -> tuple[ParsedCall | None, int]:
    length = _balanced_length(text)
    try:
        fields = json.loads(_with_literal_backslashes(text[:length]))
    except (ValueError, RecursionError):
        return None, 0
    if (key := next((key for key in _JSON_NAME_KEYS if isinstance(fields.get(key), str)), None)) is None:
        return None, length
    name = fields.pop(key)
    arguments = fields.get("arguments", fields.get("parameters", fields))
    if isinstance(arguments, str):  # OpenAI's form holds them as JSON text
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if isinstance(arguments, dict):
        return ParsedCall(name, (), arguments), length
    return ParsedCall(name, (arguments,), {}), length


def _balanced_length(text: str) -> int:
    """Up to the brace that closes the first."""
    depth = 0
    for token in re.finditer(r'"(?:[^"\\]|\\.)*"|[{}]', text, re.DOTALL):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return token.end()
    return 0
