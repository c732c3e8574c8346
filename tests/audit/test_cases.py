"""Configs whose plan or error is known: TRL's were measured, and the others were read from each framework's source."""

import json
from itertools import product
from pathlib import Path

import pytest
import yaml

import steadyrl
from tests.support.runs import read_lines

CASES = read_lines(Path(__file__).parents[1] / "fixtures/check-cases.jsonl")


def as_toml(values, table=""):
    leaves = [f"{key} = {json.dumps(value)}\n" for key, value in values.items() if not isinstance(value, dict)]
    tables = [(f"{table}{key}", value) for key, value in values.items() if isinstance(value, dict)]
    return "".join([*leaves, *(f"[{name}]\n{as_toml(value, f'{name}.')}" for name, value in tables)])


def check(case, suffix=".yaml", overrides=()):
    dump = {".yaml": yaml.safe_dump, ".json": json.dumps, ".toml": as_toml}[suffix]
    Path("config" + suffix).write_text(dump(case["config"]))
    facts = {"devices": case["devices"], "rows": case["dataset_rows"]}
    version = case.get("framework_version", "1.20.0" if case["framework"] == "trl" else None)
    return steadyrl.check("config" + suffix, overrides, framework=case["framework"], framework_version=version, **facts)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_plan_or_the_error_is_right_in_every_format(case):
    expected = dict(case["expect"])
    for suffix in (".yaml", ".json", ".toml")[: 2 if "null" in json.dumps(case["config"]) else 3]:
        checked = check(case, suffix)
        assert checked.ok == expected["ok"], checked.findings
        if checked.ok:
            assert {"ok": True} | {key: checked.plan[key] for key in expected if key != "ok"} == expected
        else:
            assert checked.findings[0].rule == expected["error"]
        assert all(finding.fix for finding in checked.findings)


@pytest.mark.parametrize("case", [case for case in CASES if case["framework"] != "trl"], ids=lambda case: case["id"])
def test_the_framework_is_detected(case):
    Path("config.yaml").write_text(yaml.safe_dump(case["config"]))
    assert steadyrl.check("config.yaml").framework == case["framework"]


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case["expect"].get("error") in ("indivisible", "zero-steps", "group-too-small")],
    ids=lambda case: case["id"],
)
def test_every_value_that_a_fix_offers_removes_its_error(case):
    before = [finding for finding in check(case).findings if finding.severity == "error"]
    assert before[0].fix.startswith("Set ")
    for option in before[0].fix.removeprefix("Set ").removesuffix(".").split(", or "):
        changes = [change.split(" to ") for change in option.split(" and ")]
        for overrides in product(*([f"{key}={value}" for value in values.split(" or ")] for key, values in changes)):
            after = [one for one in check(case, overrides=overrides).findings if one.severity == "error"]
            assert len(after) < len(before), (overrides, after)
