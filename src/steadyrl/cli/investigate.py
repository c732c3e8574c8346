"""`steadyrl investigate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from steadyrl.audit.history import MAX_WAIT_SECONDS
from steadyrl.cli import remote
from steadyrl.cli.options import AsJson, Framework, print_json, say
from steadyrl.core.errors import InputError
from steadyrl.core.files import write_atomically
from steadyrl.core.text import counted

if TYPE_CHECKING:
    from steadyrl.audit.history.investigation import Investigation

_MAX_DIFF_LINES, _MAX_FILES = 120, 12
_VERDICTS = {
    "learning": "This edit can alter what is learned, so it is a possible cause of instability",
    "resources": "This edit changes only memory and speed, so it is an unlikely cause of instability",
    "none": "This edit has no effect on training, so it is an unlikely cause of instability",
    "unknown": "Whether this edit can alter what is learned is unknown",
}


def command(
    repo: remote.Repo,
    file: Annotated[str, typer.Option(metavar="F", help="The config, from the repository's root.", show_default=False)],
    param: Annotated[str, typer.Option(metavar="P", help="A dotted path or a unique leaf name.", show_default=False)],
    before: Annotated[
        str, typer.Option("--from", metavar="X", help="Its old value; null if absent.", show_default=False)
    ],
    after: Annotated[str, typer.Option("--to", metavar="Y", help="Its new value.", show_default=False)],
    also: Annotated[
        list[str] | None, typer.Option(metavar="P", help="Another setting to report; without it, all that changed.")
    ] = None,
    keyword: Annotated[list[str] | None, typer.Option(metavar="K", help="Text to find in issues.")] = None,
    whole_words: Annotated[bool, typer.Option("--whole-words", help="OOM then does not match room.")] = False,
    no_pull_requests: Annotated[bool, typer.Option("--no-pull-requests", help="Only true issues.")] = False,
    every_match: Annotated[bool, typer.Option("--all", help="Name the older commits that match, too.")] = False,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="In place of ANALYSIS_RESULTS.json.")] = None,
    commit: Annotated[bool, typer.Option("--commit", help="Also commit the file through the API.")] = False,
    offline: Annotated[bool, typer.Option("--offline", help="In a clone, fetch nothing.")] = False,
    until: remote.Until = None,
    framework: Framework = None,
    framework_version: remote.VersionThen = None,
    api_url: remote.ApiUrl = None,
    no_cache: remote.NoCache = False,
    max_wait: remote.MaxWait = MAX_WAIT_SECONDS,
    as_json: AsJson = False,
) -> None:
    """Find the commit that changed a setting from X to Y, and the issues that speak of it."""
    from steadyrl.audit.history.investigation import RESULTS_FILE, commit_results, investigate

    with remote.shown_access(api_url, no_cache, max_wait, offline) as access:
        found = investigate(
            *(repo, file, param, before, after),
            also=also or (),
            keywords=keyword or (),
            whole_words=whole_words,
            pull_requests=not no_pull_requests,
            every_match=every_match,
            until=until,
            framework=framework,
            framework_version=framework_version,
            access=access,
        )
    if not as_json:
        _print(found, has_keywords=bool(keyword), searched_on=every_match)
    remote.say_findings(found.findings, stderr=as_json)

    path = output / RESULTS_FILE if output and output.is_dir() else output or found.folder / RESULTS_FILE
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, found.text)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from None
    say(f"Wrote {path}", "green", stderr=as_json)
    if commit:
        sha = commit_results(repo, found, path.name, access)
        say(f"Committed it as {sha}" if sha else "The repository holds this file already.", "green", stderr=as_json)
    if as_json:
        print_json(dict(found.results))


def _print(found: "Investigation", has_keywords: bool, searched_on: bool) -> None:
    change, login = found.change, found.results["commit_author"]
    say(f"commit {change.sha}", bold=True)
    say(
        remote.one_line(
            f"{change.date}  {change.author or 'no author'}{f' (@{login})' * bool(login)}  {change.subject}"
        )
    )
    say()
    for one in found.reported:
        remote.say_change(one, with_reason=True)
    if found.other_changes:
        say("\nIts other changes to this config", bold=True)
        for one in found.other_changes:
            remote.say_change(one, with_reason=one.effect == "learning")
    say(f"\nIt touches {counted(len(found.files), 'file')}", bold=True)
    for file in found.files[:_MAX_FILES]:
        say(remote.one_line(f"  {file.status:<9}{file.path}"))
    say("  ...\n" * bool(found.files[_MAX_FILES:]))
    for line in found.diff[:_MAX_DIFF_LINES]:
        say(f"  {line[:300]}", {"+": "green", "-": "red"}.get(line[:1]))
    if found.diff[_MAX_DIFF_LINES:]:
        say(f"  ... and {counted(len(found.diff) - _MAX_DIFF_LINES, 'more line')}")

    if searched_on:
        say(f"\n{counted(len(found.older_matches), 'older commit')} made the same change", bold=True)
        for one in found.older_matches:
            say(remote.one_line(f"  {one.sha}  {one.date}  {one.subject}"))
    if has_keywords and found.issues is not None:
        say(f"\n{counted(len(found.issues), 'related issue')}", bold=True)
        for issue in found.issues:
            kind = ", pull request" * issue.is_pull_request
            say(remote.one_line(f"  #{issue.number} {issue.title[:200]} ({issue.state}{kind})"))

    say(f"\n{_VERDICTS[change.effect]}.", remote.EFFECT_COLOURS.get(change.effect), bold=True)
    suspects = [one.param for one in (*found.reported, *found.other_changes) if one.effect == "learning"]
    if change.effect != "learning" and suspects:
        say(
            remote.one_line(f"But the same commit changes {', '.join(suspects)}, which can alter what is learned."),
            "yellow",
        )
    say()
