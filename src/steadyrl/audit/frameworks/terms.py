"""Numbers that carry their arithmetic and their inputs with them. Anything computed from an unknown is unknown."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from steadyrl.audit.configs.settings import Origin, Unknown

Number = int | float | Fraction


@dataclass(frozen=True)
class Input:
    key: str
    value: Any
    origin: Origin


@dataclass(frozen=True)
class Term:
    value: Number | None
    formula: str
    inputs: tuple[Input, ...] = ()
    is_sum: bool = False
    is_product: bool = False

    def __mul__(self, other: "Term | int") -> "Term":
        return self._with(other, "x", operator.mul)

    def __truediv__(self, other: "Term | int") -> "Term":
        return self._with(other, "/", lambda a, b: Fraction(a) / Fraction(b))

    def __floordiv__(self, other: "Term | int") -> "Term":
        return self._with(other, "//", operator.floordiv)

    def __mod__(self, other: "Term | int") -> "Term":
        return self._with(other, "mod", operator.mod)

    def __sub__(self, other: "Term | int") -> "Term":
        return self._with(other, "-", lambda a, b: round(a - b, 12))

    def rounded_up(self) -> "Term":
        return Term(None if self.value is None else int(-(-self.value // 1)), f"ceil({self.formula})", self.inputs)

    def below(self, other: "Term | int") -> bool:
        """Whether it is known to be."""
        limit = other.value if isinstance(other, Term) else other
        return self.value is not None and limit is not None and self.value < limit

    def named(self, label: str) -> "Term":
        return Term(self.value, f"{spelled(self.value)} ({label})", self.inputs)

    def __str__(self) -> str:
        return self.formula + (f" = {spelled(self.value)}" if self.is_sum or self.is_product else "")

    def _with(self, other: "Term | int", sign: str, apply: Callable[[Any, Any], Any]) -> "Term":
        right = other if isinstance(other, Term) else Term(other, str(other))
        value = None
        if self.value is not None and right.value is not None and (right.value or sign in "x-"):
            value = apply(self.value, right.value)
        if isinstance(value, Fraction) and value.denominator == 1:
            value = int(value)
        first = f"({self.formula})" if self.is_sum and sign != "-" else self.formula
        second = f"({right.formula})" if right.is_sum or (right.is_product and sign not in "x-") else right.formula
        mine = {one.key for one in self.inputs}
        inputs = (*self.inputs, *(one for one in right.inputs if one.key not in mine))
        return Term(value, f"{first} {sign} {second}", inputs, is_sum=sign == "-", is_product=sign != "-")


def spelled(value: Any) -> str:
    if value is None or isinstance(value, Unknown):
        return "?"
    return f"{float(value):g}" if isinstance(value, float | Fraction) else str(value)
