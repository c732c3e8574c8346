"""The recipes that a new user meets first."""

from pathlib import Path

import pytest

import steadyrl

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("recipe", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_check_finds_no_fault_in_an_example(recipe):
    assert [finding.message for finding in steadyrl.check(recipe).findings if finding.severity != "note"] == []
