"""The values of Python expressions that need nothing to be run: literals, arithmetic and known names."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from steadyrl.audit.configs.settings import Origin, Setting, Unknown
from steadyrl.core.text import excerpt

MAX_ITEMS = 1_000_000
MAX_MAGNITUDE = 1e30
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.Gt: operator.gt,
    ast.LtE: operator.le,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {f.__name__: f for f in (int, float, bool, str, len, min, max, round)}
_SCALARS = int | float | str | None


@dataclass
class Record:
    """A dict, an object or a call's keywords: named values, each with its own place."""

    kind: str  # "dict", or the name of the class or function
    fields: dict[str, Setting] = field(default_factory=dict)
    unread: Unknown | None = None  # why it may have more
    origin: Origin = field(default_factory=lambda: Origin("default"))


def plain(value: Any, depth: int = 8) -> Any:
    if isinstance(value, Record):
        if value.kind != "dict" or value.unread or not depth:
            return value.unread or Unknown(f"it is made by {value.kind}(...)")
        return {name: plain(one.value, depth - 1) for name, one in value.fields.items()}
    return value


class Evaluator:
    def __init__(self, path: str, lines: Mapping[int, int], variables: Mapping[str, str]) -> None:
        """`lines` maps the code's lines to the file's, where they differ."""
        self._path, self._lines, self._variables = path, lines, variables
        self.names: dict[str, Setting] = {}
        self.on_call: Callable[[str, ast.Call, Record], Any] = lambda *_: None

    def origin(self, node: ast.expr | ast.stmt | ast.keyword) -> Origin:
        return Origin("file", self._path, self._lines.get(node.lineno, node.lineno))

    def setting(self, node: ast.expr) -> Setting:
        """A name's value keeps the place where it was written."""
        match node:
            case ast.Name(id=name) if name in self.names:
                return self.names[name]
            case (
                ast.Attribute(value=holder, attr=key) | ast.Subscript(value=holder, slice=ast.Constant(value=str(key)))
            ):
                if _dotted(holder) == "os.environ":
                    return Setting(self._environment(key, None), self.origin(node))
                if isinstance(record := self.value(holder), Record) and key in record.fields:
                    return record.fields[key]
                if isinstance(record, Record) and record.kind == "load_dataset":
                    return Setting(
                        Record(record.kind, {"split": Setting(key, self.origin(node))} | record.fields), record.origin
                    )
                return Setting(self._unknown(node), self.origin(node))
        try:
            value = self._computed(node)
            if isinstance(value, Unknown) and not isinstance(node, ast.Name):
                value = replace(value, spelling=ast.unparse(node))
            return Setting(value, self.origin(node))
        except (ArithmeticError, TypeError, ValueError, LookupError):
            return Setting(self._unknown(node), self.origin(node))

    def value(self, node: ast.expr) -> Any:
        return self.setting(node).value

    def _unknown(self, node: ast.expr) -> Unknown:
        named = _dotted(node.func if isinstance(node, ast.Call) else node)
        why = f"it comes from {excerpt(named, 60) if named else 'code'} at {self.origin(node)}"
        return Unknown(why, spelling=ast.unparse(node))

    def _computed(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=constant) if isinstance(constant, _SCALARS):
                return constant
            case ast.List(elts=items) | ast.Tuple(elts=items) if not any(isinstance(i, ast.Starred) for i in items):
                return [self.value(item) for item in items]
            case ast.Dict(keys=keys, values=values):
                names = (None if key is None else str(self.value(key)) for key in keys)
                return self._record("dict", list(zip(names, values, strict=True)), node)
            case ast.BinOp(left, ast.BitOr(), right):
                return self._record("dict", [(None, left), (None, right)], node)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return _applied(_OPERATORS[type(sign)], [self.value(left), self.value(right)])
            case ast.UnaryOp(unary, operand):
                return _applied(_OPERATORS[type(unary)], [self.value(operand)])
            case ast.BoolOp(joint, [*firsts, last]):
                for value in map(self.value, firsts):
                    if isinstance(value, Unknown) or bool(value) == isinstance(joint, ast.Or):
                        return value
                return self.value(last)
            case ast.IfExp(test, chosen, other):
                return (
                    holds if isinstance(holds := self.value(test), Unknown) else self.value(chosen if holds else other)
                )
            case ast.JoinedStr(parts):
                values = [self.value(part.value if isinstance(part, ast.FormattedValue) else part) for part in parts]
                return _applied(lambda *texts: "".join(map(str, texts)), values)
            case ast.Call():
                return self._call(node)
        for child in ast.iter_child_nodes(node):  # a config may be built anywhere
            if isinstance(child, ast.expr):
                self.value(child)
        return self._unknown(node)

    def _record(self, kind: str, entries: list[tuple[str | None, ast.expr]], node: ast.expr) -> Record:
        record = Record(kind, origin=self.origin(node))
        for name, expression in entries:
            found = self.setting(expression)
            if name is not None:
                record.fields[name] = found
            elif isinstance(found.value, Record) and found.value.kind in ("dict", "arguments", "class"):
                record.fields |= found.value.fields
                record.unread = record.unread or found.value.unread
            else:
                record.unread = Unknown(f"the arguments at {self.origin(expression)} are not known", may_be_absent=True)
        return record

    def _call(self, node: ast.Call) -> Any:
        dotted = _dotted(node.func)
        name = dotted.rpartition(".")[2]
        arguments = [self.setting(argument) for argument in node.args]
        values = [argument.value for argument in arguments]
        record = self._record(name, [(keyword.arg, keyword.value) for keyword in node.keywords], node)
        if dotted in ("os.getenv", "os.environ.get") and values:
            return self._environment(values[0], values[1:])
        if dotted in _FUNCTIONS and not node.keywords:
            return _applied(_FUNCTIONS[dotted], values)
        if dotted in ("dict", "vars", "asdict", "dataclasses.asdict"):
            spread = [(None, argument) for argument in node.args] + [(k.arg, k.value) for k in node.keywords]
            return self._record("dict", spread, node)
        record.fields = {str(at): argument for at, argument in enumerate(arguments)} | record.fields
        result = self.on_call(dotted, node, record)
        return self._unknown(node) if result is None else result

    def _environment(self, name: Any, default: list[Any] | None) -> Any:
        if name in self._variables:
            return self._variables[name]
        return default[0] if default else Unknown(f"it comes from ${name}", str(name))


def _applied(function: Callable[..., Any], values: list[Any]) -> Any:
    if unknown := next((value for value in values if isinstance(value, Unknown)), None):
        return unknown
    sequences = [value for value in values if isinstance(value, str | list)]
    numbers = [abs(value) for value in values if isinstance(value, int | float)]
    grows = sum(map(len, sequences)) * (max(numbers, default=1) if function is operator.mul else 1)
    nested = function not in (len, operator.mul, operator.add) and any(isinstance(one, list) for one in values)
    if (
        grows > MAX_ITEMS
        or max(numbers, default=0) > MAX_MAGNITUDE
        or nested
        or any(isinstance(v, Record) for v in values)
    ):
        raise ValueError
    if (function is operator.pow and numbers[-1] > 100) or (function is operator.mod and sequences):
        raise ValueError
    if function is round and max(numbers[1:], default=0) > 100:
        raise ValueError
    return function(*values)


def _dotted(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
