"""The arithmetic behind the benchmark's limit. Nothing here is timed."""

import pytest
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.limit import necessary_work
from steadyrl.model.scoring import score_tokens
from tests.support.samples import passes
from tests.support.tiny import make_policy, make_recipe, random_groups


def test_the_limit_counts_the_products_that_a_step_makes():
    policy, groups = make_policy(make_recipe(model={"device": "cpu"})), random_groups(seed=2)
    turns = [turn for group in groups for turn in group]
    with FlopCounterMode(display=False) as counter:
        (one,) = passes(policy, turns, len(turns))
        score_tokens(policy.network, one.hidden, turns, 1.0).logprobs.sum().backward()
    counted = sum(flop for name, flop in counter.get_flop_counts()["Global"].items() if str(name) == "aten.mm")
    sizes = [(len(group[0].prompt.ids), [len(turn.sampled_ids) for turn in group]) for group in groups]
    work = necessary_work(policy.network.config.to_dict(), sizes)
    assert counted < work.learning_flop == pytest.approx(counted, rel=0.1), "attention adds a little"
    assert work.sampling_flop * 3 == work.learning_flop
