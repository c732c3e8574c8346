"""The `steadyrl` command."""

import importlib
import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from steadyrl.core.errors import SteadyError
from steadyrl.core.text import printable

COMMANDS = ("train", "eval", "verify", "check", "convert", "history", "investigate")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"steadyrl {importlib.import_module('importlib.metadata').version('steadyrl')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train language models, vision models and agents with GRPO, and explain the runs of any trainer."""


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_options)
    for name in names:
        app.command(name)(importlib.import_module(f"steadyrl.cli.{'evaluate' if name == 'eval' else name}").command)
    return app


def main() -> None:
    try:
        # Building the other commands would only delay the one that was asked for.
        make_app({*COMMANDS} & {*sys.argv[1:2]} or COMMANDS)(prog_name="steadyrl")
    except SteadyError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
