"""Bash's `$(( ))`, on whole numbers. Python's parser reads it, and nothing is evaluated but these operators."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

from steadyrl.audit.configs.settings import Unknown

_LIMIT = 2**63


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)  # towards 0, as in C


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * _quotient(a, b),
    ast.Pow: lambda a, b: a ** min(b, 64),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.And: all,
    ast.Or: any,
}


class _NotKnown(Exception):
    """Carries the Unknown."""


def calculate(expression: str, variable: Callable[[str], int | Unknown]) -> int | Unknown:
    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                result = number
            case ast.Name(id=name):
                if isinstance(found := variable(name), Unknown):
                    raise _NotKnown(found)
                result = found
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                result = _OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(sign, operand):
                result = _OPERATORS[type(sign)](value(operand))
            case ast.BoolOp(joint, operands):
                result = _OPERATORS[type(joint)](map(value, operands))
            case ast.IfExp(condition, chosen, other):
                result = value(chosen if value(condition) else other)
            case _:
                raise ValueError
        if abs(result) >= _LIMIT:
            raise ValueError
        return int(result)

    text = " ".join(expression.split()).replace("&&", " and ").replace("||", " or ")
    if choice := re.fullmatch(r"([^?]+)\?([^?:]+):([^?]+)", text):
        text = f"({choice[2]}) if ({choice[1]}) else ({choice[3]})"
    try:
        with warnings.catch_warnings(action="ignore"):
            return value(ast.parse(text[:10_000].strip() or "0", mode="eval").body)
    except _NotKnown as error:
        unknown: Unknown = error.args[0]
        return unknown
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
        return Unknown("its arithmetic could not be worked out")
