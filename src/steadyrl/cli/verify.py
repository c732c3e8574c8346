"""`steadyrl verify`"""

from dataclasses import asdict
from typing import Annotated

import typer

from steadyrl.cli.options import AsJson, Overrides, RecipeFile, print_json, stdout_kept_clear


def command(
    recipe: RecipeFile,
    overrides: Overrides = None,
    against: Annotated[
        str | None, typer.Option(metavar="trl", help="Also compare a step with TRL's GRPOTrainer.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check steadyrl's promises on the recipe's own model and data."""
    from steadyrl.api import verify
    from steadyrl.training.display import Printer

    with stdout_kept_clear(as_json):
        verification = verify(recipe, overrides or (), against=against)
    if as_json:
        print_json({"ok": verification.ok, **asdict(verification)})
    else:
        printer = Printer()
        printer.say(f"{'':<6}{'check':<26}{'difference':>10}{'tolerance':>11}", "bold")
        for check in verification.checks:
            figures = f"{check.difference:>10.2g}{check.tolerance:>11.2g}"
            printer.say(
                f"{'ok' if check.ok else 'FAIL':<6}{check.name:<26}{figures}  {check.detail}", "" if check.ok else "red"
            )
        if verification.ok:
            printer.say("Every check passed.", "green")
        else:
            printer.say(
                "A check failed. Try model.dtype=float32 to rule out rounding, then memory.share_prefix=false.", "red"
            )
    raise typer.Exit(0 if verification.ok else 1)
