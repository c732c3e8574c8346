"""The defaults of a Python file's dataclasses, and its constants, without running it."""

import ast
import warnings
from dataclasses import dataclass

from steadyrl.audit.configs.python_values import Evaluator, Record
from steadyrl.audit.configs.settings import Setting, Unknown
from steadyrl.core.errors import InputError


@dataclass(frozen=True)
class Defaults:
    fields: dict[str, Setting]  # as Class.field
    constants: dict[str, Setting]


def read_defaults(text: str, path: str) -> Defaults:
    evaluator, defaults = Evaluator(path, {}, {}), Defaults({}, {})
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(text)
        for statement in module.body:
            if isinstance(statement, ast.ClassDef):
                _read_class(statement, statement.name, evaluator, defaults.fields)
            elif assigned := _assignment(statement):
                name, value = assigned
                evaluator.names[name] = evaluator.setting(value)
                _put(defaults.constants, name, evaluator.names[name], value)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise InputError(f"{path}:{line}: not valid Python: {getattr(error, 'msg', error)}.") from None
    except (RecursionError, MemoryError):
        raise InputError(f"{path} nests too deeply to be read. Simplify it.") from None
    return defaults


def _assignment(statement: ast.stmt) -> tuple[str, ast.expr] | None:
    match statement:
        case ast.AnnAssign(ast.Name(id=name), _, ast.expr() as value) | ast.Assign([ast.Name(id=name)], value):
            return None if name.startswith("_") else (name, value)
    return None


def _read_class(node: ast.ClassDef, label: str, evaluator: Evaluator, into: dict[str, Setting]) -> None:
    for statement in node.body:
        if isinstance(statement, ast.ClassDef):
            _read_class(statement, f"{label}.{statement.name}", evaluator, into)
        elif (assigned := _assignment(statement)) and (default := _default(assigned[1])):
            _put(into, f"{label}.{assigned[0]}", evaluator.setting(default), default)


def _default(value: ast.expr) -> ast.expr | None:
    """What is inside `field(...)`, or pydantic's `Field(...)`."""
    if not (
        isinstance(value, ast.Call) and getattr(value.func, "attr", getattr(value.func, "id", "")).lower() == "field"
    ):
        return value
    given = {keyword.arg: keyword.value for keyword in value.keywords}
    match given.get("default_factory"):
        case None:
            return given.get("default") or next(iter(value.args), None)
        case ast.Lambda(body=body):
            return body
        case ast.Name(id="list" | "tuple" | "set" | "dict" as name) as factory:
            return ast.copy_location(ast.Dict([], []) if name == "dict" else ast.List([]), factory)
        case factory:
            return ast.copy_location(ast.Call(factory, [], []), factory)


def _put(into: dict[str, Setting], key: str, setting: Setting, written: ast.expr) -> None:
    if not isinstance(record := setting.value, Record):
        into[key] = setting
    elif record.unread or not record.fields:
        into[key] = Setting(Unknown("", spelling=ast.unparse(written)) if record.unread else {}, setting.origin)
    else:
        for name, one in record.fields.items():
            _put(into, f"{key}.{name}", one, written)
