"""`steadyrl eval`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from steadyrl.cli.options import AsJson, Overrides, RecipeFile, print_json, stdout_kept_clear
from steadyrl.core.text import excerpt


def command(
    recipe: RecipeFile,
    overrides: Overrides = None,
    model: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A model, adapter, checkpoint or run folder to score in the recipe's place."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on the recipe's held-out tasks."""
    from steadyrl.api import evaluate
    from steadyrl.training.display import Printer, evaluation_line, number

    with stdout_kept_clear(as_json):
        evaluation = evaluate(recipe, overrides or (), weights=model)
    if as_json:
        print_json(asdict(evaluation))
        return
    printer = Printer()
    for example in evaluation.examples:
        printer.say(excerpt(example.prompt, 400), "cyan")
        printer.say(f"  ({number(example.reward, 2)}) {excerpt(example.completion, 400)}\n")
    printer.say(evaluation_line(evaluation), "bold")
    for name, value in evaluation.rewards.items():
        printer.say(f"  {name} {number(value)}")
