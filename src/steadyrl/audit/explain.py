"""From one config to its figures and findings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from steadyrl.audit.configs.settings import Config, Origin, Setting, Unknown
from steadyrl.audit.data import Counted, count_rows
from steadyrl.audit.fixes import Rerun, given_also, with_working_values
from steadyrl.audit.frameworks.catalogue import Release, choose_release, framework_named
from steadyrl.audit.frameworks.common import Framework
from steadyrl.audit.frameworks.keys import parse_version
from steadyrl.audit.frameworks.sheet import DEVICES, ROWS, Figure, Problem, Reader, Sheet
from steadyrl.audit.spelling import check_keys
from steadyrl.core import text
from steadyrl.core.errors import InputError
from steadyrl.core.findings import Finding

MEMORY = "memory_gb"  # on each device, for steadyrl's own recipes
PLAN_KEYS = (
    *("prompts_per_step", "rollouts_per_step", "updates_per_step", "steps_per_epoch", "clip_low", "clip_high"),
    *("accumulation", "rows_dropped_per_epoch", "kl_coef", "averaging", MEMORY),
)
TRIED_DEVICES = (*range(1, 17), 24, 32, 48, 64)
_SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Explanation:
    framework: str
    framework_version: str
    version_source: str
    file: str | None
    line: int | None  # of the launch or the call, in a script
    figures: tuple[Figure, ...]
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    @property
    def plan(self) -> dict[str, int | float | str | None]:
        """None where a figure is unknown."""
        values = {figure.name: figure.value for figure in self.figures}
        return {key: values.get(key) for key in PLAN_KEYS}


@dataclass(frozen=True)
class Worked:
    sheet: Sheet
    framework: Framework
    explanation: Explanation
    counted: Counted | None


def work_out(config: Config, version: str | None, devices: int | None, rows: int | None) -> Worked:
    framework = framework_named(config.framework)
    release = choose_release(framework, version)
    reader = Reader(config, framework.keys, release.number, framework.interpolates)
    facts = {name: Setting(n, Origin("flag")) for name, n in ((DEVICES, devices), (ROWS, rows)) if n is not None}
    if config.devices and devices is None:
        facts[DEVICES] = config.devices
    findings = [*_about_the_release(framework, release, config), *_about_the_launch(config)]
    counted = None
    try:
        counted = count_rows(Sheet(reader, facts), framework.data) if rows is None else None
    except InputError as error:
        findings.append(Finding("unreadable-data", "warning", str(error), "Or give --rows.", *_place(config.origin)))
    if counted:
        facts[ROWS] = Setting(counted.rows, counted.origin)

    def rerun(tried: Mapping[str, Setting]) -> Sheet:
        framework.explain(sheet := Sheet(reader, {**facts, **tried}))
        return sheet

    sheet = rerun({})
    findings += [with_working_values(problem, sheet, rerun) for problem in sheet.problems]
    if DEVICES in sheet.read and sheet.value(DEVICES) is None and framework.name == "trl":
        findings += _over_device_counts(sheet, rerun)
    findings += [*check_keys(sheet, framework), *_unknowns(sheet), *_repeats(sheet, counted, framework)]
    if ".experimental." in (config.entry or ""):
        message = (
            f"{config.entry} is not the stock trainer, whose rules these are, so its errors are shown as warnings."
        )
        findings = [replace(one, severity="warning") if one.severity == "error" else one for one in findings]
        findings.append(Finding("other-trainer", "note", message, None, *_place(config.origin)))
    ordered = sorted(dict.fromkeys(findings), key=lambda finding: _SEVERITIES.index(finding.severity))
    figures = tuple(sheet.figures.values())
    explanation = Explanation(
        framework.name, release.text, release.chosen, *_place(config.origin), figures, tuple(ordered)
    )
    return Worked(sheet, framework, explanation, counted)


def _place(origin: Origin) -> tuple[str | None, int | None]:
    return origin.file, origin.line


def _about_the_release(framework: Framework, release: Release, config: Config) -> list[Finding]:
    newest = parse_version(framework.newest) or ()
    if framework.oldest <= release.number and release.number[:2] <= newest[:2]:
        return []
    known = f"{'.'.join(map(str, framework.oldest))} to {framework.newest}"
    message = f"{framework.title} is known from {known}, so {release.text} is read by the nearest rules."
    return [Finding("unknown-version", "note", message, None, *_place(config.origin))]


def _about_the_launch(config: Config) -> Iterator[Finding]:
    if config.cut_short:
        message = "The launch command ends above this line, so these arguments and those below are never passed."
        fix = "End the line above with a backslash, with no space or comment after it."
        yield Finding("lost-arguments", "warning", message, fix, *_place(config.cut_short))
    if config.entry and config.entry == config.origin.file:
        message = "This script takes its settings from its command line, so these are TRL's defaults and the overrides."
        yield Finding(
            "settings-elsewhere", "note", message, "Check the script that launches it.", *_place(config.origin)
        )


def _over_device_counts(sheet: Sheet, rerun: Rerun) -> list[Finding]:
    """TRL's sizes are per device. An error that holds for every count is an error; others depend on the launch."""
    sheets = {count: rerun({DEVICES: Setting(count, Origin("flag"))}) for count in TRIED_DEVICES}
    failing = {count: errors for count, one in sheets.items() if (errors := _errors(one.problems))}
    working = [count for count in sheets if count not in failing]
    place, fix = _place(sheet.config.origin), "Give --devices N: the number of training processes."
    examples = [
        f"{sheets[count].figures['prompts_per_step'].value} prompts and "
        f"{sheets[count].figures['rollouts_per_step'].value} rollouts a step on {count}"
        for count in dict.fromkeys([*working[:1], *({8} & {*working})])
        if sheets[count].figures["prompts_per_step"].value and sheet.figures["rollouts_per_step"].value is None
    ]
    message = "The number of devices is not in a TRL config." + f" It gives {', and '.join(examples)}." * bool(examples)
    findings = [Finding("unknown-value", "note", message, fix, *place)]
    if not failing or _errors(sheet.problems):
        return findings
    count, (problem, *_) = next(iter(failing.items()))
    first = with_working_values(problem, sheets[count], given_also(rerun, {DEVICES: sheets[count].facts[DEVICES]}))
    if not working:
        return [replace(first, message=f"On any number of devices it fails. On {count}: {first.message}"), *findings]
    listed = ", ".join(map(str, working[:8])) + (", ..." if working[8:] else "")
    message = f"It runs on {listed} devices. On {count}: {first.message}"
    return [replace(first, rule="depends-on-devices", severity="warning", message=message, fix=fix), *findings]


