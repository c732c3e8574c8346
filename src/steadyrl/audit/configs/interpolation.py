"""OmegaConf's `${...}`, resolved only for the keys that are asked for, since others may need a missing variable."""

import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from steadyrl.audit.configs.settings import Origin, Setting, Settings, Unknown, plain
from steadyrl.audit.configs.values import parse_value
from steadyrl.core.errors import InputError

MAX_NESTING = 64
MAX_CHARACTERS = 100_000
MAX_MAGNITUDE = 1e30
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": max,
}
_MARKS = re.compile(r"\$\{|[{}\[\],]")


class Resolver:
    def __init__(
        self, settings: Settings, fall_back: Callable[[str], Setting | None], variables: Mapping[str, str]
    ) -> None:
        """`fall_back` answers for keys that the settings lack."""
        self._settings, self._fall_back, self._variables = settings, fall_back, variables
        self._resolved: dict[str, Setting | None] = {}
        self._pending: list[str] = []

    def resolve(self, key: str) -> Setting | None:
        if key not in self._resolved:
            if key in self._pending:
                cycle = " -> ".join([*self._pending[self._pending.index(key) :], key])
                origin = getattr(self._settings.find(key)[0], "origin", "the config")
                raise InputError(f"{origin}: these values refer to each other: {cycle}. Give one of them a value.")
            self._pending.append(key)
            self._resolved[key] = self._resolve(key)
            self._pending.pop()
        return self._resolved[key]

    def _resolve(self, key: str) -> Setting | None:
        node, rest = self._settings.find(key)
        if isinstance(node, dict):
            return Setting(plain(node), next(Settings(node).leaves(), ("", Setting(None, Origin("default"))))[1].origin)
        if node is None or (rest and not isinstance(node.value, str | list | Unknown)):
            return self._fall_back(key)
        if isinstance(node.value, Unknown):
            return node
        if rest and (link := re.fullmatch(r"\$\{([\w.]+)\}", str(node.value))):  # a whole section is borrowed
            return self.resolve(f"{_absolute(link[1], key.removesuffix(f'.{rest}'))}.{rest}")
        value = node.value
        for part in rest.split(".") if rest else ():
            if isinstance(value, list) and part.isdecimal() and int(part) < len(value):
                value = value[int(part)]
            elif isinstance(value, dict) and part in value:
                value = value[part]
            else:
                return self._fall_back(key)
        return Setting(self._text(value, key, node.origin, len(self._pending)), node.origin)

    def _text(self, text: Any, key: str, origin: Origin, depth: int) -> Any:
        if not isinstance(text, str) or "${" not in text:
            return text
        if depth > MAX_NESTING or len(text) > MAX_CHARACTERS:
            raise InputError(f"{origin}: {key} is interpolated over {MAX_NESTING} levels deep, or is too long.")
        parts: list[Any] = []
        while (start := text.find("${")) >= 0:
            if (inner := _split(text[start + 2 :])) is None:
                return Unknown("its ${...} is not closed")
            arguments, length = inner
            parts += [text[:start], self._expression(arguments, key, origin, depth + 1)]
            text = text[start + 2 + length :]
        parts = [part for part in (*parts, text) if part != ""]
        if unknown := next((part for part in parts if isinstance(part, Unknown)), None):
            return unknown
        if len(parts) != 1 and sum(len(str(part)) for part in parts) > MAX_CHARACTERS:
            raise InputError(f"{origin}: {key} expands to over {MAX_CHARACTERS:,} characters. Check its references.")
        return parts[0] if len(parts) == 1 else "".join(map(str, parts))

    def _expression(self, arguments: list[str], key: str, origin: Origin, depth: int) -> Any:
        def value(text: str) -> Any:
            return self._text(text.strip(), key, origin, depth) if "${" in text else parse_value(text.strip())

        named = re.match(r"\s*([\w.]+):", arguments[0])
        name, arguments = (named[1], [arguments[0][named.end() :], *arguments[1:]]) if named else ("", arguments)
        if isinstance(first := value(arguments[0]), Unknown):
            return first
        if name in ("", "oc.select"):
            target = _absolute(str(first) if "${" in arguments[0] else arguments[0].strip(), key)
            if (found := self.resolve(target)) is not None:
                return found.value
            return value(arguments[1]) if arguments[1:] else None if name else Unknown(f"{target} is not set")
        if name == "oc.env":
            if first in self._variables:
                return parse_value(self._variables[first])
            return value(arguments[1]) if arguments[1:] else Unknown(f"it comes from ${first}", str(first))
        if name == "oc.decode":
            return parse_value(first) if isinstance(first, str) else first
        if name not in _ARITHMETIC or len(arguments) != 2:
            return Unknown(f"it is computed by the resolver {name}")
        if isinstance(second := value(arguments[1]), Unknown):
            return second
        numbers = all(isinstance(one, int | float) and abs(one) < MAX_MAGNITUDE for one in (first, second))
        if not numbers or (name == "div" and not second):
            return Unknown(f"{name} cannot be applied to its arguments")
        return _ARITHMETIC[name](first, second)


def _absolute(reference: str, key: str) -> str:
    """`.x` is a sibling of `key`, and each further dot goes up a level."""
    name = re.sub(r"\[(\w+)\]", r".\1", reference.lstrip("."))
    dots = len(reference) - len(reference.lstrip("."))
    return ".".join([*key.split(".")[:-dots], name]) if dots else name


@functools.lru_cache(maxsize=1024)
def _split(text: str) -> tuple[list[str], int] | None:
    """The arguments up to the closing brace, and the length with that brace."""
    arguments, start, depth = [], 0, 0
    for mark in _MARKS.finditer(text):
        if depth == 0 and mark[0] in ",}":
            arguments.append(text[start : mark.start()])
            start = mark.end()
            if mark[0] == "}":
                return arguments, start
        elif mark[0] != ",":
            depth += -1 if mark[0] in "}]" else 1
    return None
