"""What the commands have in common."""

import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from steadyrl.core.files import to_json

RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe, in YAML.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="a.b=value", help="Settings that replace the recipe's.", show_default=False),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]


def stdout_kept_clear(as_json: bool) -> AbstractContextManager[Any]:
    """With --json, whatever a library or a reward prints goes to standard error."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def print_json(value: Any) -> None:
    print(to_json(value, indent=2, ascii_only=True))  # safe under any locale
