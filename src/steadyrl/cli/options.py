"""What the commands have in common."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from steadyrl.core.errors import InputError
from steadyrl.core.files import to_json
from steadyrl.core.text import printable

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe, in YAML.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="a.b=value", help="Settings that replace the recipe's.", show_default=False),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
Framework = Annotated[
    str | None, typer.Option(metavar="F", help="steadyrl, trl, verl, easyr1 or nemo-rl; detected if left out.")
]
FrameworkVersion = Annotated[
    str | None, typer.Option(metavar="V", help="The installed version if left out, or else the newest known.")
]
Devices = Annotated[int | None, typer.Option(metavar="N", help="GPUs in all; for TRL, the training processes.")]
Variables = Annotated[
    list[str] | None, typer.Option("--var", metavar="NAME=VALUE", help="An environment variable that a script reads.")
]


def split_inputs(inputs: list[str]) -> tuple[list[str], list[str]]:
    """Paths, and `a.b=value` overrides."""
    is_override = [("=" in text or text.startswith("~")) and not os.path.exists(text) for text in inputs]  # noqa: PTH110
    paths = [text for text, override in zip(inputs, is_override, strict=True) if not override]
    if not paths:
        raise InputError("No file is named. Give a config, a launch script or a folder before any overrides.")
    return paths, [text for text, override in zip(inputs, is_override, strict=True) if override]


def variables_of(given: list[str] | None) -> dict[str, str]:
    if any("=" not in text for text in given or ()):
        raise InputError("--var needs a name and a value, as in --var NNODES=2.")
    return dict(text.split("=", 1) for text in given or ())


def say(text: str = "", colour: str | None = None, bold: bool = False, stderr: bool = False) -> None:
    """Lighter than rich, which a command that answers in a blink has no time to import."""
    encoding = (sys.stderr if stderr else sys.stdout).encoding or "utf-8"
    typer.secho(
        printable(text).encode(encoding, "backslashreplace").decode(encoding), fg=colour, bold=bold or None, err=stderr
    )


def stdout_kept_clear(as_json: bool) -> AbstractContextManager[Any]:
    """With --json, whatever a library or a reward prints goes to standard error."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def print_json(value: Any) -> None:
    print(to_json(value, indent=2, ascii_only=True))  # safe under any locale
