"""`steadyrl convert`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from steadyrl.cli.options import (
    AsJson,
    Devices,
    Framework,
    FrameworkVersion,
    Overrides,
    Variables,
    print_json,
    say,
    variables_of,
)
from steadyrl.core.errors import InputError
from steadyrl.core.files import write_atomically


def command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A config or a launch script.", show_default=False)],
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option(metavar="RECIPE", help="Where to write it; printed if left out.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing RECIPE.")] = False,
    line: Annotated[
        int | None, typer.Option(metavar="N", help="Of several runs in FILE, the one on this line.")
    ] = None,
    framework: Framework = None,
    framework_version: FrameworkVersion = None,
    devices: Devices = None,
    var: Variables = None,
    as_json: AsJson = False,
) -> None:
    """Write the steadyrl recipe that equals a config of TRL, verl, EasyR1 or NeMo-RL."""
    from steadyrl.audit.conversion.convert import convert

    if output and output.exists() and (not force or output.is_dir() or (Path(file).exists() and output.samefile(file))):
        raise InputError(f"{output} already exists. Choose another --output, or add --force to replace a recipe.")
    options: dict[str, Any] = {
        "framework": framework,
        "framework_version": framework_version,
        "devices": devices,
        "line": line,
    }
    folder = output.absolute().parent if output else None
    converted = convert(file, overrides or (), variables=variables_of(var), folder=folder, **options)
    if output:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(output, converted.text)
        except OSError as error:
            raise InputError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None
    if as_json:
        print_json(asdict(converted))
    elif output:
        say("\n".join(converted.report))
        say(f"\nWrote {output}. Next: steadyrl train {output}", "green")
    else:
        say(converted.text.removesuffix("\n"))
