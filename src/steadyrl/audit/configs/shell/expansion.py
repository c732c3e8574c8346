"""Bash's quoting, expansions and word splitting."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import replace

from steadyrl.audit.configs.settings import Origin, Unknown
from steadyrl.audit.configs.shell.arithmetic import calculate
from steadyrl.audit.configs.shell.text import Piece, Value, Word, gap, known, spaced
from steadyrl.core.errors import InputError

MAX_CHARACTERS = 200_000  # of one command or value, once expanded
MAX_NESTING = 32
_MAX_PATTERN_SUBJECT = 1000

_PLAIN = re.compile(r"""[^\s\\'"$`#]+""")
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!]")
_BRACED = re.compile(r"(#(?=.))?([A-Za-z_]\w*|[0-9]+|[@*#])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|\^\^|,,|:)?", re.S)
_BRACKETS = re.compile(r"\\.|[(){}]", re.S)


class Expander:
    def __init__(self, variables: dict[str, Value], output_of: Callable[[str, Origin], Word]) -> None:
        """`output_of` stands in for a command substitution."""
        self.variables, self._output_of = variables, output_of
        self._depth = 0

    def words(self, text: str, origin: Origin) -> list[Word]:
        return self._expand(text, origin, split=True)

    def one(self, text: str, origin: Origin) -> Word:
        """Without splitting, as on the right of an assignment."""
        return spaced(tuple(self._expand(text, origin, split=False)), origin)

    def number(self, expression: str, origin: Origin) -> Word:
        def variable(name: str) -> int | Unknown:
            word = self._read(name, origin)[0] if self._read(name, origin) else known("0", origin)
            plain = re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", word.text)
            return word.unknown or (int(word.text) if plain else Unknown(f"${name} is not a whole number"))

        def spelled(name: str) -> str:
            return spaced(self.variables[name], origin).spelling if name in self.variables else name

        word = self.one(expression, origin)
        result = word.unknown or calculate(word.text, variable)
        if not isinstance(result, Unknown):
            return known(str(result), origin)
        spelling = re.sub(r"(?<![\w{])[A-Za-z_]\w*", lambda name: spelled(name[0]), word.spelling)
        return gap(result, origin, f"$(({''.join(spelling.split())}))")

    def _expand(self, text: str, origin: Origin, split: bool) -> list[Word]:
        if self._depth >= MAX_NESTING:
            raise InputError(f"{origin}: expansions nest more than {MAX_NESTING} deep. Simplify them.")
        self._depth += 1
        fields, at, quoted = _Fields(origin), 0, False
        while at < len(text):
            char, start = text[at], at
            at += 1
            if char == '"':
                quoted = not quoted
                if quoted and not re.match(r'\$(@|\{(@|\w+\[@\])\})"', text[at : at + 200]):  # no items, no word
                    fields.add(known("", origin))
            elif char == "'" and not quoted:
                at = text.find("'", at) + 1 or len(text) + 1
                fields.add(known(text[start + 1 : at - 1], origin))
            elif char == "\\":
                escaped, at = text[at : at + 1], at + 1
                if escaped != "\n":
                    fields.add(known(escaped if not quoted or escaped in '$"\\`' else char + escaped, origin))
            elif char in "$`":
                value, at = self._dollar(text, start, origin)
                fields.add_value(value, split and not quoted)
            elif split and not quoted and char.isspace():
                fields.end()
            elif split and not quoted and char == "#" and not fields.open:
                at = text.find("\n", at) % (len(text) + 1)
            else:
                at = match.end() if (match := _PLAIN.match(text, start)) else at
                fields.add(known(text[start:at], origin))
            if lines := text.count("\n", start, at):
                origin = replace(origin, line=(origin.line or 1) + lines)
        self._depth -= 1
        fields.end()
        return fields.words

    def _dollar(self, text: str, start: int, origin: Origin) -> tuple[Value, int]:
        """The expansion that begins at `start`, and where it ends."""
        if text[start] == "`":
            end = text.find("`", start + 1) + 1 or len(text)
            return (self._output_of(text[start + 1 : end - 1], origin),), end
        if text.startswith(("$(", "${"), start):
            inner = text[start + 2 : (end := _closing(text, start + 1)) - 1]
            if text[start + 1] == "{":
                return self._braced(inner, origin), end
            if inner.startswith("(") and _closing(inner, 0) == len(inner):
                return (self.number(inner[1:-1], origin),), end
            return (self._output_of(inner, origin),), end
        if name := _NAME.match(text, start + 1):
            return self._selected(name[0], None, origin), name.end()
        return (known("" if text.startswith("$'", start) else "$", origin),), start + 1

    def _read(self, name: str, origin: Origin) -> Value:
        arguments = self.variables.get("@", ())
        if name in ("@", "*", "#") or (name.isdecimal() and name != "0"):
            if name.isdecimal():
                return arguments[int(name) - 1 : int(name)] or self.variables.get(name) or self._unset(name, origin)
            return (known(str(len(arguments)), origin),) if name == "#" else arguments
        return self.variables[name] if name in self.variables else self._unset(name, origin)

    def _unset(self, name: str, origin: Origin) -> Value:
        return (gap(Unknown(f"it comes from ${name}, which the script does not set", name), origin),)

    def _selected(self, name: str, index: str | None, origin: Origin) -> Value:
        value = self._read(name, origin)
        if "*" in (name, index):
            return (spaced(value, origin),)
        if "@" in (name, index):
            return value
        position = self.number(index, origin) if index else known("0", origin)
        return (position,) if position.unknown else value[int(position.text) :][:1] or (known("", origin),)

    def _braced(self, inner: str, origin: Origin) -> Value:
        if (match := _BRACED.match(inner)) is None or (not match[4] and match.end() < len(inner)):
            return (gap(Unknown("its ${...} is of a kind that is not followed"), origin),)
        length, name, index, operation = match.groups()
        value, operand = self._selected(name, index, origin), inner[match.end() :]
        whole = spaced(value, origin)
        if operation and operation[-1] in "-=+?":
            # What the script does not set is taken to be unset, so a default applies.
            absent = self._is_unset(name) or (operation[0] == ":" and not whole.text)
            if operation[-1] == "?" or absent == (operation[-1] == "+"):
                return (known("", origin),) if absent and operation[-1] == "+" else value
            value = (self.one(operand, origin),)
            if operation[-1] == "=":
                self.variables[name] = value
            return value
        if length:
            count = len(value) if index in ("@", "*") or name == "@" else len(whole.text)
            return (whole if whole.unknown and len(value) == 1 else known(str(count), origin),)
        if operation == ":":
            return self._sliced(value, name, index, operand, origin)
        return tuple(self._edited(word, operation, operand, origin) for word in value) if operation else value

    def _is_unset(self, name: str) -> bool:
        given = name.isdecimal() and 0 < int(name) <= len(self.variables.get("@", ()))
        return not given and name not in self.variables

    def _sliced(self, value: Value, name: str, index: str | None, operand: str, origin: Origin) -> Value:
        bounds = [self.number(part, origin) for part in operand.split(":")[:2]]
        listed = "@" in (name, index)
        if blocked := next((word for word in (*bounds, *(() if listed else value)) if word.unknown), None):
            return (blocked,)
        first, count = int(bounds[0].text) - (name == "@"), int(bounds[1].text) if bounds[1:] else None
        return value[first:][:count] if listed else (known(spaced(value, origin).text[first:][:count], origin),)

    def _edited(self, word: Word, operation: str, operand: str, origin: Origin) -> Word:
        if operation in ("^^", ",,"):
            change = str.upper if operation == "^^" else str.lower
            return Word(tuple(replace(piece, text=change(piece.text)) for piece in word.pieces))
        raw, _, substitute = operand.partition("/") if operation[0] == "/" else (operand, "", "")
        pattern, new = self.one(raw, origin), self.one(substitute, origin)
        if operation == "//" and not (pattern.unknown or new.unknown or set(pattern.text) & set("*?[")):
            if len(word.text) + word.text.count(pattern.text) * len(new.text) <= MAX_CHARACTERS:
                return Word(tuple(replace(p, text=p.text.replace(pattern.text, new.text)) for p in word.pieces))
        elif not (word.unknown or pattern.unknown or new.unknown or len(word.text) > _MAX_PATTERN_SUBJECT):
            text = word.text
            if operation == "/" and not set(pattern.text) & set("*?["):
                return known(text.replace(pattern.text, new.text, 1), word.origin_at())
            if operation[0] in "#%":
                return known(_trimmed(text, pattern.text, operation), word.origin_at())
        return gap(word.unknown or Unknown("its ${...} is of a kind that is not followed"), origin)


