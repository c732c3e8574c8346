"""Both paths against stock transformers, family by family."""

import random
import weakref

import pytest
import torch

from steadyrl.core import shape
from steadyrl.core.episodes import Prompt, Turn
from steadyrl.core.errors import InputError
from steadyrl.model import scoring
from steadyrl.model.cpu import onednn_linear
from steadyrl.model.cpu.activations import without_cheap_activations
from steadyrl.model.info import read_model_info
from steadyrl.model.network import Network
from steadyrl.model.packed_attention import PackedLayout
from steadyrl.model.scoring import score_tokens
from tests.support import reference
from tests.support.engines import count_tokens, generate, group, local_engine
from tests.support.samples import passes
from tests.support.tiny import (
    EXPERT_FAMILIES,
    HYBRID_FAMILIES,
    PLAIN_FAMILIES,
    SHARED_FAMILIES,
    VOCABULARY,
    make_policy,
    make_recipe,
    model_folder,
    random_groups,
    random_prompt,
    stock_model,
)

# transformers computes norms, rotary angles and the eager softmax in float32 even in a float64 model.
TOLERANCE = 2e-5
CASES = [(family, shared) for family in [*SHARED_FAMILIES, *EXPERT_FAMILIES] for shared in (True, False)]
CASES += [(family, True) for family in HYBRID_FAMILIES] + [(family, False) for family in [*PLAIN_FAMILIES, "lfm2"]]


def load(family, shared, **memory):
    dtype = "float64" if family in [*SHARED_FAMILIES, "mamba", "bloom", "llama4_text"] else "float32"
    findings = []
    memory["share_prefix"] = shared or family in PLAIN_FAMILIES
    policy = make_policy(make_recipe(family, model={"dtype": dtype}, memory=memory), findings.append)
    assert [finding.message for finding in findings] == []
    assert policy.shares_prefix == shared
    return policy, stock_model(model_folder(family), getattr(torch, dtype))


def weighted_sum(policy, turns, turns_per_pass):
    found = {}
    for one in passes(policy, turns, turns_per_pass):
        assert len(one.indices) <= turns_per_pass
        part = [turns[position] for position in one.indices]
        rows = score_tokens(policy.network, one.hidden, part, 0.7).logprobs.split([len(t.sampled_ids) for t in part])
        sum((position - 2.5) * row.sum() for position, row in zip(one.indices, rows, strict=True)).backward()
        found |= dict(zip(one.indices, rows, strict=True))
    return torch.cat([found[position].detach().cpu() for position in range(len(turns))])


@pytest.mark.parametrize(("family", "shared"), CASES)
@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_logprobs_and_gradients_equal_stock_transformers(family, shared, checkpointing):
    policy, stock = load(family, shared, gradient_checkpointing=checkpointing)
    turns = [turn for siblings in random_groups(seed=1) for turn in siblings]
    expected = [reference.logprobs(stock, turn, 0.7) for turn in turns]
    sum((position - 2.5) * row.sum() for position, row in enumerate(expected)).backward()

    for turns_per_pass in (1, 3, 8):
        policy.network.model.zero_grad()
        assert (weighted_sum(policy, turns, turns_per_pass) - torch.cat(expected)).abs().max() < TOLERANCE
        assert reference.distance(reference.gradient(policy.network.model), reference.gradient(stock)) < TOLERANCE


@pytest.mark.parametrize(("family", "shared"), CASES)
def test_sampled_logprobs_equal_stock_transformers(family, shared, monkeypatch):
    for kind in shape.KV_PAGE_TOKENS:
        monkeypatch.setitem(shape.KV_PAGE_TOKENS, kind, 3)
        monkeypatch.setitem(shape.PREFILL_TOKENS_PER_PASS, kind, 4)
    (policy, stock), draw = load(family, shared), random.Random(0)
    groups = [
        group(random_prompt(draw, tokens), size, tokens, max_new_tokens=14, temperature=1.5)
        for tokens, size in ((9, 4), (1, 2), (3, 5), (7, 1))
    ]
    turns = generate(local_engine(policy, range(1, 7), sampling_batch=9), *groups)

    assert len({len(turn.sampled_ids) for turn in turns}) > 3, "rows should leave the batch at different times"
    for turn in turns:
        assert (reference.logprobs(stock, turn, 1.5) - torch.tensor(turn.logprobs)).abs().max() < TOLERANCE


@pytest.mark.parametrize("turns_per_pass", [1, 2, 3, 100])
def test_a_prompt_is_computed_once_under_any_micro_batch(turns_per_pass):
    policy, _ = load("llama", True)
    groups = random_groups(seed=2)
    turns = [turn for siblings in groups for turn in siblings]
    forward, backward = [], []
    layer = policy.network.model.model.layers[0].mlp
    layer.register_forward_hook(lambda _, inputs, output: forward.append(output.shape[1]))
    layer.register_full_backward_hook(lambda _, inputs, outputs: backward.append(outputs[0].shape[1]))
    weighted_sum(policy, turns, turns_per_pass)
    needed = sum(len(siblings[0].prompt.ids) for siblings in groups) + sum(len(turn.sampled_ids) - 1 for turn in turns)
    assert sum(forward) == sum(backward) == needed


