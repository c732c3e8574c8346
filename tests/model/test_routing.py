"""Routing replay, against stock models whose routers are told their experts by the published formulas."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Config, DeepseekV2TopkRouter

import steadyrl
from steadyrl.core import shape
from steadyrl.model.merged_sequence import merge_turns
from steadyrl.model.routing import Routers, Routing, routers_in
from tests.inference.test_scheduling import STOP_IDS, play
from tests.model.test_attention_backends import TOLERANCE, weighted_sum
from tests.released.record import Counting
from tests.support import reference
from tests.support.engines import local_engine
from tests.support.runs import metrics
from tests.support.samples import passes
from tests.support.tiny import make_policy, make_recipe, model_folder, random_groups, stock_model, train

# How each family weighs the experts that it has chosen, from the router's logits.
WEIGHTS = {
    "qwen3_5_moe_text": lambda logits, ids: logits.gather(1, ids).softmax(-1),
    "granitemoehybrid": lambda logits, ids: logits.gather(1, ids).softmax(-1),
    "nemotron_h": lambda logits, ids: torch.nn.functional.normalize(logits.sigmoid().gather(1, ids), p=1),
}


def load(family, replays=True, **memory):
    sections = {"model": {"dtype": "float32"}, "algorithm": {"routing_replay": replays}, "memory": memory}
    return make_policy(make_recipe(family, **sections)), stock_model(model_folder(family), torch.float32)


def with_random_routes(groups, routers):
    draw = random.Random(0)

    def routes(tokens):
        return np.array([draw.sample(range(4), 2) for _ in range(tokens * routers)], np.int16).reshape(-1, routers, 2)

    turns = []
    for siblings in groups:
        of_prompt = routes(len(siblings[0].prompt.ids))
        turns += [
            replace(one, routes=np.concatenate([of_prompt, routes(len(one.sampled_ids) - 1)])) for one in siblings
        ]
    return turns


def forced_logprobs(stock, turn, weigh):
    ids = torch.from_numpy(turn.routes).long()
    ids = torch.cat([ids, ids[-1:]])  # the last token's predict nothing
    hooks = [
        router.register_forward_hook(lambda _, __, out, own=ids[:, at]: (out[0], weigh(out[0], own), own))
        for at, router in enumerate(routers_in(stock))
    ]
    found = reference.logprobs(stock, turn, 0.7)
    for hook in hooks:
        hook.remove()
    return found


@pytest.mark.parametrize("family", WEIGHTS)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_learner_uses_the_samplers_experts_and_the_router_still_learns(family, checkpointing):
    policy, stock = load(family, gradient_checkpointing=checkpointing)
    turns = with_random_routes(random_groups(seed=1), len(routers_in(stock)))
    expected = [forced_logprobs(stock, turn, WEIGHTS[family]) for turn in turns]
    sum((position - 2.5) * row.sum() for position, row in enumerate(expected)).backward()
    assert (expected[1] - reference.logprobs(stock, turns[1], 0.7)).abs().max() > 1e-3
    for per_pass in (1, 3, 8):
        policy.network.model.zero_grad()
        assert (weighted_sum(policy, turns, per_pass) - torch.cat(expected)).abs().max() < TOLERANCE
        assert reference.distance(reference.gradient(policy.network.model), reference.gradient(stock)) < TOLERANCE
    assert all(router.weight.grad.any() for router in routers_in(policy.network.model))


def test_an_expert_keeps_its_weight_if_the_learner_would_not_choose_its_group():
    sizes = {"hidden_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 1}
    router = DeepseekV2TopkRouter(DeepseekV2Config(**sizes, topk_method="group_limited_greedy"))
    torch.nn.init.normal_(router.weight, std=0.2)
    ids = torch.arange(8).view(4, 2)
    logits, weights, _ = Routing(Routers({router: 0}, 8), ids[:, None]).run(router, router.forward, torch.randn(4, 32))
    assert torch.equal(weights, logits.softmax(-1).gather(1, ids))


def test_a_router_that_an_adapter_trains_whole_is_replayed():
    lora = {"targets": ["q_proj"], "options": {"modules_to_save": ["mlp.gate"]}}
    model = {"name": model_folder("qwen3_5_moe_text"), "lora": lora}
    assert (
        train(overrides=["run.steps=1"], model=model, algorithm={"routing_replay": True}).metrics["rerouted_share"] == 0
    )


def stock_choices(stock, ids):
    chosen = []
    hooks = [router.register_forward_hook(lambda _, __, out: chosen.append(out[2])) for router in routers_in(stock)]
    stock(torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return np.sort(torch.stack(chosen, dim=1).numpy())


@pytest.mark.parametrize("per_pass", [1, 8])
def test_without_replay_the_learner_chooses_for_itself_and_counts_the_differences(per_pass):
    policy, stock = load("qwen3_5_moe_text", replays=False)
    turns = with_random_routes(random_groups(seed=1), routers=2)
    expected = torch.cat([reference.logprobs(stock, turn, 0.7) for turn in turns])
    assert (weighted_sum(policy, turns, per_pass) - expected).abs().max() < TOLERANCE
    for one in passes(policy, turns, per_pass):
        shares = []
        for turn in (turns[index] for index in one.indices):
            differs = (stock_choices(stock, turn.prompt.ids + turn.sampled_ids[:-1]) != np.sort(turn.routes)).any(-1)
            shares += differs.mean(-1)[len(turn.prompt.ids) - 1 :].tolist()
        assert one.rerouted.tolist() == shares


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "lfm2_moe", "kimi_linear"])
@pytest.mark.parametrize("kv_tokens", [60, 10_000])
def test_the_sampler_records_each_tokens_experts_once_even_if_it_is_evicted(family, kv_tokens, monkeypatch):
    for kind in shape.KV_PAGE_TOKENS:
        monkeypatch.setitem(shape.KV_PAGE_TOKENS, kind, 4)
    policy, stock = load(family)
    for turns in play(local_engine(policy, STOP_IDS, kv_cache_tokens=kv_tokens), tasks=2, size=2):
        (sequence,) = merge_turns(turns)
        assert np.array_equal(np.sort(sequence.routes), stock_choices(stock, sequence.ids[:-1]))


def test_a_run_logs_how_often_routing_differs_and_its_reference_routes_for_itself():
    sections = {"model": {"name": model_folder("qwen3_5_moe_text")}, "env": {"name": Counting, "max_turns": 2}}
    for run, replays in (("own", False), ("replayed", True)):
        train(run, ["optimizer.lr=0.02"], algorithm={"routing_replay": replays, "kl_coef": 0.1}, **sections)
    for own, replayed in zip(metrics("own"), metrics("replayed"), strict=True):
        assert own["rerouted_share"] == replayed["rerouted_share"] == 0, "in float32, with one update a step"
        assert own["kl"] == pytest.approx(replayed["kl"], rel=1e-3)
    train("stale", ["optimizer.lr=0.02", "batch.updates_per_step=4", "run.steps=1"], **sections)
    assert 0 < metrics("stale")[0]["rerouted_share"] < 1
    assert "rerouted_share" not in train("dense", ["run.steps=1"]).metrics


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("run.seed=0", "needs a mixture of experts"),
        ("vllm=http://127.0.0.1:1", "only the local engine"),
        ("memory.share_prefix=false", "only the fast path"),
        ("run.trainer=trl", "only steadyrl's own trainer"),
    ],
)
def test_replay_is_refused_where_it_would_do_nothing(override, cause):
    with pytest.raises(steadyrl.InputError, match=cause):
        train(overrides=["algorithm.routing_replay=true", override])
