"""Holds main to what commit 4d0a325 offered and computed."""

import json

import pytest

from tests.released.record import FIXTURES, RUNS, interface, seeded_run


def test_every_released_name_argument_flag_and_recipe_key_remains():
    released = (FIXTURES / "interface.txt").read_text().splitlines()
    offered = set(interface())
    # A key that had to be given may become optional.
    offered |= {line.partition(" = ")[0] + " = required" for line in offered if line.startswith("recipe ")}
    assert sorted(set(released) - offered) == []


@pytest.mark.parametrize("name", RUNS)
def test_a_seed_gives_the_released_tokens_gradient_norms_and_metric_names(name):
    released, ours = json.loads((FIXTURES / "seeded-runs.json").read_text())[name], seeded_run(name, "run")
    assert ours["tokens"] == released["tokens"]
    assert ours["grad_norms"] == pytest.approx(released["grad_norms"], rel=1e-4)
    assert set(released["metrics"].split()) <= set(ours["metrics"].split())
    assert ours["data"] == released["data"], "or a released run would refuse to resume on its own rows"
