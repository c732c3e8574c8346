"""The frameworks by name, and which version of each a config is read for."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from steadyrl.audit.configs.source import Disk
from steadyrl.audit.frameworks.common import Framework
from steadyrl.audit.frameworks.keys import Version, parse_version
from steadyrl.core.errors import InputError, did_you_mean

_MODULES = {"steadyrl": "own", "trl": "trl", "verl": "verl", "easyr1": "easyr1", "nemo-rl": "nemo"}
_ALIASES = {"nemo": "nemo-rl", "nemorl": "nemo-rl", "nemo_rl": "nemo-rl", "easy-r1": "easyr1", "open-r1": "trl"}


@dataclass(frozen=True)
class Release:
    text: str
    number: Version
    chosen: Literal["given", "installed", "newest known"]


def framework_named(name: str) -> Framework:
    """Imported one at a time, since steadyrl's own takes pydantic, which takes a while."""
    if (module := _MODULES.get(_ALIASES.get(name.lower(), name.lower()))) is None:
        raise InputError(f"There is no framework called {name}. {did_you_mean(name, _MODULES)}")
    framework: Framework = importlib.import_module(f"steadyrl.audit.frameworks.{module}").FRAMEWORK
    return framework


def choose_release(framework: Framework, given: str | None) -> Release:
    if given is not None:
        if (number := parse_version(given)) is None:
            raise InputError(f"{given} is not a version. Write it as in {framework.newest.partition('+')[0]}.")
        return Release(given, number, "given")
    if (text := _installed(framework)) and (number := parse_version(text)):
        return Release(text, number, "installed")
    return Release(framework.newest, parse_version(framework.newest) or (), "newest known")


def _installed(framework: Framework) -> str | None:
    """From the folder's name: importing importlib.metadata would take as long as checking a config."""
    pattern = f"{framework.distribution.replace('-', '_')}-*.dist-info"
    if (found := next((path for entry in sys.path if entry for path in Path(entry).glob(pattern)), None)) is None:
        return None
    headers = (Disk().read(str(found / "METADATA"), 2000) or b"").partition(b"\n\n")[0]
    is_easyr1 = b"easyr1" in headers.lower()
    return found.stem.partition("-")[2] if is_easyr1 == (framework.name == "easyr1") else None
