"""Finds the function that a recipe names: `file.py:function`, `package.module:function` or a built-in."""

import importlib
import importlib.util
import re
from collections.abc import Callable, Mapping
from typing import Any

from steadyrl.core.errors import InputError, did_you_mean
from steadyrl.core.judge import JUDGE
from steadyrl.core.text import excerpt
from steadyrl.tasks.rewards.builtin import BUILT_IN
from steadyrl.tasks.user_code import find_callable, import_holder, split_reference


def find_function(reference: str, args: Mapping[str, Any]) -> Callable[..., Any]:
    holder, name = split_reference(reference)
    if not holder:
        return _built_in(name, args)
    return find_callable(import_holder(holder), holder, name, usual=("score", "compute_score"))


def _built_in(name: str, args: Mapping[str, Any]) -> Callable[..., Any]:
    if name not in BUILT_IN:
        raise InputError(
            f"{name} is not a built-in reward; name your own as file.py:function. "
            + did_you_mean(name, [*BUILT_IN, JUDGE])
        )
    if name == "math" and importlib.util.find_spec("math_verify") is None:
        raise InputError("it needs math-verify. Install it with `pip install math-verify`.")
    if (pattern := args.get("pattern")) is not None:
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise InputError(f"args.pattern is {excerpt(pattern)}, not a regular expression: {error}.") from None
    return BUILT_IN[name]
