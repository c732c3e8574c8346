"""Finds the function that a recipe names: `file.py:function`, `package.module:function` or a built-in."""

import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from steadyrl.core.errors import InputError, did_you_mean
from steadyrl.core.text import excerpt
from steadyrl.tasks.rewards.builtin import BUILT_IN

_OWN_FOLDER = str(Path(__file__).parent)


def split_reference(reference: str) -> tuple[str, str]:
    """The file or module, and the function in it. Either may be empty."""
    if reference.endswith(".py"):
        return reference, ""
    holder, _, name = reference.rpartition(":")
    return holder, name


def find_function(reference: str, args: Mapping[str, Any]) -> Callable[..., Any]:
    holder, name = split_reference(reference)
    if not holder:
        return _built_in(name, args)
    module = _import(holder)
    own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
    name = name or next((usual for usual in ("score", "compute_score") if usual in own), "score")
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{holder} has no function called {name}. {did_you_mean(name, own)}")
    return function


def describe_exception(error: BaseException) -> str:
    """An exception from the user's code on one line, with the place where that code raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    frames = [frame for frame in frames if not frame.filename.startswith(_OWN_FOLDER)]
    theirs = [frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix))] or frames
    place = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
    return f"{type(error).__name__}: {str(error)[:500]}{place}"


def _built_in(name: str, args: Mapping[str, Any]) -> Callable[..., Any]:
    if name not in BUILT_IN:
        raise InputError(
            f"{name} is not a built-in reward; name your own as file.py:function. " + did_you_mean(name, BUILT_IN)
        )
    if name == "math" and importlib.util.find_spec("math_verify") is None:
        raise InputError("it needs math-verify. Install it with `pip install math-verify`.")
    if (pattern := args.get("pattern")) is not None:
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise InputError(f"args.pattern is {excerpt(pattern)}, not a regular expression: {error}.") from None
    return BUILT_IN[name]


def _import(holder: str) -> ModuleType:
    if holder.endswith(".py") and not Path(holder).is_file():
        raise InputError(f"the file {holder} does not exist. Paths in a recipe are relative to the recipe.")
    folder = str(Path(holder).parent if holder.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a reward file called math.py hides nothing
    try:
        return _import_file(holder) if holder.endswith(".py") else importlib.import_module(holder)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {holder} failed with {describe_exception(error)}") from None


def _import_file(path: str) -> ModuleType:
    module = ModuleType("steadyrl_reward_" + hashlib.sha256(path.encode()).hexdigest()[:8])
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses and pickle look a module up by name
    # Compiled from the source each time: cached bytecode can miss an edit made within the same second.
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