def _trimmed(text: str, pattern: str, operation: str) -> str:
    sizes = range(len(text), -1, -1) if operation[1:] else range(len(text) + 1)
    for size in sizes:
        cut, rest = (
            (text[:size], text[size:]) if operation[0] == "#" else (text[len(text) - size :], text[: len(text) - size])
        )
        if fnmatch.fnmatchcase(cut, pattern):
            return rest
    return text


def _closing(text: str, opening: int) -> int:
    """Just past the bracket that closes the one at `opening`."""
    pair, depth = "()" if text[opening] == "(" else "{}", 0
    for token in _BRACKETS.finditer(text, opening):
        depth += (token[0] == pair[0]) - (token[0] == pair[1])
        if depth == 0:
            return token.end()
    return len(text) + 1


class _Fields:
    """The words so far, of which the last may still be open."""

    def __init__(self, origin: Origin) -> None:
        self.words: list[Word] = []
        self.open: list[Piece] = []
        self._origin, self._characters = origin, 0

    def add(self, word: Word) -> None:
        self._characters += len(word.text) + len(word.pieces)
        if self._characters > MAX_CHARACTERS:
            raise InputError(
                f"{self._origin}: this expands to over {MAX_CHARACTERS:,} characters. Check its variables."
            )
        self.open += word.pieces

    def end(self) -> None:
        if self.open:
            self.words.append(Word(tuple(piece for piece in self.open if piece.text) or (self.open[0],)))
        self.open = []

    def add_value(self, value: Value, split: bool) -> None:
        for number, word in enumerate(value):
            if number:
                self.end()
            for piece in word.pieces:
                for at, part in enumerate(re.split(r"\s+", piece.text) if split else [piece.text]):
                    if at:
                        self.end()
                    if part or not split:
                        self.add(Word((replace(piece, text=part),)))
