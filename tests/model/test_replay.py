"""The learner's reuse of the sampler's products, against stock transformers."""

import random
from dataclasses import replace

import pytest
import torch

from steadyrl.core.episodes import Episode, Prompt
from steadyrl.core.recipe import Sampling
from steadyrl.learning.advantages import Rollout
from steadyrl.learning.batch import make_batch
from steadyrl.learning.gradients import Passes
from steadyrl.model import products, shared_path
from steadyrl.sampling.local import LocalSampler
from steadyrl.sampling.sampler import Request
from tests.model.test_paths import TOLERANCE, weighted_sum
from tests.support import reference
from tests.support.runs import metrics
from tests.support.tiny import (
    EXPERT_FAMILIES,
    SHARED_FAMILIES,
    make_policy,
    make_recipe,
    model_folder,
    random_prompt,
    stock_model,
    train,
)

pytestmark = pytest.mark.skipif(not products.available(), reason="needs oneDNN on x86")
ON_CPU = {"dtype": "float32", "device": "cpu"}


@pytest.fixture(autouse=True)
def replayed(monkeypatch):
    """The rows of each product that was not computed."""
    rows, general = [], products._general

    def counting(layer, inputs, known=None):
        rows.extend([] if known is None else [known.shape[:-1].numel()])
        return general(layer, inputs, known)

    monkeypatch.setattr(products, "MIN_WEIGHT_VALUES", 1)
    monkeypatch.setattr(products, "_general", counting)
    return rows


def sampled(policy, room_tokens=1000, batch_rows="auto"):
    draw = random.Random(0)
    opening = random_prompt(draw, 5).ids
    requests = [
        Request(Prompt("", opening + random_prompt(draw, tokens).ids), seeds)
        for tokens, seeds in ((6, (1, 2, 3, 2)), (1, (4, 5)), (3, (6, 7, 8)))
    ]
    sampler = LocalSampler(policy, range(1, 7), batch_rows, print)
    with policy.network.replay.recording(room_tokens):
        groups = sampler.sample(requests, Sampling(max_new_tokens=12, temperature=1.5))
    return [turn for group in groups for turn in group]


def assert_stock_gradient(policy, stock, turns, turns_per_pass=100):
    expected = [reference.logprobs(stock, turn, 0.7) for turn in turns]
    sum((position - 2.5) * row.sum() for position, row in enumerate(expected)).backward()
    with policy.network.learning(keeps_activations=True):
        assert (weighted_sum(policy, turns, turns_per_pass) - torch.cat(expected)).abs().max() < TOLERANCE
    assert reference.distance(reference.gradient(policy.network.model), reference.gradient(stock)) < TOLERANCE


def load(family="llama"):
    return make_policy(make_recipe(family, model=ON_CPU)), stock_model(model_folder(family), torch.float32)


@pytest.mark.parametrize("family", [*SHARED_FAMILIES, *EXPERT_FAMILIES])
def test_every_family_gets_the_stock_gradient(family):
    policy, stock = load(family)
    assert_stock_gradient(policy, stock, sampled(policy))


@pytest.mark.parametrize("turns_per_pass", [1, 3, 4, 100])
@pytest.mark.parametrize("batch_rows", [4, "auto"])
def test_no_mlp_product_is_made_twice_however_rows_are_batched(replayed, batch_rows, turns_per_pass, monkeypatch):
    monkeypatch.setattr(shared_path, "PREFILL_TOKENS_PER_PASS", 22)
    policy, stock = load()
    turns = sampled(policy, batch_rows=batch_rows)[::-1]
    assert len({len(turn.sampled_ids) for turn in turns}) > 3, "rows should leave the batch at different times"
    turns[0] = replace(turns[0], sampled_ids=turns[0].sampled_ids[:2], logprobs=(0.0, 0.0))
    rows, layers = [], policy.network.layers.layers
    layers[0].mlp.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    assert_stock_gradient(policy, stock, turns, turns_per_pass)
    assert sum(replayed) == 3 * len(layers) * sum(rows) > 0


def test_only_the_batches_that_fit_the_room_are_kept(replayed):
    policy, stock = load()
    turns = sampled(policy, batch_rows=4)
    first_batch_tokens = len(turns[0].prompt.ids) + sum(len(turn.sampled_ids) - 1 for turn in turns[:4])
    assert sampled(policy, first_batch_tokens, batch_rows=4) == turns
    assert_stock_gradient(policy, stock, turns, turns_per_pass=4)
    assert len(replayed) == 3 * len(policy.network.layers.layers), "one pass"


def test_a_completion_that_was_not_sampled_is_computed(replayed):
    policy, stock = load()
    *turns, last = sampled(policy)
    assert_stock_gradient(policy, stock, [*turns, replace(last, sampled_ids=(9, 9, 9), logprobs=(0.0,) * 3)])
    assert not replayed


@pytest.mark.parametrize("name", ["layers.0.mlp.up_proj", "layers.0.self_attn.o_proj", "embed_tokens"])
def test_products_of_other_weights_are_refused(name):
    policy, stock = load()
    turns = sampled(policy)
    for model in (policy.network.model, stock):
        model.model.get_submodule(name).weight.data.mul_(1.5)
    assert_stock_gradient(policy, stock, turns)


@pytest.mark.parametrize("sections", [{}, {"algorithm": {"kl_coef": 0.1}}, {"model": {"lora": {"rank": 4}}}])
def test_a_run_is_the_same_with_and_without(replayed, sections):
    sections = sections | {"model": ON_CPU | sections.get("model", {})}
    train("plain", memory={"update_micro_batch": 8}, **sections)
    assert not replayed
    train("fast", **sections)
    assert replayed
    for ours, theirs in zip(metrics("fast"), metrics("plain"), strict=True):
        assert ours["reward"] == theirs["reward"] and ours["logprob_gap"] < 1e-4
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


def test_a_gradient_uses_the_products_up(replayed):
    policy, _ = load()
    rollouts = [Rollout(Episode((turn,), ""), 1.0) for turn in sampled(policy)]
    recipe = make_recipe(model=ON_CPU)
    rows = make_batch(rollouts, range(len(rollouts)), recipe.algorithm, 12).rows
    passes = Passes(policy, recipe, print)
    passes.logprobs(rows)
    assert not replayed, "the reference's weights may be in place"
    passes.backward(rows[:4], None, None)
    made = len(replayed)
    passes.backward(rows[4:], None, None)
    assert len(replayed) == made > 0
