"""The configs that trainers print as they start. They are parsed, and never evaluated."""

import ast
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from steadyrl.audit.configs.settings import Origin, Settings
from steadyrl.audit.configs.values import parse_value
from steadyrl.core.errors import InputError
from steadyrl.core.yaml_text import parse_yaml

MAX_LINES = 5000


def starts_a_dump(line: str) -> bool:
    return (
        line in ("Config", "Final config:") or line.startswith("{'actor_rollout_ref':") or line.endswith("GRPOConfig(")
    )


def continues_a_dump(lines: Sequence[str], line: str) -> bool:
    if len(lines) >= MAX_LINES:
        return False
    if lines[0] == "Config":
        return bool(re.match(r"\w+:$|  +\S", line))
    if lines[0].endswith("GRPOConfig("):
        return bool(re.match(r"\w+=", line))
    return line.startswith(" ") or (len(lines) == 1 and lines[0] == "Final config:")


def read_dump(lines: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The framework, and its settings by dotted key; none if other output has broken into them."""
    framework = {"Config": "easyr1", "Final config:": "nemo-rl"}.get(lines[0], "trl" if lines[0][0] != "{" else "verl")
    values: Any = None
    with (
        suppress(InputError, SyntaxError, ValueError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        if framework == "trl":
            pairs = (line.removesuffix(",").partition("=") for line in lines[1:])
            values = {key: None if text == "None" else parse_value(text) for key, _, text in pairs}
        elif framework == "easyr1":
            values = parse_yaml(re.sub(r"!!python/\S+", "", "\n".join(lines[1:])), "the config").value
        else:
            values = _literal(ast.parse("\n".join(lines[framework == "nemo-rl" :]), mode="eval").body)
    return framework, dotted(values)


def dotted(values: Any) -> dict[str, Any]:
    leaves = Settings.of(values, Origin("file")).leaves() if isinstance(values, dict) else ()
    return {key: setting.value for key, setting in leaves}


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Dict(keys, values):
            return {str(_literal(key)): _literal(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.Call(args=[], keywords=keywords):  # a dataclass or a pydantic model
            return {str(keyword.arg): _literal(keyword.value) for keyword in keywords}
        case ast.List(items) | ast.Tuple(items):
            return [_literal(item) for item in items]
        case ast.Constant(value) if isinstance(value, str | int | float | None):
            return value
    return parse_value(ast.unparse(node))
