"""`steadyrl train`"""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from steadyrl.cli.options import AsJson, Overrides, RecipeFile, print_json, stdout_kept_clear
from steadyrl.core.errors import Interrupted


def command(
    recipe: RecipeFile,
    overrides: Overrides = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run from its last checkpoint.")] = False,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Resume even with changes that alter what is learned.")
    ] = False,
    trainer: Annotated[
        str | None, typer.Option(metavar="steadyrl|trl", help="Whose trainer makes the updates; sets run.trainer.")
    ] = None,
    trl_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Train through TRL with these GRPOConfig arguments, in YAML.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a model as the recipe says."""
    from steadyrl.api import train

    try:
        with stdout_kept_clear(as_json):
            result = train(
                recipe,
                overrides or (),
                resume=resume,
                allow_changes=allow_changes,
                trainer=trainer,
                trl_config=trl_config,
            )
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(128 + stop.signal_number) from None
    if as_json:
        print_json(asdict(result))