def _errors(problems: Sequence[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.finding.severity == "error"]


def _unknowns(sheet: Sheet) -> list[Finding]:
    by_cause: dict[Unknown, list[str]] = {}
    for key, one in sheet.read.items():
        if isinstance(one.value, Unknown):
            by_cause.setdefault(one.value, []).append(key)
    findings = []
    for unknown, keys in by_cause.items():
        named = " and ".join(keys) if len(keys) < 3 else f"{keys[0]} and {len(keys) - 1} other keys"
        ways = [f"--var {unknown.variable}=VALUE"] * bool(unknown.variable)
        ways.append("--devices N" if keys[0] == DEVICES else f"the override {keys[0]}=VALUE")
        message = f"{named} {'is' if len(keys) == 1 else 'are'} unknown, since {unknown.why}."
        findings.append(
            Finding(
                "unknown-value", "note", message, f"Give {', or '.join(ways)}.", *_place(sheet.read[keys[0]].origin)
            )
        )
    return findings


def _repeats(sheet: Sheet, counted: Counted | None, framework: Framework) -> list[Finding]:
    if counted is None or counted.distinct_prompts in (None, counted.rows):
        return []
    distinct = text.counted(counted.distinct_prompts or 0, "distinct prompt")
    effect = "Each copy gets a group of its own, which multiplies that prompt's rollouts"
    if framework.data.merges_duplicates:
        effect = "Copies in one step merge into one larger group"
    message = f"The data's {counted.rows} rows hold {distinct}. {effect}."
    fix = "Remove the copies. If they are there to fill a batch, make the batch smaller."
    return [Finding("duplicate-prompts", "warning", message, fix, *_place(counted.origin))]
