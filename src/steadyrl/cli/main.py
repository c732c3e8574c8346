"""The `steadyrl` command."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from steadyrl.cli import check, convert, evaluate, train, verify
from steadyrl.core.errors import SteadyError
from steadyrl.core.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("train")(train.command)
app.command("eval")(evaluate.command)
app.command("verify")(verify.command)
app.command("check")(check.command)
app.command("convert")(convert.command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"steadyrl {importlib.metadata.version('steadyrl')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train language models, vision models and agents with GRPO, and explain the configs of other trainers."""


def main() -> None:
    try:
        app(prog_name="steadyrl")
    except SteadyError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