def test_logits_exist_only_for_completions_and_a_chunk_at_a_time(monkeypatch):
    policy, _ = load("llama", True)
    turns = [turn for siblings in random_groups(seed=3) for turn in siblings]
    whole = weighted_sum(policy, turns, 100)
    expected = reference.gradient(policy.network.model)
    policy.network.model.zero_grad()

    monkeypatch.setattr(scoring, "LOGITS_PER_CHUNK", dict.fromkeys(scoring.LOGITS_PER_CHUNK, 4 * VOCABULARY))
    made, kept = [], []
    policy.network.model.lm_head.register_forward_hook(lambda _, inputs, output: made.append(len(output)))
    (one,) = passes(policy, turns, 100)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        score_tokens(policy.network, one.hidden, turns, 0.7)
    assert sum(made) == sum(len(turn.sampled_ids) for turn in turns)
    assert not [shape for shape in kept if VOCABULARY in shape], "no logits may wait for the backward pass"

    torch.testing.assert_close(weighted_sum(policy, turns, 100), whole)
    assert max(made) == 4
    assert reference.distance(reference.gradient(policy.network.model), expected) < 1e-6


def test_gradient_checkpointing_keeps_fewer_activations():
    def kept_values(checkpointing):
        policy, _ = load("llama", True, gradient_checkpointing=checkpointing)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            list(passes(policy, random_groups(seed=0)[0], 100))
        return sum(kept)

    assert kept_values(True) < kept_values(False) / 5


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("lfm2", None),
        ("qwen4_text", "indexed attention"),
        ("jamba", "Mamba layers"),
        ("bloom", "cannot be replaced"),
        ("llama", None),
    ],
)
def test_the_path_is_known_before_the_weights_load(family, reason):
    found = read_model_info(make_recipe(family).model).plain_reason
    assert reason in found if reason else found is None


def test_a_model_that_the_fast_path_gets_wrong_takes_the_plain_one(monkeypatch):
    attend = PackedLayout.attend
    monkeypatch.setattr(PackedLayout, "attend", lambda *arguments: attend(*arguments) * 1.01)
    findings = []
    assert not make_policy(make_recipe(), findings.append).shares_prefix
    assert [finding.rule for finding in findings] == ["plain-path"]


def test_a_window_that_attention_is_not_told_of_takes_the_plain_path():
    findings = []
    recipe = make_recipe(model={"name": str(model_folder(sliding_window=100))})
    assert not make_policy(recipe, findings.append).shares_prefix
    assert "sliding window" in findings[0].message


def test_a_head_that_cannot_be_reproduced_is_refused(monkeypatch):
    logits = Network.logits
    monkeypatch.setattr(Network, "logits", lambda *arguments: logits(*arguments) * 2)
    with pytest.raises(InputError, match="cannot reproduce this llama model's logits"):
        make_policy(make_recipe())


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_a_shared_prefix_and_equal_completions_are_computed_once(family):
    (policy, stock), draw = load(family, True), random.Random(0)
    prefix, reply, other = (random_prompt(draw, tokens).ids for tokens in (9, 5, 4))
    prompts = [Prompt("", prefix + ending) for ending in ((3,), (4, 5, 6), (5, 6))]
    turns = [Turn(one, ids, (0.0,) * len(ids), "length") for one in prompts for ids in (reply, other, reply)]
    expected = [reference.logprobs(stock, turn, 0.7) for turn in turns]
    sum((position - 2.5) * row.sum() for position, row in enumerate(expected)).backward()

    counts = count_tokens(policy)
    assert (weighted_sum(policy, turns, 100) - torch.cat(expected)).abs().max() < TOLERANCE
    assert reference.distance(reference.gradient(policy.network.model), reference.gradient(stock)) < TOLERANCE
    assert counts == [9 + (1 + 3 + 2) + 3 * (4 + 3)]


@pytest.mark.slow
@pytest.mark.parametrize("family", [*SHARED_FAMILIES, *EXPERT_FAMILIES, *HYBRID_FAMILIES, *PLAIN_FAMILIES])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_cpus_own_products_give_stock_gradients(family, checkpointing, monkeypatch):
    monkeypatch.setattr(onednn_linear, "MIN_WEIGHT_VALUES", 1)
    model = {"dtype": "float32", "device": "cpu"}
    policy = make_policy(make_recipe(family, model=model, memory={"gradient_checkpointing": checkpointing}))
    stock = stock_model(model_folder(family), torch.float32)
    turns = [turn for siblings in random_groups(seed=1) for turn in siblings]
    expected = [reference.logprobs(stock, turn, 0.7) for turn in turns]
    sum((position - 2.5) * row.sum() for position, row in enumerate(expected)).backward()
    with policy.network.learning(keeps_activations=not checkpointing):
        assert (weighted_sum(policy, turns, 3) - torch.cat(expected)).abs().max() < TOLERANCE
    assert reference.distance(reference.gradient(policy.network.model), reference.gradient(stock)) < TOLERANCE
    assert not any(getattr(part, "sparse", False) for part in policy.network.model.modules())

    for turn in generate(local_engine(policy), group(turns[0].prompt, 2, max_new_tokens=4)):
        assert reference.logprobs(stock, turn).tolist() == pytest.approx(turn.logprobs, abs=TOLERANCE)


def test_cheap_activations_are_not_kept_and_a_changed_one_is_noticed():
    gate, up, down = (torch.randn(3, 3, requires_grad=True) for _ in range(3))
    with without_cheap_activations():
        gated = torch.nn.functional.silu(gate) * up
        loss, storage = (gated @ down).sum(), weakref.ref(gated.untyped_storage())
        del gated
        spoilt = up.exp().add_(1).sum()
    assert storage() is None
    expected = torch.autograd.grad(((torch.nn.functional.silu(gate) * up) @ down).sum(), (gate, up, down))
    assert all(map(torch.equal, torch.autograd.grad(loss, (gate, up, down)), expected))
    with pytest.raises(RuntimeError, match="in place"):
        spoilt.backward()
