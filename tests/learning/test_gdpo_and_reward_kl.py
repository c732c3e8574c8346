"""GDPO against TRL's aggregation, and a KL in the reward against its formula on plain transformers."""

import datasets
import pytest
import torch
import trl

import steadyrl
from steadyrl.core.episodes import Episode, Play
from steadyrl.core.errors import InputError, RunError
from steadyrl.learning.advantages import normalized_rewards
from tests.support import reference
from tests.support.runs import metrics, read_lines
from tests.support.tiny import ROWS, Recorder, make_recipe, make_tokenizer, model_folder, stock_model, train

RIGHT = [1, 0, 0, 1, 1, 1, 1, 1]
LENGTH = [300, 100, 700, 200, None, None, None, None]
STYLE = [0.1, 0.1, 0.1, 0.1, 0.3, 0.1, 0.2, 0.9]
WEIGHTS = [1.0, -0.5, 2.0]


def constant(values):
    return lambda completions, **_: values


def logged_advantages(folder, step=1):
    return [line["advantage"] for line in read_lines(f"{folder}/episodes/step-{step:06d}.jsonl")]


def test_gdpo_equals_trls_aggregation_by_preset_by_config_and_by_components():
    functions = list(map(constant, (RIGHT, LENGTH, STYLE)))
    config = trl.GRPOConfig(
        "trl", use_cpu=True, bf16=False, report_to="none", num_generations=4, max_completion_length=4, max_steps=1,
        multi_objective_aggregation="normalize_then_sum", reward_weights=WEIGHTS,
    )  # fmt: skip
    rows = datasets.Dataset.from_list(ROWS[:2])
    model = stock_model(model_folder(), torch.float32)
    model.generation_config = type(model.generation_config)(eos_token_id=1, pad_token_id=1)
    trainer = trl.GRPOTrainer(model, functions, config, rows, processing_class=make_tokenizer())
    trainer.model.train()
    theirs = trainer._generate_and_score_completions([dict(row) for row in rows for _ in range(4)])["advantages"]

    rewards = [{"function": function, "weight": weight} for function, weight in zip(functions, WEIGHTS, strict=True)]
    train("preset", ["run.steps=1"], algorithm="gdpo", rewards=rewards)
    steadyrl.GRPOTrainer(str(model_folder()), functions, config, rows, quiet=True).train()
    parts = [
        {"score": 0, "a": a, "c": c} | ({"b": b} if b else {}) for a, b, c in zip(RIGHT, LENGTH, STYLE, strict=True)
    ]
    components = dict(zip(("f/a", "f/b", "f/c"), WEIGHTS, strict=True))
    algorithm = {"preset": "gdpo", "components": components, "dynamic_sampling": True}
    train("parts", ["run.steps=1"], algorithm=algorithm, rewards=[{"function": constant(parts), "name": "f"}])
    for folder in ("preset", "trl", "parts"):
        assert logged_advantages(folder) == pytest.approx(theirs.tolist(), abs=1e-5)
    with pytest.raises(RunError, match="components has f/d, which that reward has not given"):
        algorithm = {"preset": "gdpo", "components": {"f/d": 1}}
        train("wrong", algorithm=algorithm, rewards=[{"function": constant(parts), "name": "f"}])


def test_under_gdpo_equal_rewards_teach_nothing_and_verify_checks_the_formula():
    rewards = [constant([0.1] * 8), constant([0.7] * 4 + [0.3] * 4)]
    assert train(algorithm="gdpo", rewards=rewards).metrics["grad_norm"] == 0
    sections = {
        "model": str(model_folder()),
        "data": ROWS[:2],
        "batch": {"group_size": 4},
        "sampling": {"max_new_tokens": 8},
    }
    checks = steadyrl.verify(algorithm="gdpo", rewards=rewards, quiet=True, **sections).checks
    assert {check.name: check.ok for check in checks}["gdpo-advantages"]


def test_under_gdpo_a_crash_is_punished_whatever_the_weights_signs():
    recipe = make_recipe(algorithm="gdpo", rewards=["exact_match", {"function": "format", "weight": -2}])
    played = [Episode((), "", 1 - 2 * bad, {"exact_match": 1, "format": bad}) for bad in (0, 0, 0.1)]
    best, _, worse, crashed = normalized_rewards([*played, Episode((), "", -1, play=Play("", (), "crashed"))], recipe)
    assert best > worse > crashed


def test_a_component_that_some_steps_lack_stops_nothing_and_its_name_may_hold_a_dot():
    def score(completion, answer):
        return {"score": 0, "a.b": len(completion)} | ({"rare": 1} if answer == "sea" else {})

    train(overrides=["algorithm.components={score/a.b: 1, score/rare: 1}"], algorithm="gdpo", rewards=[score])
    assert {"rewards/score/rare" in line for line in metrics("run")} == {True, False}


@pytest.mark.parametrize(("estimator", "memory"), [(None, {}), ("k3", {"experience_micro_batch": 1})])
def test_a_kl_in_the_reward_is_paid_before_the_group_is_normalised_and_not_in_the_loss(estimator, memory):
    seen, algorithm = (
        Recorder(),
        {"kl_coef": 0.5, "kl_in_reward": True} | ({"kl_estimator": estimator} if estimator else {}),
    )
    overrides = ["run.steps=2", "run.save_every=1", "model.dtype=float64", "optimizer.lr=1e-2"]
    train("run", overrides, algorithm=algorithm, rewards=[constant(RIGHT)], memory=memory, callbacks=[seen])
    first, second = metrics("run")
    assert first["kl"] == 0 and logged_advantages("run")[4:] == [0] * 4

    start, policy = stock_model(model_folder()), stock_model("run/checkpoints/step-000001")
    turns = [episode.turns[0] for group in seen.groups[1] for episode in group.episodes]
    ratios = [(reference.logprobs(policy, turn) - reference.logprobs(start, turn)).detach() for turn in turns]
    kls = [(-ratio).exp() + ratio - 1 if estimator else ratio for ratio in ratios]
    rewards = (torch.tensor(RIGHT) - 0.5 * torch.stack([kl.sum() for kl in kls])).view(2, 4)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    assert logged_advantages("run", 2) == pytest.approx(advantages.tolist(), abs=1e-4)
    assert (second["kl"], second["reward"]) == pytest.approx((float(torch.cat(kls).mean()), 0.75), abs=1e-5)
    reference.loss(policy, turns, advantages.tolist(), make_recipe().algorithm).backward()
    assert second["grad_norm"] == pytest.approx(float(reference.gradient(policy).norm()), rel=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"preset": "gdpo", "kl_in_reward": True}, "gdpo normalises each reward apart"),
        ({"preset": "gdpo", "overlong_penalty": 1}, "gdpo normalises each reward apart"),
        ({"preset": "gdpo", "components": {"varid": 1}}, "Did you mean varied"),
        ({"components": {"varied": 1}}, "acts only with the gdpo preset"),
        ({"kl_in_reward": True, "kl_times_ratio": True}, "acts on a KL in the loss"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(algorithm, message):
    with pytest.raises(InputError, match=message):
        train(algorithm=algorithm)
