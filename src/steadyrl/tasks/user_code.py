"""Imports the code that a recipe names, as `file.py:name` or `package.module:name`, and reports its exceptions."""

import hashlib
import importlib
import random
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from steadyrl.core.errors import InputError, did_you_mean

FILE_MODULE_PREFIX = "steadyrl_reward_"
_OWN_FOLDER = str(Path(__file__).parent)


def split_reference(reference: str) -> tuple[str, str]:
    """The file or module, and the function in it. Either may be empty."""
    if reference.endswith(".py"):
        return reference, ""
    holder, _, name = reference.rpartition(":")
    return holder, name


def public_callables(module: ModuleType) -> dict[str, Callable[..., Any]]:
    return {key: value for key, value in vars(module).items() if callable(value) and not key.startswith("_")}


def find_callable(module: ModuleType, holder: str, name: str, usual: Sequence[str]) -> Callable[..., Any]:
    """Without a `name`, the first of the `usual` names that the module has."""
    own = public_callables(module)
    name = name or next((option for option in usual if option in own), usual[0])
    found: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(found):
        raise InputError(f"{holder} has no function called {name}. {did_you_mean(name, own)}")
    return found


def describe_exception(error: BaseException) -> str:
    """An exception from the user's code on one line, with the place where that code raised it."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    frames = [frame for frame in frames if not frame.filename.startswith(_OWN_FOLDER)]
    theirs = [frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix))] or frames
    place = f" at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
    return f"{type(error).__name__}: {str(error)[:500]}{place}"


def import_holder(holder: str) -> ModuleType:
    if holder.endswith(".py") and not Path(holder).is_file():
        raise InputError(f"the file {holder} does not exist. Paths in a recipe are relative to the recipe.")
    folder = str(Path(holder).parent if holder.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that a user's file called math.py hides nothing
    try:
        return _import_file(holder) if holder.endswith(".py") else importlib.import_module(holder)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {holder} failed with {describe_exception(error)}") from None


def _import_file(path: str) -> ModuleType:
    module = ModuleType(FILE_MODULE_PREFIX + hashlib.sha256(path.encode()).hexdigest()[:8])
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses and pickle look a module up by name
    # Compiled from the source each time: cached bytecode can miss an edit made within the same second.
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def seed_globals(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
