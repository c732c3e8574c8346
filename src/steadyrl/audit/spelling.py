"""Keys that are written and will not do what they seem to: misspelt, renamed, not in this version, or set twice."""

import difflib

from steadyrl.audit.frameworks.common import Framework
from steadyrl.audit.frameworks.sheet import Sheet
from steadyrl.core.findings import Finding

MAX_SUSPECTS = 300  # comparing names is slow, and a file with more unknown keys is not misspelt
_NEAR = 0.86


def check_keys(sheet: Sheet, framework: Framework) -> list[Finding]:
    keys, findings = framework.keys, []
    for key, origin in sheet.config.repeats:
        message = f"{key} is set twice in one file. " + (
            "OmegaConf refuses that." if framework.interpolates else "The later value wins."
        )
        refused = framework.interpolates or framework.name == "steadyrl"
        rule, fix = "conflict" if refused else "repeated-key", "Keep one of them."
        message = f"{key} is set twice in one file." if framework.name == "steadyrl" else message
        findings.append(Finding(rule, "error" if refused else "warning", message, fix, origin.file, origin.line))
    if framework.name == "steadyrl":  # its own validation has refused any other key
        return findings

    every, suspects = keys.all(), 0
    sections = {key.rsplit(".", depth)[0] for key in every for depth in range(1, key.count(".") + 1)}
    for key, setting in sheet.config.settings.leaves():
        fault = None
        if not keys.exists(key, sheet.version):
            fault = _outside_this_version(key, sheet, framework)
        elif key in keys.renamed and key not in every:
            fault = (
                "renamed-key",
                f"{framework.title} has no key {key}, so {framework.on_unknown_key}.",
                _use(key, framework),
            )
        elif key not in every and key not in sections and (suspects := suspects + 1) <= MAX_SUSPECTS:
            fault = _misspelt(key, every, sheet, framework)
        if fault:
            findings.append(Finding(fault[0], "warning", *fault[1:], setting.origin.file, setting.origin.line))
    return findings


def _use(key: str, framework: Framework) -> str:
    return f"Use {framework.keys.renamed[key]}." if key in framework.keys.renamed else "Remove it."


def _outside_this_version(key: str, sheet: Sheet, framework: Framework) -> tuple[str, str, str]:
    keys, version = framework.keys, sheet.version
    if version < keys.added.get(key, ()):
        since = ".".join(map(str, keys.added[key]))
        older = [
            old for old, new in keys.renamed.items() if new == key and old in keys.removed and keys.exists(old, version)
        ]
        fix = f"Use {older[0]}, or upgrade." if older else "Upgrade, or remove it."
        return "ignored-key", f"{key} came with {framework.title} {since}, so here {framework.on_unknown_key}.", fix
    until = ".".join(map(str, keys.removed[key]))
    rule = "renamed-key" if key in keys.renamed else "ignored-key"
    return rule, f"{key} left {framework.title} in {until}, so {framework.on_unknown_key}.", _use(key, framework)


def _misspelt(key: str, every: list[str], sheet: Sheet, framework: Framework) -> tuple[str, str, str] | None:
    section, _, leaf = key.rpartition(".")
    listed_whole = framework.keys.effect(key) != "unknown"  # its section is known, and not its keys
    closed = not listed_whole and ("" in framework.closed_sections or section in framework.closed_sections)
    siblings = {name.rpartition(".")[2]: name for name in every if name.rpartition(".")[0] == section}
    near = difflib.get_close_matches(leaf.lower(), siblings, n=1, cutoff=0.78 if closed else _NEAR)
    meant = siblings[near[0]] if (near and not _is_a_relative(leaf, near[0])) or (near and closed) else None
    if meant is None and not listed_whole:  # perhaps it is in the wrong section, or the section is misspelt
        same_leaf = [name for name in every if name.endswith(f".{leaf}") or name == leaf]
        meant = next(
            iter(difflib.get_close_matches(key, same_leaf, n=1, cutoff=0.8 if section and not closed else 0.0)), None
        )
    if meant is not None and not (listed_whole and meant in sheet.config.settings and not closed):
        return (
            "misspelt-key",
            f"{framework.title} has no key {key}, so {framework.on_unknown_key}.",
            f"Did you mean {meant}?",
        )
    if closed:
        return "ignored-key", f"{framework.title} has no key {key}, so {framework.on_unknown_key}.", "Remove it."
    return None


def _is_a_relative(leaf: str, known: str) -> bool:
    """A name with a word more, such as `val_top_p` beside `top_p`, is another key and no slip."""
    ours, theirs = set(leaf.lower().split("_")), set(known.split("_"))
    return ours > theirs
