"""`steadyrl history`"""

from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from steadyrl.audit.history import MAX_WAIT_SECONDS
from steadyrl.cli import remote
from steadyrl.cli.options import AsJson, Framework, print_json, say
from steadyrl.core.text import counted

if TYPE_CHECKING:
    from steadyrl.audit.history.changes import Change

_HEADINGS = {
    "learning": "Can alter what is learned",
    "unknown": "Effect unknown",
    "resources": "Only memory and speed",
    "none": "No effect on training",
}


def command(
    repo: remote.Repo,
    file: Annotated[
        str,
        typer.Argument(metavar="FILE", help="A config, a launch script or a Python file in it.", show_default=False),
    ],
    param: Annotated[str | None, typer.Option(metavar="P", help="A dotted path, a glob or a unique leaf name.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="REV", help="Only later changes, with those that can alter learning first.")
    ] = None,
    until: remote.Until = None,
    framework: Framework = None,
    framework_version: remote.VersionThen = None,
    api_url: remote.ApiUrl = None,
    no_cache: remote.NoCache = False,
    max_wait: remote.MaxWait = MAX_WAIT_SECONDS,
    as_json: AsJson = False,
) -> None:
    """List the commits that changed a config's values, and whether each change can alter what is learned."""
    from steadyrl.audit.history.query import history

    with remote.shown_access(api_url, no_cache, max_wait) as access:
        found = history(
            repo,
            file,
            param,
            since=since,
            until=until,
            framework=framework,
            framework_version=framework_version,
            access=access,
        )
    if as_json:
        print_json({"changes": list(map(vars, found.changes)), "findings": list(map(asdict, found.findings))})
    elif since:
        for effect, changes in groupby(found.changes, key=lambda change: change.effect):
            say(f"{_HEADINGS[effect]}:\n", remote.EFFECT_COLOURS.get(effect), bold=True)
            _print(list(changes), with_reasons=True)
    else:
        _print(list(found.changes), with_reasons=param is not None)
    remote.say_findings(found.findings, stderr=as_json)
    if not as_json:
        say(f"{counted(len(found.changes), 'change')} in {counted(len({one.sha for one in found.changes}), 'commit')}")


def _print(changes: "list[Change]", with_reasons: bool) -> None:
    for _, group in groupby(changes, key=lambda change: change.sha):
        remote.say_commit((listed := list(group))[0])
        for change in listed:
            remote.say_change(change, with_reasons or change.kind == "changed")
        say()
